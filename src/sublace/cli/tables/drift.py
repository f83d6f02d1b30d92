"""Widens the intervals of rows that lie beyond the period of a fit with --time.

Validation in time order measures the errors over horizons shorter than the table. Beyond them the
relation is assumed to go on drifting as a random walk, which doubles the variance once the horizon
is as long as the table.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sublace.cli.tables.column import Floats
from sublace.cli.tables.features import Category, Feature
from sublace.cli.tables.planning import Plan
from sublace.prediction.prediction import Prediction

_NO_ERROR_BAR = 1e-12


@dataclass(frozen=True)
class Drift:
    """Which of the inputs is the time, and its first and last values in training."""

    position: int
    first: float
    last: float

    @classmethod
    def find(cls, plan: Plan, features: Sequence[Feature], rows: Floats) -> "Drift | None":
        """Measure the period of the (row, input) `rows`, if they hold a regression's time."""
        position = 0
        for feature, column in zip(features, plan.inputs, strict=True):
            if feature.name == plan.time and not isinstance(feature, Category):
                time = rows[:, position]
                if np.ptp(time) > 0 and not column.holds_clocks and not plan.target.classes:
                    return cls(position, float(time.min()), float(time.max()))
            position += feature.width
        return None

    def widen(self, result: Prediction, rows: Floats) -> Prediction:
        """Add to the prediction of the (row, input) `rows` the noise that their horizon brings."""
        horizon = np.fmax(rows[:, [self.position]] - self.last, 0) / (self.last - self.first)
        if not horizon.any():
            return result
        # The drift goes in as an error bar, which takes the place of any that the rows have.
        bare = result.given(noise=_NO_ERROR_BAR)
        variance = result.aleatoric - bare.aleatoric + torch.from_numpy(horizon) * bare.total
        return result.given(noise=variance.clamp(min=_NO_ERROR_BAR**2).sqrt())
