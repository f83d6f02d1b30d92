"""Sums the rows of the curvature that belong to a core."""

import torch
from torch import Tensor

from sublace.base.ranks import Ranks
from sublace.curvature.gram import add_lower_gram, mirror_lower
from sublace.curvature.passes import DataPasses, RowSum
from sublace.curvature.rounding import Rounding
from sublace.jacobians.jacobian import Jacobian

# Few enough rows for a float32 product to round little.
_ROWS_PER_PRODUCT = 2048
# Below this many entries, float32 products would save too little to be worth their rounding.
_MANY_ENTRIES = 2**17


class CoreRows(RowSum):
    """The rows of the curvature J^T J at the `core` coordinates, summed in float64.

    Their columns are the `core` coordinates and then the `coupled` ones, which must be others.
    Products are taken in float32 as far as `Rounding` allows.
    """

    def __init__(self, passes: DataPasses, core: Tensor, coupled: Tensor) -> None:
        self._core, self._coupled = core, coupled
        self._total = passes.zeros(len(core), len(core) + len(coupled))
        self.squares = passes.zeros(len(coupled))
        """The curvature's diagonal at the coupled coordinates."""
        many = self._total.numel() > _MANY_ENTRIES
        self._rounding = Rounding(passes.floor if many else None, split=True)

    def add_rows(self, jacobian: Jacobian) -> None:
        rows = jacobian.at(self._core)
        if len(self._coupled):
            rows = torch.cat([rows, jacobian.at(self._coupled)], dim=-1)
        for some in rows.flatten(0, 1).split(_ROWS_PER_PRODUCT):
            self._add(some)

    def sum_over_ranks(self, ranks: Ranks) -> None:
        ranks.sum_over_ranks(self._total, self.squares)

    def result(self) -> Tensor:
        """Return the finished (core, core and then coupled) rows."""
        mirror_lower(self._total[:, : len(self._core)])
        return self._total

    def _add(self, rows: Tensor) -> None:
        """Add the products of some (row, column) rows, which it may overwrite."""
        size, heavy = len(self._core), self._rounding.heavy_columns(rows)
        self.squares += rows[:, size:].to(torch.float64, copy=True).square_().sum(0)
        if heavy is None:
            rows = rows.double()
        elif len(heavy):
            products = rows.index_select(1, heavy).double().T @ rows.double()
            products[:, heavy] /= 2  # where the two bands cross
            self._total.index_add_(0, heavy[heavy < size], products[heavy < size])
            self._total.index_add_(1, heavy, products[:, :size].T)
            rows.index_fill_(1, heavy, 0)
        add_lower_gram(self._total[:, :size], rows[:, :size])
        self._total[:, size:] += rows[:, :size].T @ rows[:, size:]
