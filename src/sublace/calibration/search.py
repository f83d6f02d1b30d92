"""Searches along one positive number, on a logarithmic scale."""

import math
from collections.abc import Callable

_HALVINGS = 10


def minimum(loss: Callable[[float], float], low: float, high: float) -> float:
    from scipy.optimize import minimize_scalar  # slow to import

    bounds = math.log(low), math.log(high)
    found = minimize_scalar(lambda log: loss(math.exp(log)), bounds=bounds, options={"xatol": 5e-3})
    return math.exp(found.x)


def least(holds: Callable[[float], bool], low: float, high: float) -> float:
    """The smallest value from which on the condition `holds`, or else `high`."""
    if holds(low):
        return low
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
