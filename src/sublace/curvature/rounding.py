"""Decides which products of a dense curvature may be taken in float32.

They are twice as fast, but their rounding can swamp the directions that only the prior constrains,
as with nearly collinear inputs. Its size follows from the rows' norms before a product is taken.
"""

import torch
from torch import Tensor

# The share of the prior's precision that rounding may amount to.
_ROUNDING_ALLOWED = 1e-3
# Rounding is relative to the diagonal, of which no more can cancel than its ratio to the prior.
_CANCELLATION_ALLOWED = 1e4
# With a larger share of heavy coordinates, a split product saves no time.
_HEAVY_SHARE = 0.2


class Rounding:
    """Allows float32 for as long as its errors stay far below `floor`, the prior's precision.

    In an eigenbasis, a few heavy coordinates hold most of the curvature. So past that point, a
    `split` product still takes the others in float32.
    """

    def __init__(self, floor: float | None, split: bool) -> None:
        self._floor, self._split = floor or 0, split
        self._squared_allowance = (_ROUNDING_ALLOWED * self._floor) ** 2
        self._diagonal: Tensor | float = 0.0

    def heavy_columns(self, rows: Tensor) -> Tensor | None:
        """Return the columns of (row, coordinate) `rows` whose products need float64.

        None means all of them. A call counts towards the rounding so far, so make exactly one for
        each product.
        """
        if rows.dtype == torch.float64 or not self._floor or rows.is_cuda:  # which can force TF32
            return None
        squares = rows.square().sum(0).double()
        self._diagonal = diagonal = squares + self._diagonal
        # Entry (i, j) errs by about eps sqrt(G_ii G_jj) with a random sign, and such a matrix has
        # a spectral norm of about 3 eps sqrt(max G_ii * trace G). Products add in quadrature.
        epsilon = torch.finfo(rows.dtype).eps
        squared_error = (3 * epsilon) ** 2 * float(squares.max() * squares.sum())
        if squared_error <= self._squared_allowance:
            self._squared_allowance -= squared_error
            return squares.new_zeros(0, dtype=torch.long)
        heavy = (diagonal > _CANCELLATION_ALLOWED * self._floor).nonzero()[:, 0]
        return heavy if self._split and len(heavy) <= _HEAVY_SHARE * len(diagonal) else None
