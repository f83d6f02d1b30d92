"""Settles what a fit left open once the curvature is known: the noise and the prior."""

from dataclasses import dataclass

from sublace.curvature.evidence import PRECISION_RANGE, NoiseModel, maximise_evidence
from sublace.curvature.passes import Passes
from sublace.likelihoods import Gaussian, Likelihood
from sublace.priors import Prior, PriorPrecision
from sublace.structures import Full, Remainder, Structure
from sublace.subsets import Subset

# An approximate structure counts too many directions as determined by the data, and its evidence
# inflates the noise to match, by up to tens of times. So "auto" leaves the noise to the residuals
# there, and "evidence" does past this factor.
_MOST_INFLATION = 2.0


@dataclass(frozen=True, eq=False)
class Settled:
    structure: Structure
    likelihood: Likelihood
    log_likelihood: float
    reasons: dict[str, str]
    misfit: tuple[int, float] | None = None


def settle(passes: Passes, structure: Structure, tuning: str | None) -> Settled:
    """`tuning` is the `prior_precision` argument, if it asks for the prior to be tuned."""
    given, residuals = passes.problem.likelihood, passes.tally.residuals
    if not isinstance(given, Gaussian) or given.noise is not None or residuals is None:
        structure = with_tuned_prior(structure, tuning) if tuning else structure
        return Settled(structure, given, passes.tally.log_likelihood, {})

    power, factor = passes.curvature.noise_power, 1.0
    reason = "the noise is the root mean square of the residuals"
    assert isinstance(passes.likelihood, Gaussian)
    if (levels := passes.likelihood.noise) is None:  # the passes took it as one
        levels = residuals.noise()
        structure = structure.with_prior(structure.prior, float(levels) ** -power)
    if tuning:
        groups, exact = prior_groups(structure.subset, tuning), isinstance(structure, Full)
        prior = None
        if exact or tuning != "auto" or isinstance(structure, Remainder):
            noise = NoiseModel(residuals.count, residuals.misfit(levels), power)
            prior, factor = maximise_evidence(structure, groups, noise)
        if prior is not None and (exact or factor <= _MOST_INFLATION):
            reason = "the noise is tuned by the evidence"
        else:
            prior, factor = maximise_evidence(structure, groups, None)
        structure = structure.with_prior(prior, factor**-power)
    levels = levels * factor
    likelihood = given.with_settings(noise=levels)
    misfit = residuals.count, residuals.misfit(levels)
    log_likelihood = residuals.log_likelihood(levels)
    return Settled(structure, likelihood, log_likelihood, {"likelihood": reason}, misfit)


def with_tuned_prior(structure: Structure, tuning: str) -> Structure:
    groups = prior_groups(structure.subset, tuning)
    return structure.with_prior(maximise_evidence(structure, groups, None)[0])


def prior_groups(subset: Subset, tuning: PriorPrecision) -> list[int]:
    """For each part, the number of the precision that it shares."""
    layers = [part.layer if tuning == "evidence_per_layer" else "" for part in subset.parts]
    numbers = {layer: number for number, layer in enumerate(dict.fromkeys(layers))}
    return [numbers[layer] for layer in layers]


def tuning_outcome(prior: Prior) -> str:
    low, high = PRECISION_RANGE
    if all(1.01 * low < precision < 0.99 * high for precision in prior.precisions):
        return "tuned by the evidence"
    return "the evidence has no maximum, so its search stopped at a limit: give prior_precision"
