"""The low-rank structure, which keeps the curvature's leading eigenpairs and the prior elsewhere.

For r eigenpairs over k weights it keeps r k numbers, and a Jacobian's row costs as many products.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sublace.base import memory
from sublace.base.memory import SLAB
from sublace.curvature.dense import dense_curvature
from sublace.curvature.hessian import clamp_negative
from sublace.curvature.operator import CurvatureOperator
from sublace.curvature.passes import DataPasses
from sublace.jacobians.jacobian import Jacobian
from sublace.priors import Prior
from sublace.structures.base import Structure, lazy_property, sum_logs
from sublace.structures.drift import drift_rows
from sublace.structures.solvers import find_leading_eigenpairs
from sublace.structures.woodbury import Woodbury

_RANK = 100
_OVERSAMPLING = 10
_DENSE_UP_TO = 1024
# Three blocks of vectors and their images, and the copies that a restart makes.
_COPIES = 12


@dataclass(frozen=True, eq=False)
class LowRank(Structure):
    """A Gaussian whose precision is a low-rank curvature plus the prior's precision.

    It writes the precision as S^-1 (I + W W^T) S^-1. The diagonal S holds the prior's standard
    deviations, and W is S times the eigenvectors, each scaled by the root of its eigenvalue.
    """

    name = "low_rank"
    reads_dense_rows = takes_rank = takes_hessian = takes_prior_per_weight = True

    eigenvalues: Tensor
    """The curvature's (direction,) leading eigenvalues, in descending order."""
    eigenvectors: Tensor
    """Their (direction, coordinate) eigenvectors."""

    @classmethod
    def fit(cls, passes: DataPasses, prior: Prior, earlier: Self | None = None) -> Self:
        """Find the leading eigenpairs of the curvature, plus that of an `earlier` fit if given."""
        network, size = passes.problem.network, len(passes.subset)
        vector_bytes = _COPIES * size * network.dtype.itemsize
        affordable = max(2, min(_RANK, passes.problem.budget // vector_bytes))
        rank = min(len(earlier.eigenvalues) if earlier else passes.rank or affordable, size)
        width = rank + min(rank, _OVERSAMPLING)
        fits = memory.free_bytes(network.device) // vector_bytes - _OVERSAMPLING
        what = f'structure="low_rank" with rank={rank} over {size:,} weights'
        remedy = f'A rank of about {max(fits, 0)} would fit. structure="kfac" needs far less.'
        memory.require(width * vector_bytes, network.device, what, remedy)
        if size <= max(_DENSE_UP_TO, 3 * width):  # no larger than the iteration's own vectors
            curvature = dense_curvature(passes)
            if earlier:
                curvature += earlier.curvature_matvec(passes.zeros(size, size).fill_diagonal_(1))
            values, columns = torch.linalg.eigh(curvature)
            values, vectors = values.flip(0), columns.T.flip(0)
        else:
            operator = CurvatureOperator(passes)

            def multiply(vectors: Tensor) -> Tensor:
                return operator(vectors) + (earlier.curvature_matvec(vectors) if earlier else 0)

            values, vectors = find_leading_eigenpairs(passes, multiply, rank, width)
        values = clamp_negative(passes, values[:rank])
        vectors = vectors[:rank].to(network.dtype, memory_format=torch.contiguous_format, copy=True)
        return cls(passes.subset, prior, values.to(network.dtype), vectors)

    def update(self, passes: DataPasses) -> Structure:
        return self.fit(passes, self.prior, self)

    def with_prior(self, prior: Prior, scale: float = 1.0) -> Self:
        return replace(self, prior=prior, eigenvalues=self.eigenvalues * scale)

    def drifted(self, variance: float) -> Self:
        rows = self.eigenvectors.double() * self.eigenvalues.double().sqrt()[:, None]
        rows = drift_rows(rows, self.prior.diagonal(rows), variance)
        _, roots, vectors = (t.to(self.like) for t in torch.linalg.svd(rows, full_matrices=False))
        prior = self.prior.drifted(variance)
        return replace(self, prior=prior, eigenvalues=roots**2, eigenvectors=vectors.contiguous())

    def apply_covariance_root(self, noise: Tensor) -> Tensor:
        return self._shrink(noise) * self._deviations

    def whiten_jacobian(self, jacobian: Jacobian, entries: int) -> Iterator[Tensor]:
        yield self._shrink(jacobian.dense() * self._deviations)

    def precision_matvec(self, vectors: Tensor) -> Tensor:
        return self.curvature_matvec(vectors) + vectors * self.prior.diagonal(vectors)

    def curvature_matvec(self, vectors: Tensor) -> Tensor:
        """Multiply each row of (vector, coordinate) `vectors` by the curvature alone."""
        basis = self.eigenvectors.to(vectors.dtype)
        return (vectors @ basis.T * self.eigenvalues.to(vectors.dtype)) @ basis

    def log_det(self) -> float:
        return self._woodbury.log_det - 2 * sum_logs(self._deviations)

    def variances(self) -> Tensor:
        scaled = self.eigenvectors * self.eigenvalues.sqrt()[:, None]
        explained = (self._woodbury.inverse @ scaled).mul_(scaled).sum(0)
        return self._deviations**2 * (1 - self._deviations**2 * explained).clamp(min=0)

    def spectrum(self) -> Tensor:
        return self.eigenvalues

    def principal_axes(self, count: int, widest: bool) -> Iterator[Tensor]:
        if widest or count > len(self.eigenvalues) or not self.prior.uniform:
            return super().principal_axes(count, widest)
        deviations = (self.eigenvalues[:count] + self.prior.precisions[0]).rsqrt()
        return iter([self.eigenvectors[:count] * deviations[:, None]])

    def notes(self) -> list[str]:
        if len(self.eigenvalues) == len(self.subset):
            return []
        return [
            f"The rank is {len(self.eigenvalues)}. Curvature below {self.eigenvalues[-1]:.3g} is "
            "dropped, which overstates the variance unless the prior's precision is above that."
        ]

    def _shrink(self, rows: Tensor) -> Tensor:
        """Multiply each (..., coordinate) row by (I + W W^T)^(-1/2), for the W of the class."""
        roots = self.eigenvalues.sqrt()
        inner = ((rows * self._deviations) @ self.eigenvectors.T * roots) @ self._woodbury.root
        return rows - (inner * roots) @ self.eigenvectors * self._deviations

    @lazy_property
    def _deviations(self) -> Tensor:
        """The prior's (coordinate,) standard deviations."""
        return self.prior.diagonal(self.eigenvalues).rsqrt_()

    @lazy_property
    def _woodbury(self) -> Woodbury:
        """The small matrices from which the inverse of I + W W^T and its root follow."""
        if self.eigenvalues.dtype == torch.float64 and self.prior.uniform:
            grown = 1 + self.eigenvalues / self.prior.precisions[0]  # W's columns are orthogonal
            root, inverse = 1 / (grown + grown.sqrt()), 1 / grown
            return Woodbury(root.diag(), inverse.diag(), sum_logs(grown))
        roots, step = self.eigenvalues.double().sqrt()[:, None], SLAB // len(self.eigenvalues) + 1
        slabs = zip(self.eigenvectors.split(step, 1), self._deviations.split(step), strict=True)
        factors = (roots * vectors * deviations for vectors, deviations in slabs)
        grams = (factor @ factor.T for factor in factors)
        return Woodbury.of(sum(grams, next(grams)), self.eigenvalues.dtype)
