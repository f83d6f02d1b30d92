"""Tunes a fit's prior and scale by how well it predicts, so that the posterior does no harm."""

from dataclasses import replace

from sublace.base.fingerprint import checksum
from sublace.calibration import Step
from sublace.priors import PriorPrecision, is_automatic
from sublace.problem import Problem
from sublace.structures.record import Fit
from sublace.tuning.no_harm import tune_without_harm
from sublace.tuning.objective import TuningObjective
from sublace.tuning.validation import tune_on_validation


def tune_on_predictions(
    fit: Fit, problem: Problem, prior_precision: PriorPrecision
) -> tuple[Fit, tuple[Step, ...]]:
    """Return the fit with its prior and scale tuned, and the steps that its predictions need.

    It takes one pass over the validation data. Without any, a classifier whose `prior_precision` is
    "auto" is tuned on a sample of the training data, and any other fit is returned as it is.
    """
    prior = fit.structure.prior
    given = prior.precisions, [checksum(each) for each in prior.per_weight]
    asked = prior_precision if isinstance(prior_precision, str) else given
    problem.ranks.agree(asked, "prior_precision", "Pass the same on each.")
    automatic = is_automatic(prior_precision)
    free_prior = automatic and not fit.structure.holds_draws
    if problem.validation is not None:
        objective = TuningObjective.on_validation(fit, problem, free_prior)
        setting, reason = tune_on_validation(objective)
    elif automatic and fit.likelihood.tunable == "logits":
        objective = TuningObjective.on_training_sample(fit, problem, free_prior)
        setting, reason = tune_without_harm(objective)
    else:
        return fit, ()
    (tuned, steps), reasons = objective.apply(setting), dict(fit.record.reasons)
    if setting.factor != 1:
        reasons["prior"] = f"{setting.factor:.3g} times the evidence's, {reason}"
        if problem.validation is not None and objective.is_at_edge(setting):
            reasons["prior"] += "; that is the edge of the search, so the data do not settle it"
    if setting.scale != 1:
        subject = "the logits are" if objective.classifies else "the noise is"
        reasons["likelihood"] = f"{subject} scaled by {setting.scale:.3g}, {reason}"
    return replace(tuned, record=replace(tuned.record, reasons=reasons)), steps
