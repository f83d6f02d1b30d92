"""Finds each layer's Kronecker eigenbasis, from the eigenvectors of its two factors."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sublace.base import memory
from sublace.base.errors import SublaceError
from sublace.curvature.factors import LARGEST_FACTOR, SMALL_FACTOR, FactorSum, LayerFactors
from sublace.curvature.gram import mirror_lower
from sublace.curvature.passes import DataPasses, RowSum
from sublace.curvature.sums import RotatedSum
from sublace.priors import Prior
from sublace.subsets import Block

# The relative error of an eigenvalue, prior included, past which float32 products will not do.
_ROUNDING_ALLOWED = 0.02

PerLayer = tuple[Tensor, ...]
"""One (group, row, column) tensor for each layer."""


def decompose_layers(
    passes: DataPasses, prior: Prior, reduce: bool = False
) -> tuple[tuple[Block, ...], PerLayer]:
    """Return each layer's block with its Kronecker eigenbasis, and its KFAC eigenvalues.

    It takes one pass over the data, and a second with float64 products if the rounding of float32
    could show in the eigenvalues. `reduce` asks for the factors of KFAC-reduce.
    """
    _check_subset(passes)
    dtype = passes.problem.network.dtype
    for precise in (passes.floor is None or dtype == torch.float64, True):
        passes.run(total := FactorSum(passes, prior, precise, reduce))
        results = [_decompose_layer(passes, layer) for layer in total.layers()]
        blocks, eigenvalues, doubts = zip(*results, strict=True)
        if precise or not any(doubts):
            break
    return blocks, eigenvalues


def _decompose_layer(passes: DataPasses, layer: LayerFactors) -> tuple[Block, Tensor, bool]:
    """Return a layer's block with its bases, its eigenvalues, and whether to doubt their rounding.

    The eigenvalues are (group, row, column). Where a weight is used in several ways, such as an
    embedding that is also the output layer, the uses share one basis, in which their diagonals add.
    """
    dtype = passes.problem.network.dtype
    uses = [use for use in layer.uses.values() if use.count]
    layer.uses.clear()  # to free each layer's factors as soon as it is done
    eigenvalues, doubtful = passes.zeros(*layer.block.shape, dtype=dtype), False
    if not uses:
        return layer.block, eigenvalues, doubtful
    left, left_spectra = _find_shared_basis([use.left.result() for use in uses], dtype)
    right, right_spectra = _find_shared_basis([use.right.result() for use in uses], dtype)
    for use, rows, columns in zip(uses, left_spectra, right_spectra, strict=True):
        rows = rows / use.count
        eigenvalues.addcmul_(rows[:, :, None].to(dtype), columns[:, None].to(dtype))
        for basis, own, other in ((left, rows, columns), (right, columns, rows)):
            if basis is not None and basis.shape[1] <= SMALL_FACTOR:
                error = torch.finfo(dtype).eps * own.max() * other.max()
                least = own.min() * other.max() + (passes.floor or 0)
                doubtful |= bool(error > _ROUNDING_ALLOWED * least)
    return replace(layer.block, left=left, right=right), eigenvalues, doubtful


def _find_shared_basis(
    factors: list[Tensor], dtype: torch.dtype
) -> tuple[Tensor | None, list[Tensor]]:
    """Return one basis for several Kronecker factors, and each factor's diagonal in that basis.

    A factor is the lower triangle of a (group, feature, feature) tensor, or a (group, feature)
    diagonal. The basis of diagonal factors is None, which stands for the identity.
    """
    if factors[0].dim() == 2:
        return None, factors
    if len(factors) == 1:
        values, basis = _decompose_factor(factors[0], dtype)
        return basis, [values.clamp(min=0)]
    factors = [mirror_lower(factor.double()) for factor in factors]
    traces = (factor.diagonal(dim1=1, dim2=2).sum().clamp(min=1e-300) for factor in factors)
    blend = torch.stack([factor / trace for factor, trace in zip(factors, traces, strict=True)])
    basis = _decompose_factor(blend.sum(0), dtype)[1]
    return basis, [((f @ basis.double()) * basis).sum(1).clamp(min=0) for f in factors]


def _decompose_factor(factor: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return a (group, feature, feature) factor's float64 eigenvalues, and its eigenvectors.

    A feature that was always zero, such as a kernel's view of the padding, is left out of the
    decomposition and becomes an eigenvector by itself.
    """
    live = factor.diagonal(dim1=1, dim2=2).any(0).nonzero()[:, 0]
    all_live = len(live) == factor.shape[1]
    inner = factor if all_live else factor[:, live[:, None], live]
    working_dtype = torch.float64 if len(live) <= SMALL_FACTOR else dtype
    found, vectors = torch.linalg.eigh(inner.to(working_dtype))
    if found.dtype == torch.float32:
        # What rounding makes of a zero eigenvalue would pass for knowledge, and outweigh the prior.
        rounding = torch.maximum(torch.finfo(found.dtype).eps * found[:, -1:], -2 * found[:, :1])
        found = found.masked_fill(found < rounding, 0)
    if all_live:
        return found.double(), vectors.to(dtype).contiguous()
    values = factor.new_zeros(factor.shape[:2], dtype=torch.float64)
    values[:, live] = found.double()
    basis = torch.ones_like(values, dtype=dtype).diag_embed()
    basis[:, live[:, None], live] = vectors.to(dtype)
    return values, basis


def sum_rotated_diagonals(
    passes: DataPasses, blocks: Sequence[Block], earlier: Sequence[Tensor] = (), *others: RowSum
) -> PerLayer:
    """Sum the curvature's exact diagonal in each block's basis, in one pass over the data.

    Any `earlier` diagonals are added to the result. The `others` are further sums to fill during
    the same pass.
    """
    rotated = RotatedSum(passes, blocks)
    passes.run(rotated, *others)
    for total, values in zip(rotated.totals, earlier, strict=False):
        total += values
    return tuple(total.to(passes.problem.network.dtype) for total in rotated.totals)


def _check_subset(passes: DataPasses) -> None:
    """Raise an error unless the subset is whole parameters whose factors fit in memory."""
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
