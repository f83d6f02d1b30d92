"""Products with held rows Z of a Jacobian, above all the tangent kernel J S Z^T, in float64.

S is the diagonal covariance of a prior. The kernel is a sum over the parameters. Two rows g a^T and
h b^T of a weight matrix have the inner product (g . h)(a . b), so neither is written out where the
positions are few. The rows of several blocks are numbered block after block.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Self

import torch
from torch import Tensor

from sublace.base.memory import SLAB
from sublace.jacobians import products
from sublace.jacobians.factored import Factored, OuterProduct, ParameterJacobian
from sublace.jacobians.held import Held
from sublace.jacobians.sides import OneHot, Side
from sublace.subsets import Subset

# Multiplying two entries of a kernel and adding them up takes about this many multiply-adds' time.
_ENTRY_COST = 40

Blocks = Sequence[Held]


@dataclass(frozen=True, eq=False)
class TangentKernel:
    """The inner product of a Jacobian's rows under a diagonal prior."""

    variances: Mapping[str, Tensor]
    """Each parameter's (weight,) prior variances. Where all are equal, they share one number."""
    device: torch.device

    @classmethod
    def of(cls, subset: Subset, precisions: Tensor) -> Self:
        """Build the kernel of a prior that has these (coordinate,) precisions, in float64."""
        variances = {
            name: (1 / own[:1]).expand_as(own) if bool((own == own[:1]).all()) else 1 / own
            for name, own in subset.split(precisions).items()
        }
        return cls(variances, precisions.device)

    def only(self, name: str) -> Self:
        """Return the named parameter's term of the kernel."""
        return type(self)({name: self.variances[name]}, self.device)

    def ratio_to(self, other: Self) -> float | None:
        """Return the factor by which this kernel exceeds `other`, or None if there is no one."""
        pairs = zip(self.variances.values(), other.variances.values(), strict=True)
        ratios = (a[:1] / b[:1] if _is_uniform(a) and _is_uniform(b) else a / b for a, b in pairs)
        low, high = map(float, torch.cat(list(ratios)).aminmax())
        return low if high - low <= 1e-14 * high else None

    def __call__(self, first: Blocks, second: Blocks) -> Tensor:
        """Return the (row, row) kernel between two sets of rows."""
        total = self._zeros(sum(map(len, first)), sum(map(len, second)))
        for (rows, one), (columns, other) in product(_number_rows(first), _number_rows(second)):
            if first is second and columns.start < rows.start:
                total[rows, columns] = total[columns, rows].T
                continue
            for name, variances in self.variances.items():
                if name in one.layouts and name in other.layouts:
                    pieces = one.piece(name), other.piece(name)
                    total[rows, columns] += _multiply(*pieces, variances, len(one), len(other))
        return total

    def within_examples(self, block: Held) -> Tensor:
        """Return the (example, pass, pass) kernel of each example's rows with themselves."""
        total = self._zeros(block.examples, block.passes, block.passes)
        for name in block.layouts:
            piece = block.piece(name)
            piece = piece if isinstance(piece, Factored) else piece.double()
            total = total + products.weighted_gram(piece, self.variances[name])
        return total

    def _zeros(self, *shape: int) -> Tensor:
        """Return float64 zeros on the kernel's device."""
        return torch.zeros(shape, dtype=torch.float64, device=self.device)


def project(blocks: Blocks, subset: Subset, vectors: Tensor) -> Tensor:
    """Multiply the rows by (vector, coordinate) float64 vectors, giving (vector, row)."""
    total, parts = vectors.new_zeros(len(vectors), sum(map(len, blocks))), subset.split(vectors)
    for rows, block in _number_rows(blocks):
        for name in block.layouts:
            total[:, rows] += products.matvec(block.piece(name), parts[name]).flatten(1)
    return total


def combine(blocks: Blocks, subset: Subset, coefficients: Tensor) -> Tensor:
    """Sum the rows, weighted by (vector, row) float64 numbers, giving (vector, coordinate)."""
    totals = {p.name: coefficients.new_zeros(len(coefficients), p.size) for p in subset.parts}
    for rows, block in _number_rows(blocks):
        own = coefficients[:, rows].reshape(-1, block.passes, block.examples)
        for name in block.layouts:
            products.add_transpose_matvec(totals[name], block.piece(name), own)
    return torch.cat(list(totals.values()), dim=1)


def write_out(blocks: Blocks, name: str, like: Tensor) -> Iterator[Tensor]:
    """Yield the named parameter's (row, weight) Jacobian, some weights at a time.

    `like` is a float64 vector with an entry for each of those weights.
    """
    pieces = [block.piece(name) if name in block.layouts else None for block in blocks]
    for span in _cut(len(like), 4 * SLAB // sum(map(len, blocks)) + 1):
        yield torch.cat(
            [
                like.new_zeros(len(block), len(like[span])) if p is None else _window(p, span)
                for block, p in zip(blocks, pieces, strict=True)
            ]
        )


def _number_rows(blocks: Blocks) -> list[tuple[slice, Held]]:
    """Return each block with the slice that its rows take among those of all."""
    stops = accumulate(map(len, blocks))
    return [(slice(stop - len(b), stop), b) for stop, b in zip(stops, blocks, strict=True)]


def _multiply(
    one: ParameterJacobian, other: ParameterJacobian, variances: Tensor, rows: int, columns: int
) -> Tensor:
    """Return one parameter's (row, column) term of the kernel, in whichever way costs less."""
    entries = 4 * SLAB // (rows + columns) + 1
    if isinstance(one, Factored) and isinstance(other, Factored):
        pairs = list(product(one.terms, other.terms))
        each = _ENTRY_COST + max(term.gradients.shape[3] for term in one.terms + other.terms)
        cost = sum(a.positions * b.positions for a, b in pairs) * each
        cheap = cost <= max(each, len(variances))
        if cheap and one.shape == other.shape and _is_uniform(variances):
            terms = (_multiply_terms(*pair) for pair in pairs)
            return sum(terms, next(terms)).reshape(rows, columns) * variances[0]
        entries = max(1, entries // one.shape[1]) * one.shape[1]
    total = variances.new_zeros(rows, columns)
    for span in _cut(len(variances), entries):
        total.addmm_(_window(one, span) * variances[span], _window(other, span).T)
    return total


def _multiply_terms(one: OuterProduct, other: OuterProduct) -> Tensor:
    """Return the (pass, example, pass, example) inner products of two uses of a whole matrix."""
    passes, examples, positions, _ = other.gradients.shape
    each = torch.Size(one.gradients.shape[:3]).numel() * passes * positions
    found = []
    for span in _cut(examples, SLAB // each + 1):
        left = _multiply_sides(one.left, other.left.examples(span))
        right = _multiply_sides(one.right, other.right.examples(span))
        found.append((left * right).sum((2, 5)))
    return torch.cat(found, dim=3)


def _multiply_sides(one: Side, other: Side) -> Tensor:
    """Return two sides' inner products, over the (pass, example, position) axes of each in turn."""
    if isinstance(other, OneHot):
        return one.take(other.indices.flatten()).view(*one.shape[:3], *other.shape[:3])
    if isinstance(one, OneHot):
        return _multiply_sides(other, one).permute(3, 4, 5, 0, 1, 2)
    found: Tensor = torch.tensordot(one.dense(), other.dense(), dims=([3], [3]))
    return found


def _window(piece: ParameterJacobian, span: slice) -> Tensor:
    """Write out a slice of one parameter's weights, as (row, weight) in float64."""
    values = piece.window(span) if isinstance(piece, Factored) else piece[..., span]
    return values.flatten(0, 1).double()


def _cut(size: int, step: int) -> Iterator[slice]:
    """Yield slices of at most `step` entries that cover `size`."""
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


def _is_uniform(variances: Tensor) -> bool:
    """Say whether a parameter's variances share one number."""
    return len(variances) == 1 or variances.stride(0) == 0
