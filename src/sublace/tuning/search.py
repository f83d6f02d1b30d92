"""Searches along one positive number, on a logarithmic scale."""

import math
from collections.abc import Callable

_HALVINGS = 10


def find_minimum(loss: Callable[[float], float], low: float, high: float) -> float:
    """Return the value from `low` to `high` that minimises `loss`, to about half a percent."""
    from scipy.optimize import minimize_scalar  # slow to import

    bounds = math.log(low), math.log(high)
    found = minimize_scalar(lambda log: loss(math.exp(log)), bounds=bounds, options={"xatol": 5e-3})
    return math.exp(found.x)


def find_least(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Bisect for the least value from `low` to `high` at which a condition `holds`.

    The condition must stay true for all larger values. If it never holds, `high` is returned.
    """
    if holds(low):
        return low
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
