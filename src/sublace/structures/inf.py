"""The sparse information form (Lee et al. 2020): low-rank EKFAC plus an exact diagonal.

A layer's precision is Q L Q^T + D, where Q is the Kronecker product of a few leading directions
of each factor. D makes the diagonal that of the exact curvature, and is clamped at zero, since
the matrix could otherwise be indefinite. A prediction writes out each layer's Jacobian.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from sublace.jacobians.jacobian import Jacobian
from sublace.priors import Prior
from sublace.structures.base import derived, log_sum, scaled
from sublace.structures.block import Block
from sublace.structures.kronecker import Layered
from sublace.structures.woodbury import Woodbury
from sublace.subsets import Subset

_FLOAT32_CONDITION = 1e4


@dataclass(frozen=True, eq=False)
class Inf(Layered):
    name = "inf"
    reads_dense_rows = True

    diagonals: tuple[Tensor, ...]
    """For each layer, the (group, row, column) diagonal of the exact curvature."""

    def with_prior(self, prior: Prior, scale: float = 1.0) -> Self:
        diagonals = tuple(scaled(diagonal, scale) for diagonal in self.diagonals)
        return replace(super().with_prior(prior, scale), diagonals=diagonals)

    def colour(self, noise: Tensor) -> Tensor:
        parts = zip(self._solvers, self._noise_matrices(noise), strict=True)
        return self._flattened(
            (s.shrink(z.to(s.deviations)) * s.deviations).to(z) for s, z in parts
        )

    def whiten(self, jacobian: Jacobian, entries: int) -> Iterator[Tensor]:
        for solver in self._solvers:
            rows = solver.layer.dense(jacobian)
            yield solver.shrink(rows * solver.deviations).to(rows.dtype).flatten(2)

    def times(self, vectors: Tensor) -> Tensor:
        parts = zip(self._solvers, self._matrices(vectors), strict=True)
        return self._flattened(
            (
                s.layer.unrotate(s.layer.rotate(matrix) * s.eigenvalues) + matrix / s.deviations**2
            ).to(matrix)
            for s, matrix in parts
        )

    def log_det(self) -> float:
        return sum(s.woodbury.log_det - 2 * log_sum(s.deviations) for s in self._solvers)

    def variances(self) -> Tensor:
        return self._flattened(solver.variances().to(self.like) for solver in self._solvers)

    def tensors(self) -> dict[str, Tensor]:
        parts = zip(self.layers, self.diagonals, strict=True)
        return super().tensors() | {f"{layer.weight}/diagonal": d for layer, d in parts}

    @classmethod
    def restore(
        cls, subset: Subset, prior: Prior, tensors: Mapping[str, Tensor], settings: Any
    ) -> Self:
        layers, eigenvalues = cls._restore_layers(tensors, settings)
        diagonals = tuple(tensors[f"{layer.weight}/diagonal"] for layer in layers)
        return cls(subset, prior, layers, eigenvalues, diagonals)

    def blocks(self) -> dict[str, str]:
        ranks = {
            layer.weight: "rank {1} x {2} of {4} x {5}, plus a diagonal".format(
                *layer.rotated_shape, *layer.shape
            )
            for layer in self.layers
        }
        return super().blocks() | ranks

    def notes(self) -> list[str]:
        rounding = torch.finfo(self.like.dtype).eps ** 0.5
        parts = zip(self._corrections(), self.diagonals, strict=True)
        clamped = sum(
            int((correction < -rounding * diagonal).sum()) for correction, diagonal in parts
        )
        if not clamped:
            return []
        return [
            f"The diagonal correction was negative for {clamped:,} of {len(self.subset):,} "
            "weights, and is clamped to zero there."
        ]

    def _corrections(self) -> Iterator[Tensor]:
        for layer, values, diagonal in zip(
            self.layers, self.eigenvalues, self.diagonals, strict=True
        ):
            correction = diagonal - layer.spread(values)
            # What rounding leaves of a large diagonal could outweigh the prior.
            yield correction.masked_fill_(
                correction.abs() < 32 * torch.finfo(values.dtype).eps * diagonal, 0
            )

    @derived
    def _solvers(self) -> list[_Solver]:
        solvers = []
        for layer, values, correction in zip(
            self.layers, self.eigenvalues, self._corrections(), strict=True
        ):
            prior = self._by_name[layer.weight]
            dtype = torch.float64 if values.max() > _FLOAT32_CONDITION * prior else values.dtype
            deviations = correction.clamp_(min=0).to(dtype).add_(prior).rsqrt_()
            solvers.append(_Solver(layer, values.to(dtype), deviations))
        return solvers


@dataclass(frozen=True, eq=False)
class _Solver:
    """One layer's precision as S^-1 (I + W W^T) S^-1, where W = S Q L^(1/2)."""

    layer: Block
    eigenvalues: Tensor
    deviations: Tensor
    """The diagonal of S."""

    @derived
    def woodbury(self) -> Woodbury:
        left, right = self._bases
        gram = _weighted_gram(left, right, self.deviations.double().square())
        roots = self.eigenvalues.double().sqrt().flatten(1)
        gram = gram.flatten(3).flatten(1, 2) * roots[:, :, None] * roots[:, None]
        return Woodbury.of(gram, self.eigenvalues.dtype)

    def shrink(self, matrix: Tensor) -> Tensor:
        """(I + W W^T)^(-1/2) times each (..., group, row, column) matrix."""
        roots = self.eigenvalues.sqrt()
        inner = self.layer.rotate(matrix * self.deviations) * roots
        inner = torch.einsum("...gi,gij->...gj", inner.flatten(-2), self.woodbury.root).reshape(
            inner.shape
        )
        return torch.addcmul(matrix, self.layer.unrotate(inner * roots), self.deviations, value=-1)

    def variances(self) -> Tensor:
        roots = self.eigenvalues.double().sqrt()
        inner = self.woodbury.inverse.view(*roots.shape, *roots.shape[1:])
        inner = inner * roots[..., None, None] * roots[:, None, None]
        variances = self.deviations.double().square()
        explained = _diagonal(*self._bases, inner)
        return (variances - variances.square() * explained).clamp(min=0)

    @property
    def _bases(self) -> tuple[Tensor, Tensor]:
        assert self.layer.left is not None and self.layer.right is not None
        return self.layer.left.double(), self.layer.right.double()


def _weighted_gram(left: Tensor, right: Tensor, weights: Tensor) -> Tensor:
    """Q^T diag(weights) Q, as (group, a, b, a', b'). The side with fewer directions goes first."""
    if left.shape[2] > right.shape[2]:
        return _weighted_gram(right, left, weights.mT).permute(0, 2, 1, 4, 3)
    partial = torch.einsum("graA,grc->gaAc", left[..., None] * left[:, :, None], weights)
    return torch.einsum("gaAcb,gcB->gabAB", partial[..., None] * right[:, None, None], right)


def _diagonal(left: Tensor, right: Tensor, inner: Tensor) -> Tensor:
    """The diagonal of Q inner Q^T, as (group, row, column)."""
    if left.shape[2] > right.shape[2]:
        return _diagonal(right, left, inner.permute(0, 2, 1, 4, 3)).mT
    partial = (torch.einsum("gabAB,gcB->gaAcb", inner, right) * right[:, None, None]).sum(-1)
    return torch.einsum("graA,gaAc->grc", left[..., None] * left[:, :, None], partial)
