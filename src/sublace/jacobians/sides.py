"""The two sides of a factored Jacobian, each of which stands for a four-axis array.

The axes are (pass, example, position, feature). The side that holds an operation's inputs is the
same in every backward pass, and has a pass axis of one. Image patches and one-hot rows are only
ever formed for the features that are asked for.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sublace.base.memory import SLAB


@dataclass(frozen=True, eq=False)
class Plain:
    """A side that is stored as an ordinary (pass, example, position, feature) tensor."""

    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of the (pass, example, position, feature) array that this side stands for."""
        return tuple(self.values.shape)

    @property
    def stored(self) -> Tensor:
        """The tensor that holds this side's data."""
        return self.values

    def examples(self, span: slice) -> "Plain":
        """Return the same side for a slice of the examples, without a copy."""
        return Plain(self.values[:, span])

    def dense(self) -> Tensor:
        """Return the (pass, example, position, feature) tensor, without a copy."""
        return self.values

    def take(self, features: Tensor) -> Tensor:
        """Return a new (pass, example, position, feature) tensor of only these features."""
        if self.values.stride(3) != 1 and self.shape[2] > 1:
            return self.values.mT.index_select(2, features).mT  # whole channels of an image
        # On a matrix, this gather is several times faster than on more axes.
        rows = self.values.reshape(-1, self.shape[3]).index_select(1, features)
        return rows.view(*self.shape[:3], -1)


@dataclass(frozen=True, eq=False)
class Patches:
    """A side of the image patches that a kernel sees. A feature is a channel and a kernel place."""

    windows: Tensor
    """A strided (pass, example, channel, *kernel, image, *place) view of the padded images."""
    dimensions: int
    """The number of spatial dimensions."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of the (pass, example, position, feature) array that this side stands for."""
        shape, split = self.windows.shape, 3 + self.dimensions
        return *shape[:2], math.prod(shape[split:]), math.prod(shape[2:split])

    @property
    def stored(self) -> Tensor:
        """The tensor that holds this side's data."""
        return self.windows

    def examples(self, span: slice) -> "Patches":
        """Return the same side for a slice of the examples, without a copy."""
        return Patches(self.windows[:, span], self.dimensions)

    def dense(self) -> Tensor:
        """Write out the whole (pass, example, position, feature) array."""
        # With the features outermost, the copy is of runs, and all rows flatten into one matrix.
        features = range(2, 3 + self.dimensions)
        by_feature = self.windows.movedim(tuple(features), tuple(range(len(features))))
        return by_feature.reshape(self.shape[3], *self.shape[:3]).movedim(0, -1)

    def take(self, features: Tensor) -> Tensor:
        """Return a new (pass, example, position, feature) tensor of only these features."""
        where: list[slice | Tensor] = []
        for size in reversed(self.windows.shape[2 : 3 + self.dimensions]):
            where.append(features % size)
            features = features // size
        return self.windows[(slice(None), slice(None), *where[::-1])].flatten(3).mT


@dataclass(frozen=True, eq=False)
class OneHot:
    """A side of one-hot rows, the input of an embedding, which is stored as indices."""

    indices: Tensor
    """The (example, position) feature that is one."""
    features: int
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of the (pass, example, position, feature) array that this side stands for."""
        return 1, *self.indices.shape, self.features

    @property
    def stored(self) -> Tensor:
        """The tensor that holds this side's data."""
        return self.indices

    def examples(self, span: slice) -> "OneHot":
        """Return the same side for a slice of the examples, without a copy."""
        return OneHot(self.indices[span], self.features, self.dtype)

    def dense(self) -> Tensor:
        """Write out the whole (pass, example, position, feature) array."""
        return self.take(torch.arange(self.features, device=self.indices.device))

    def take(self, features: Tensor) -> Tensor:
        """Return a new (pass, example, position, feature) tensor of only these features."""
        return (self.indices[None, :, :, None] == features).to(self.dtype)


Side = Plain | Patches | OneHot


def sum_positions(side: Side, kept: Tensor | None = None) -> Tensor:
    """Sum a side over the positions where the (example, position) mask is true, or over all.

    The result is (pass, example, 1, feature).
    """
    passes, examples, positions, features = side.shape
    if isinstance(side, OneHot):
        counts = (torch.ones_like(side.indices) if kept is None else kept).to(side.dtype)
        return counts.new_zeros(examples, features).scatter_add_(1, side.indices, counts)[
            None, :, None
        ]
    if kept is not None:
        step = max(1, SLAB // (passes * positions * features))
        spans = (slice(start, start + step) for start in range(0, examples, step))
        masked = (side.examples(span).dense().where(kept[span, :, None], 0) for span in spans)
        return torch.cat([values.sum(2, keepdim=True) for values in masked], dim=1)
    if isinstance(side, Patches):
        places = tuple(range(3 + side.dimensions, side.windows.dim()))
        return side.windows.sum(places).reshape(passes, examples, 1, features)
    return side.values.sum(2, keepdim=True)
