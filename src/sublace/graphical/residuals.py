"""The shape of a node's noise, as a mixture of normals.

scikit-learn's `GaussianMixture` would give a lone outlier a narrow component of its own, and that
row would then score as a likely one.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from sublace.data.scaling import Floats

_MOST_COMPONENTS = 6
_MOST_STEPS = 100
_LEAST_VARIANCE = 1e-4
# Expectation maximisation stops once a step gains less than this many nats for each residual.
_LEAST_GAIN = 5e-5


@dataclass(frozen=True)
class Mixture:
    """A mixture of normals, which is the standard normal by default."""

    weights: tuple[float, ...] = (1.0,)
    means: tuple[float, ...] = (0.0,)
    variances: tuple[float, ...] = (1.0,)

    @classmethod
    def fit(cls, residuals: Floats) -> Self:
        """Return the mixture that the Bayesian information criterion favours."""
        best = cls(variances=(max(1.0, float(np.mean(residuals**2))),))
        most = best._share(residuals)[1]
        ranks = residuals.argsort().argsort() / len(residuals)
        distances = np.abs(residuals - np.median(residuals)).argsort().argsort() / len(residuals)
        for count in range(2, _MOST_COMPONENTS + 1):
            # Slices of the values find several modes, and rings about the median heavy tails.
            starts = (np.eye(count)[(r * count).astype(int)].T for r in (ranks, distances**4))
            found, fit = max((cls._climb(residuals, s) for s in starts), key=lambda pair: pair[1])
            if (score := fit - found.penalty(len(residuals))) > most:
                best, most = found, score
            elif count > len(best.weights) + 1 or len(best.weights) == 1:
                break
        return best

    def penalty(self, count: int) -> float:
        """Return what the criterion charges for the further components, given so many values."""
        return 1.5 * (len(self.weights) - 1) * math.log(count)

    @classmethod
    def _climb(cls, residuals: Floats, shares: Floats) -> tuple[Self, float]:
        """Return a mixture and its log-likelihood, by EM from (component, residual) `shares`."""
        middle, before = np.median(residuals), -math.inf
        for _ in range(_MOST_STEPS):
            counts = shares.sum(1) + 1e-6
            means = shares @ residuals / counts
            squares = (shares * (residuals - means[:, None]) ** 2).sum(1)
            # One imagined residual at the median keeps a rare component as wide as it is far.
            variances = (squares + (means - middle) ** 2) / (counts + 1) + _LEAST_VARIANCE
            parts = counts / counts.sum(), means, variances
            mixture = cls(*(tuple(each.tolist()) for each in parts))
            shares, fit = mixture._share(residuals)
            if fit - before < _LEAST_GAIN * len(residuals):
                break
            before = fit
        return mixture, fit

    def _share(self, residuals: Floats) -> tuple[Floats, float]:
        """Return each component's share in each residual, and the log-likelihood."""
        weights, means, variances = (np.array(each)[:, None] for each in vars(self).values())
        logs = np.log(weights / np.sqrt(2 * np.pi * variances))
        logs = logs - (residuals - means) ** 2 / (2 * variances)  # (component, residual)
        peak = logs.max(0)
        shares = np.exp(logs - peak)
        total = shares.sum(0)
        return shares / total, float((peak + np.log(total)).sum())
