"""Adds data to a Laplace posterior, whose weights may have been trained on or may drift.

Drifting weights follow a Wiener process. A step of it widens the posterior, and the new data then
move its mean and narrow it again. For a linear model with Gaussian noise, that is the filter of
Kalman (1960). For a network it is the iterated extended Kalman filter (Bell and Cathey 1993).
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from sublace.fitting import extend_fit
from sublace.inference.log_posterior import LogPosterior
from sublace.jacobians.jacobian import Jacobian
from sublace.posteriors.base import FittedModel, Weights
from sublace.posteriors.laplace import LaplaceBackend
from sublace.problem import Problem
from sublace.structures.record import Fit

_MOST_STEPS = 100

OpenProblem = Callable[[nn.Module], AbstractContextManager[Problem]]
"""A function from a model to the problem of that model on the new data."""


def update_laplace(
    backend: LaplaceBackend, model: nn.Module | None, drift: float, open_with: OpenProblem
) -> LaplaceBackend:
    """Return the backend with the new data. `model` and `drift` are those of `Posterior.update`."""
    fitted, network = backend.fitted, backend.fitted.network
    latest = network.model if model is None else model
    with open_with(latest) as problem:
        problem.network.results = network.results  # as the earlier curvature read them
        if model is None:
            fitted.check(thoroughly=True)
        backend.subset.parameters_of(latest)
        structure = backend.fit.structure.to(problem.network.device)
        fit = replace(backend.fit, structure=structure.drifted(drift) if drift else structure)
        if model is not None or not drift:
            origin = fitted.origin if model is None else None
            now = replace(FittedModel.of(problem.runner), origin=origin)
            moved = drift > 0 or now.fingerprint != fitted.fingerprint
            steps = tuple(step for step in backend.steps if not (step.adaptive and moved))
            return LaplaceBackend.around(extend_fit(fit, problem, moved), steps, now)
        followed = fitted.moved_to(_find_mode(problem, fit))
    updated = update_laplace(backend, followed.network.model, drift, open_with)
    return replace(updated, fitted=replace(updated.fitted, origin=followed.origin))


def _find_mode(problem: Problem, earlier: Fit) -> Weights:
    """Return the weights at the mode of the new data's likelihood times an `earlier` fit.

    The search runs in coordinates that the updated precision whitens, so that it ends at once
    where that precision is exact.
    """
    from scipy.optimize import minimize  # slow to import

    before, after = earlier.structure, extend_fit(earlier, problem, moved=True).structure
    subset, network, copy = before.subset, problem.network, problem.private_copy()
    with copy.borrowed():
        # Its prior is the earlier precision's diagonal part, centred on the present weights.
        density = LogPosterior(problem, copy, earlier, network.model, None, replay=True)

        def to_change(point: NDArray[np.float64]) -> torch.Tensor:
            noise = torch.tensor(point[None]).to(after.like)
            return after.apply_covariance_root(noise).to(density.precisions)

        def loss(point: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            value, gradient = density(change := to_change(point))
            pull = before.precision_matvec(change) - density.precisions * change
            slope = Jacobian.from_rows(subset, (pull - gradient)[:, None].to(after.like))
            whitened = after.whitened_rows(slope).flatten().double().cpu().numpy()
            return float((change * pull).sum() / 2 - value), whitened

        options = {"maxiter": _MOST_STEPS, "ftol": 0}
        found = minimize(
            loss, np.zeros(after.columns), jac=True, method="L-BFGS-B", options=options
        )
    return subset.displaced(network.parameters, to_change(found.x)[0])
