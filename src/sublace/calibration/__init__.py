"""Steps that turn a prediction into a better one, after any kind of posterior.

To add one, subclass `Step` in a new file and import it here. A posterior applies its steps to each
prediction in order, and saves them in its file. A method attaches them as its backend's `steps`.
"""

from sublace.calibration.conformal import Conformal
from sublace.calibration.distances import Distances
from sublace.calibration.labels import Soften
from sublace.calibration.scale import Scale
from sublace.calibration.step import Step
from sublace.calibration.values import Hedge

__all__ = ["Conformal", "Distances", "Hedge", "Scale", "Soften", "Step"]
