"""From a problem and a subset to a Gaussian: the curvature, the noise and the prior."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sublace.curvature import dense, implicit, kronecker, low_rank, remainder
from sublace.curvature.passes import Passes, check_finite
from sublace.curvature.record import Calibration, Fit, Record
from sublace.curvature.seeds import Curvature
from sublace.curvature.tuning import prior_groups, settle, tuning_outcome, with_tuned_prior
from sublace.errors import SublaceError, one_of, positive_integer
from sublace.fingerprint import checksum
from sublace.jacobians.engine import Linearisation
from sublace.likelihoods import Gaussian
from sublace.likelihoods.classification import Classification
from sublace.priors import Prior, PriorMean, PriorPrecision, make_prior, resolve_precisions
from sublace.problem import Problem
from sublace.structures import Implicit, Remainder, Structure
from sublace.subsets import Subset

_ALWAYS_FULL = 2048

# Each takes the passes, the prior, and an earlier structure of its kind to add to, if any.
BUILDERS: dict[str, Callable[[Passes, Prior, Any], Structure]] = {
    "full": dense.full,
    "diag": dense.diagonal,
    "kfac": kronecker.kfac,
    "ekfac": kronecker.ekfac,
    "inf": kronecker.inf,
    "low_rank": low_rank.low_rank,
    "implicit": implicit.implicit,
}


def fit(
    problem: Problem,
    subset: Subset,
    structure: str,
    curvature: Curvature,
    prior_precision: PriorPrecision,
    prior_mean: PriorMean,
    rank: int | None = None,
) -> Fit:
    reasons = {}
    if one_of("structure", structure, ["auto", *BUILDERS]) == "auto":
        structure, reasons["structure"] = _automatic(problem, subset, curvature)
    _check_combination(structure, curvature, rank)
    prior = make_prior(problem.network, subset, prior_precision, prior_mean)
    passes = first_passes(problem, subset, curvature, prior, prior_precision, structure, rank)
    gaussian: Structure
    if structure == "implicit" and isinstance(prior_precision, str):
        # Draws cannot change their prior afterwards.
        gaussian = implicit.implicit(passes, prior, None, prior_groups(subset, prior_precision))
    else:
        gaussian = BUILDERS[structure](passes, prior, None)
    return concluded(passes, gaussian, prior_precision, reasons)


def first_passes(
    problem: Problem,
    subset: Subset,
    curvature: Curvature,
    prior: Prior,
    prior_precision: PriorPrecision,
    structure: str = "full",
    rank: int | None = None,
) -> Passes:
    # An unknown noise only scales the curvature, unless there are several columns to weigh.
    likelihood, noise_first, scale_known = problem.likelihood, False, True
    if isinstance(likelihood, Gaussian) and likelihood.noise is None:
        columns = likelihood.by_column(problem.sample_output).shape[1]
        noise_first = scale_known = columns > 1 or structure == "implicit"
    floor = min(prior.precisions) if scale_known and not isinstance(prior_precision, str) else None
    linearisation = Linearisation(problem.runner, subset)
    return Passes(problem, linearisation, curvature, floor, rank, noise_first)


def concluded(
    passes: Passes,
    gaussian: Structure,
    prior_precision: PriorPrecision,
    reasons: dict[str, str] | None = None,
) -> Fit:
    """Settle the noise and the prior of the structure that the `passes` gave, and record it all."""
    problem = passes.problem
    tuning = prior_precision if isinstance(prior_precision, str) else None
    _check(problem, gaussian)
    settled = settle(passes, gaussian, None if isinstance(gaussian, Implicit) else tuning)
    reasons = (reasons or {}) | settled.reasons
    if tuning:
        reasons["prior"] = tuning_outcome(settled.structure.prior)
    if not any(tensor.any() for tensor in gaussian.tensors().values()):
        reasons["subset"] = "no training example depends on these weights, so choose others"
    if not problem.runner.divisible(problem.data.first):
        reasons["curvature"] = "in whole batches, which could not be cut or checked for mixing"
    tally = passes.tally
    record = Record(
        tally.examples,
        settled.log_likelihood,
        passes.curvature,
        tally.treatments,
        reasons,
        problem.data.first.arity,
        passes.notes,
        settled.misfit,
    )
    return Fit(passes.linearisation, settled.likelihood, settled.structure, record)


def extend(earlier: Fit, problem: Problem, moved: bool) -> Fit:
    """Add the curvature of more data, at weights that may have `moved` since."""
    structure, record = earlier.structure, earlier.record
    linearisation = Linearisation(problem.runner, structure.subset)
    passes = Passes(problem, linearisation, record.curvature, min(structure.prior.precisions))
    if isinstance(structure, Remainder):
        structure = remainder.updated(passes, structure)
    else:
        structure = BUILDERS[structure.name](passes, structure.prior, structure)
    _check(problem, structure)
    tally = passes.tally
    before = None if moved else record.log_likelihood
    record = replace(
        record,
        examples=record.examples + tally.examples,
        log_likelihood=None if before is None else before + tally.log_likelihood,
        treatments=tally.treatments | record.treatments,
        notes=[*record.notes, *passes.notes],
        misfit=None,
    )
    return Fit(linearisation, earlier.likelihood, structure, record, earlier.calibration)


def change_prior(earlier: Fit, prior_precision: PriorPrecision) -> Fit:
    structure, network = earlier.structure, earlier.linearisation.runner.network
    precisions = resolve_precisions(network, structure.subset, prior_precision)
    structure = structure.with_prior(replace(structure.prior, precisions=precisions))
    reasons = {key: text for key, text in earlier.record.reasons.items() if key != "prior"}
    if isinstance(prior_precision, str):
        earlier.record.known_log_likelihood()
        structure = with_tuned_prior(structure, prior_precision)
        reasons["prior"] = tuning_outcome(structure.prior)
    scale = earlier.calibration.scale
    if isinstance(earlier.likelihood, Classification):  # whose scale made up for the old prior
        reasons.pop("likelihood", None)
        scale = 1.0
    record = replace(earlier.record, reasons=reasons)
    return replace(earlier, structure=structure, record=record, calibration=Calibration(scale))


def _check(problem: Problem, structure: Structure) -> None:
    check_finite(*structure.tensors().values())
    if problem.ranks.size > 1:
        # Eigenvectors that were rounded differently can differ wholly, and then so did the sums.
        tensors = *structure.tensors().values(), *structure.subset.tensors().values()
        problem.ranks.agree(
            (structure.subset.names, *map(checksum, tensors)),
            "their subsets or their rounding",
            "Make the same call on each, on the same kind of device and number of threads.",
        )


def full_fits(problem: Problem, subset: Subset) -> bool:
    return len(subset) <= _ALWAYS_FULL or 32 * len(subset) ** 2 <= problem.budget


def _automatic(problem: Problem, subset: Subset, curvature: Curvature) -> tuple[str, str]:
    if full_fits(problem, subset):
        return "full", "a full covariance fits the budget"
    reason = "a full covariance exceeds the budget"
    if curvature.kind == "hessian":
        return "low_rank", reason
    if subset.support is not subset or any(part.chosen is not None for part in subset.parts):
        return "diag", f"{reason}, and Kronecker blocks need whole parameters"
    return "kfac", reason


def _check_combination(structure: str, curvature: Curvature, rank: int | None) -> None:
    if curvature.kind == "hessian" and structure not in ("full", "low_rank"):
        raise SublaceError(
            f'curvature="hessian" does not go with structure="{structure}", which needs a sum of '
            'outer products. Use structure="full" or "low_rank", or curvature="ggn".'
        )
    if rank is not None:
        positive_integer("rank", rank)
        if structure not in ("inf", "low_rank", "implicit"):
            raise SublaceError(
                f'structure="{structure}" has no rank. Leave it out, or use "inf", "low_rank" or '
                '"implicit".'
            )
