"""Predictives that push directions in weight space through the linearised network.

`mc_glm` pushes draws from the posterior. `lr_glm` pushes a few orthogonal directions, scaled by
their standard deviations, and so gives a lower bound on the variance. Each direction costs two
to four forward passes, however many outputs there are.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from sublace.base import memory
from sublace.base.ranks import Ranks
from sublace.data.batch import Batch
from sublace.jacobians.engine import Linearisation, RowDemand
from sublace.jacobians.jacobian import Jacobian
from sublace.jacobians.tangents import Tangents
from sublace.prediction.glm import full_jacobian
from sublace.structures import Structure

Blocks = Iterator[Tensor]
Push = Callable[[Tensor], Tensor]
"""A map from (direction, coordinate) changes of weights to (direction, example, *output) ones."""

DIRECTIONS = ("predictive", "fisher", "covariance")
_OVERSAMPLING = 8
# Up to this many entries an example, the Jacobian itself is cheaper than a pass a direction.
_SMALL_JACOBIAN = 2**24


class Directions:
    """Directions in weight space, which iterate as (direction, coordinate) blocks.

    `make` yields the blocks, which hold `count` directions of `nbytes` each. They are kept if they
    fit in `budget` bytes, and are otherwise made again for each chunk of inputs.
    """

    def __init__(self, make: Callable[[], Blocks], count: int, nbytes: int, budget: int) -> None:
        self.count, self._make = count, make
        self._held = list(make()) if count * nbytes <= budget else None

    def __iter__(self) -> Blocks:
        return self._make() if self._held is None else iter(self._held)


def linearise_chunks(
    linearisation: Linearisation, inputs: Iterable[Batch], sample: Tensor, count: int, budget: int
) -> Iterator[tuple[Batch, Tensor, Push]]:
    """Yield each chunk of the inputs, its output, and a function that multiplies by its Jacobian.

    `sample` is one example's output, and `count` is how many directions will be pushed. They decide
    whether the Jacobian is written out, or each direction takes a pass of its own.
    """
    runner, subset, outputs = linearisation.runner, linearisation.subset, sample.numel()
    if outputs <= count and outputs * len(subset) <= _SMALL_JACOBIAN:
        demand = RowDemand(outputs, True, count)
        for trace in linearisation.traces(inputs, lambda _: demand, budget):
            rows = full_jacobian(trace).dense().transpose(0, 1).reshape(*trace.output.shape, -1)
            yield trace.batch, trace.output, _push_by_rows(rows)
        return
    # The graphs of the forward and the backward pass take about four times the activations.
    for chunk in runner.forward_chunks(inputs, budget // 4):
        tangents = Tangents(runner, subset, chunk)
        yield chunk, tangents.output, _push_by_tangents(tangents)


def _push_by_rows(rows: Tensor) -> Push:
    """Return a function that pushes directions by an (example, *output, coordinate) Jacobian."""
    return lambda directions: (rows @ directions.to(rows.dtype).T).movedim(-1, 0)


def _push_by_tangents(tangents: Tangents) -> Push:
    """Return a function that takes one Jacobian-vector product for each direction."""
    dtype = tangents.output.dtype
    return lambda directions: torch.stack([tangents.push(each.to(dtype)) for each in directions])


def find_predictive_directions(
    linearisation: Linearisation,
    structure: Structure,
    inputs: Iterable[Batch],
    count: int,
    seed: int,
    budget: int,
    ranks: Ranks,
) -> Tensor:
    """Find the `count` directions in weight space that carry the most variance on these inputs.

    They are the leading right singular vectors of J R, where J is the Jacobian of all the outputs
    and R a square root of the posterior's covariance. Two passes over the inputs find them from a
    random sketch (Halko et al. 2011). They are returned multiplied by R, as (direction,
    coordinate).
    """
    runner, subset, like = linearisation.runner, linearisation.subset, structure.like
    width = min(count + _OVERSAMPLING, structure.columns)
    each = 4 * len(subset) * like.element_size()
    memory.require(
        width * each,
        like.device,
        f'method="lr_glm" with rank={count} over {len(subset):,} weights',
        'Lower the rank, or use method="mc_glm".',
    )
    if width == structure.columns == count:
        identity = torch.eye(count, dtype=like.dtype, device=like.device)
        return structure.apply_covariance_root(identity)

    def pull_back(cotangents: Callable[[Tangents], Iterable[Tensor]]) -> Tensor:
        total = like.new_zeros(width, len(subset))
        for chunk in runner.forward_chunks(inputs, budget // 4):
            tangents = Tangents(runner, subset, chunk)
            for row, cotangent in zip(total, cotangents(tangents), strict=True):
                row += tangents.pull(cotangent)
        ranks.sum_over_ranks(total)
        return structure.whitened_rows(Jacobian.from_rows(subset, total[:, None]))[:, 0]

    # One stream for each row of the sketch, so that the size of a chunk has no effect.
    streams = np.random.default_rng(seed).spawn(width)

    def draw_noise(output: Tensor) -> Iterator[Tensor]:
        return (torch.from_numpy(s.standard_normal(output.shape)).to(output) for s in streams)

    sketch = pull_back(lambda t: draw_noise(t.output))
    directions = structure.apply_covariance_root(torch.linalg.qr(sketch.T).Q.T)
    del sketch
    refined = pull_back(lambda t: (t.push(each.to(t.output.dtype)) for each in directions))
    leading = torch.linalg.svd(refined.T, full_matrices=False).U.T[:count]
    return structure.apply_covariance_root(leading)
