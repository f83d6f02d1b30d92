"""Estimates the noise and tunes the prior by the evidence, once the curvature is known."""

from dataclasses import dataclass

from sublace.curvature.passes import DataPasses
from sublace.likelihoods import Likelihood
from sublace.likelihoods.residuals import Residuals
from sublace.priors import Prior
from sublace.priors.groups import PRECISION_RANGE, prior_groups
from sublace.structures import Structure
from sublace.tuning.evidence import NoiseModel, maximise_evidence

# An approximate structure counts too many directions as determined by the data, and its evidence
# inflates the noise to match, by up to tens of times. So "auto" leaves the noise to the residuals
# there, and "evidence" does past this factor.
_MOST_INFLATION = 2.0


@dataclass(frozen=True, eq=False)
class EvidenceOptimum:
    """A structure and a likelihood whose prior and noise are no longer open."""

    structure: Structure
    likelihood: Likelihood
    log_likelihood: float
    """The training data's log-likelihood under that likelihood."""
    reasons: dict[str, str]
    """How the noise was found, for the summary, if it was estimated."""
    misfit: tuple[float, float] | None = None
    """For a Gaussian's noise, the number of residuals and their standardised squares' sum."""


def tune_by_evidence(
    passes: DataPasses, structure: Structure, tuning: str | None
) -> EvidenceOptimum:
    """Estimate an unknown noise, and tune the prior of the structure that `passes` gave.

    `tuning` is the `prior_precision` argument if that asks for the prior to be tuned, or None to
    keep the prior. The noise is the residuals' root mean square unless the evidence can be trusted
    to tune it along with the prior.
    """
    likelihood, residuals = passes.problem.likelihood, passes.tally.residuals
    if not likelihood.needs_noise or not isinstance(residuals, Residuals):
        structure = with_tuned_prior(structure, tuning) if tuning else structure
        found = {"likelihood": "the noise is estimated by maximum likelihood"}
        reasons = found if likelihood.needs_noise else {}
        tally, likelihood = passes.tally, passes.likelihood
        total, given = tally.log_probs.total, tally.misfit(likelihood)
        return EvidenceOptimum(structure, likelihood, total, reasons, given)

    power, factor = passes.curvature.noise_power, 1.0
    reason = "the noise is the root mean square of the residuals"
    if (likelihood := passes.likelihood).needs_noise:  # the passes took it as one
        likelihood = residuals.estimate()
        structure = structure.with_prior(structure.prior, float(residuals.noise()) ** -power)
    if tuning:
        groups, exact = prior_groups(structure.subset, tuning), structure.exact
        prior = None
        if structure.correlated or tuning != "auto":
            noise = NoiseModel(residuals.count, residuals.misfit(likelihood), power)
            prior, factor = maximise_evidence(structure, groups, noise)
        if prior is not None and (exact or factor <= _MOST_INFLATION):
            reason = "the noise is tuned by the evidence"
        else:
            prior, factor = maximise_evidence(structure, groups, None)
        structure = structure.with_prior(prior, factor**-power)
    likelihood = likelihood.scale_noise(factor)
    misfit = residuals.count, residuals.misfit(likelihood)
    log_likelihood = residuals.log_likelihood(likelihood)
    return EvidenceOptimum(structure, likelihood, log_likelihood, {"likelihood": reason}, misfit)


def with_tuned_prior(structure: Structure, tuning: str) -> Structure:
    """Return the structure under the prior that maximises the evidence, at a fixed noise.

    `tuning` is the `prior_precision` argument, which says whether each layer has its own precision.
    """
    groups = prior_groups(structure.subset, tuning)
    return structure.with_prior(maximise_evidence(structure, groups, None)[0])


def describe_tuning(prior: Prior) -> str:
    """Say for the summary that the evidence chose `prior`, or that its search hit a limit."""
    low, high = PRECISION_RANGE
    parts = zip(prior.precisions, prior.factors, strict=True)
    if all(1.01 * low < precision / factor < 0.99 * high for precision, factor in parts):
        return "tuned by the evidence"
    return "the evidence has no maximum, so its search stopped at a limit: give prior_precision"
