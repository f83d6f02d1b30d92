"""Subsets whose coordinates are not single weights, but orthonormal directions among them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.subsets.block import Block
from sublace.subsets.subset import Part, Subset


@dataclass(frozen=True, eq=False, repr=False)
class _Directions(Subset):
    """A subset whose coordinates each move several weights at once."""

    within: Subset
    """The single weights that the directions lie among."""

    @property
    def support(self) -> Subset:
        return self.within

    @property
    def indices(self) -> NoReturn:
        """An error, since directions have no indices among the weights."""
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
        """Build the subset of the `blocks`' rotated coordinates, among the given `weights`.

        `chosen` maps the name of a block's weight to the flat indices of the coordinates to keep.
        A block without an entry keeps them all. `origin` says in words how they were chosen.
        """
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
        by_part = coordinates.split(self.sizes, -1)
        for block, part, values in zip(self.blocks, self.parts, by_part, strict=True):
            changes |= block.parameters(block.unrotate(part.scatter(values)))
        return torch.cat([changes[name] for name in self.names], -1)

    def project(self, weights: Tensor) -> Tensor:
        by_name = self.within.split(weights)
        matrices = (block.rotate(block.matrix(by_name)).flatten(-3) for block in self.blocks)
        return torch.cat([p.gather(m) for p, m in zip(self.parts, matrices, strict=True)], -1)

    def take(self, indices: Tensor, origin: str) -> Subset:
        """Return the coordinates at ascending `indices`, with only the eigenvectors they need."""
        blocks, chosen = [], {}
        by_name = {block.weight: block for block in self.blocks}
        for part in self._parts_at(indices):
            block = by_name[part.name]
            group, row, column = torch.unravel_index(part.indices, part.shape)
            left, row = _trim_basis(block.left, row)
            right, column = _trim_basis(block.right, column)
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
    """The span of a few explicit directions among many weights. It has a single part."""

    kind = "subspace"
    unit = "directions"

    directions: Tensor
    """The orthonormal directions, with shape (coordinate, weight)."""

    @classmethod
    def spanned_by(cls, weights: Subset, vectors: Tensor, dtype: torch.dtype, origin: str) -> Self:
        """Build the subspace that the rows of the (vector, weight) matrix `vectors` span.

        Each row gives one coordinate, made orthogonal to those before it. A row that is zero or
        depends on those is refused.
        """
        if vectors.shape[1] != len(weights) or not 0 < len(vectors) <= len(weights):
            raise SublaceError(
                f"A subspace needs one row for each direction, with an entry for each of the "
                f"{len(weights):,} candidate weights, and this has shape {tuple(vectors.shape)}."
            )
        basis, triangle = torch.linalg.qr(vectors.T)
        lengths = triangle.diagonal()
        least = 100 * torch.finfo(vectors.dtype).eps * vectors.norm(dim=1)
        if not (is_new := lengths.abs() > least).all():
            raise SublaceError(
                f"Direction {int(is_new.int().argmin())} of the subspace is zero, not finite, or a "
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

    def take(self, indices: Tensor, origin: str) -> Subset:
        tensors = {"/directions": self.directions[indices]}
        return self.restore(replace(self.within, origin=origin), tensors, None)

    def tensors(self) -> dict[str, Tensor]:
        return self.within.tensors() | {"/directions": self.directions}

    @classmethod
    def restore(cls, support: Subset, tensors: Mapping[str, Tensor], settings: Any) -> Self:
        directions = tensors["/directions"]
        return cls((Part("subspace", (len(directions),), 0),), support.origin, support, directions)


def _trim_basis(basis: Tensor | None, directions: Tensor) -> tuple[Tensor | None, Tensor]:
    """Return a basis cut to the distinct `directions`, and those renumbered to index it."""
    if basis is None:
        return None, directions
    distinct, numbers = directions.unique(return_inverse=True)
    return basis[:, :, distinct.to(basis.device)].contiguous(), numbers
