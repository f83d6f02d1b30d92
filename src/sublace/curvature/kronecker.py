"""KFAC from its factors' eigenvectors, and the corrections that a second pass makes to it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sublace import memory
from sublace.curvature.dense import DiagonalSum
from sublace.curvature.factors import LARGEST_FACTOR, SMALL_FACTOR, FactorSum, Layer
from sublace.curvature.gram import mirrored
from sublace.curvature.passes import Passes, Sum
from sublace.errors import SublaceError
from sublace.jacobians.jacobian import Jacobian
from sublace.jacobians.products import add_squares
from sublace.priors import Prior
from sublace.ranks import Ranks
from sublace.structures import Ekfac, Inf, Kfac
from sublace.structures.block import Block

_INF_RANK = 128
# The relative error of an eigenvalue, prior included, past which float32 products will not do.
_ROUNDING_ALLOWED = 0.02


def kfac(passes: Passes, prior: Prior, earlier: Kfac | None) -> Kfac:
    """One pass. New data keep the basis of an `earlier` one, and add their diagonal in it."""
    if earlier:
        return replace(
            earlier,
            prior=prior,
            eigenvalues=_corrected(passes, earlier.layers, earlier.eigenvalues),
        )
    return Kfac(passes.subset, prior, *_decomposed(passes, prior))


def ekfac(passes: Passes, prior: Prior, earlier: Ekfac | None) -> Kfac:
    if earlier:
        return kfac(passes, prior, earlier)
    blocks = _decomposed(passes, prior)[0]
    return Ekfac(passes.subset, prior, blocks, _corrected(passes, blocks))


def inf(passes: Passes, prior: Prior, earlier: Inf | None) -> Inf:
    blocks = earlier.layers if earlier else _decomposed(passes, prior)[0]
    total = DiagonalSum(passes)
    eigenvalues = _corrected(passes, blocks, earlier.eigenvalues if earlier else None, total)
    by_name = passes.subset.split(total.values.to(passes.problem.network.dtype))
    diagonals = tuple(block.matrix(by_name).clone() for block in blocks)
    if earlier:
        diagonals = tuple(map(torch.add, diagonals, earlier.diagonals))
    else:
        kept = [
            _leading(b, e, passes.rank or _INF_RANK)
            for b, e in zip(blocks, eigenvalues, strict=True)
        ]
        blocks, eigenvalues = zip(*kept, strict=True)
    return Inf(passes.subset, prior, blocks, eigenvalues, diagonals)


def _decomposed(passes: Passes, prior: Prior) -> tuple[tuple[Block, ...], tuple[Tensor, ...]]:
    _check_subset(passes)
    dtype = passes.problem.network.dtype
    for precise in (passes.floor is None or dtype == torch.float64, True):
        total = FactorSum(passes, prior, precise)
        passes.run(total)
        results = [_eigendecomposition(passes, layer) for layer in total.layers()]
        blocks, eigenvalues, doubts = zip(*results, strict=True)
        if precise or not any(doubts):
            break
    return blocks, eigenvalues


def _eigendecomposition(passes: Passes, layer: Layer) -> tuple[Block, Tensor, bool]:
    """The block with its bases, its eigenvalues, and whether float32's rounding may show in them.

    Where a weight is used in several ways, such as an embedding that is also the output layer,
    they share one basis, in which their diagonals add.
    """
    dtype = passes.problem.network.dtype
    uses = [use for use in layer.uses.values() if use.count]
    layer.uses.clear()  # to free each layer's factors as soon as it is done
    eigenvalues, doubtful = passes.zeros(*layer.block.shape, dtype=dtype), False
    if not uses:
        return layer.block, eigenvalues, doubtful
    left, left_spectra = _shared_basis([use.left.result() for use in uses], dtype)
    right, right_spectra = _shared_basis([use.right.result() for use in uses], dtype)
    for use, rows, columns in zip(uses, left_spectra, right_spectra, strict=True):
        rows = rows / use.count
        eigenvalues.addcmul_(rows[:, :, None].to(dtype), columns[:, None].to(dtype))
        for basis, own, other in ((left, rows, columns), (right, columns, rows)):
            if basis is not None and basis.shape[1] <= SMALL_FACTOR:
                error = torch.finfo(dtype).eps * own.max() * other.max()
                least = own.min() * other.max() + (passes.floor or 0)
                doubtful |= bool(error > _ROUNDING_ALLOWED * least)
    return replace(layer.block, left=left, right=right), eigenvalues, doubtful


def _shared_basis(factors: list[Tensor], dtype: torch.dtype) -> tuple[Tensor | None, list[Tensor]]:
    """One basis for the lower triangles of some factors, and each one's diagonal in it."""
    if factors[0].dim() == 2:
        return None, factors
    if len(factors) == 1:
        values, basis = _eigenvectors(factors[0], dtype)
        return basis, [values.clamp(min=0)]
    factors = [mirrored(factor.double()) for factor in factors]
    traces = (factor.diagonal(dim1=1, dim2=2).sum().clamp(min=1e-300) for factor in factors)
    blend = torch.stack([factor / trace for factor, trace in zip(factors, traces, strict=True)])
    basis = _eigenvectors(blend.sum(0), dtype)[1]
    return basis, [((f @ basis.double()) * basis).sum(1).clamp(min=0) for f in factors]


def _eigenvectors(factor: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A feature that was always zero, such as a kernel's view of the padding, is its own."""
    live = factor.diagonal(dim1=1, dim2=2).any(0).nonzero()[:, 0]
    everything = len(live) == factor.shape[1]
    inner = factor if everything else factor[:, live[:, None], live]
    found, vectors = torch.linalg.eigh(
        inner.to(torch.float64 if len(live) <= SMALL_FACTOR else dtype)
    )
    if found.dtype == torch.float32:
        # What rounding makes of a zero eigenvalue would pass for knowledge, and outweigh the prior.
        rounding = torch.maximum(torch.finfo(found.dtype).eps * found[:, -1:], -2 * found[:, :1])
        found = found.masked_fill(found < rounding, 0)
    if everything:
        return found.double(), vectors.to(dtype).contiguous()
    values = factor.new_zeros(factor.shape[:2], dtype=torch.float64).index_copy_(
        1, live, found.double()
    )
    basis = torch.ones_like(values, dtype=dtype).diag_embed()
    basis[:, live[:, None], live] = vectors.to(dtype)
    return values, basis


class _RotatedSum(Sum):
    """The curvature's diagonal in each block's basis."""

    def __init__(self, passes: Passes, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        self.totals = [passes.zeros(*block.rotated_shape) for block in blocks]

    def add(self, jacobian: Jacobian) -> None:
        for block, total in zip(self._blocks, self.totals, strict=True):
            if (piece := block.rotated(jacobian)) is not None:
                add_squares(total.view(-1), piece)

    def add_up(self, ranks: Ranks) -> None:
        ranks.add_up(*self.totals)


def _corrected(
    passes: Passes, blocks: Sequence[Block], earlier: Sequence[Tensor] | None = None, *others: Sum
) -> tuple[Tensor, ...]:
    rotated = _RotatedSum(passes, blocks)
    passes.run(rotated, *others)
    for total, values in zip(rotated.totals, earlier or (), strict=False):
        total += values
    return tuple(total.to(passes.problem.network.dtype) for total in rotated.totals)


def _leading(block: Block, eigenvalues: Tensor, rank: int) -> tuple[Block, Tensor]:
    """Keep the rows and columns of the largest eigenvalues, while they cross in `rank` or fewer."""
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

    left, right = (
        directions(block.left, sorted(rows), height),
        directions(block.right, sorted(columns), width),
    )
    kept = eigenvalues[:, sorted(rows)][:, :, sorted(columns)]
    return replace(block, left=left, right=right), kept.contiguous()


def _check_subset(passes: Passes) -> None:
    subset, needed = passes.subset, 0
    if subset.support is not subset:
        raise SublaceError(
            f"A Kronecker structure needs whole parameters, and the subset holds {subset.unit}. "
            'Use structure="full" or "diag".'
        )
    for part in subset.parts:
        if part.chosen is not None:
            raise SublaceError(
                "A Kronecker structure needs whole parameters, and the subset is scattered: it has "
                f"{part.size:,} of the {math.prod(part.shape):,} weights of {part.name!r}. Choose "
                'parameters by name, or use structure="full" or "diag".'
            )
        sides = (part.shape[0], part.size // part.shape[0]) if len(part.shape) > 1 else ()
        needed += 12 * (part.size + sum(side**2 for side in sides if side <= LARGEST_FACTOR))
    what = f"A Kronecker structure over {len(subset):,} weights"
    remedy = 'Choose fewer layers, or use structure="diag".'
    memory.require(needed, passes.problem.network.device, what, remedy)
