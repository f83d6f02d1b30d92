"""Subsets whose coordinates are not single weights, but orthonormal directions among them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from sublace.errors import SublaceError
from sublace.jacobians.factored import SLAB, entries_of
from sublace.jacobians.jacobian import Jacobian
from sublace.structures.block import Block
from sublace.subsets import Part, Subset


@dataclass(frozen=True, eq=False, repr=False)
class _Directions(Subset):
    within: Subset

    @property
    def support(self) -> Subset:
        return self.within

    @property
    def indices(self) -> NoReturn:
        raise SublaceError(
            f"{self!r} holds directions among the weights, which have no indices. Use lift() to "
            "see them as changes of the weights."
        )


@dataclass(frozen=True, eq=False, repr=False)
class Eigenbasis(_Directions):
    """Coordinates in the Kronecker-factored eigenbasis, the KFE (George et al. 2018).

    Each part is one block's (group, row, column) matrix in its basis, named after its weight.
    """

    kind = "eigenbasis"
    unit = "eigenbasis coordinates"

    blocks: tuple[Block, ...]

    @classmethod
    def of(
        cls,
        weights: Subset,
        blocks: Iterable[Block],
        origin: str,
        chosen: Mapping[str, Tensor | None] | None = None,
    ) -> Self:
        blocks = tuple(blocks)
        parts = (Part(b.weight, b.rotated_shape, 0, (chosen or {}).get(b.weight)) for b in blocks)
        names = {name for block in blocks for name in block.names}
        within = Subset(tuple(part for part in weights.parts if part.name in names), origin)
        return cls(tuple(parts), origin, within, blocks)

    @property
    def members(self) -> list[list[str]]:
        return [block.names for block in self.blocks]

    def lift(self, coordinates: Tensor) -> Tensor:
        changes: dict[str, Tensor] = {}
        pieces = coordinates.split(self.sizes, -1)
        for block, part, piece in zip(self.blocks, self.parts, pieces, strict=True):
            changes |= block.parameters(block.unrotate(part.scatter(piece)))
        return torch.cat([changes[name] for name in self.names], -1)

    def project(self, weights: Tensor) -> Tensor:
        by_name = self.within.split(weights)
        matrices = (block.rotate(block.matrix(by_name)).flatten(-3) for block in self.blocks)
        return torch.cat([p.gather(m) for p, m in zip(self.parts, matrices, strict=True)], -1)

    def restrict(self, jacobian: Jacobian) -> Jacobian:
        pieces = {
            part.name: entries_of(piece, part.chosen)
            for block, part in zip(self.blocks, self.parts, strict=True)
            if (piece := block.rotated(jacobian)) is not None
        }
        return Jacobian(self, pieces, jacobian.empty)

    def take(self, indices: Tensor, origin: str) -> Subset:
        """It keeps only the eigenvectors that those coordinates need."""
        blocks, chosen = [], {}
        by_name = {block.weight: block for block in self.blocks}
        for part in self._parts_at(indices):
            block = by_name[part.name]
            group, row, column = torch.unravel_index(part.indices, part.shape)
            left, row = _used(block.left, row)
            right, column = _used(block.right, column)
            blocks.append(replace(block, left=left, right=right))
            _, rows, columns = blocks[-1].rotated_shape
            chosen[part.name] = (group * rows + row) * columns + column
        return self.of(self.within, blocks, origin, chosen)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | {k: v for b in self.blocks for k, v in b.tensors().items()}

    def settings(self) -> Any:
        return [block.settings() for block in self.blocks]

    @classmethod
    def restore(cls, support: Subset, tensors: Mapping[str, Tensor], settings: Any) -> Self:
        blocks = [Block.restore(each, tensors) for each in settings]
        chosen = {b.weight: tensors[b.weight].cpu() for b in blocks if b.weight in tensors}
        return cls.of(support, blocks, support.origin, chosen)


@dataclass(frozen=True, eq=False, repr=False)
class Subspace(_Directions):
    """A few directions among many weights, written out. It has one part."""

    kind = "subspace"
    unit = "directions"

    directions: Tensor
    """(coordinate, weight), orthonormal."""

    @classmethod
    def spanned_by(cls, weights: Subset, vectors: Tensor, dtype: torch.dtype, origin: str) -> Self:
        """Each (vector, weight) row gives one coordinate, orthogonal to those before it."""
        if vectors.shape[1] != len(weights) or not 0 < len(vectors) <= len(weights):
            raise SublaceError(
                f"A subspace needs one row for each direction, with an entry for each of the "
                f"{len(weights):,} candidate weights, and this has shape {tuple(vectors.shape)}."
            )
        basis, triangle = torch.linalg.qr(vectors.T)
        lengths = triangle.diagonal()
        least = 100 * torch.finfo(vectors.dtype).eps * vectors.norm(dim=1)
        if not (new := lengths.abs() > least).all():
            raise SublaceError(
                f"Direction {int(new.int().argmin())} of the subspace is zero, not finite, or a "
                "combination of those before it. Leave it out."
            )
        directions = (basis * lengths.sign()).T.to(dtype).contiguous()
        return cls.restore(replace(weights, origin=origin), {"/directions": directions}, None)

    @property
    def members(self) -> list[list[str]]:
        return [self.names]

    def lift(self, coordinates: Tensor) -> Tensor:
        return coordinates @ self.directions.to(coordinates.dtype)

    def project(self, weights: Tensor) -> Tensor:
        return weights @ self.directions.to(weights.dtype).T

    def restrict(self, jacobian: Jacobian) -> Jacobian:
        # A product holds each direction's change of a layer's outputs, for every example.
        widest = max(max(part.shape, default=1) for part in self.within.parts)
        step = max(32, 4 * SLAB // (widest * jacobian.empty.shape[1]))
        rows = [jacobian.times(some.to(jacobian.empty)) for some in self.directions.split(step)]
        return Jacobian.from_rows(self, torch.cat(rows).movedim(0, -1))

    def take(self, indices: Tensor, origin: str) -> Subset:
        tensors = {"/directions": self.directions[indices]}
        return self.restore(replace(self.within, origin=origin), tensors, None)

    def tensors(self) -> dict[str, Tensor]:
        return self.within.tensors() | {"/directions": self.directions}

    @classmethod
    def restore(cls, support: Subset, tensors: Mapping[str, Tensor], settings: Any) -> Self:
        directions = tensors["/directions"]
        return cls((Part("subspace", (len(directions),), 0),), support.origin, support, directions)


KINDS = {kind.kind: kind for kind in (Subset, Eigenbasis, Subspace)}


def _used(basis: Tensor | None, directions: Tensor) -> tuple[Tensor | None, Tensor]:
    """Those directions of a basis, once each, and their new numbers."""
    if basis is None:
        return None, directions
    distinct, numbers = directions.unique(return_inverse=True)
    return basis[:, :, distinct.to(basis.device)].contiguous(), numbers
