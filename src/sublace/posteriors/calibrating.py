"""Gives a posterior's backend the steps of a calibration."""

from dataclasses import replace

import torch

from sublace.calibration.fitting import Calibrator, fit_novelty
from sublace.calibration.shifts import Shift
from sublace.data.batch import Batch
from sublace.model.outputs import COUPLED_OUTPUTS
from sublace.posteriors.base import PosteriorBackend
from sublace.posteriors.guard import warn_if_unsound
from sublace.posteriors.laplace import LaplaceBackend
from sublace.posteriors.posterior import Posterior
from sublace.prediction.options import Options
from sublace.prediction.prediction import Prediction
from sublace.priors import PriorPrecision, is_automatic
from sublace.problem import Problem
from sublace.structures import Remainder
from sublace.structures.record import Fit
from sublace.tuning.predictions import tune_on_predictions


def calibrate_backend(
    backend: PosteriorBackend,
    problem: Problem,
    shifts: list[Shift | str],
    has_data: bool,
    scale_noise: bool,
) -> PosteriorBackend:
    """Return the backend with a new calibration on the problem's validation data.

    It has none if those are too few to divide. The last three arguments are those of
    `Calibrator.fit`.
    """
    plain = backend.without_adaptive_steps()

    def predict(batches: list[Batch], variance: bool) -> list[tuple[Batch, Prediction]]:
        method = "map" if plain.linearised and not variance else "auto"
        options = Options(method, seed=problem.seed, memory=problem.budget, progress=False)
        found: list[tuple[Batch, Prediction]] = []
        plain.predict_chunks(
            batches, options, lambda chunk, prediction: found.append((chunk, prediction))
        )
        return found

    problem = replace(problem, likelihood=plain.likelihood)
    random = torch.Generator().manual_seed(problem.seed)
    steps = Calibrator(problem, predict, plain.linearised, random).fit(
        shifts, has_data, scale_noise
    )
    return replace(plain, steps=(*plain.steps, *steps))


def calibrate_by_default(
    fit: Fit, problem: Problem, prior_precision: PriorPrecision, calibration: str
) -> Posterior:
    """Tune a Laplace fit, and calibrate it as the `calibration` argument of `laplace` says."""
    tuned, steps = tune_on_predictions(fit, problem, prior_precision)
    backend: PosteriorBackend = LaplaceBackend.around(tuned, steps)
    warn_if_unsound(backend, problem)
    # A classifier's probabilities hardly feel an error of this size, but an interval does.
    if isinstance(tuned.structure, Remainder) and tuned.likelihood.tunable != "logits":
        tuned.structure.warn_if_capped()
    if calibration == "auto" and problem.validation is not None:
        # So many outputs shared one variance in the tuning. Their own may ask for another noise.
        shared = problem.sample_output.numel() > COUPLED_OUTPUTS
        rescale = shared and problem.likelihood.tunable is not None
        backend = calibrate_backend(backend, problem, ["auto"], has_data=True, scale_noise=rescale)
    elif calibration == "auto" and is_automatic(prior_precision):
        backend = replace(backend, steps=(*backend.steps, *fit_novelty(problem)))
    return Posterior(backend)
