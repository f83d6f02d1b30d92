"""Calibration by one factor for all inputs, as in temperature scaling (Guo et al. 2017)."""

from dataclasses import dataclass, replace

from sublace.calibration.step import Step
from sublace.prediction.prediction import Prediction


@dataclass(frozen=True, eq=False)
class Scale(Step):
    """A step that multiplies the logits' mean, or a predicted noise, by `factor`."""

    name = "scale"

    factor: float

    def __call__(self, prediction: Prediction) -> Prediction:
        return replace(prediction, _predictive=prediction._predictive.scaled(self.factor))
