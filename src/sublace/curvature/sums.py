"""The sums over the Jacobian's rows that need less memory than the dense curvature."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sublace.base import memory
from sublace.base.ranks import Ranks
from sublace.curvature.passes import DataPasses, RowSum
from sublace.jacobians.blocks import rotate_jacobian
from sublace.jacobians.jacobian import Jacobian
from sublace.jacobians.products import add_squares
from sublace.subsets import Block


class DiagonalSum(RowSum):
    """The diagonal of the curvature J^T J, summed in float64 into `values`."""

    def __init__(self, passes: DataPasses) -> None:
        size, device = len(passes.subset), passes.problem.network.device
        memory.require(16 * size, device, f"A diagonal over {size:,} weights", "Choose fewer.")
        self.values = passes.zeros(size)

    def add_rows(self, jacobian: Jacobian) -> None:
        for span, piece in jacobian:
            add_squares(self.values[span], piece)

    def sum_over_ranks(self, ranks: Ranks) -> None:
        ranks.sum_over_ranks(self.values)


class RotatedSum(RowSum):
    """The curvature's diagonal in each block's bases, as (group, row, column) `totals`."""

    def __init__(self, passes: DataPasses, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        self.totals = [passes.zeros(*block.rotated_shape) for block in blocks]

    def add_rows(self, jacobian: Jacobian) -> None:
        for block, total in zip(self._blocks, self.totals, strict=True):
            if (piece := rotate_jacobian(block, jacobian)) is not None:
                add_squares(total.view(-1), piece)

    def sum_over_ranks(self, ranks: Ranks) -> None:
        ranks.sum_over_ranks(*self.totals)


class NoiseSum(RowSum):
    """Random sums of the Jacobian's rows, which have the curvature as their covariance.

    Each row is added to the (draw, coordinate) `total` with standard normal coefficients.
    """

    def __init__(self, total: Tensor, generator: torch.Generator) -> None:
        self.total, self._generator = total, generator

    def add_rows(self, jacobian: Jacobian) -> None:
        shape = len(self.total), *jacobian.empty.shape[:2]
        noise = torch.randn(shape, generator=self._generator, dtype=self.total.dtype)
        jacobian.add_transpose_matvec(self.total, noise.to(self.total.device))

    def sum_over_ranks(self, ranks: Ranks) -> None:
        ranks.sum_over_ranks(self.total)
