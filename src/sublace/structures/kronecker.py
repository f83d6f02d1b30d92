"""The Kronecker structures, with one block a layer that is diagonal in a Kronecker product basis.

For a layer of m x n weights they keep m^2 + n^2 + m n numbers. The prior is added to the
eigenvalues, which is exact, and not to the factors.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import compress
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.curvature.passes import DataPasses
from sublace.jacobians.blocks import block_around, block_head_variances, rotate_jacobian
from sublace.jacobians.factored import slabs
from sublace.jacobians.head import Head
from sublace.jacobians.jacobian import Jacobian
from sublace.jacobians.products import weighted_gram
from sublace.priors import Prior
from sublace.structures.base import HeadVariances, Structure, lazy_property, scale_tensor, sum_logs
from sublace.structures.drift import drift_values
from sublace.structures.eigendecomposition import decompose_layers, sum_rotated_diagonals
from sublace.subsets import Block, Subset


@dataclass(frozen=True, eq=False)
class Layered(Structure):
    """The base of the structures whose precision has one independent block for each layer.

    The columns of the covariance's root run through the layers' weight matrices in turn.
    """

    _stored: ClassVar[dict[str, str]] = {"eigenvalues": "eigenvalues"}
    """For each of a layer's keys in a file, the field that holds a tensor for every layer."""

    layers: tuple[Block, ...]
    """For each layer, its parameters as one matrix, and the bases of that matrix's two sides."""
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
        eigenvalues = tuple(scale_tensor(values, scale) for values in self.eigenvalues)
        return replace(self, prior=prior, eigenvalues=eigenvalues)

    def tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for key, field in self._stored.items():
            for layer, values in zip(self.layers, getattr(self, field), strict=True):
                tensors |= {f"{layer.weight}/{key}": values} | layer.tensors()
        return tensors

    def settings(self) -> Any:
        return [layer.settings() for layer in self.layers]

    @classmethod
    def restore(
        cls, subset: Subset, prior: Prior, tensors: Mapping[str, Tensor], settings: Any
    ) -> Self:
        layers = tuple(Block.restore(each, tensors) for each in settings)
        columns = (tuple(tensors[f"{b.weight}/{key}"] for b in layers) for key in cls._stored)
        return cls(subset, prior, layers, *columns)

    def blocks(self) -> dict[str, str]:
        return {name: text for layer in self.layers for name, text in layer.describe().items()}

    @lazy_property
    def _by_name(self) -> dict[str, float]:
        """The prior's precision for each parameter's name."""
        return dict(zip(self.subset.names, self.prior.precisions, strict=True))

    def _to_matrices(self, vectors: Tensor) -> Iterator[Tensor]:
        """Split (..., coordinate) vectors into each layer's (..., group, row, column) matrices."""
        parameters = self.subset.split(vectors)
        return (layer.matrix(parameters) for layer in self.layers)

    def _split_noise(self, noise: Tensor) -> Iterator[Tensor]:
        """Split (..., column of the root) noise into each layer's (..., group, row, column)."""
        shapes = [torch.Size(layer.shape) for layer in self.layers]
        flat = noise.split([shape.numel() for shape in shapes], dim=-1)
        return (torch.unflatten(z, -1, shape) for z, shape in zip(flat, shapes, strict=True))

    def _to_vectors(self, matrices: Iterator[Tensor]) -> Tensor:
        """Join each layer's (..., group, row, column) matrices into (..., coordinate) vectors."""
        parameters: dict[str, Tensor] = {}
        for layer, matrix in zip(self.layers, matrices, strict=True):
            parameters |= layer.parameters(matrix)
        return torch.cat([parameters[name] for name in self.subset.names], dim=-1)


@dataclass(frozen=True, eq=False)
class Kfac(Layered):
    """The Kronecker-factored curvature, or KFAC (Martens and Grosse 2015).

    A layer's eigenvalues are the products of those of its input factor and its output factor.
    """

    name = "kfac"
    reads_dense_rows = False
    in_eigenbasis = True

    @classmethod
    def fit(cls, passes: DataPasses, prior: Prior) -> Self:
        return cls(passes.subset, prior, *decompose_layers(passes, prior))

    def update(self, passes: DataPasses) -> Self:
        """Keep the basis, and add the diagonal that the new data have in it."""
        return replace(
            self, eigenvalues=sum_rotated_diagonals(passes, self.layers, self.eigenvalues)
        )

    def drifted(self, variance: float) -> Self:
        parts = zip(self.layers, self.eigenvalues, strict=True)
        drifted = tuple(drift_values(v, self._by_name[b.weight], variance) for b, v in parts)
        return replace(self, prior=self.prior.drifted(variance), eigenvalues=drifted)

    def apply_covariance_root(self, noise: Tensor) -> Tensor:
        parts = zip(self.layers, self._split_noise(noise), self._variances, strict=True)
        draws = (layer.unrotate(z * variances.sqrt()) for layer, z, variances in parts)
        return self._to_vectors(draws)

    def whiten_jacobian(self, jacobian: Jacobian, entries: int) -> Iterator[Tensor]:
        for layer, variances in zip(self.layers, self._variances, strict=True):
            rotated = rotate_jacobian(layer, jacobian)
            rotated = jacobian.zeros(variances.numel()) if rotated is None else rotated
            for span, slab in slabs(rotated, entries):
                yield slab * variances.flatten()[span].sqrt()

    def covariance(self, jacobian: Jacobian) -> Tensor:
        grams = (
            weighted_gram(rotated, variances.flatten())
            for layer, variances in zip(self.layers, self._variances, strict=True)
            if (rotated := rotate_jacobian(layer, jacobian)) is not None
        )
        return sum(grams, jacobian.zero_covariance())

    def covariances(self, jacobian: Jacobian, family: Sequence[Self]) -> Tensor:
        """Rotate the Jacobian once for the whole family, and cache no member's variances."""
        total = torch.stack([jacobian.zero_covariance()] * len(family))
        for layer, values in zip(self.layers, self.eigenvalues, strict=True):
            if (rotated := rotate_jacobian(layer, jacobian)) is not None:
                for covariance, member in zip(total, family, strict=True):
                    variances = (values.flatten() + member._by_name[layer.weight]).reciprocal_()
                    covariance += weighted_gram(rotated, variances)
        return total

    def head_variances(self, head: Head) -> HeadVariances | None:
        layer, *others = self.layers
        block = block_around(head.weight, head.bias, head.term, head.term.rows.stop)
        if others or block.shape != layer.shape:
            return None
        return block_head_variances(layer, head.term, self._variances[0])

    def precision_matvec(self, vectors: Tensor) -> Tensor:
        parts = zip(self.layers, self._to_matrices(vectors), self.eigenvalues, strict=True)
        return self._to_vectors(
            layer.unrotate(layer.rotate(matrix) * values) + self._by_name[layer.weight] * matrix
            for layer, matrix, values in parts
        )

    def over(self, names: Collection[str]) -> Self:
        """Return a structure of only those blocks that hold the named parameters."""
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
        return -sum(map(sum_logs, self._variances))

    def variances(self) -> Tensor:
        parts = zip(self.layers, self._variances, strict=True)
        return self._to_vectors(layer.spread(variances) for layer, variances in parts)

    def spectrum(self) -> Tensor:
        return torch.cat([values.flatten() for values in self.eigenvalues])

    def principal_axes(self, count: int, widest: bool) -> Iterator[Tensor]:
        return self._pick_root_columns(
            torch.cat([v.flatten() for v in self._variances]), count, widest
        )

    @lazy_property
    def _variances(self) -> list[Tensor]:
        """For each layer, the (group, row, column) variances in its eigenbasis."""
        parts = zip(self.layers, self.eigenvalues, strict=True)
        return [(values + self._by_name[layer.weight]).reciprocal_() for layer, values in parts]


@dataclass(frozen=True, eq=False)
class KfacReduce(Kfac):
    """KFAC-reduce (Eschenhagen et al. 2023), for a network that pools its positions.

    Plain KFAC takes a layer's positions for separate examples, and this takes them for one. It is
    exact for a layer's block in a linear network that averages over them, under a Gaussian.
    """

    name = "kfac_reduce"

    @classmethod
    def fit(cls, passes: DataPasses, prior: Prior) -> Self:
        return cls(passes.subset, prior, *decompose_layers(passes, prior, reduce=True))


@dataclass(frozen=True, eq=False)
class Ekfac(Kfac):
    """The eigenvalue-corrected KFAC, or EKFAC (George et al. 2018).

    Its eigenvalues are the curvature's exact diagonal in KFAC's basis, which takes one more pass.
    """

    name = "ekfac"

    @classmethod
    def fit(cls, passes: DataPasses, prior: Prior) -> Self:
        blocks = decompose_layers(passes, prior)[0]
        return cls(passes.subset, prior, blocks, sum_rotated_diagonals(passes, blocks))
