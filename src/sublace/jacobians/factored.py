"""The Jacobian of a weight matrix, kept as sums of outer products."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from sublace.base.memory import SLAB
from sublace.base.transfers import send
from sublace.jacobians.sides import OneHot, Plain, Side

# How many multiply-adds of a matrix product take as long as one of a gathered product.
_GATHER_COST = 16


@dataclass(frozen=True)
class Rectangle:
    """Where a matrix lies in a parameter that is read as rows of `width` entries."""

    width: int
    row: int
    """The matrix's first row in the parameter. `column` is its first column."""
    column: int
    transposed: bool
    """Whether the operation sees the transpose of what is stored there."""


@dataclass(frozen=True, eq=False)
class OuterProduct:
    """The Jacobian of one use of a weight matrix, as a sum over positions of outer products.

    For each pass and example, entry (r, c) of the rectangle is the sum of left feature r times
    right feature c. With several groups, each group of the left features pairs with its own right
    features.
    """

    left: Side
    right: Side
    rectangle: Rectangle
    input_on_left: bool
    """Whether the left side holds the operation's inputs and the right its output's gradients."""
    groups: int = 1
    present: Tensor | None = None
    """An (example, position) mask of the positions that exist, or None if all do."""

    @property
    def inputs(self) -> Side:
        """The side that holds the operation's inputs, which are the same in every pass."""
        return self.left if self.input_on_left else self.right

    @property
    def gradients(self) -> Side:
        """The side that holds the gradients at the operation's output."""
        return self.right if self.input_on_left else self.left

    @property
    def device(self) -> torch.device:
        """The device that holds the gradients."""
        return self.gradients.stored.device

    @property
    def positions(self) -> int:
        """The number of positions, such as tokens or pixels, that each example sums over."""
        return self.left.shape[2]

    @property
    def rows(self) -> slice:
        """The rows of the parameter that this use covers."""
        return slice(self.rectangle.row, self.rectangle.row + self.left.shape[3])

    @property
    def columns(self) -> slice:
        """The columns of the parameter that this use covers."""
        first = self.rectangle.column
        return slice(first, first + self.right.shape[3] // self.groups)

    def with_sides(self, left: Side, right: Side, width: int) -> Self:
        """Return a copy with other sides, which cover a whole matrix of `width` columns."""
        whole = Rectangle(width, 0, 0, transposed=False)
        return replace(self, left=left, right=right, rectangle=whole)

    def entries(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the (pass, example, entry) Jacobian at pairs of a row and a column.

        Both are counted from the corner of the rectangle, and are on the host.
        """
        move = partial(send, device=self.device)
        if self.groups > 1:
            group = rows // (self.left.shape[3] // self.groups)
            columns = columns + group * (self.right.shape[3] // self.groups)
        if self.positions == 1:
            left, right = self.left.take(move(rows)), self.right.take(move(columns))
            return _multiply_in_place(left, right)[:, :, 0]
        distinct_rows, row_of = rows.unique(return_inverse=True)
        distinct_columns, column_of = columns.unique(return_inverse=True)
        if len(distinct_rows) * len(distinct_columns) <= _GATHER_COST * len(rows):
            left, right = (
                self.left.take(move(distinct_rows)),
                self.right.take(move(distinct_columns)),
            )
            block = torch.einsum("pntr,pntc->pnrc", left, right)
            return block[:, :, move(row_of), move(column_of)]
        passes, examples = self.gradients.shape[:2]
        step = max(1, SLAB // (passes * examples * self.positions))
        runs = zip(move(rows).split(step), move(columns).split(step), strict=True)
        sums = [_multiply_in_place(self.left.take(r), self.right.take(c)).sum(2) for r, c in runs]
        return torch.cat(sums, -1)


_Use = tuple[OuterProduct, Tensor | OneHot, Tensor]


@dataclass(frozen=True, eq=False)
class Factored:
    """The Jacobian of one parameter that is read as a matrix, kept as the sum of its uses."""

    terms: tuple[OuterProduct, ...]
    shape: tuple[int, int]
    """The rows and columns of that matrix."""

    @classmethod
    def of(cls, terms: Sequence[OuterProduct], size: int) -> Self:
        """Collect the `terms` of a parameter of `size` weights into its Jacobian.

        Uses of the same rectangle, such as the steps of a recurrence, merge into one term with more
        positions.
        """
        alike: dict[object, list[OuterProduct]] = {}
        for term in terms:
            plain = isinstance(term.left, Plain) and isinstance(term.right, Plain)
            key = term.rectangle, term.input_on_left, term.rows.stop, term.columns.stop
            alike.setdefault(key if plain else term, []).append(term)
        width = terms[0].rectangle.width
        return cls(tuple(map(_join_positions, alike.values())), (size // width, width))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The numbers of passes and of examples."""
        return self.terms[0].gradients.shape[:2]

    def entries(self, chosen: Tensor) -> Tensor:
        """Return the (pass, example, entry) Jacobian at flat indices, which are on the host."""
        rows, columns = chosen // self.shape[1], chosen % self.shape[1]
        if len(self.terms) == 1 and self._covers(self.terms[0]):
            return self.terms[0].entries(rows, columns)
        total = self._zeros(len(chosen))
        for term in self.terms:
            r, c = term.rows, term.columns
            inside = (rows >= r.start) & (rows < r.stop) & (columns >= c.start) & (columns < c.stop)
            if inside.any():
                from_corner = rows[inside] - r.start, columns[inside] - c.start
                total[..., send(inside.nonzero()[:, 0], total.device)] += term.entries(*from_corner)
        return total

    def slabs(self, entries: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of about `entries` weights and their (pass, example, weight) Jacobians."""
        height, width = self.shape
        passes, examples = self.batch_shape
        step = max(1, (entries or SLAB // (passes * examples)) // width)
        if any(term.groups > 1 for term in self.terms):
            step = height
        uses = self._write_out_sides()
        for start in range(0, height, step):
            stop = min(start + step, height)
            yield slice(start * width, stop * width), self._write_out_rows(uses, start, stop)

    def window(self, span: slice) -> Tensor:
        """Return the (pass, example, weight) Jacobian of a slice of an ungrouped parameter."""
        width = self.shape[1]
        start, stop = span.start // width, -(-span.stop // width)
        rows = self._write_out_rows(self._write_out_sides(), start, stop)
        return rows[..., span.start - start * width : span.stop - start * width]

    def _write_out_sides(self) -> list[_Use]:
        """Return each term with its two sides, from which any rows can then be written out."""
        return [(term, _write_out(term.left), term.right.dense()) for term in self.terms]

    def _write_out_rows(self, uses: list[_Use], start: int, stop: int) -> Tensor:
        """Return the (pass, example, weight) Jacobian of some whole rows of the matrix."""
        whole = len(uses) == 1 and self._covers(self.terms[0])
        slab = None if whole else self._zeros(stop - start, self.shape[1])
        for term, left, right in uses:
            first, last = max(start, term.rows.start), min(stop, term.rows.stop)
            if first < last:
                rows = _slice_features(left, first - term.rows.start, last - term.rows.start)
                part = _sum_outer_products(rows, right, term.groups)
                if slab is None:
                    slab = part
                else:
                    slab[:, :, first - start : last - start, term.columns] += part
        assert slab is not None
        return slab.flatten(2)

    def _covers(self, term: OuterProduct) -> bool:
        """Say whether a term's rectangle is the whole parameter."""
        return (term.rows, term.columns) == (slice(0, self.shape[0]), slice(0, self.shape[1]))

    def _zeros(self, *shape: int) -> Tensor:
        """Return (pass, example, *shape) zeros, of the gradients' dtype and on their device."""
        return self.terms[0].gradients.stored.new_zeros(*self.batch_shape, *shape)


ParameterJacobian = Factored | Tensor
"""One parameter's piece of a Jacobian: factored, or a (pass, example, chosen weight) tensor."""


def slabs(piece: ParameterJacobian, entries: int | None = None) -> Iterator[tuple[slice, Tensor]]:
    """Write out one parameter's Jacobian in slabs of about `entries` weights each.

    Yields:
        A slice of the chosen weights, and their (pass, example, weight) Jacobian.
    """
    if isinstance(piece, Factored):
        yield from piece.slabs(entries)
        return
    size = piece.shape[-1]
    for start in range(0, size, entries or size):
        span = slice(start, min(start + (entries or size), size))
        yield span, piece[..., span]


def take_entries(piece: ParameterJacobian, chosen: Tensor | None) -> ParameterJacobian:
    """Write out one parameter's Jacobian at the `chosen` weights. With None, return it as it is."""
    if chosen is None:
        return piece
    if isinstance(piece, Factored):
        return piece.entries(chosen.cpu())
    return piece[..., send(chosen, piece.device)]


def _multiply_in_place(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two temporary tensors, overwriting the one that has more passes."""
    return left.mul_(right) if len(left) >= len(right) else right.mul_(left)


def _join_positions(terms: list[OuterProduct]) -> OuterProduct:
    """Merge uses of one rectangle into a single term, by concatenating their positions."""
    if len(terms) == 1:
        return terms[0]
    left = torch.cat([term.left.dense() for term in terms], dim=2)
    right = torch.cat([term.right.dense() for term in terms], dim=2)
    present = None
    if any(term.present is not None for term in terms):
        lengths = [term.positions for term in terms]
        everywhere = left.new_ones(left.shape[1:3], dtype=torch.bool).split(lengths, 1)
        masks = zip(terms, everywhere, strict=True)
        present = torch.cat([full if t.present is None else t.present for t, full in masks], dim=1)
    return replace(terms[0], left=Plain(left), right=Plain(right), present=present)


def _write_out(side: Side) -> Tensor | OneHot:
    """Return a side as a tensor, unless it is one-hot, which could be too large to write out."""
    return side if isinstance(side, OneHot) else side.dense()


def _slice_features(side: Tensor | OneHot, start: int, stop: int) -> Tensor:
    """Return the features from `start` to `stop` of a side, as a tensor."""
    if isinstance(side, OneHot):
        return side.take(torch.arange(start, stop, device=side.indices.device))
    return side[..., start:stop]


def _sum_outer_products(left: Tensor, right: Tensor, groups: int) -> Tensor:
    """Sum the outer products of two sides over positions, giving (pass, example, row, column)."""
    left, right = left.unflatten(-1, (groups, -1)), right.unflatten(-1, (groups, -1))
    return torch.einsum("pntgr,pntgc->pngrc", left, right).flatten(2, 3)
