"""The exact curvature of few data, which has no higher a rank than their Jacobian has rows.

For r rows and k coordinates it keeps r k numbers, and takes about 2 r^2 k products to fit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from sublace.base.ranks import Ranks
from sublace.curvature.passes import DataPasses, RowSum, check_finite
from sublace.jacobians.jacobian import Jacobian
from sublace.priors import Prior
from sublace.structures.low_rank import LowRank
from sublace.structures.remainder import Remainder
from sublace.subsets import Subset


@dataclass(frozen=True, eq=False)
class RowSpace(LowRank):
    """A low-rank curvature in float64 that drops nothing, over a whole Kronecker eigenbasis.

    It stands in for a `Remainder` that would be larger, and becomes that when it is updated.
    """

    name = "row_space"
    selectable = takes_rank = takes_hessian = False
    # It is not marked as exact, so that the evidence may inflate its noise no more than a
    # remainder's. A network that interpolates so few rows predicts worse where it does.
    correlated = in_eigenbasis = True

    limits: Sequence[int] = (0, 0)
    """The numbers of core and of active coordinates in that remainder."""
    bits: int = 64
    """The width of the Jacobians' numbers, and so of that remainder's diagonal."""

    @classmethod
    def fit(cls, passes: DataPasses, prior: Prior, earlier: Self | None = None) -> Self:
        """Fit in one pass, through the eigenvectors of the rows' inner products."""
        passes.run(collected := _Rows())
        rows = torch.cat(collected.rows).to(passes.zeros(0))
        check_finite(products := rows @ rows.T)
        rows = torch.linalg.eigh(products).eigenvectors.flip(1).T @ rows
        lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
        values, vectors = lengths[:, 0].square(), rows.div_(lengths.clamp(min=1e-300))
        bits = torch.finfo(passes.problem.network.dtype).bits
        return cls(passes.subset, prior, values, vectors, bits=bits)

    def update(self, passes: DataPasses) -> Remainder:
        return self._to_remainder(*self.limits).update(passes)

    @property
    def core_subset(self) -> Subset:
        return self.subset.take(self._rank(self.limits[0]).sort().values, "the core")

    def without_core(self) -> Remainder:
        return self._to_remainder(0, 0)

    def settings(self) -> Any:
        return {"limits": list(self.limits), "bits": self.bits}

    def describe(self) -> str:
        return f"the exact curvature, of rank {len(self.eigenvalues):,} at most"

    def notes(self) -> list[str]:
        return []

    def _diagonal(self) -> Tensor:
        """Return the curvature's (coordinate,) diagonal."""
        return self.eigenvalues @ self.eigenvectors.square()

    def _rank(self, count: int) -> Tensor:
        """Return the numbers of the `count` coordinates of most curvature beside their prior."""
        diagonal = self._diagonal()
        return (diagonal / self.prior.diagonal(diagonal)).topk(count).indices

    def _to_remainder(self, size: int, active: int) -> Remainder:
        """Return the remainder with a core of `size`, and so many `active` coordinates in all."""
        core, coupled = (some.sort().values for some in self._rank(active).tensor_split([size]))
        vectors, diagonal = self.eigenvectors[:, torch.cat([core, coupled])], self._diagonal()
        rows = (vectors[:, :size].T * self.eigenvalues) @ vectors
        outer = diagonal if self.bits == 64 else diagonal.float()
        return Remainder(self.subset, self.prior, outer, core, coupled, rows, diagonal[coupled])


class _Rows(RowSum):
    """Collects the Jacobian's rows, in (row, coordinate) blocks."""

    reads_dense_rows = True

    def __init__(self) -> None:
        self.rows: list[Tensor] = []

    def add_rows(self, jacobian: Jacobian) -> None:
        self.rows.append(jacobian.dense().flatten(0, 1))

    def sum_over_ranks(self, ranks: Ranks) -> None:
        shards = ranks.gather([rows.cpu() for rows in self.rows], "gathering rows")
        self.rows = [rows for shard in shards for rows in shard]
