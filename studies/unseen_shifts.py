"""Twenty shifts of images, mild to ruinous, of kinds that no fit and no choice of ours has seen."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d


def torn(images: Tensor, reach: int) -> Tensor:
    """Each row of pixels slides sideways by up to so many."""
    size = images.shape[-1]
    steps = torch.randint(-reach, reach + 1, (len(images), 1, size, 1), generator=_generator())
    return images.gather(3, ((torch.arange(size) + steps) % size).expand_as(images))


def scratched(images: Tensor, lines: int) -> Tensor:
    """So many white lines cross each image."""
    places = torch.arange(images.shape[-1]) - images.shape[-1] / 2
    turns, offsets = torch.rand(2, len(images), lines, 1, 1, generator=_generator())
    across = (math.pi * turns).cos() * places + (math.pi * turns).sin() * places[:, None]
    hit = (across - (offsets - 0.5) * len(places)).abs() < 0.5
    return images.masked_fill(hit.any(1, keepdim=True), 1)


def dephased(images: Tensor, share: float) -> Tensor:
    """The phase of each frequency moves by up to that share of a half turn."""
    noise = torch.randn(len(images), 1, *images.shape[2:], generator=_generator())
    turn = (1j * share * torch.fft.rfft2(noise).angle()).exp()
    mean = images.mean((2, 3), keepdim=True)
    return (mean + torch.fft.irfft2(torch.fft.rfft2(images - mean) * turn)).clamp(0, 1)


def tiled(images: Tensor, tiles: int) -> Tensor:
    """Cut into so many strips each way, whose order is reversed."""
    for axis in (2, 3):
        images = torch.cat(images.tensor_split(tiles, axis)[::-1], axis)
    return images


def ghosted(images: Tensor, distance: int) -> Tensor:
    """A double exposure, with the second so many pixels away."""
    return (images + images.roll((distance, distance), (2, 3))) / 2


def dithered(images: Tensor, steps: int) -> Tensor:
    """Rounded to so many steps of brightness, by an ordered dither."""
    pattern = torch.tensor([[0.125, 0.625], [0.875, 0.375]]).repeat(2 * [images.shape[-1] // 2])
    return (steps * images + pattern).floor() / steps


def outlined(images: Tensor, share: float) -> Tensor:
    """That share of each image is replaced by its edges."""
    edges = (images - avg_pool2d(images, 3, 1, 1, count_include_pad=False)).abs()
    return images.lerp((4 * edges).clamp(max=1), share)


def vignetted(images: Tensor, radius: float) -> Tensor:
    """Darkened outside that share of the side from the centre."""
    places = torch.linspace(-0.5, 0.5, images.shape[-1]) / radius
    return images * (-(places.square() + places[:, None].square()) / 2).exp()


def folded(images: Tensor, axis: int) -> Tensor:
    """The first half is mirrored over the second."""
    half = images.chunk(2, axis)[0]
    return torch.cat([half, half.flip(axis)], axis)


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


_LEVELS = {
    torn: ("reach", (1, 3, 7)),
    scratched: ("lines", (1, 4, 12)),
    dephased: ("share", (0.25, 0.5, 0.8)),
    tiled: ("tiles", (2, 4)),
    ghosted: ("distance", (2, 6)),
    dithered: ("steps", (4, 1)),
    outlined: ("share", (0.5, 1.0)),
    vignetted: ("radius", (0.3, 0.12)),
    folded: ("axis", (3,)),
}
SHIFTS: dict[str, Callable[[Tensor], Tensor]] = {
    f"{kind.__name__} {level}": partial(kind, **{argument: level})
    for kind, (argument, levels) in _LEVELS.items()
    for level in levels
}
