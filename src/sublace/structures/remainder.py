"""A dense core of coordinates, and a remainder of all others that is diagonal given the core.

With P the precision, S the core and R the remainder:

    L L^T = P_SS      B = L^-1 P_SR      s = diag(P_RR) - column sums of B * B
    precision = [L^T B]^T [L^T B] + diag(0, s)

B is kept for m coupled coordinates of the remainder, and is zero for the others. With a core of k
it takes k (k + m) numbers, and as many products for each row of a Jacobian, besides the diagonal.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from sublace.base import memory
from sublace.curvature.passes import DataPasses
from sublace.curvature.sums import DiagonalSum
from sublace.jacobians.jacobian import Jacobian
from sublace.jacobians.products import weighted_gram
from sublace.priors import Prior
from sublace.structures.base import Structure, lazy_property, sum_logs
from sublace.structures.complexity import Complexity, limit_to_accurate, spectral_complexity
from sublace.structures.core_rows import CoreRows
from sublace.structures.drift import drift_rows, drift_values
from sublace.structures.full import cholesky_with_jitter, describe_jitter
from sublace.structures.widening import widen_rows
from sublace.subsets import Eigenbasis, Subset

# Conditioning on the core cancels the square root of this, which leaves float32 four digits.
_FLOAT32_CANCELLATION = 1e5
# The rows, a scaled copy, the coupling and a temporary, in float64.
BYTES_PER_ENTRY = 32
# Variances are rough if the data determine this many directions outside the core for each in it.
_MOST_LEFT_OUT = 2


@dataclass(frozen=True, eq=False)
class _Conditioned:
    """The factorised precision of the core and of the coordinates that are coupled to it."""

    factor: Tensor
    """The (core, core) lower Cholesky factor L of the core's precision."""
    coupling: Tensor
    """The (core, coupled) matrix B, which is L^-1 times the precision between the two."""
    schur: Tensor
    """The (coupled,) diagonal s of the Schur complement of the core's precision."""
    jitter: float
    """The share by which the core's diagonal was raised so that it could be factorised."""


@dataclass(frozen=True, eq=False)
class Remainder(Structure):
    """A Gaussian with a full precision over a core, and a diagonal one elsewhere given the core.

    The coupled coordinates are those outside the core that keep their curvature with it. They and
    the core are together called active, and all others outer.
    """

    name = "remainder"
    reads_dense_rows = selectable = False
    takes_prior_per_weight = correlated = True

    diagonal: Tensor
    """The (coordinate,) diagonal of the curvature, in the dtype of the Jacobians."""
    core: Tensor
    """The ascending numbers of the core's coordinates."""
    coupled: Tensor
    """The ascending numbers of the coupled coordinates."""
    rows: Tensor
    """The core's rows of the curvature, as (core, core and then coupled), in float64."""
    coupled_diagonal: Tensor
    """The curvature's (coupled,) diagonal, in float64, since most of it may cancel."""
    scale: float = 1.0
    """A factor on all of the curvature, kept apart so that tuning it copies nothing."""
    limits: Sequence[int] | None = None
    """The numbers of core and of active coordinates that an update raises them to, if any."""

    @classmethod
    def fit(
        cls,
        passes: DataPasses,
        prior: Prior,
        core: Tensor | None = None,
        coupled: Tensor | None = None,
    ) -> Self:
        """Fit in one pass, given the ascending numbers of the core and coupled coordinates."""
        if core is None or coupled is None:
            core = coupled = passes.zeros(0, dtype=torch.long)
        needed = BYTES_PER_ENTRY * len(core) * (len(core) + len(coupled))
        what = f"A core of {len(core):,} coordinates"
        memory.require(needed, core.device, what, "Choose a smaller size.")
        diagonal, rows = DiagonalSum(passes), CoreRows(passes, core, coupled)
        passes.run(diagonal, rows, extra=4 * (len(core) + len(coupled)))
        values = diagonal.values.to(passes.problem.network.dtype)
        return cls(passes.subset, prior, values, core, coupled, rows.result(), rows.squares)

    def update(self, passes: DataPasses) -> Self:
        """Add more data in the same basis, around the same core unless that has room to grow."""
        old = self._widen(*self.limits) if self.limits else self
        new = self.fit(passes, self.prior, old.core, old.coupled)
        for name in ("diagonal", "rows", "coupled_diagonal"):
            getattr(new, name).add_(getattr(old, name), alpha=self.scale)
        return new

    def _widen(self, size: int, active: int) -> Self:
        """Return the structure with `size` coordinates in the core, and `active` ones in all.

        The coupled ones move up first, and within each kind those of the most curvature.
        """
        ratios, count = self.diagonal / self.prior.diagonal(self.diagonal), len(self.core)
        order = ratios[self.coupled].argsort(descending=True, stable=True)
        outer = ratios.index_fill_(0, self.active, -1).topk(active - len(self.active)).indices
        listed = torch.cat([self.core, self.coupled[order], outer])
        known = self.rows.diagonal(), self.coupled_diagonal[order], self.diagonal[outer].double()
        rows = torch.cat([self.rows[:, :count], self.rows[:, count + order]], dim=1)
        diagonal = torch.cat(known)
        rows = widen_rows(rows, diagonal, self.prior.at(self.core) / self.scale, size)
        own, rest = listed[:size].argsort(), size + listed[size:].argsort()
        rows = rows[own][:, torch.cat([own, rest])]
        return replace(
            self, core=listed[own], coupled=listed[rest], rows=rows, coupled_diagonal=diagonal[rest]
        )

    @property
    def core_subset(self) -> Subset:
        return self.subset.take(self.core, "the core")

    @property
    def in_eigenbasis(self) -> bool:
        return isinstance(self.subset, Eigenbasis)

    def with_prior(self, prior: Prior, scale: float = 1.0) -> Self:
        return replace(self, prior=prior, scale=self.scale * scale)

    def drifted(self, variance: float) -> Self:
        """Drift the root [L^T B] and the diagonals, which leaves a precision of the same form."""
        solver, size, prior = self._conditioned, len(self.core), self.prior.drifted(variance)
        root = torch.cat([solver.factor.T, solver.coupling], dim=1)
        root = drift_rows(root, torch.cat([root.new_zeros(size), solver.schur]), variance)
        rows = root[:, :size].T @ root
        rows.diagonal().sub_(prior.at(self.core))
        rest_prior = self.prior.at(self.coupled)
        unexplained = drift_values(solver.schur - rest_prior, rest_prior, variance)
        coupled = root[:, size:].square().sum(0) + unexplained
        outer = drift_values(self.scale * self.diagonal, self.prior.diagonal(self.like), variance)
        outer[self._listed] = torch.cat([rows.diagonal(), coupled]).clamp(min=0).to(outer)
        parts: Any = {"diagonal": outer, "rows": rows, "coupled_diagonal": coupled}
        return replace(self, prior=prior, scale=1.0, **parts)

    def without_core(self) -> Self:
        """Return the diagonal alone, which in the Kronecker eigenbasis is EKFAC."""
        empty = {name: getattr(self, name)[:0] for name in ("core", "coupled", "coupled_diagonal")}
        return replace(self, rows=self.rows[:0, :0], **empty)

    def whiten_jacobian(self, jacobian: Jacobian, entries: int) -> Iterator[Tensor]:
        dense = self._whiten_active(jacobian.at(self.active))[..., self._order]
        variances = self._outer_variances()
        for span, slab in jacobian.slabs(entries):
            ends = self.active.new_tensor([span.start, span.stop])
            first, last = torch.searchsorted(self.active, ends)
            places = self.active[first:last] - span.start
            yield (slab * variances[span].sqrt()).index_copy(-1, places, dense[..., first:last])

    def covariance(self, jacobian: Jacobian) -> Tensor:
        return self.covariances(jacobian, [self])[0]

    def covariances(self, jacobian: Jacobian, family: Sequence[Self]) -> Tensor:
        entries, covariances = jacobian.at(self.active), []
        for member in family:
            dense = member._whiten_active(entries) if len(member.active) else jacobian.empty
            outer = () if len(member.active) == len(self.subset) else jacobian
            variances = member._outer_variances()
            grams = (weighted_gram(columns, variances[span]) for span, columns in outer)
            covariances.append(sum(grams, dense.transpose(0, 1) @ dense.permute(1, 2, 0)))
        return torch.stack(covariances)

    @property
    def row_cost(self) -> int:
        return 8 * len(self.active)

    def _whiten_active(self, entries: Tensor) -> Tensor:
        """Multiply a Jacobian's active columns by the root of their covariance.

        `entries` is (..., active coordinate) in ascending order. The result has the same shape,
        with the core's columns first and then the coupled ones.
        """
        solver = self._quick if entries.dtype == torch.float32 else self._conditioned
        flat = entries.flatten(0, -2).to(solver.factor.dtype)
        own, rest = flat.index_select(1, self._places).tensor_split([len(self.core)], dim=1)
        own = solve_triangular(solver.factor.T, own, upper=True, left=False)
        rest = torch.addmm(rest, own, solver.coupling, alpha=-1) * solver.schur.rsqrt()
        return torch.cat([own, rest], dim=1).view(entries.shape).to(entries.dtype)

    def apply_covariance_root(self, noise: Tensor) -> Tensor:
        solver = self._conditioned
        rest = noise[:, self.coupled].double() * solver.schur.rsqrt()
        own = noise[:, self.core].double() - rest @ solver.coupling.T
        own = solve_triangular(solver.factor, own, upper=False, left=False)
        draws = noise * self._outer_variances().sqrt_()
        return draws.index_copy_(1, self._listed, torch.cat([own, rest], dim=1).to(draws.dtype))

    def precision_matvec(self, vectors: Tensor) -> Tensor:
        solver = self._conditioned
        own, rest = vectors[:, self.core].double(), vectors[:, self.coupled].double()
        inner = own @ solver.factor + rest @ solver.coupling.T
        on_core, on_coupled = inner @ solver.factor.T, inner @ solver.coupling + rest * solver.schur
        dense = torch.cat([on_core, on_coupled], dim=1)
        outer = vectors * self.prior.diagonal(vectors).add_(self.diagonal, alpha=self.scale)
        return outer.index_copy(1, self._listed, dense.to(vectors.dtype))

    def log_det(self) -> float:
        solver = self._conditioned
        outer = self._outer_variances().index_fill_(0, self.active, 1)
        return 2 * sum_logs(solver.factor.diagonal()) + sum_logs(solver.schur) - sum_logs(outer)

    def variances(self) -> Tensor:
        solver = self._conditioned
        moved = solve_triangular(solver.factor.T, solver.coupling, upper=True)
        own = torch.cholesky_inverse(solver.factor).diagonal() + moved.square() @ (1 / solver.schur)
        dense = torch.cat([own, 1 / solver.schur]).to(self.diagonal.dtype)
        return self._outer_variances().index_copy_(0, self._listed, dense)

    def complexity(self) -> Complexity:
        """Return the curvature's term in the evidence, from one eigendecomposition of the core.

        In its own eigenbasis the core is diagonal too, and conditioning on it is a weighted sum.
        """
        outer = spectral_complexity(self.diagonal.index_fill(0, self.active, 0))
        own, cross = self.rows.tensor_split([len(self.core)], dim=1)
        if len(self.coupled):
            values, vectors = torch.linalg.eigh(own)
            squares = (vectors.T @ cross).square_()
        else:
            values, squares = torch.linalg.eigvalsh(own), cross
        values = values.clamp(min=0)

        def complexity(t: float) -> tuple[float, float]:
            t *= self.scale
            log_det, determined = outer(t)
            variances = (1 + t * values).reciprocal_()
            explained, moved = t**2 * (torch.stack([variances, variances.square()]) @ squares)
            schur = 1 + (t * self.coupled_diagonal - explained).clamp(min=0)
            log_det += float(schur.log().sum() - variances.log().sum())
            determined += float((1 - variances).sum() + (1 - (1 + moved) / schur).sum())
            return log_det, determined

        return limit_to_accurate(complexity, self.scale * values)

    def settings(self) -> Any:
        return {"scale": self.scale} | ({"limits": list(self.limits)} if self.limits else {})

    def describe(self) -> str:
        return (
            f"a full core of {len(self.core):,}, and a diagonal remainder of which "
            f"{len(self.coupled):,} are coupled to it"
        )

    def blocks(self) -> dict[str, str]:
        counts = {part.name: len(own) for part, own in self.subset.among_parts(self.core)}
        return {name: f"{counts.get(name, 0):,} in the core" for name in self.subset.spans}

    def notes(self) -> list[str]:
        return describe_jitter(self._conditioned.jitter) + self._describe_error()

    def warn_if_capped(self) -> None:
        """Warn if the variances are rough, and not all of the remainder could be coupled."""
        if len(self.active) < len(self.subset):
            for message in self._describe_error():
                warnings.warn(message, stacklevel=1)

    def _describe_error(self) -> list[str]:
        """Return a note if the data determine far more directions outside the core than in it.

        A coordinate counts for the share of its precision that is not the prior's (MacKay 1992a).
        """
        outer = (self.diagonal * self._outer_variances()).sum() * self.scale
        coupled = (1 - self.prior.at(self.coupled) / self._conditioned.schur).sum()
        left_out = float(outer + coupled)
        if not len(self.core) or left_out <= _MOST_LEFT_OUT * len(self.core):
            return []
        return [
            f"The data determine about {left_out:,.0f} directions outside the core of "
            f"{len(self.core):,}, so variances may be off by a quarter or more. Raise size."
        ]

    @lazy_property
    def active(self) -> Tensor:
        """The numbers of the core's and the coupled coordinates together, in ascending order."""
        return self._listed[self._order]

    @lazy_property
    def _listed(self) -> Tensor:
        """The numbers of the core's coordinates, followed by those of the coupled ones."""
        return torch.cat([self.core, self.coupled])

    @lazy_property
    def _order(self) -> Tensor:
        """The permutation that sorts `_listed` into `active`."""
        return self._listed.argsort()

    @lazy_property
    def _places(self) -> Tensor:
        """The position in `active` of each coordinate of `_listed`."""
        return self._order.argsort()

    def _outer_variances(self) -> Tensor:
        """Return the (coordinate,) variances of the outer coordinates, with zero for active ones.

        They are cheap to compute, and too large to cache.
        """
        precisions = self.prior.diagonal(self.diagonal).add_(self.diagonal, alpha=self.scale)
        return precisions.reciprocal_().index_fill_(0, self.active, 0)

    @lazy_property
    def _conditioned(self) -> _Conditioned:
        """The factorised precision of the active coordinates, in float64."""
        sizes = [len(self.core), len(self.coupled)]
        own_prior, rest_prior = self.prior.at(self._listed).split(sizes)
        own, cross = (self.rows * self.scale).split(sizes, dim=1)
        factor, jitter = cholesky_with_jitter(own, own_prior)
        coupling = solve_triangular(factor, cross, upper=False)
        unexplained = self.coupled_diagonal * self.scale - coupling.square().sum(0)
        return _Conditioned(factor, coupling, unexplained.clamp(min=0) + rest_prior, jitter)

    @lazy_property
    def _quick(self) -> _Conditioned:
        """The factorisation for float32 Jacobians, in float32 unless too much would cancel."""
        solver = self._conditioned
        before = torch.cat([self.rows.diagonal(), self.coupled_diagonal]) * self.scale
        after = torch.cat([solver.factor.diagonal().square(), solver.schur])
        if (before > _FLOAT32_CANCELLATION * after).any():
            return solver
        parts = solver.factor.float(), solver.coupling.float(), solver.schur.float()
        return _Conditioned(*parts, solver.jitter)
