"""The slow, exact path for any parameter: one backward pass for each example and cotangent."""

from collections.abc import Sequence

from torch import Tensor

from sublace.data.batch import Batch
from sublace.jacobians.tracing.graph import Graph
from sublace.model.runner import Runner
from sublace.subsets import Part


def generic_jacobians(
    runner: Runner, batch: Batch, graph: Graph, parts: Sequence[Part], cotangents: Tensor
) -> list[Tensor]:
    """Return each part's (pass, example, chosen weight) Jacobian, by plain backpropagation.

    The cotangents are (pass, example, *output). Each example is run again alone if the batch can be
    split. Otherwise every backward pass goes through `graph`, that of the whole batch.
    """
    network, names = runner.network, [part.name for part in parts]
    jacobians = [cotangents.new_zeros(*cotangents.shape[:2], part.size) for part in parts]
    divisible = runner.divisible(batch)
    for example in range(cotangents.shape[1]):
        own = graph
        if divisible:
            own = Graph(runner(batch[example : example + 1], names), network.parameters)
        used = [(p, j) for p, j in zip(parts, jacobians, strict=True) if p.name in own.leaves]
        if not used:
            continue
        with network.borrowed(names if divisible else graph.leaves):
            for number, cotangent in enumerate(cotangents[:, example]):
                padded = cotangent.new_zeros(own.output.shape)
                padded[0 if divisible else example] = cotangent
                gradients = own.rows([own.leaves[part.name] for part, _ in used], padded)
                for (part, jacobian), gradient in zip(used, gradients, strict=True):
                    jacobian[number, example] = part.gather(gradient.flatten())
    return jacobians
