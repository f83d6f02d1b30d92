"""The diagonal structure, which needs one number a weight and keeps no correlations."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from sublace.curvature.passes import DataPasses
from sublace.curvature.sums import DiagonalSum
from sublace.jacobians.blocks import block_around, block_head_variances
from sublace.jacobians.head import Head
from sublace.jacobians.jacobian import Jacobian
from sublace.jacobians.products import weighted_gram
from sublace.priors import Prior
from sublace.structures.base import HeadVariances, Structure, lazy_property, scale_tensor, sum_logs
from sublace.structures.drift import drift_values


@dataclass(frozen=True, eq=False)
class Diagonal(Structure):
    """A Gaussian whose precision is the curvature's diagonal plus the prior's precision."""

    name = "diag"
    reads_dense_rows = False
    takes_prior_per_weight = True

    curvature: Tensor
    """The (coordinate,) diagonal of the curvature, in the dtype of the Jacobians."""

    @classmethod
    def fit(cls, passes: DataPasses, prior: Prior) -> Self:
        passes.run(total := DiagonalSum(passes))
        return cls(passes.subset, prior, total.values.to(passes.problem.network.dtype))

    def update(self, passes: DataPasses) -> Self:
        passes.run(total := DiagonalSum(passes))
        return replace(self, curvature=total.values.add_(self.curvature).to(self.curvature.dtype))

    def with_prior(self, prior: Prior, scale: float = 1.0) -> Self:
        return replace(self, prior=prior, curvature=scale_tensor(self.curvature, scale))

    def drifted(self, variance: float) -> Self:
        curvature = drift_values(self.curvature, self.prior.diagonal(self.curvature), variance)
        return replace(self, prior=self.prior.drifted(variance), curvature=curvature)

    def whiten_jacobian(self, jacobian: Jacobian, entries: int) -> Iterator[Tensor]:
        for span, slab in jacobian.slabs(entries):
            yield slab * self._variances[span].sqrt()

    def covariance(self, jacobian: Jacobian) -> Tensor:
        grams = (weighted_gram(columns, self._variances[span]) for span, columns in jacobian)
        return sum(grams, jacobian.zero_covariance())

    def head_variances(self, head: Head) -> HeadVariances:
        block = block_around(head.weight, head.bias, head.term, head.term.rows.stop)
        variances = block.matrix(self.subset.split(self._variances))
        return block_head_variances(block, head.term, variances)

    def apply_covariance_root(self, noise: Tensor) -> Tensor:
        return noise * self._variances.sqrt()

    def precision_matvec(self, vectors: Tensor) -> Tensor:
        return vectors * (self.prior.diagonal(vectors) + self.curvature)

    def log_det(self) -> float:
        return -sum_logs(self._variances)

    def variances(self) -> Tensor:
        return self._variances

    def spectrum(self) -> Tensor:
        return self.curvature

    def principal_axes(self, count: int, widest: bool) -> Iterator[Tensor]:
        return self._pick_root_columns(self._variances, count, widest)

    @lazy_property
    def _variances(self) -> Tensor:
        """The (coordinate,) reciprocals of the precision's diagonal."""
        return self.prior.diagonal(self.curvature).add_(self.curvature).reciprocal_()
