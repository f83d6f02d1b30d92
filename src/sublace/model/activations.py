"""Summarises what each layer of the model is given in a forward pass."""

from torch import Tensor

from sublace.data.batch import Batch
from sublace.model.recorder import OUTPUT, LayerRecorder, last_pass
from sublace.model.runner import Runner


def summarise_layers(
    runner: Runner, batch: Batch, names: list[str] | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Run the model, and return its output with an (example, feature) summary of each layer.

    A layer is an operation between a weight matrix or kernel and an activation, and has its
    weight's name. An image is averaged over a coarse grid, and a sequence over the positions that
    a mask among the inputs, or else an embedding's `padding_idx`, marks as real.

    Args:
        names: The layers to summarise. By default all, in the order in which they ran.
    """
    network, divisible = runner.network, runner.divisible(batch)
    last = last_pass()
    if last and last.result and last.batch is batch and last.layers == names and divisible:
        return last.result
    if len(batch) == 1 and divisible:  # which some models can run only as a pair
        output, found = summarise_layers(runner, batch[[0, 0]], names)
        return output[:1], {name: values[:1] for name, values in found.items()}
    layers = list(network.parameters) if names is None else names
    weights = {name: network.parameters.get(name) for name in layers if divisible}
    with LayerRecorder(weights, len(batch), batch.padding_mask) as recorder:
        output = runner(batch).to(network.dtype)
    return output, recorder.summarise(output, [OUTPUT] if names is None else names)
