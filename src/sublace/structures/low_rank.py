"""The leading r eigenpairs of the curvature, and the prior elsewhere: r k memory, and r k a row."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from sublace.jacobians.factored import SLAB
from sublace.jacobians.jacobian import Jacobian
from sublace.priors import Prior
from sublace.structures.base import Structure, derived, log_sum
from sublace.structures.woodbury import Woodbury
from sublace.subsets import Subset


@dataclass(frozen=True, eq=False)
class LowRank(Structure):
    """P = S^-1 (I + W W^T) S^-1, where S holds the prior's deviations."""

    name = "low_rank"
    reads_dense_rows = True

    eigenvalues: Tensor
    """(direction,), descending."""
    eigenvectors: Tensor
    """(direction, coordinate)"""

    def with_prior(self, prior: Prior, scale: float = 1.0) -> Self:
        return replace(self, prior=prior, eigenvalues=self.eigenvalues * scale)

    def colour(self, noise: Tensor) -> Tensor:
        return self._shrink(noise) * self._deviations

    def whiten(self, jacobian: Jacobian, entries: int) -> Iterator[Tensor]:
        yield self._shrink(jacobian.dense() * self._deviations)

    def times(self, vectors: Tensor) -> Tensor:
        return self.curvature_times(vectors) + vectors * self.prior.diagonal(vectors)

    def curvature_times(self, vectors: Tensor) -> Tensor:
        basis = self.eigenvectors.to(vectors.dtype)
        return (vectors @ basis.T * self.eigenvalues) @ basis

    def log_det(self) -> float:
        return self._woodbury.log_det - 2 * log_sum(self._deviations)

    def variances(self) -> Tensor:
        scaled = self.eigenvectors * self.eigenvalues.sqrt()[:, None]
        explained = (self._woodbury.inverse @ scaled).mul_(scaled).sum(0)
        return self._deviations**2 * (1 - self._deviations**2 * explained).clamp(min=0)

    def spectrum(self) -> Tensor:
        return self.eigenvalues

    def principal_axes(self, count: int, widest: bool) -> Iterator[Tensor]:
        if widest or count > len(self.eigenvalues) or len(set(self.prior.precisions)) > 1:
            return super().principal_axes(count, widest)
        deviations = (self.eigenvalues[:count] + self.prior.precisions[0]).rsqrt()
        return iter([self.eigenvectors[:count] * deviations[:, None]])

    def tensors(self) -> dict[str, Tensor]:
        return {"eigenvalues": self.eigenvalues, "eigenvectors": self.eigenvectors}

    @classmethod
    def restore(
        cls, subset: Subset, prior: Prior, tensors: Mapping[str, Tensor], settings: Any
    ) -> Self:
        return cls(subset, prior, tensors["eigenvalues"], tensors["eigenvectors"])

    def notes(self) -> list[str]:
        if len(self.eigenvalues) == len(self.subset):
            return []
        return [
            f"The rank is {len(self.eigenvalues)}. Curvature below {self.eigenvalues[-1]:.3g} is "
            "dropped, which overstates the variance unless the prior's precision is above that."
        ]

    def _shrink(self, rows: Tensor) -> Tensor:
        """(I + W W^T)^(-1/2) times each row."""
        roots = self.eigenvalues.sqrt()
        inner = ((rows * self._deviations) @ self.eigenvectors.T * roots) @ self._woodbury.root
        return rows - (inner * roots) @ self.eigenvectors * self._deviations

    @derived
    def _deviations(self) -> Tensor:
        return self.prior.diagonal(self.eigenvalues).rsqrt_()

    @derived
    def _woodbury(self) -> Woodbury:
        roots, step = self.eigenvalues.double().sqrt()[:, None], SLAB // len(self.eigenvalues) + 1
        pieces = zip(self.eigenvectors.split(step, 1), self._deviations.split(step), strict=True)
        factors = (roots * vectors * deviations for vectors, deviations in pieces)
        grams = (factor @ factor.T for factor in factors)
        return Woodbury.of(sum(grams, next(grams)), self.eigenvalues.dtype)
