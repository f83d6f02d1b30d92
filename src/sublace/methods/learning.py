"""Learns the layers' priors and the noise during training, by the evidence (Immer et al. 2021)."""

from dataclasses import replace
from typing import Any

import numpy as np

from sublace.curvature.kinds import Curvature
from sublace.curvature.passes import estimate_noise
from sublace.fitting import count_coupled, fit_laplace
from sublace.model.runner import Runner
from sublace.priors import Prior
from sublace.problem import Problem
from sublace.structures.record import Fit
from sublace.training.prior import PriorDescent

# A full curvature is factorised tens of times for each maximum, so it must be small.
_FULL_UP_TO = 1000
# The most that a precision may change at a time, so that the weights can follow it.
_LARGEST_FACTOR = 3.0


class EvidenceLearner:
    """Moves the prior and the likelihood of a `descent` to those of the most Laplace evidence.

    `prior` is the one under which the descent starts.
    """

    def __init__(self, problem: Problem, descent: PriorDescent, prior: Prior) -> None:
        self._descent, self._prior = descent, prior
        self._problem = replace(problem, runner=Runner(descent.network), progress=False)
        self._structure = "full" if len(descent.subset) <= _FULL_UP_TO else "kfac"
        coupled = count_coupled(problem, descent.subset, self._structure)
        self._curvature = Curvature.choose("auto", 1, problem, coupled)

    def step(self) -> None:
        """Move towards the maximum at the present weights, which takes a pass over the data."""
        fit, before = self._maximise(), np.array(self._prior.precisions)
        bounds = before / _LARGEST_FACTOR, before * _LARGEST_FACTOR
        precisions = np.clip(fit.structure.prior.precisions, *bounds)
        self._prior = replace(self._prior, precisions=tuple(precisions.tolist()))
        self._descent.adopt(self._prior, fit.likelihood)

    def settings(self) -> dict[str, Any]:
        """Return the maximum at the present weights, as keyword arguments of `laplace`."""
        fit = self._maximise()
        precision = fit.structure.prior.by_name(fit.structure.subset)
        return {"likelihood": fit.likelihood, "prior_precision": precision}

    def _maximise(self) -> Fit:
        """Fit a Laplace posterior at the present weights, with its prior and its noise tuned."""
        problem = replace(self._problem)  # which forgets the outputs of the earlier weights
        if self._structure == "kfac":  # whose evidence inflates the noise
            problem = replace(problem, likelihood=estimate_noise(problem, problem.data))
        over = self._descent.subset
        return fit_laplace(
            problem, over, self._structure, self._curvature, "evidence_per_layer", None
        )
