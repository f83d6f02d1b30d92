"""Tunes the prior, and a Gaussian's noise, by the Laplace evidence (MacKay 1992).

For k weights w, a prior of mean m and precision d, and the posterior's precision P:

    log evidence = log p(data | w) + (k log d - d |w - m|^2 - log det P) / 2

Its gradient in log d is (gamma - d |w - m|^2) / 2, where gamma = k - d tr P^-1 counts the
directions that the data determine. No step passes over the data again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sublace.priors import Prior
from sublace.priors.groups import PRECISION_RANGE, Vector, prior_at, typical_precisions
from sublace.structures import Structure
from sublace.structures.complexity import MANY

_NOISE_FACTOR_RANGE = 1e-3, 1e9


@dataclass(frozen=True)
class NoiseModel:
    """How the evidence depends on a factor s on the noise at which the curvature was taken."""

    observations: float
    """The number of residuals."""
    misfit: float
    """The sum of the squared, standardised residuals at s = 1."""
    power: int
    """The curvature is proportional to s^-power."""


def maximise_evidence(
    structure: Structure, groups: Sequence[int], noise: NoiseModel | None
) -> tuple[Prior, float]:
    """Return the prior and the factor on the noise that maximise the evidence.

    `groups` gives each part of the subset the number of the prior precision that it shares. Without
    a `noise` model, the noise stays as it is and the factor is 1.
    """
    from scipy.optimize import minimize  # slow to import, and needed only here

    prior, count = structure.prior, max(groups) + 1
    sizes = np.bincount(groups, prior.sizes)
    distances = np.bincount(groups, np.multiply(prior.distances, prior.factors))
    shared = structure.complexity() if count == 1 and not prior.relative else None

    def complexity(precisions: Vector, scale: float) -> tuple[float, Vector]:
        """Return log det P - k log d, and how many directions the data determine in each group."""
        if shared and (found := shared(scale / precisions[0])):
            return found[0], np.array(found[1:])
        trial = structure.with_prior(prior_at(prior, groups, precisions), scale)
        log_det = trial.log_det() - float(sizes @ np.log(precisions))
        return log_det, np.bincount(groups, trial.count_determined()).astype(np.float64)

    def loss(logs: Vector) -> tuple[float, Vector]:
        """Return the negative log evidence and its gradient, at log precisions and a log factor."""
        precisions, factor = np.exp(logs[:count]), math.exp(logs[count])
        log_det, determined = complexity(precisions, factor**-noise.power if noise else 1.0)
        value = (precisions @ distances + log_det) / 2
        slope = np.append((precisions * distances - determined) / 2, 0.0)
        if noise is not None:
            misfit = noise.misfit / factor**2
            value += misfit / 2 + noise.observations * logs[count]
            slope[count] = noise.observations - misfit - noise.power * determined.sum() / 2
        return float(value), slope

    bounds = np.log([PRECISION_RANGE] * count + [_NOISE_FACTOR_RANGE if noise else (1.0, 1.0)])
    typical = typical_precisions(prior, groups)
    start = np.log(np.append(typical, 1.0))
    # In nats for each e-fold of a precision. Float32 variances are too rough for much less.
    tolerance = 1e-6
    if not (shared and shared(1 / typical[0])) and structure.like.dtype == torch.float32:
        tolerance = 0.05 if len(structure.subset) <= MANY else 2.0
    options = {"ftol": 1e-12, "gtol": tolerance, "maxiter": 200}
    result = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    best = np.exp(result.x)
    return prior_at(prior, groups, best[:count]), float(best[count])
