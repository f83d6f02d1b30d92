"""One block a layer, diagonal in a basis that is a Kronecker product.

For a layer of m x n weights it keeps m^2 + n^2 + m n numbers. The prior is added to the
eigenvalues, which is exact, and not to the factors.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import compress
from typing import Any, Self

import torch
from torch import Tensor

from sublace.errors import SublaceError
from sublace.jacobians.factored import slabs
from sublace.jacobians.head import Head
from sublace.jacobians.jacobian import Jacobian
from sublace.jacobians.products import weighted_gram
from sublace.priors import Prior
from sublace.structures.base import HeadVariances, Structure, derived, log_sum, scaled, unit_axes
from sublace.structures.block import Block
from sublace.subsets import Subset


@dataclass(frozen=True, eq=False)
class Layered(Structure):
    """Block-diagonal. The columns of its root run through the blocks' matrices in turn."""

    layers: tuple[Block, ...]
    eigenvalues: tuple[Tensor, ...]
    """For each layer, the (group, row, column) curvature in its basis."""

    def __post_init__(self) -> None:
        for layer in self.layers:
            if len({self._by_name[name] for name in layer.names}) > 1:
                raise SublaceError(
                    f"{layer.weight!r} and {layer.bias!r} share a block, and so a prior. To give "
                    "them different ones, pass those to the fit."
                )

    def with_prior(self, prior: Prior, scale: float = 1.0) -> Self:
        eigenvalues = tuple(scaled(values, scale) for values in self.eigenvalues)
        return replace(self, prior=prior, eigenvalues=eigenvalues)

    def tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for layer, values in zip(self.layers, self.eigenvalues, strict=True):
            tensors |= {f"{layer.weight}/eigenvalues": values} | layer.tensors()
        return tensors

    def settings(self) -> Any:
        return [layer.settings() for layer in self.layers]

    @classmethod
    def restore(
        cls, subset: Subset, prior: Prior, tensors: Mapping[str, Tensor], settings: Any
    ) -> Self:
        return cls(subset, prior, *cls._restore_layers(tensors, settings))

    def blocks(self) -> dict[str, str]:
        return {name: text for layer in self.layers for name, text in layer.describe().items()}

    @staticmethod
    def _restore_layers(
        tensors: Mapping[str, Tensor], settings: Any
    ) -> tuple[tuple[Block, ...], tuple[Tensor, ...]]:
        layers = tuple(Block.restore(each, tensors) for each in settings)
        return layers, tuple(tensors[f"{layer.weight}/eigenvalues"] for layer in layers)

    @derived
    def _by_name(self) -> dict[str, float]:
        return dict(zip(self.subset.names, self.prior.precisions, strict=True))

    def _matrices(self, vectors: Tensor) -> Iterator[Tensor]:
        """(..., coordinate) -> each layer's (..., group, row, column)"""
        parameters = self.subset.split(vectors)
        return (layer.matrix(parameters) for layer in self.layers)

    def _noise_matrices(self, noise: Tensor) -> Iterator[Tensor]:
        shapes = [torch.Size(layer.shape) for layer in self.layers]
        pieces = noise.split([shape.numel() for shape in shapes], dim=-1)
        return (torch.unflatten(p, -1, shape) for p, shape in zip(pieces, shapes, strict=True))

    def _flattened(self, matrices: Iterator[Tensor]) -> Tensor:
        """The inverse of `_matrices`."""
        parameters: dict[str, Tensor] = {}
        for layer, matrix in zip(self.layers, matrices, strict=True):
            parameters |= layer.parameters(matrix)
        return torch.cat([parameters[name] for name in self.subset.names], dim=-1)


@dataclass(frozen=True, eq=False)
class Kfac(Layered):
    """The eigenvalues are products of the two factors' own (Martens and Grosse 2015)."""

    name = "kfac"
    reads_dense_rows = False

    def colour(self, noise: Tensor) -> Tensor:
        parts = zip(self.layers, self._noise_matrices(noise), self._variances, strict=True)
        return self._flattened(
            layer.unrotate(z * variances.sqrt()) for layer, z, variances in parts
        )

    def whiten(self, jacobian: Jacobian, entries: int) -> Iterator[Tensor]:
        for layer, variances in zip(self.layers, self._variances, strict=True):
            piece = layer.rotated(jacobian)
            piece = jacobian.zeros(variances.numel()) if piece is None else piece
            for span, slab in slabs(piece, entries):
                yield slab * variances.flatten()[span].sqrt()

    def covariance(self, jacobian: Jacobian) -> Tensor:
        grams = (
            weighted_gram(piece, variances.flatten())
            for layer, variances in zip(self.layers, self._variances, strict=True)
            if (piece := layer.rotated(jacobian)) is not None
        )
        return sum(grams, jacobian.zero_covariance())

    def covariances(self, jacobian: Jacobian, family: Sequence[Self]) -> Tensor:
        """They share the rotation, and no member keeps its variances."""
        total = torch.stack([jacobian.zero_covariance()] * len(family))
        for layer, values in zip(self.layers, self.eigenvalues, strict=True):
            if (piece := layer.rotated(jacobian)) is not None:
                for covariance, member in zip(total, family, strict=True):
                    variances = (values.flatten() + member._by_name[layer.weight]).reciprocal_()
                    covariance += weighted_gram(piece, variances)
        return total

    def head_variances(self, head: Head) -> HeadVariances | None:
        layer, *others = self.layers
        term = head.term
        if (
            others
            or Block.around(head.weight, head.bias, term, term.rows.stop).shape != layer.shape
        ):
            return None
        return layer.head_variances(head, self._variances[0])

    def times(self, vectors: Tensor) -> Tensor:
        parts = zip(self.layers, self._matrices(vectors), self.eigenvalues, strict=True)
        return self._flattened(
            layer.unrotate(layer.rotate(matrix) * values) + self._by_name[layer.weight] * matrix
            for layer, matrix, values in parts
        )

    def over(self, names: Collection[str]) -> Self:
        """Only the blocks that hold those parameters."""
        kept = [n for n, layer in enumerate(self.layers) if set(layer.names) & set(names)]
        held = {name for number in kept for name in self.layers[number].names}
        inside = [name in held for name in self.subset.names]
        return type(self)(
            Subset(tuple(compress(self.subset.parts, inside)), self.subset.origin),
            Prior(*(tuple(compress(column, inside)) for column in astuple(self.prior))),
            tuple(self.layers[number] for number in kept),
            tuple(self.eigenvalues[number] for number in kept),
        )

    def log_det(self) -> float:
        return -sum(map(log_sum, self._variances))

    def variances(self) -> Tensor:
        parts = zip(self.layers, self._variances, strict=True)
        return self._flattened(layer.spread(variances) for layer, variances in parts)

    def spectrum(self) -> Tensor:
        return torch.cat([values.flatten() for values in self.eigenvalues])

    def principal_axes(self, count: int, widest: bool) -> Iterator[Tensor]:
        return unit_axes(self, torch.cat([v.flatten() for v in self._variances]), count, widest)

    @derived
    def _variances(self) -> list[Tensor]:
        parts = zip(self.layers, self.eigenvalues, strict=True)
        return [(values + self._by_name[layer.weight]).reciprocal_() for layer, values in parts]


@dataclass(frozen=True, eq=False)
class Ekfac(Kfac):
    """The eigenvalues are the curvature's exact diagonal in KFAC's basis (George et al. 2018)."""

    name = "ekfac"
