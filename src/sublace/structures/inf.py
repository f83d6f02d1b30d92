"""The sparse information form (Lee et al. 2020), which is low-rank EKFAC plus an exact diagonal.

A layer's precision is Q L Q^T + D, where Q is the Kronecker product of a few leading directions of
each factor and L holds their eigenvalues. The diagonal matrix D is the prior plus a correction that
makes the diagonal that of the exact curvature. The correction is clamped at zero, since the matrix
could otherwise be indefinite. A prediction writes out each layer's Jacobian.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sublace.curvature.passes import DataPasses
from sublace.curvature.sums import DiagonalSum
from sublace.jacobians.blocks import block_matrices
from sublace.jacobians.jacobian import Jacobian
from sublace.priors import Prior
from sublace.structures.base import lazy_property, scale_tensor, sum_logs
from sublace.structures.eigendecomposition import PerLayer, decompose_layers, sum_rotated_diagonals
from sublace.structures.kronecker import Layered
from sublace.structures.woodbury import Woodbury
from sublace.subsets import Block

_FLOAT32_CONDITION = 1e4

_RANK = 128


@dataclass(frozen=True, eq=False)
class Inf(Layered):
    """A Gaussian with a block for each layer, which is of low rank plus a diagonal."""

    name = "inf"
    reads_dense_rows = takes_rank = takes_prior_per_weight = True
    _stored = Layered._stored | {"diagonal": "diagonals"}

    diagonals: PerLayer
    """For each layer, the (group, row, column) diagonal of the exact curvature."""

    def __post_init__(self) -> None:
        if not self.prior.per_weight:  # which joins the diagonal, so a block need not share it
            super().__post_init__()

    @classmethod
    def fit(cls, passes: DataPasses, prior: Prior) -> Self:
        blocks, rank = decompose_layers(passes, prior)[0], passes.rank or _RANK
        eigenvalues, diagonals = _sum_diagonals(passes, blocks)
        leading = (_truncate_block(*pair, rank) for pair in zip(blocks, eigenvalues, strict=True))
        blocks, eigenvalues = zip(*leading, strict=True)
        return cls(passes.subset, prior, blocks, eigenvalues, diagonals)

    def update(self, passes: DataPasses) -> Self:
        eigenvalues, diagonals = _sum_diagonals(passes, self.layers, self.eigenvalues)
        diagonals = tuple(map(torch.add, diagonals, self.diagonals))
        return replace(self, eigenvalues=eigenvalues, diagonals=diagonals)

    def with_prior(self, prior: Prior, scale: float = 1.0) -> Self:
        diagonals = tuple(scale_tensor(diagonal, scale) for diagonal in self.diagonals)
        return replace(super().with_prior(prior, scale), diagonals=diagonals)

    def apply_covariance_root(self, noise: Tensor) -> Tensor:
        parts = zip(self._solvers, self._split_noise(noise), strict=True)
        draws = ((s.shrink(z.to(s.deviations)) * s.deviations).to(z) for s, z in parts)
        return self._to_vectors(draws)

    def whiten_jacobian(self, jacobian: Jacobian, entries: int) -> Iterator[Tensor]:
        for solver in self._solvers:
            rows = block_matrices(solver.layer, jacobian)
            yield solver.shrink(rows * solver.deviations).to(rows.dtype).flatten(2)

    def precision_matvec(self, vectors: Tensor) -> Tensor:
        parts = zip(self._solvers, self._to_matrices(vectors), strict=True)
        return self._to_vectors(solver.precision_matvec(matrix) for solver, matrix in parts)

    def log_det(self) -> float:
        return sum(s.woodbury.log_det - 2 * sum_logs(s.deviations) for s in self._solvers)

    def variances(self) -> Tensor:
        return self._to_vectors(solver.variances().to(self.like) for solver in self._solvers)

    def blocks(self) -> dict[str, str]:
        text = "rank {1} x {2} of {4} x {5}, plus a diagonal"
        ranks = {each.weight: text.format(*each.rotated_shape, *each.shape) for each in self.layers}
        return super().blocks() | ranks

    def notes(self) -> list[str]:
        rounding = torch.finfo(self.like.dtype).eps ** 0.5
        parts = zip(self._compute_corrections(), self.diagonals, strict=True)
        clamped = sum(int((correction < -rounding * exact).sum()) for correction, exact in parts)
        if not clamped:
            return []
        return [
            f"The diagonal correction was negative for {clamped:,} of {len(self.subset):,} "
            "weights, and is clamped to zero there."
        ]

    def _compute_corrections(self) -> Iterator[Tensor]:
        """Yield each layer's exact diagonal less its low-rank part's, which may be negative."""
        for layer, values, exact in zip(self.layers, self.eigenvalues, self.diagonals, strict=True):
            correction = exact - layer.spread(values)
            # What rounding leaves of a large diagonal could outweigh the prior.
            rounding = 32 * torch.finfo(values.dtype).eps * exact
            yield correction.masked_fill_(correction.abs() < rounding, 0)

    @lazy_property
    def _solvers(self) -> list["_Solver"]:
        """One solver for each layer, in float64 where the curvature far outweighs the prior."""
        solvers = []
        parts = zip(self.layers, self.eigenvalues, self._compute_corrections(), strict=True)
        per_weight = dict(zip(self.subset.names, self.prior.per_weight, strict=False))
        for layer, values, correction in parts:
            least = min(self._by_name[name] for name in layer.names)
            dtype = torch.float64 if values.max() > _FLOAT32_CONDITION * least else values.dtype
            prior = layer.matrix(per_weight).to(dtype).to(values.device) if per_weight else least
            deviations = correction.clamp_(min=0).to(dtype).add_(prior).rsqrt_()
            solvers.append(_Solver(layer, values.to(dtype), deviations))
        return solvers


@dataclass(frozen=True, eq=False)
class _Solver:
    """One layer's precision, written as S^-1 (I + W W^T) S^-1 for the Woodbury identity.

    S is the inverse square root of the precision's diagonal part. W = S Q L^(1/2), where Q is the
    layer's truncated Kronecker basis and L holds its eigenvalues.
    """

    layer: Block
    eigenvalues: Tensor
    deviations: Tensor
    """The diagonal of S, as (group, row, column)."""

    @lazy_property
    def woodbury(self) -> Woodbury:
        """The small matrices from which the inverse of I + W W^T and its root follow."""
        left, right = self._bases
        gram = _rotate_diagonal(left, right, self.deviations.double().square())
        roots = self.eigenvalues.double().sqrt().flatten(1)
        gram = gram.flatten(3).flatten(1, 2) * roots[:, :, None] * roots[:, None]
        return Woodbury.of(gram, self.eigenvalues.dtype)

    def precision_matvec(self, matrix: Tensor) -> Tensor:
        """Multiply each (..., group, row, column) matrix of weights by the layer's precision."""
        low_rank = self.layer.unrotate(self.layer.rotate(matrix) * self.eigenvalues)
        return (low_rank + matrix / self.deviations**2).to(matrix)

    def shrink(self, matrix: Tensor) -> Tensor:
        """Multiply each (..., group, row, column) matrix of weights by (I + W W^T)^(-1/2)."""
        roots = self.eigenvalues.sqrt()
        inner = self.layer.rotate(matrix * self.deviations) * roots
        flat = torch.einsum("...gi,gij->...gj", inner.flatten(-2), self.woodbury.root)
        inner = flat.reshape(inner.shape)
        return torch.addcmul(matrix, self.layer.unrotate(inner * roots), self.deviations, value=-1)

    def variances(self) -> Tensor:
        """Return the (group, row, column) marginal variances of the layer's weights, in float64."""
        roots = self.eigenvalues.double().sqrt()
        inner = self.woodbury.inverse.view(*roots.shape, *roots.shape[1:])
        inner = inner * roots[..., None, None] * roots[:, None, None]
        variances = self.deviations.double().square()
        explained = _unrotate_diagonal(*self._bases, inner)
        return (variances - variances.square() * explained).clamp(min=0)

    @property
    def _bases(self) -> tuple[Tensor, Tensor]:
        """The layer's left and right bases, in float64."""
        assert self.layer.left is not None and self.layer.right is not None
        return self.layer.left.double(), self.layer.right.double()


def _rotate_diagonal(left: Tensor, right: Tensor, weights: Tensor) -> Tensor:
    """Return Q^T diag(weights) Q, where Q is the Kronecker product of `left` and `right`.

    The result is (group, a, b, a', b'), where a counts left directions and b right ones. The side
    with fewer directions is contracted first.
    """
    if left.shape[2] > right.shape[2]:
        return _rotate_diagonal(right, left, weights.mT).permute(0, 2, 1, 4, 3)
    half = torch.einsum("graA,grc->gaAc", left[..., None] * left[:, :, None], weights)
    return torch.einsum("gaAcb,gcB->gabAB", half[..., None] * right[:, None, None], right)


def _unrotate_diagonal(left: Tensor, right: Tensor, inner: Tensor) -> Tensor:
    """Return the (group, row, column) diagonal of Q inner Q^T.

    Q is the Kronecker product of `left` and `right`. `inner` is (group, a, b, a', b'), where a
    counts left directions and b right ones.
    """
    if left.shape[2] > right.shape[2]:
        return _unrotate_diagonal(right, left, inner.permute(0, 2, 1, 4, 3)).mT
    half = (torch.einsum("gabAB,gcB->gaAcb", inner, right) * right[:, None, None]).sum(-1)
    return torch.einsum("graA,gaAc->grc", left[..., None] * left[:, :, None], half)


def _truncate_block(block: Block, eigenvalues: Tensor, rank: int) -> tuple[Block, Tensor]:
    """Return a block and its eigenvalues, cut down to the directions of the largest eigenvalues.

    Left and right directions are kept as long as the product of their numbers is at most `rank`.
    """
    groups, height, width = block.shape
    rows: set[int] = set()
    columns: set[int] = set()
    for index in eigenvalues.sum(0).flatten().topk(min(rank, height * width)).indices.tolist():
        row, column = divmod(index, width)
        if len(rows | {row}) * len(columns | {column}) <= rank:
            rows.add(row)
            columns.add(column)

    def directions(basis: Tensor | None, chosen: list[int], size: int) -> Tensor:
        if basis is not None:
            return basis[:, :, chosen].contiguous()
        units = eigenvalues.new_zeros(groups, size, len(chosen))
        units[:, chosen, range(len(chosen))] = 1
        return units

    left = directions(block.left, sorted(rows), height)
    right = directions(block.right, sorted(columns), width)
    kept = eigenvalues[:, sorted(rows)][:, :, sorted(columns)]
    return replace(block, left=left, right=right), kept.contiguous()


def _sum_diagonals(
    passes: DataPasses, blocks: Sequence[Block], earlier: Sequence[Tensor] = ()
) -> tuple[PerLayer, PerLayer]:
    """Return each block's exact diagonal in its basis, and among its weights, from one pass.

    Any `earlier` diagonals in the basis are added to the first of the two.
    """
    eigenvalues = sum_rotated_diagonals(passes, blocks, earlier, total := DiagonalSum(passes))
    by_name = passes.subset.split(total.values.to(passes.problem.network.dtype))
    return eigenvalues, tuple(block.matrix(by_name).clone() for block in blocks)
