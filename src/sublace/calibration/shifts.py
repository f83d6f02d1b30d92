"""Changed copies of labelled examples, which stand in for data that have shifted.

Each change draws its own strength for every example, from none to ruinous, so that one copy shows
how the network fails across the whole range (Tomani et al. 2021).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from sublace.base.errors import SublaceError
from sublace.base.randomness import own_draws
from sublace.data.batch import Batch, as_tensor, map_leaves, tensor_leaves
from sublace.model.runner import Runner

REFUSALS = RuntimeError, ValueError, IndexError, AssertionError
"""What a model raises for an input outside the values that it takes."""
Shift = Callable[[Any], Any]
"""A function from a batch's inputs to changed inputs, whose targets stay the same."""
Shifts = str | Sequence[Shift | str] | None
Change = Callable[[Tensor, Generator], Tensor]


def check_shifts(shifts: Shifts) -> list[Shift | str]:
    """Return the `shifts` argument as a list of functions and of `"auto"`, or refuse it."""
    listed: Any = [] if shifts is None else [shifts] if isinstance(shifts, str) else shifts
    if not isinstance(listed, Sequence) or not all(callable(s) or s == "auto" for s in listed):
        raise SublaceError(
            f'shifts={shifts!r} is not understood. Use "auto", None, or a list of functions from '
            "inputs to changed inputs."
        )
    return list(listed)


def apply_own_shift(shift: Shift, batch: Batch, runner: Runner) -> Batch:
    """Apply a user's function to a copy of a batch's inputs, as the model takes them."""
    with own_draws():
        inputs = map_leaves(as_tensor, shift(runner.inputs(batch)))
    changed = replace(batch, inputs=inputs, source="the shifted validation data")
    if changed.signature(sizes=False) != replace(changed, inputs=runner.inputs(batch)).signature(
        sizes=False
    ):
        raise SublaceError(
            f"The shift {getattr(shift, '__name__', shift)!r} must return inputs of the form and "
            "dtype that it was given, with one row for each example and in their order."
        )
    return changed


def change_main_input(change: Change, batch: Batch, random: Generator) -> Batch:
    """Apply a built-in change to a batch's main input, and leave any padding as it is."""
    main, mask = find_main_input(batch), batch.attention_mask
    assert main is not None
    narrow = main.is_floating_point() and main.dtype.itemsize < 4
    changed = change(main.float() if narrow else main, random)
    if mask is not None and mask.shape == main.shape:
        changed = changed.where(mask != 0, main)
    changed = changed.to(main.dtype)
    return replace(batch, inputs=map_leaves(lambda x: changed if x is main else x, batch.inputs))


def find_main_input(batch: Batch) -> Tensor | None:
    """Return the first input with a row for each example that is not a mask."""
    tensors = (t for t in tensor_leaves(batch.inputs) if t is not batch.attention_mask)
    usable = (t for t in tensors if batch.has_rows(t) and not t.is_complex() and t.numel())
    return next(usable, None)


def list_changes(batch: Batch, labels_move: bool, embeds: bool = False) -> list[Change]:
    """Choose the changes that suit a batch's main input: numbers, images, tokens or categories.

    If `labels_move` with the pixels, as in segmentation, an image is not displaced. If the
    model `embeds` categories, a table of real numbers may hold their codes, so gets no new values.
    """
    main = find_main_input(batch)
    if main is None:
        return []
    if not main.is_floating_point() or (embeds and main.dim() == 2):
        text = isinstance(batch.inputs, Mapping) and batch.inputs.get("input_ids") is main
        return [
            swap_entries,
            *([replace_tokens, shuffle_tokens] if text and main.dim() == 2 else []),
        ]
    changes: list[Change] = [add_noise, mix_examples, swap_entries, rescale, add_offset]
    if main.dim() == 4 and min(main.shape[2:]) > 4:  # (example, channel, height, width)
        changes += [smooth, fade, bend_tones, add_wave]
        if not labels_move:
            warps = (3, 0.5), (3, 1.2), (4, 0.375), (8, 0.19)
            changes += [roll, *(partial(warp, knots=knots, reach=reach) for knots, reach in warps)]
    return changes


def add_noise(values: Tensor, random: Generator) -> Tensor:
    """Add Gaussian noise of up to twice the values' own spread."""
    return values + 2 * _strength(values, random) ** 2 * _spread(values) * _normal(
        values.shape, random
    )


def mix_examples(values: Tensor, random: Generator) -> Tensor:
    """Move each example up to 70% of the way to another (Zhang et al. 2018)."""
    return values.lerp(_shuffle(values, random), 0.7 * _strength(values, random))


def swap_entries(values: Tensor, random: Generator) -> Tensor:
    """Take up to 80% of each example's entries from the same places in another example."""
    return values.where(_keep_mask(values, random), _shuffle(values, random))


def rescale(values: Tensor, random: Generator) -> Tensor:
    """Stretch or shrink each example about the mean, by a factor of up to four."""
    centre = values.mean(0) if values.dim() <= 2 else values.mean()
    return centre + (values - centre) * 4 ** (2 * _strength(values, random) - 1)


def add_offset(values: Tensor, random: Generator) -> Tensor:
    """Add to each column or channel of an example an offset of its own."""
    shape = values.shape[:2] + (1,) * (values.dim() - 2)
    return values + 1.5 * _strength(values, random) * _spread(values) * _normal(shape, random)


def smooth(images: Tensor, _: Generator) -> Tensor:
    """Blur each image with a Gaussian whose width is up to a tenth of the image's."""
    for axis in (2, 3):
        places = torch.arange(size := images.shape[axis]).to(images)
        widths = torch.linspace(0.015, 0.1, len(images)).to(images)[:, None, None] * size
        kernels = (-((places[:, None] - places) / widths).square() / 2).softmax(-1)[:, None]
        images = kernels @ images if axis == 2 else images @ kernels.mT
    return images


def fade(images: Tensor, random: Generator) -> Tensor:
    """Move each image up to all the way to a flat grey."""
    return images.lerp(images.mean(), _strength(images, random).sqrt())


def bend_tones(images: Tensor, random: Generator) -> Tensor:
    """Move each image's values towards a random sinusoidal function of themselves."""
    mean, spread = images.mean(), _spread(images).clamp(min=1e-30)
    rate, phase = 0.5 + _strength(images, random), 2 * math.pi * _strength(images, random)
    bent = mean + 2**0.5 * spread * (rate * (images - mean) / spread + phase).sin()
    return images.lerp(bent, _strength(images, random))


def add_wave(images: Tensor, random: Generator) -> Tensor:
    """Add to each image a plane wave of a random direction and length."""
    frequencies = 0.6 * images.shape[-1] * _normal((len(images), 1, 1, 2), random).to(images)
    waves = (_identity_grid(images) * frequencies).sum(-1).sin()[:, None]
    return images + 2 * _strength(images, random) * _spread(images) * waves


def roll(images: Tensor, random: Generator) -> Tensor:
    """Move each image by up to a third of its size, and wrap it around the edges."""
    steps = (
        0.7
        * _strength(images, random)
        * (2 * torch.rand(len(images), 1, 1, 2, generator=random).to(images) - 1)
    )
    return _resample(images, (_identity_grid(images) + steps + 1) % 2 - 1)


def warp(images: Tensor, random: Generator, knots: int, reach: float) -> Tensor:
    """Distort each image by up to about `reach` half-sides, smoothly between so many `knots`."""
    field = _normal((len(images), 2, knots, knots), random).to(images) * reach
    field = functional.interpolate(field, images.shape[2:], mode="bicubic", align_corners=True)
    return _resample(
        images, _identity_grid(images) + field.movedim(1, -1) * _strength(images, random)
    )


def replace_tokens(tokens: Tensor, random: Generator) -> Tensor:
    """Replace up to 80% of each text's tokens with random ones, up to the largest in the batch."""
    others = torch.randint(int(tokens.max()) + 1, tokens.shape, generator=random)
    return tokens.where(_keep_mask(tokens, random), others)


def shuffle_tokens(tokens: Tensor, random: Generator) -> Tensor:
    """Move each token but the first by up to a few places."""
    steps = 8 * _strength(tokens, random) * torch.rand(tokens.shape, generator=random)
    places = torch.arange(tokens.shape[1]) + steps
    return tokens.gather(1, places.index_fill_(1, torch.tensor(0), -1).argsort(1))


def _strength(values: Tensor, random: Generator) -> Tensor:
    """Draw a number between 0 and 1 for each example, shaped to multiply the values."""
    draws = torch.rand(len(values), *[1] * (values.dim() - 1), generator=random)
    return draws.to(values) if values.is_floating_point() else draws


def _keep_mask(values: Tensor, random: Generator) -> Tensor:
    """Mark at random the entries that stay, which are between 20% and all of an example's."""
    return torch.rand(values.shape, generator=random) > 0.8 * _strength(values, random) ** 2


def _normal(shape: Sequence[int], random: Generator) -> Tensor:
    """Draw standard normal numbers."""
    return torch.randn(shape, generator=random)


def _shuffle(values: Tensor, random: Generator) -> Tensor:
    """Return the examples in a random order."""
    return values[torch.randperm(len(values), generator=random)]


def _spread(values: Tensor) -> Tensor:
    """Return the standard deviation of each column of a table, or else of all the values."""
    return values.std(0 if values.dim() <= 2 else None, correction=0)


def _identity_grid(images: Tensor) -> Tensor:
    """Return each pixel's own (example, height, width, 2) place, between -1 and 1."""
    identity = torch.eye(2, 3).to(images).expand(len(images), 2, 3)
    return functional.affine_grid(identity, list(images.shape), align_corners=False)


def _resample(images: Tensor, grid: Tensor) -> Tensor:
    """Read each image at the places in `grid`, with its border continued outwards."""
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
