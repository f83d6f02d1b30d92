"""Sums the outer products of a convolution's patches without writing the patches out.

Patches overlap. So in a small image it costs less to sum the product of each pair of pixels over
the examples, and only then to add up the pairs that the kernel sees together.
"""

import torch
from torch import Tensor

from sublace.curvature.gram import add_lower_gram, mirror_lower
from sublace.jacobians.sides import Patches

_MOST_PIXELS = 1024
# Writing out one entry of a patch takes about this many multiply-adds' time.
_ENTRY_COST = 64


class PixelSums:
    """The float64 sums of the pixels, and of their products, over images of one shape.

    A pixel is any entry of the stretch of memory that one example's patches read.
    """

    def __init__(self, patches: Patches) -> None:
        self._like = _describe(patches)
        self._split, self._positions = 1 + patches.dimensions, patches.shape[2]
        pixels = _count_pixels(patches)
        self._products = patches.windows.new_zeros(pixels, pixels, dtype=torch.float64)
        self._sums, self._examples = self._products.new_zeros(pixels), 0

    @staticmethod
    def pays(patches: Patches) -> bool:
        """Say whether this way costs much less than writing out the patches."""
        pixels, (_, _, positions, features) = _count_pixels(patches), patches.shape
        written = positions * features * (features + _ENTRY_COST)
        return pixels <= _MOST_PIXELS and 1.5 * pixels * (pixels + _ENTRY_COST) < written

    def takes(self, patches: Patches) -> bool:
        """Say whether these patches lie in their images as the first did."""
        return _describe(patches) == self._like

    def add(self, patches: Patches, precise: bool) -> None:
        """Add some images, whose products are taken in float64 if `precise`."""
        windows = patches.windows
        rows = windows.as_strided((*windows.shape[:2], len(self._sums)), (*windows.stride()[:2], 1))
        rows = rows.flatten(0, 1).double() if precise else rows.flatten(0, 1)
        add_lower_gram(self._products, rows)
        self._sums += rows.sum(0)
        self._examples += len(rows)

    def add_to(self, total: Tensor) -> None:
        """Add the patches' outer products to `total`, whose last row may be that of a bias."""
        (shape, strides), split, pixels = self._like, self._split, len(self._sums)
        within, between, features = strides[:split], strides[split:], shape[:split].numel()
        pairs = mirror_lower(self._products).as_strided(
            (*shape[:split], *shape),
            (*(step * pixels for step in within), *within, *(s * (pixels + 1) for s in between)),
        )
        places = tuple(range(-len(between), 0))
        total[:features, :features] += pairs.sum(places).reshape(features, features)
        if features < len(total):
            total[-1, :-1] += self._sums.as_strided(shape, strides).sum(places).flatten()
            total[-1, -1] += self._examples * self._positions


def _describe(patches: Patches) -> tuple[torch.Size, tuple[int, ...]]:
    """Return the shape and the strides of one example's patches."""
    return patches.windows.shape[2:], patches.windows.stride()[2:]


def _count_pixels(patches: Patches) -> int:
    """Count the entries from the first that an example's patches read to the last."""
    return 1 + sum((size - 1) * step for size, step in zip(*_describe(patches), strict=True))
