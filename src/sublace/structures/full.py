"""A dense precision: k^2 memory, k^3 / 3 to factorise, and k^2 for each row of a Jacobian."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from sublace.errors import SublaceError
from sublace.jacobians.jacobian import Jacobian
from sublace.priors import Prior
from sublace.structures.base import Structure, derived, scaled
from sublace.subsets import Subset

# A solve loses the square root of the condition number, so this leaves float32 four digits.
_FLOAT32_CONDITION = 1e6


@dataclass(frozen=True, eq=False)
class Full(Structure):
    name = "full"
    reads_dense_rows = True

    curvature: Tensor
    """(coordinate, coordinate), in float64."""

    def with_prior(self, prior: Prior, scale: float = 1.0) -> Self:
        return replace(self, prior=prior, curvature=scaled(self.curvature, scale))

    def whiten(self, jacobian: Jacobian, entries: int) -> Iterator[Tensor]:
        rows = jacobian.dense()
        factor = self._solving_factor if rows.dtype == torch.float32 else self._factor
        flat = rows.flatten(0, 1).to(factor.dtype)
        yield torch.linalg.solve_triangular(factor, flat.T, upper=False).T.reshape(rows.shape)

    def colour(self, noise: Tensor) -> Tensor:
        # Each row is L^-T z, whose covariance is (L L^T)^-1.
        draws: Tensor = torch.linalg.solve_triangular(
            self._factor, noise.double(), upper=False, left=False
        )
        return draws

    def times(self, vectors: Tensor) -> Tensor:
        precise = vectors.double()
        diagonal = self.curvature.diagonal() * self._factorisation[1] + self.prior.diagonal(precise)
        return (precise @ self.curvature + precise * diagonal).to(vectors.dtype)

    def log_det(self) -> float:
        return 2 * float(self._factor.diagonal().log().sum())

    def variances(self) -> Tensor:
        return torch.cholesky_inverse(self._factor).diagonal()

    def spectrum(self) -> Tensor:
        values: Tensor = torch.linalg.eigvalsh(self.curvature)
        return values.clamp(min=0)

    def dense(self) -> Tensor:
        prior = self.prior.diagonal(self.curvature)
        return _precision(self.curvature, prior, self._factorisation[1])

    def tensors(self) -> dict[str, Tensor]:
        return {"curvature": self.curvature}

    @classmethod
    def restore(
        cls, subset: Subset, prior: Prior, tensors: Mapping[str, Tensor], settings: Any
    ) -> Self:
        return cls(subset, prior, tensors["curvature"])

    def notes(self) -> list[str]:
        return jitter_notes(self._factorisation[1])

    @property
    def _factor(self) -> Tensor:
        return self._factorisation[0]

    @derived
    def _solving_factor(self) -> Tensor:
        condition = float(self.curvature.trace()) / min(self.prior.precisions)
        return self._factor.float() if condition < _FLOAT32_CONDITION else self._factor

    @derived
    def _factorisation(self) -> tuple[Tensor, float]:
        return factorised(self.curvature, self.prior.diagonal(self.curvature))


def factorised(curvature: Tensor, prior: Tensor) -> tuple[Tensor, float]:
    """The Cholesky factor of the precision, and the jitter that it took."""
    for jitter in (0.0, 1e-14, 1e-12, 1e-10, 1e-8, 1e-6):
        factor, failed = torch.linalg.cholesky_ex(_precision(curvature, prior, jitter))
        if not failed:
            return factor, jitter
    raise SublaceError("The precision is not positive definite. Raise prior_precision.")


def jitter_notes(jitter: float) -> list[str]:
    note = (
        f"The prior is too weak to outweigh rounding, so a jitter of {jitter:.0e} times the "
        "diagonal was added to the precision."
    )
    return [note] if jitter else []


def _precision(curvature: Tensor, prior: Tensor, jitter: float) -> Tensor:
    precision = curvature.clone()
    precision.diagonal().mul_(1 + jitter).add_(prior)
    return precision
