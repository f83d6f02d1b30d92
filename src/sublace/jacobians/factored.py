"""The Jacobian of a weight matrix, kept as sums of outer products."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sublace.jacobians.sides import OneHot, Plain, Side
from sublace.jacobians.views import Rectangle

# The most entries that a temporary array should have. Small enough to stay in a CPU's cache.
SLAB = 2**21
# How many multiply-adds of a matrix product take as long as one of a gathered product.
_GATHER_COST = 16


@dataclass(frozen=True, eq=False)
class Outer:
    """One use of a weight: entry (r, c) of its rectangle sums left_r right_c over the positions.

    With several groups, each group of the left features pairs with its own right features.
    """

    left: Side
    right: Side
    rectangle: Rectangle
    input_on_left: bool
    groups: int = 1
    present: Tensor | None = None
    """(example, position): which positions exist, where the examples have different numbers."""

    @property
    def inputs(self) -> Side:
        return self.left if self.input_on_left else self.right

    @property
    def gradients(self) -> Side:
        return self.right if self.input_on_left else self.left

    @property
    def device(self) -> torch.device:
        return self.gradients.device

    @property
    def positions(self) -> int:
        return self.left.shape[2]

    @property
    def rows(self) -> slice:
        return slice(self.rectangle.row, self.rectangle.row + self.left.shape[3])

    @property
    def columns(self) -> slice:
        return slice(
            self.rectangle.column, self.rectangle.column + self.right.shape[3] // self.groups
        )

    def entries(self, rows: Tensor, columns: Tensor) -> Tensor:
        """(pass, example, entry), for entries counted from the corner of the rectangle."""
        if self.groups > 1:
            group = rows // (self.left.shape[3] // self.groups)
            columns = columns + group * (self.right.shape[3] // self.groups)
        if self.positions == 1:
            return _product(self.left.take(rows), self.right.take(columns))[:, :, 0]
        distinct_rows, row_of = rows.unique(return_inverse=True)
        distinct_columns, column_of = columns.unique(return_inverse=True)
        if len(distinct_rows) * len(distinct_columns) <= _GATHER_COST * len(rows):
            left, right = self.left.take(distinct_rows), self.right.take(distinct_columns)
            block = torch.einsum("pntr,pntc->pnrc", left, right)
            return block[:, :, row_of, column_of]
        passes, examples = self.gradients.shape[:2]
        step = max(1, SLAB // (passes * examples * self.positions))
        pieces = zip(rows.split(step), columns.split(step), strict=True)
        return torch.cat(
            [_product(self.left.take(r), self.right.take(c)).sum(2) for r, c in pieces], -1
        )


@dataclass(frozen=True, eq=False)
class Factored:
    """The Jacobian of one parameter, read as a matrix: the sum of its uses."""

    terms: tuple[Outer, ...]
    shape: tuple[int, int]

    @classmethod
    def of(cls, terms: Sequence[Outer], size: int) -> Factored:
        """Uses of the same rectangle, such as the steps of a recurrence, become more positions."""
        alike: dict[object, list[Outer]] = {}
        for term in terms:
            plain = isinstance(term.left, Plain) and isinstance(term.right, Plain)
            key = term.rectangle, term.input_on_left, term.rows.stop, term.columns.stop
            alike.setdefault(key if plain else term, []).append(term)
        width = terms[0].rectangle.width
        return cls(tuple(map(_joined, alike.values())), (size // width, width))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """(pass, example)"""
        return self.terms[0].gradients.shape[:2]

    def entries(self, chosen: Tensor) -> Tensor:
        """(pass, example, entry), for indices into the flattened parameter."""
        rows, columns = chosen // self.shape[1], chosen % self.shape[1]
        if len(self.terms) == 1 and self._covers(self.terms[0]):
            return self.terms[0].entries(rows, columns)
        total = self._zeros(len(chosen))
        for term in self.terms:
            r, c = term.rows, term.columns
            inside = (rows >= r.start) & (rows < r.stop) & (columns >= c.start) & (columns < c.stop)
            if inside.any():
                total[..., inside] += term.entries(
                    rows[inside] - r.start, columns[inside] - c.start
                )
        return total

    def slabs(self, entries: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        """Runs of the flattened parameter, of about `entries` each, and their dense Jacobians."""
        height, width = self.shape
        passes, examples = self.batch_shape
        step = max(1, (entries or SLAB // (passes * examples)) // width)
        if any(term.groups > 1 for term in self.terms):
            step = height
        uses = [(term, _densified(term.left), term.right.dense()) for term in self.terms]
        for start in range(0, height, step):
            stop = min(start + step, height)
            whole = len(uses) == 1 and self._covers(self.terms[0])
            slab = None if whole else self._zeros(stop - start, width)
            for term, left, right in uses:
                first, last = max(start, term.rows.start), min(stop, term.rows.stop)
                if first < last:
                    rows = _span(left, first - term.rows.start, last - term.rows.start)
                    part = _outer_sum(rows, right, term.groups)
                    if slab is None:
                        slab = part
                    else:
                        slab[:, :, first - start : last - start, term.columns] += part
            assert slab is not None
            yield slice(start * width, stop * width), slab.flatten(2)

    def _covers(self, term: Outer) -> bool:
        return (term.rows, term.columns) == (slice(0, self.shape[0]), slice(0, self.shape[1]))

    def _zeros(self, *shape: int) -> Tensor:
        gradients = self.terms[0].gradients
        return torch.zeros(
            *self.batch_shape, *shape, dtype=gradients.dtype, device=gradients.device
        )


Piece = Factored | Tensor
"""One parameter's Jacobian: factored, or as (pass, example, chosen weight)."""


def slabs(piece: Piece, entries: int | None = None) -> Iterator[tuple[slice, Tensor]]:
    """Runs of the chosen weights, of about `entries` each, and their dense Jacobians."""
    if isinstance(piece, Factored):
        yield from piece.slabs(entries)
        return
    size = piece.shape[-1]
    for start in range(0, size, entries or size):
        span = slice(start, min(start + (entries or size), size))
        yield span, piece[..., span]


def entries_of(piece: Piece, chosen: Tensor | None) -> Piece:
    """Those of its weights, written out, or with None the piece as it is."""
    if chosen is None:
        return piece
    if isinstance(piece, Factored):
        return piece.entries(chosen.to(piece.terms[0].device))
    return piece[..., chosen.to(piece.device)]


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Of two temporaries, in the memory of the larger."""
    return left.mul_(right) if len(left) >= len(right) else right.mul_(left)


def _joined(terms: list[Outer]) -> Outer:
    if len(terms) == 1:
        return terms[0]
    left = torch.cat([term.left.dense() for term in terms], dim=2)
    right = torch.cat([term.right.dense() for term in terms], dim=2)
    present = None
    if any(term.present is not None for term in terms):
        everywhere = left.new_ones(left.shape[1:3], dtype=torch.bool).split(
            [t.positions for t in terms], 1
        )
        masks = zip(terms, everywhere, strict=True)
        present = torch.cat([full if t.present is None else t.present for t, full in masks], dim=1)
    return replace(terms[0], left=Plain(left), right=Plain(right), present=present)


def _densified(side: Side) -> Tensor | OneHot:
    return side if isinstance(side, OneHot) else side.dense()


def _span(side: Tensor | OneHot, start: int, stop: int) -> Tensor:
    if isinstance(side, OneHot):
        return side.take(torch.arange(start, stop, device=side.indices.device))
    return side[..., start:stop]


def _outer_sum(left: Tensor, right: Tensor, groups: int) -> Tensor:
    """(pass, example, row, column)"""
    left, right = left.unflatten(-1, (groups, -1)), right.unflatten(-1, (groups, -1))
    return torch.einsum("pntgr,pntgc->pngrc", left, right).flatten(2, 3)
