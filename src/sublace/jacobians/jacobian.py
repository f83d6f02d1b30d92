"""The Jacobian of a chunk of examples with respect to a subset of the weights."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from sublace.jacobians import products
from sublace.jacobians.factored import ParameterJacobian, slabs, take_entries
from sublace.subsets import Subset

LazyPiece = ParameterJacobian | Callable[[], ParameterJacobian]
"""One parameter's Jacobian, or a function that computes it."""


class LazyJacobians(Mapping[str, ParameterJacobian]):
    """Each parameter's Jacobian by name. One given as a function is computed when first read."""

    def __init__(self, pieces: Mapping[str, LazyPiece]) -> None:
        self._pieces = dict(pieces)

    def __getitem__(self, name: str) -> ParameterJacobian:
        piece = self._pieces[name]
        self._pieces[name] = piece = piece() if callable(piece) else piece
        return piece

    def __contains__(self, name: object) -> bool:
        return name in self._pieces

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)


@dataclass(frozen=True, eq=False)
class Jacobian:
    """Rows of a Jacobian, kept as one piece for each parameter.

    Row (pass, example) is the gradient, in the subset's coordinates, of that example's output along
    that pass's cotangent.
    """

    subset: Subset
    pieces: Mapping[str, ParameterJacobian]
    """Each parameter's Jacobian by name. A parameter that this chunk did not use has none."""
    empty: Tensor
    """A (pass, example, 0) tensor that gives the rows' number, dtype and device."""
    biases: Mapping[str, str] = field(default_factory=dict)
    """For each weight with a bias, the bias's name. It acts as the weight of a constant input."""

    @classmethod
    def from_rows(cls, subset: Subset, rows: Tensor) -> Self:
        """Wrap a dense (pass, example, coordinate) tensor as a Jacobian."""
        return cls(subset, subset.split(rows), rows[..., :0])

    def __iter__(self) -> Iterator[tuple[slice, ParameterJacobian]]:
        """Yield each used parameter's slice of the subset's coordinates, and its Jacobian."""
        spans = self.subset.spans
        return ((spans[name], piece) for name, piece in self.pieces.items())

    def zeros(self, size: int) -> Tensor:
        """Return a (pass, example, size) view of zeros, which takes no memory."""
        return self.empty.new_zeros(()).expand(*self.empty.shape[:2], size)

    def zero_covariance(self) -> Tensor:
        """Return (example, pass, pass) zeros, from which a sum of covariances can start."""
        passes, examples, _ = self.empty.shape
        return self.empty.new_zeros(examples, passes, passes)

    def slabs(self, entries: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of about `entries` coordinates, each with those columns written out.

        A slab is (pass, example, coordinate), and the slabs cover the subset in order.
        """
        for name, whole in self.subset.spans.items():
            for span, slab in slabs(self._get_piece(name), entries):
                yield slice(whole.start + span.start, whole.start + span.stop), slab

    def of(self, name: str) -> Tensor:
        """Write out the named parameter's Jacobian, as (pass, example, chosen weight)."""
        return _concatenate_slabs(slabs(self._get_piece(name), len(self.subset)))

    def dense(self) -> Tensor:
        """Write out the whole Jacobian, as (pass, example, coordinate)."""
        return _concatenate_slabs(self.slabs())

    def at(self, indices: Tensor) -> Tensor:
        """Write out the coordinates at these ascending indices, as (pass, example, index)."""
        found = [self.empty]
        for part, own in self.subset.among_parts(indices):
            found += (slab for _, slab in slabs(take_entries(self._get_piece(part.name), own)))
        return torch.cat(found, dim=-1)

    def matvec(self, vectors: Tensor) -> Tensor:
        """Multiply the Jacobian by (vector, coordinate) vectors, giving (vector, pass, example)."""
        parts = (products.matvec(piece, vectors[:, span]) for span, piece in self)
        return sum(parts, vectors.new_zeros(len(vectors), *self.empty.shape[:2]))

    def add_transpose_matvec(self, total: Tensor, coefficients: Tensor) -> None:
        """Add the rows, weighted by (vector, pass, example) numbers, to (vector, coordinate)."""
        for span, piece in self:
            products.add_transpose_matvec(total[:, span], piece, coefficients)

    def _get_piece(self, name: str) -> ParameterJacobian:
        """Return the named parameter's Jacobian, which is zeros if the chunk did not use it."""
        span = self.subset.spans[name]
        return self.pieces[name] if name in self.pieces else self.zeros(span.stop - span.start)


def _concatenate_slabs(runs: Iterator[tuple[slice, Tensor]]) -> Tensor:
    """Join slabs along their last axis, without copying if there is only one."""
    found = [slab for _, slab in runs]
    return found[0] if len(found) == 1 else torch.cat(found, dim=-1)
