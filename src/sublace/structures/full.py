"""The full structure, which holds the precision as a dense matrix.

For k weights it keeps k^2 numbers, and costs k^3 / 3 to factorise and k^2 for a Jacobian's row.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from sublace.base import memory
from sublace.base.errors import SublaceError
from sublace.curvature.dense import dense_curvature
from sublace.curvature.passes import DataPasses
from sublace.jacobians.jacobian import Jacobian
from sublace.priors import Prior
from sublace.structures.base import Structure, lazy_property, scale_tensor
from sublace.structures.complexity import Complexity, limit_to_accurate, spectral_complexity

# A solve loses the square root of the condition number, so this leaves float32 four digits.
_FLOAT32_CONDITION = 1e6


@dataclass(frozen=True, eq=False)
class Full(Structure):
    """A Gaussian with a dense precision, which it solves with through a Cholesky factor L."""

    name = "full"
    reads_dense_rows = takes_hessian = takes_prior_per_weight = exact = correlated = True

    curvature: Tensor
    """The (coordinate, coordinate) curvature, in float64."""

    @classmethod
    def fit(cls, passes: DataPasses, prior: Prior) -> Self:
        size, device = len(passes.subset), passes.problem.network.device
        per_entry = 4 * 8  # the sum, the precision and its factor, and a spare
        fits = math.isqrt(memory.free_bytes(device) // per_entry)
        remedy = (
            f'About {fits:,} weights would fit: choose fewer, or use structure="kfac" or "diag".'
        )
        what = f'structure="full" over {size:,} weights'
        memory.require(per_entry * size**2, device, what, remedy)
        return cls(passes.subset, prior, dense_curvature(passes))

    def update(self, passes: DataPasses) -> Self:
        return replace(self, curvature=self.fit(passes, self.prior).curvature.add_(self.curvature))

    def with_prior(self, prior: Prior, scale: float = 1.0) -> Self:
        return replace(self, prior=prior, curvature=scale_tensor(self.curvature, scale))

    def drifted(self, variance: float) -> Self:
        spread = 1 + variance * self.prior.diagonal(self.curvature)
        factor, _ = cholesky_with_jitter(variance * self.curvature, spread)
        drifted = torch.cholesky_solve(self.curvature, factor) / spread
        prior = self.prior.drifted(variance)
        return replace(self, prior=prior, curvature=(drifted + drifted.T) / 2)

    def whiten_jacobian(self, jacobian: Jacobian, entries: int) -> Iterator[Tensor]:
        rows = jacobian.dense()
        factor = self._solving_factor if rows.dtype == torch.float32 else self._factor
        flat = rows.flatten(0, 1).to(factor.dtype)
        yield solve_triangular(factor, flat.T, upper=False).T.reshape(rows.shape)

    def apply_covariance_root(self, noise: Tensor) -> Tensor:
        # Each row is L^-T z, whose covariance is (L L^T)^-1.
        draws: Tensor = solve_triangular(self._factor, noise.double(), upper=False, left=False)
        return draws

    def precision_matvec(self, vectors: Tensor) -> Tensor:
        precise = vectors.double()
        diagonal = self.curvature.diagonal() * self._factorisation[1] + self.prior.diagonal(precise)
        return (precise @ self.curvature + precise * diagonal).to(vectors.dtype)

    def log_det(self) -> float:
        return 2 * float(self._factor.diagonal().log().sum())

    def variances(self) -> Tensor:
        return torch.cholesky_inverse(self._factor).diagonal()

    def complexity(self) -> Complexity:
        spectrum = torch.linalg.eigvalsh(self.curvature).clamp(min=0)
        return limit_to_accurate(spectral_complexity(spectrum), spectrum)

    def dense(self) -> Tensor:
        prior = self.prior.diagonal(self.curvature)
        return _build_precision(self.curvature, prior, self._factorisation[1])

    def notes(self) -> list[str]:
        return describe_jitter(self._factorisation[1])

    @property
    def _factor(self) -> Tensor:
        """The precision's lower Cholesky factor, in float64."""
        return self._factorisation[0]

    @lazy_property
    def _solving_factor(self) -> Tensor:
        """The factor for float32 Jacobians, in float32 unless it is too ill-conditioned."""
        condition = float(self.curvature.trace()) / min(self.prior.precisions)
        return self._factor.float() if condition < _FLOAT32_CONDITION else self._factor

    @lazy_property
    def _factorisation(self) -> tuple[Tensor, float]:
        """The precision's Cholesky factor, and the jitter that it needed."""
        return cholesky_with_jitter(self.curvature, self.prior.diagonal(self.curvature))


def cholesky_with_jitter(curvature: Tensor, prior: Tensor) -> tuple[Tensor, float]:
    """Return the lower Cholesky factor of curvature + diag(prior), and the jitter that it needed.

    The jitter is the share by which the curvature's diagonal was raised for the factorisation to
    succeed. It is usually zero, and an error is raised if 1e-6 is not enough.
    """
    for jitter in (0.0, 1e-14, 1e-12, 1e-10, 1e-8, 1e-6):
        factor, failed = torch.linalg.cholesky_ex(_build_precision(curvature, prior, jitter))
        if not failed:
            return factor, jitter
    raise SublaceError("The precision is not positive definite. Raise prior_precision.")


def describe_jitter(jitter: float) -> list[str]:
    """Return a list with one note for the user if any jitter was added, or else an empty list."""
    note = (
        f"The prior is too weak to outweigh rounding, so a jitter of {jitter:.0e} times the "
        "diagonal was added to the precision."
    )
    return [note] if jitter else []


def _build_precision(curvature: Tensor, prior: Tensor, jitter: float) -> Tensor:
    """Return curvature + diag(prior), with the curvature's diagonal multiplied by 1 + jitter."""
    precision = curvature.clone()
    precision.diagonal().mul_(1 + jitter).add_(prior)
    return precision
