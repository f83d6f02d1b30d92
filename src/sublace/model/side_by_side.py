"""Runs a network under many draws of its weights in one pass."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from sublace.data.batch import Batch, clone_leaves
from sublace.model.borrowing import raising_warning
from sublace.model.network import Network, Weights
from sublace.model.probing import nearly_equal
from sublace.model.runner import Runner


def run_side_by_side(runner: Runner, batch: Batch, stacked: Weights) -> Tensor | None:
    """Return the (draw, example, *output) outputs under weights whose first axis counts draws.

    The result is None if `torch.vmap` cannot run the model, or runs it wrongly, as when a layer
    holds a second reference to its weight. The last draw is run alone to see that.
    """
    network = runner.network
    alone = runner(batch, weights={name: each[-1] for name, each in stacked.items()})
    caller, inputs = _Caller(network), clone_leaves(runner.inputs(batch))

    def run(weights: Weights) -> Any:
        named = {f"running.{name}": each for name, each in weights.items()}
        return torch.func.functional_call(caller, named, (inputs,))

    with suppress(Exception), network.borrowed(), raising_warning("There is a performance drop"):
        outputs: Tensor = torch.vmap(run)(dict(stacked))
        sound = outputs.shape[1:] == alone.shape and bool(outputs.amax() < torch.inf)
        if sound and nearly_equal(outputs[-1], alone, torch.finfo(network.input_dtype).eps):
            return outputs
    return None


class _Caller(nn.Module):
    """A module whose forward pass is the network's call, with any `forward=` of the user's."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.running, self._network = network.running, network

    def forward(self, inputs: Any) -> Tensor:
        return self._network.run_unguarded(inputs)
