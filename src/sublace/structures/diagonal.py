"""A diagonal precision: k memory, and no correlation between weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from sublace.jacobians.head import Head
from sublace.jacobians.jacobian import Jacobian
from sublace.jacobians.products import weighted_gram
from sublace.priors import Prior
from sublace.structures.base import HeadVariances, Structure, derived, log_sum, scaled, unit_axes
from sublace.structures.block import Block
from sublace.subsets import Subset


@dataclass(frozen=True, eq=False)
class Diagonal(Structure):
    name = "diag"
    reads_dense_rows = False

    curvature: Tensor
    """(coordinate,), in the dtype of the Jacobians."""

    def with_prior(self, prior: Prior, scale: float = 1.0) -> Self:
        return replace(self, prior=prior, curvature=scaled(self.curvature, scale))

    def whiten(self, jacobian: Jacobian, entries: int) -> Iterator[Tensor]:
        for span, slab in jacobian.slabs(entries):
            yield slab * self._variances[span].sqrt()

    def covariance(self, jacobian: Jacobian) -> Tensor:
        grams = (weighted_gram(piece, self._variances[span]) for span, piece in jacobian)
        return sum(grams, jacobian.zero_covariance())

    def head_variances(self, head: Head) -> HeadVariances:
        block = Block.around(head.weight, head.bias, head.term, head.term.rows.stop)
        return block.head_variances(head, block.matrix(self.subset.split(self._variances)))

    def colour(self, noise: Tensor) -> Tensor:
        return noise * self._variances.sqrt()

    def times(self, vectors: Tensor) -> Tensor:
        return vectors * (self.prior.diagonal(vectors) + self.curvature)

    def log_det(self) -> float:
        return -log_sum(self._variances)

    def variances(self) -> Tensor:
        return self._variances

    def spectrum(self) -> Tensor:
        return self.curvature

    def principal_axes(self, count: int, widest: bool) -> Iterator[Tensor]:
        return unit_axes(self, self._variances, count, widest)

    def tensors(self) -> dict[str, Tensor]:
        return {"curvature": self.curvature}

    @classmethod
    def restore(
        cls, subset: Subset, prior: Prior, tensors: Mapping[str, Tensor], settings: Any
    ) -> Self:
        return cls(subset, prior, tensors["curvature"])

    @derived
    def _variances(self) -> Tensor:
        return self.prior.diagonal(self.curvature).add_(self.curvature).reciprocal_()
