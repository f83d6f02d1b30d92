"""The kinds of network that the estimators try, and their size for a number of rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sublace.base.errors import one_of, positive_integer

# Past this many rows, a regression gains too little from a third kind to pay for it.
_SMALL = 400


@dataclass(frozen=True)
class Recipe:
    """A kind of perceptron, and how it is trained."""

    activation: str
    """The name of a function in `torch.nn.functional`."""
    widths: tuple[int, ...]
    bins: float
    """The factor on the piecewise linear features, which it lacks if this is zero."""
    first_scale: float
    """The factor on the first layer's initial weights. A small one starts nearly linear."""
    gate_rate: float
    """The factor on the learning rate of the inputs' gates."""
    decay: float
    """The decoupled weight decay (Loshchilov and Hutter 2019)."""
    sparsity: float = 0.0
    """An L1 penalty on the gates, which switches idle inputs off."""
    rate: float = 1.0
    """The factor on the estimator's learning rate."""
    jitter: float = 0.0
    """The standard deviation of the noise that is added to the features in training."""
    robust: bool = False
    """Whether a regression's loss has heavy tails."""


_SMOOTH = Recipe("silu", (1, 1, 1), 0, first_scale=0.3, gate_rate=2, decay=0.03, sparsity=0.02)
_BINNED = Recipe("gelu", (1, 1, 1), 0.3, first_scale=1, gate_rate=3, decay=0, robust=True)
_STEPPED = Recipe(
    "relu", (1, 1), 1, first_scale=0.3, gate_rate=1, decay=0.3, sparsity=0.02, rate=0.5, jitter=0.1
)


def choose_recipes(sizes: object, rows: int, classes: bool) -> list[Recipe]:
    """Return the recipes for a table of `rows` rows, with the widths that `sizes` asks for.

    `sizes` is the estimators' `hidden_layer_sizes`: one width, several, or "auto". `classes` says
    that the targets are those.
    """
    recipes = [_SMOOTH, _BINNED] + [_STEPPED] * (classes or rows <= _SMALL)
    if isinstance(sizes, str):
        one_of("hidden_layer_sizes", sizes, ["auto"])
        width = 24 if rows < 200 else 48 if rows < 4000 else 96
        return [replace(each, widths=(width,) * len(each.widths)) for each in recipes]
    listed = sizes if isinstance(sizes, Sequence | np.ndarray) else [sizes]
    widths = tuple(positive_integer("Each of hidden_layer_sizes", width) for width in listed)
    return [replace(each, widths=widths) for each in recipes]


def plan_steps(rows: int, max_epochs: int | str) -> tuple[int, int]:
    """Return the number of rows in a step, and the most steps, for a table of `rows` rows."""
    size = int(np.clip(rows // 32, 128, 512))
    if max_epochs == "auto":
        return size, int(np.clip(min(10 * rows, max(1500, 35 * rows**0.5)), 100, 10_000))
    return size, positive_integer("max_epochs", max_epochs) * math.ceil(rows / size)
