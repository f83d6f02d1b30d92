"""The curvature as a dense matrix."""

import torch
from torch import Tensor

from sublace.base.ranks import Ranks
from sublace.curvature.gram import add_gram_cross, add_lower_gram, mirror_lower, move_lower
from sublace.curvature.hessian import clamp_negative, hessian_matvec
from sublace.curvature.passes import DataPasses, RowSum, check_finite
from sublace.curvature.rounding import Rounding
from sublace.jacobians.jacobian import Jacobian

_ROWS_PER_PRODUCT = 512
_PRODUCTS_PER_SUM = 6


def dense_curvature(passes: DataPasses) -> Tensor:
    """Return the (coordinate, coordinate) curvature of the training data, in float64.

    A Hessian's negative eigenvalues are set to zero.
    """
    if passes.curvature.kind != "hessian":
        total = GramSum(passes)
        passes.run(total)
        return total.result()
    identity = passes.zeros(len(passes.subset), len(passes.subset)).fill_diagonal_(1)
    hessian = hessian_matvec(passes, identity)
    values, vectors = torch.linalg.eigh((hessian + hessian.T) / 2)
    positive: Tensor = (vectors * clamp_negative(passes, values)) @ vectors.T
    return positive


class GramSum(RowSum):
    """The dense curvature J^T J of the Jacobian's rows, summed in float64.

    It covers the coordinates at the ascending `indices`, or all of them, and computes only the
    lower triangle. With `split`, a product may take a few heavy coordinates in float64 and the rest
    in float32, as `Rounding` decides.
    """

    def __init__(
        self, passes: DataPasses, indices: Tensor | None = None, split: bool = False
    ) -> None:
        self._indices, self.reads_dense_rows = indices, indices is None
        size = len(passes.subset if indices is None else indices)
        self._total = passes.zeros(size, size)
        # Enough rows for an efficient product, and few enough to round little.
        self._rows = passes.zeros(_ROWS_PER_PRODUCT, size, dtype=passes.problem.network.dtype)
        self._filled = 0
        # A few float32 products are summed as they are, since widening each costs a tenth more.
        self._recent, self._products = passes.zeros(size, size, dtype=torch.float32), 0
        self._rounding = Rounding(passes.floor, split)

    def add_rows(self, jacobian: Jacobian) -> None:
        if self._indices is None:
            slabs = [(span, slab.flatten(0, 1)) for span, slab in jacobian.slabs()]
        else:
            slabs = [(slice(None), jacobian.at(self._indices).flatten(0, 1))]
        count, done = len(slabs[0][1]), 0
        while done < count:
            step = min(count - done, len(self._rows) - self._filled)
            for span, slab in slabs:
                self._rows[self._filled : self._filled + step, span] = slab[done : done + step]
            done, self._filled = done + step, self._filled + step
            if self._filled == len(self._rows):
                self._flush()

    def sum_over_ranks(self, ranks: Ranks) -> None:
        self._flush()
        move_lower(self._total, self._recent)
        ranks.sum_over_ranks(self._total)

    def result(self) -> Tensor:
        """Return the finished symmetric matrix, after checking that it is finite."""
        check_finite(self._total)
        return mirror_lower(self._total)

    def _flush(self) -> None:
        """Add the product of the buffered rows to the sum, in float32 where rounding allows it."""
        rows, self._filled = self._rows[: self._filled], 0
        heavy = self._rounding.heavy_columns(rows)
        if heavy is None:
            add_lower_gram(self._total, rows.double())
            return
        if len(heavy):
            add_gram_cross(self._total, rows.double(), heavy)
            rows.index_fill_(1, heavy, 0)
        add_lower_gram(self._recent, rows)
        self._products += 1
        if self._products % _PRODUCTS_PER_SUM == 0:
            move_lower(self._total, self._recent)
