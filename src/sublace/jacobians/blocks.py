"""Expresses a Jacobian as a layer's matrix, in a block's bases, or in a subset's coordinates.

A block is a weight matrix with any bias as its last column, and with a basis for its rows and one
for its columns.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from sublace.base.memory import SLAB
from sublace.jacobians.factored import (
    Factored,
    OuterProduct,
    ParameterJacobian,
    slabs,
    take_entries,
)
from sublace.jacobians.jacobian import Jacobian
from sublace.jacobians.products import apply_weight
from sublace.jacobians.sides import OneHot, Plain, Side
from sublace.subsets import Block, Eigenbasis, RankOne, Subset, Subspace


def restrict_jacobian(jacobian: Jacobian, subset: Subset) -> Jacobian:
    """Convert a Jacobian J in the weights under a subset to J Q, the one in its own coordinates.

    Q maps the coordinates to changes of the weights. For a subset of single weights, J is returned.
    """
    if isinstance(subset, Eigenbasis):
        pieces = {
            part.name: take_entries(piece, part.chosen)
            for block, part in zip(subset.blocks, subset.parts, strict=True)
            if (piece := rotate_jacobian(block, jacobian)) is not None
        }
        return Jacobian(subset, pieces, jacobian.empty)
    if isinstance(subset, RankOne):
        used = (part for part in subset.parts if part.name in jacobian.pieces)
        pieces = {p.name: subset.project_runs(p, slabs(jacobian.pieces[p.name])) for p in used}
        return Jacobian(subset, pieces, jacobian.empty)
    if not isinstance(subset, Subspace):
        return jacobian
    # A product holds each direction's change of a layer's outputs, for every example.
    widest = max(max(part.shape, default=1) for part in subset.support.parts)
    step = max(32, 4 * SLAB // (widest * jacobian.empty.shape[1]))
    rows = [jacobian.matvec(some.to(jacobian.empty)) for some in subset.directions.split(step)]
    return Jacobian.from_rows(subset, torch.cat(rows).movedim(0, -1))


def block_around(weight: str, bias: str | None, term: OuterProduct, rows: int) -> Block:
    """Return the block, without bases, of the named weight and bias.

    The weight has `rows` rows, and `term` is one of its uses.
    """
    groups, columns = term.groups, term.rectangle.width
    if bias is not None and term.input_on_left:
        return Block(weight, bias, (1, columns, rows + 1), transposed=True)
    return Block(weight, bias, (groups, rows // groups, columns + (bias is not None)))


def block_matrices(block: Block, jacobian: Jacobian) -> Tensor:
    """Write out a block's Jacobian as (pass, example, group, row, column) matrices."""
    return block.matrix({name: jacobian.of(name) for name in block.names})


def block_terms(block: Block, jacobian: Jacobian) -> list[OuterProduct] | None:
    """Return the uses of a block's weight, each padded and transposed to match the block.

    The result is None if the Jacobian is not factored, or not with this block's shape and bias.
    """
    piece = jacobian.pieces.get(block.weight)
    bias_fits = block.bias in (None, jacobian.biases.get(block.weight))
    if not isinstance(piece, Factored) or not bias_fits:
        return None
    layouts = (block_around(block.weight, block.bias, t, piece.shape[0]) for t in piece.terms)
    if any((other.shape, other.transposed) != (block.shape, block.transposed) for other in layouts):
        return None
    return [_align_term(block, term, piece.shape) for term in piece.terms]


def rotate_jacobian(block: Block, jacobian: Jacobian) -> ParameterJacobian | None:
    """Return a block's Jacobian in the block's bases, or None if the layer was not used."""
    if not any(name in jacobian.pieces for name in block.names):
        return None
    terms = block_terms(block, jacobian)
    if terms is None or _is_dense_cheaper(block, terms):
        return block.rotate(block_matrices(block, jacobian)).flatten(2)
    rotated = [_rotate_term(block, term) for term in terms]
    return Factored.of(rotated, math.prod(block.rotated_shape))


def block_head_variances(
    block: Block, layer: OuterProduct, variances: Tensor
) -> tuple[Tensor | None, Tensor]:
    """Return the variances of an output layer's results, under a Gaussian over its weights.

    Args:
        block: The layer's block, in whose bases the Gaussian is diagonal.
        layer: The weight's use, of which only the inputs matter.
        variances: The Gaussian's (group, row, column) variances in those bases.

    Returns:
        The (feature, direction) basis in which the results are independent, or None for the
        identity, and their (example, position, direction) variances in it.
    """
    term = _align_term(block, layer, (layer.rows.stop, layer.rectangle.width))
    if term.input_on_left:
        basis, inputs = block.right, _rotate_side(term.left, block.left, constant=False)
    else:
        basis, inputs = block.left, _rotate_side(term.right, block.right, block.bias is not None)
    left, right = (inputs, term.right) if term.input_on_left else (term.left, inputs)
    term = term.with_sides(left, right, block.shape[2])
    outputs = apply_weight(variances.flatten(), term, inputs.dense()[0].square())
    return None if basis is None else basis[0], outputs


def _align_term(block: Block, term: OuterProduct, shape: tuple[int, int]) -> OuterProduct:
    """Pad a term's sides to a whole weight of this `shape`, swapped if the block is transposed."""
    left = pad_side(term.left, term.rows, shape[0])
    right = pad_side(term.right, term.columns, shape[1])
    if block.transposed:
        return replace(term, left=right, right=left, input_on_left=not term.input_on_left)
    return replace(term, left=left, right=right)


def _rotate_term(block: Block, term: OuterProduct) -> OuterProduct:
    """Express both sides of a term in the block's bases, with a constant input for any bias."""
    left = _rotate_side(term.left, block.left, constant=False)
    right = _rotate_side(term.right, block.right, constant=block.bias is not None)
    return term.with_sides(left, right, block.rotated_shape[2])


def _is_dense_cheaper(block: Block, terms: list[OuterProduct]) -> bool:
    """Say whether it costs less to sum over the positions first and to rotate afterwards.

    It does where the positions are many.
    """
    _, rows, columns = block.shape
    passes = terms[0].gradients.shape[0]
    left, right = (0 if basis is None else basis[0].numel() for basis in (block.left, block.right))
    before = sum(t.positions * (t.left.shape[0] * left + t.right.shape[0] * right) for t in terms)
    return passes * (columns * left + rows * right) < before


def pad_side(side: Side, span: slice, features: int) -> Side:
    """Pad a side with zeros to `features` features, among which its own lie at `span`."""
    if (span.start, span.stop) == (0, features):
        return side
    if isinstance(side, OneHot):
        return replace(side, indices=side.indices + span.start, features=features)
    return Plain(pad(side.dense(), (span.start, features - span.stop)))


def _rotate_side(side: Side, basis: Tensor | None, constant: bool) -> Side:
    """Express a side in a (group, feature, direction) basis, or in the identity for None.

    With `constant`, a feature of one is appended first, as the input of a bias.
    """
    if basis is None:
        return Plain(pad(side.dense(), (0, 1), value=1.0)) if constant else side
    if isinstance(side, OneHot):
        return Plain(basis[0][side.indices][None])
    values = torch.unflatten(side.dense(), -1, (len(basis), -1))
    rotated = torch.einsum("pntgf,gfk->pntgk", values, basis[:, : values.shape[-1]])
    return Plain((rotated.add_(basis[:, -1]) if constant else rotated).flatten(-2))
