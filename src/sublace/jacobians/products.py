"""Products with one parameter's Jacobian, without writing it out where that can be avoided."""

import torch
from torch import Tensor

from sublace.jacobians.factored import Factored, OuterProduct, ParameterJacobian, slabs
from sublace.jacobians.sides import OneHot

# Writing out one entry of a Jacobian and weighing it takes about this many multiply-adds' time.
_ENTRY_COST = 40


def add_squares(total: Tensor, piece: ParameterJacobian) -> None:
    """Add to the (weight,) `total` the Jacobian's squares, summed over passes and examples."""
    term = _only_term(piece)
    if term is not None and isinstance(term.left, OneHot):
        squares = _sum_by_token(term.left, term.right.dense()).square().sum(0).flatten(0, 1)
        _as_matrix(total, term).index_add_(0, term.left.indices.flatten(), squares.to(total.dtype))
    elif term is not None and _has_few_positions(term):
        # A square of a sum over positions is a sum over pairs of them.
        first, second = _position_pairs(term)
        twice = (2 - (first == second).int())[:, None]
        left, right = (_sum_pairs(side.dense(), first, second) for side in (term.left, term.right))
        left, right = (_by_group(side, term).flatten(0, 1) for side in (left * twice, right))
        _as_matrix(total, term).add_(torch.einsum("ngr,ngc->grc", left, right).flatten(0, 1))
    else:
        for span, slab in slabs(piece):
            total[span] += slab.square().sum((0, 1))


def weighted_gram(piece: ParameterJacobian, variances: Tensor) -> Tensor:
    """Return J diag(variances) J^T for each example's Jacobian J, as (example, pass, pass)."""
    term = _only_term(piece)
    if term is not None and isinstance(term.left, OneHot):
        rows = _sum_by_token(term.left, term.right.dense()).flatten(2)
        return _gram(rows, rows * _as_matrix(variances, term)[term.left.indices].flatten(1))
    if term is None or not _has_few_positions(term):
        grams = (_gram(slab, slab * variances[span]) for span, slab in slabs(piece))
        return sum(grams, next(grams))
    # The inputs are the same in every pass, so their part is summed out once.
    inputs, gradients = term.inputs.dense()[0], term.gradients.dense()
    if term.positions == 1:
        weighted = gradients * apply_weight(variances, term, inputs.square())
    else:
        first, second = _position_pairs(term)
        weights = apply_weight(variances, term, inputs[:, first] * inputs[:, second])
        pair = first.new_empty(term.positions, term.positions)
        pair[first, second] = pair[second, first] = torch.arange(len(first), device=first.device)
        gradients = gradients.contiguous()
        weighted = gradients[:, :, :1] * weights[:, pair[0]]
        for position in range(1, term.positions):
            weighted.addcmul_(gradients[:, :, position, None], weights[:, pair[position]])
    return _gram(gradients.flatten(2), weighted.flatten(2))


def apply_weight(flat: Tensor, term: OuterProduct, inputs: Tensor) -> Tensor:
    """Apply a term's layer to (..., input feature) inputs, with `flat` as its flattened weight.

    The result is (..., output feature).
    """
    matrix = torch.unflatten(_as_matrix(flat, term), 0, (term.groups, -1))
    matrix = matrix.mT if term.input_on_left else matrix
    return torch.einsum("...gi,goi->...go", _by_group(inputs, term), matrix).flatten(-2)


def matvec(piece: ParameterJacobian, vectors: Tensor) -> Tensor:
    """Multiply a Jacobian by (vector, weight) vectors, giving (vector, pass, example)."""
    if (term := _rank_one_term(piece)) is not None:
        matrices = _as_matrix(vectors, term).mT if term.input_on_left else _as_matrix(vectors, term)
        inputs, gradients = _side_vectors(term, vectors.dtype)
        return torch.einsum("von,pno->vpn", matrices @ inputs.T, gradients)
    parts = (
        torch.einsum("vk,pnk->vpn", vectors[:, span], slab.to(vectors.dtype))
        for span, slab in slabs(piece)
    )
    return sum(parts, next(parts))


def add_transpose_matvec(total: Tensor, piece: ParameterJacobian, coefficients: Tensor) -> None:
    """Add the Jacobian's rows, weighted by (vector, pass, example) numbers, to (vector, weight)."""
    if (term := _rank_one_term(piece)) is not None:
        inputs, gradients = _side_vectors(term, total.dtype)
        matrices = torch.einsum("vpn,pno->von", coefficients, gradients) @ inputs
        _as_matrix(total, term).add_(matrices.mT if term.input_on_left else matrices)
        return
    for span, slab in slabs(piece):
        total[:, span] += coefficients.flatten(1) @ slab.flatten(0, 1).to(total.dtype)


def _gram(rows: Tensor, others: Tensor) -> Tensor:
    """Return the (example, pass, pass) inner products of two (pass, example, feature) arrays."""
    if len(rows) == 1:
        return (rows[0] * others[0]).sum(1)[:, None, None]
    return rows.transpose(0, 1) @ others.permute(1, 2, 0)


def _only_term(piece: ParameterJacobian) -> OuterProduct | None:
    """Return the term of a factored Jacobian that has exactly one, or else None."""
    return piece.terms[0] if isinstance(piece, Factored) and len(piece.terms) == 1 else None


def _rank_one_term(piece: ParameterJacobian) -> OuterProduct | None:
    """Return a Jacobian's only term if that has one position and one group, or else None."""
    term = _only_term(piece)
    return term if term is not None and term.positions == term.groups == 1 else None


def _side_vectors(term: OuterProduct, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return a rank-one term's (example, input) inputs and (pass, example, output) gradients."""
    return term.inputs.dense()[0, :, 0].to(dtype), term.gradients.dense()[:, :, 0].to(dtype)


def _has_few_positions(term: OuterProduct) -> bool:
    """Say whether a product for each pair of positions costs less than writing out every pass."""
    passes, _, positions, outputs = term.gradients.shape
    inputs = term.inputs.shape[3]
    pairs = positions * (positions + 1) // 2
    by_pairs = pairs * (inputs * outputs / term.groups + _ENTRY_COST * (inputs + passes * outputs))
    by_passes = passes * (positions + _ENTRY_COST) * inputs * outputs / term.groups
    return positions == 1 or by_pairs < by_passes


def _position_pairs(term: OuterProduct) -> tuple[Tensor, Tensor]:
    """Return the first and the second index of each pair of positions with first <= second."""
    first, second = torch.triu_indices(term.positions, term.positions, device=term.device)
    return first, second


def _sum_pairs(values: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Multiply the values at each pair of positions, and sum over the passes.

    The values are (pass, example, position, feature), and the result is (example, pair, feature).
    """
    total = values[0][:, first] * values[0][:, second]
    for each in values[1:]:
        total.addcmul_(each[:, first], each[:, second])
    return total


def _by_group(values: Tensor, term: OuterProduct) -> Tensor:
    """Split the last axis into (group, feature), for the term's number of groups."""
    return torch.unflatten(values, -1, (term.groups, -1))


def _as_matrix(flat: Tensor, term: OuterProduct) -> Tensor:
    """View the term's rectangle of (..., weight) values as (..., row, column)."""
    return torch.unflatten(flat, -1, (-1, term.rectangle.width))[..., term.rows, term.columns]


def _sum_by_token(tokens: OneHot, gradients: Tensor) -> Tensor:
    """Sum the gradients of an example's repeated tokens at one occurrence, and zero the others."""
    ordered, order = tokens.indices.contiguous().sort(dim=1)
    first = order.gather(1, torch.searchsorted(ordered, tokens.indices.contiguous()))
    index = first[None, :, :, None].expand_as(gradients)
    return torch.zeros_like(gradients).scatter_add(2, index, gradients)
