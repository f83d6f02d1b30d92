"""Tunes a factor on the prior's precision by a loss of the user's own."""

import math
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.progress import track_steps
from sublace.tuning.search import find_minimum

_GRID = [10 ** (half / 2) for half in range(-8, 9)]


def find_best_factor(loss: Callable[[float], Any], progress: bool | None) -> float:
    """Return the factor of the least `loss`, and among equals the nearest to 1.

    A loss may have steps or several minima, so a grid comes first, and then a search between the
    best point's neighbours. A loss of NaN or infinity rules its factor out.
    """
    seen: dict[float, float] = {}

    def measure(factor: float) -> float:
        value = loss(factor)
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.item()
        if not isinstance(value, Real):
            shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
            raise SublaceError(
                f"loss returned a {type(value).__name__}{shape}. Have it return one number, such "
                "as a mean over the validation examples."
            )
        seen[factor] = float(value) if math.isfinite(value) else math.inf
        return min(seen[factor], 1e100)  # with which the search can still do its arithmetic

    def best() -> float:
        return min(seen, key=lambda factor: (seen[factor], abs(math.log(factor))))

    for step in track_steps(len(_GRID), "Tuning", progress):
        measure(_GRID[step])
    if seen[best()] == math.inf:
        raise SublaceError("loss is NaN or infinite under every prior. Check what it computes.")
    if len(set(seen.values())) == 1:
        warnings.warn("The loss is the same under every prior, so the prior stays.", stacklevel=4)
        return 1.0
    place = _GRID.index(best())
    find_minimum(measure, _GRID[max(place - 1, 0)], _GRID[min(place + 1, len(_GRID) - 1)])
    if best() in (_GRID[0], _GRID[-1]):
        warnings.warn(
            f"The loss is least at {best():g} times the prior's precision, which is the edge of "
            "the search. Call tune_prior on the result to look further.",
            stacklevel=4,
        )
    return best()
