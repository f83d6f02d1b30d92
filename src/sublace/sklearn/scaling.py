"""Standardises columns.

`StandardScaler` takes a column for constant once its offset dwarfs its spread, and overflows on
values past 1e154.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Scaling:
    centre: Floats
    scale: Floats

    @classmethod
    def of(cls, values: Floats) -> Scaling:
        """By the mean and standard deviation along the first axis. A constant keeps its unit."""
        low, high = values.min(0) / 2, values.max(0) / 2
        middle, varies = low + high, low < high
        reach = np.where(varies, high - low, 1.0)
        bounded = (values - middle) / reach
        scale = np.where(varies, reach * bounded.std(0), 1.0)
        return cls(np.asarray(middle + reach * bounded.mean(0)), scale)

    def standardised(self, values: Floats) -> Floats:
        return (values - self.centre) / self.scale

    def restored(self, values: Floats) -> Floats:
        return self.centre + self.scale * values
