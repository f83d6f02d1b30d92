"""The transformation under which a positive, skewed target is nearest to normal.

It is `log(1 + bend y) / bend` for the standardised target y. That is the logarithm of the target
plus a constant (Box and Cox 1964), and tends to y itself as the bend tends to zero.
"""

import numpy as np
import torch
from sklearn.linear_model import BayesianRidge
from torch import Tensor

from sublace.data.scaling import Floats

NO_BEND = 1e-30
# The constants that are tried, as shares of the target's mean.
_OFFSETS = 3.0, 1.0, 0.3, 0.1, 0.02, 0.001
# The nats by which a bend's evidence must beat that of none.
_LEAST_GAIN = 3.0
_LARGEST_EXPONENT = 30.0


def warp(values: Tensor, bend: Tensor) -> Tensor:
    """Transform standardised targets. One below the transformation's range gives minus infinity."""
    return (bend * values).clamp(min=-1).log1p() / bend


def unwarp(values: Tensor, bend: Tensor) -> Tensor:
    """Return the standardised targets that `warp` would turn into these values."""
    return (bend * values).clamp(max=_LARGEST_EXPONENT).expm1() / bend


def choose_bend(features: Floats, target: Floats, zero: float) -> float:
    """Return the bend under which a linear model of the features has the greatest evidence.

    The standardised `target` is never below `zero`, which is where the real one is zero.
    """

    def log_evidence(bend: float) -> float:
        warped = warp(torch.from_numpy(target), torch.tensor(bend, dtype=torch.float64)).numpy()
        spread = warped.std()
        model = BayesianRidge(max_iter=30, compute_score=True).fit(features, warped / spread)
        return float(model.scores_[-1] - np.log(spread * (1 + bend * target)).sum())

    if zero >= 0 or not target.std():
        return NO_BEND
    # A heap of zeros has ever more density under a smaller constant, and says nothing of the rest.
    least = 3 * np.mean(target <= zero)
    bends = [-1 / (zero * (1 + offset)) for offset in _OFFSETS if offset >= least]
    scores = {bend: log_evidence(bend) for bend in bends}
    scores[NO_BEND] = log_evidence(NO_BEND) + _LEAST_GAIN
    return max(scores, key=scores.__getitem__)
