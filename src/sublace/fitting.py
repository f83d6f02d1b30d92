"""Fits a Laplace posterior over a subset: sums the curvature, then sets the noise and the prior."""

import json
import math
import warnings
from dataclasses import replace

import torch

from sublace.base.errors import SublaceError, one_of, positive_integer
from sublace.base.fingerprint import checksum
from sublace.curvature.kinds import Curvature
from sublace.curvature.passes import DataPasses, check_finite
from sublace.jacobians.engine import Linearisation
from sublace.priors import (
    Prior,
    PriorMean,
    PriorPrecision,
    is_automatic,
    make_prior,
    resolve_precisions,
)
from sublace.problem import Problem
from sublace.structures import STRUCTURES, Kernel, Remainder, Structure
from sublace.structures.record import Fit, Record
from sublace.subsets import Subset
from sublace.tuning.noise import describe_tuning, tune_by_evidence, with_tuned_prior

_ALWAYS_FULL = 2048
# A Fisher whose rows determine over this share of their number gives variances a third too large.
_MOST_DETERMINED = 0.25


def fit_laplace(
    problem: Problem,
    subset: Subset,
    structure: str,
    curvature: Curvature,
    prior_precision: PriorPrecision,
    prior_mean: PriorMean,
    rank: int | None = None,
    size: int | None = None,
) -> Fit:
    """Fit a Gaussian with the named `structure` over `subset`, or choose one if that is "auto".

    A prior that is to be tuned is tuned by the evidence alone. The other arguments are those of
    `laplace`, and `problem` holds its model, data and likelihood.
    """
    reasons = {}
    prior = make_prior(problem.network, subset, prior_precision, prior_mean)
    if one_of("structure", structure, ["auto", *_list_structures("selectable")]) == "auto":
        structure, reasons["structure"] = _choose_structure(problem, subset, curvature)
        if structure == "kfac" and prior.per_weight:
            structure = "diag"
            reasons["structure"] += ", and Kronecker blocks cannot hold a prior for each weight"
    kind = STRUCTURES[structure]
    _check_combination(kind, curvature, rank, size)
    prior = kind.admit(prior)
    if is_automatic(prior_precision):
        prior = prior.in_units(subset, problem.units)
    passes = plan_passes(problem, subset, curvature, prior, prior_precision, kind.holds_draws, rank)
    gaussian = kind.fit(passes, prior) if size is None else Kernel.over_few(passes, prior, size)
    return finalise_fit(passes, gaussian, prior_precision, **reasons)


def plan_passes(
    problem: Problem,
    subset: Subset,
    curvature: Curvature,
    prior: Prior,
    prior_precision: PriorPrecision,
    noise_first: bool = False,
    rank: int | None = None,
) -> DataPasses:
    """Return the passes over the training data that will sum the curvature of `subset`.

    None is run yet. `noise_first` asks that an unknown noise be estimated before any curvature is
    taken, for a structure that cannot be rescaled afterwards.
    """
    # An unknown noise only scales the curvature, unless there are several columns to weigh.
    likelihood, output = problem.likelihood, problem.sample_output
    unknown = likelihood.needs_noise
    noise_first = unknown and (noise_first or likelihood.count_noise_levels(output) > 1)
    tuning = prior_precision if isinstance(prior_precision, str) else None
    floor = None if tuning or (unknown and not noise_first) else min(prior.precisions)
    linearisation = Linearisation(problem.runner, subset)
    return DataPasses(problem, linearisation, curvature, floor, rank, noise_first, tuning)


def finalise_fit(
    passes: DataPasses, gaussian: Structure, prior_precision: PriorPrecision, **reasons: str
) -> Fit:
    """Set the noise and the prior of the structure that `passes` gave, and record the fit.

    `reasons` are the caller's own explanations for the summary, by subject.
    """
    problem = passes.problem
    tuning = prior_precision if isinstance(prior_precision, str) else None
    _check_result(problem, gaussian)
    optimum = tune_by_evidence(passes, gaussian, None if gaussian.holds_draws else tuning)
    reasons |= optimum.reasons
    _warn_of_few_draws(passes, optimum.structure)
    if tuning:
        reasons["prior"] = describe_tuning(optimum.structure.prior)
    if not any(tensor.any() for tensor in gaussian.tensors().values()):
        reasons["subset"] = "no training example depends on these weights, so choose others"
    if not problem.runner.divisible(problem.data.first):
        reasons["curvature"] = "in whole batches, which could not be cut or checked for mixing"
    tally = passes.tally
    record = Record(
        tally.examples,
        optimum.log_likelihood,
        passes.curvature,
        tally.treatments,
        reasons,
        problem.data.first.arity,
        passes.notes,
        optimum.misfit,
        top_classes=True,
    )
    return Fit(passes.linearisation, optimum.likelihood, optimum.structure, record)


def extend_fit(earlier: Fit, problem: Problem, moved: bool) -> Fit:
    """Return a fit that also holds the curvature of the problem's data, under the same prior.

    If the weights have `moved` since the earlier fit, the log-likelihood is lost.
    """
    structure, record = earlier.structure, earlier.record
    linearisation = Linearisation(problem.runner, structure.subset)
    passes = DataPasses(problem, linearisation, record.curvature, min(structure.prior.precisions))
    structure = structure.update(passes)
    _check_result(problem, structure)
    tally = passes.tally
    before, misfit = None if moved else record.log_likelihood, None
    if record.misfit and (added := tally.misfit(earlier.likelihood)) and not moved:
        misfit = record.misfit[0] + added[0], record.misfit[1] + added[1]
    record = replace(
        record,
        examples=record.examples + tally.examples,
        log_likelihood=None if before is None else before + tally.log_probs.total,
        treatments=tally.treatments | record.treatments,
        notes=[*record.notes, *passes.notes],
        misfit=misfit,
    )
    return Fit(linearisation, earlier.likelihood, structure, record, earlier.novelty)


def change_prior(earlier: Fit, prior_precision: PriorPrecision) -> Fit:
    """Return the fit under another prior precision, given or tuned, with no pass over the data."""
    structure, network = earlier.structure, earlier.linearisation.runner.network
    precisions = resolve_precisions(network, structure.subset, prior_precision)
    relative = structure.prior.relative if is_automatic(prior_precision) else ()
    prior = replace(structure.prior.with_precisions(precisions), relative=relative)
    structure = structure.with_prior(structure.admit(prior))
    reasons = {key: text for key, text in earlier.record.reasons.items() if key != "prior"}
    if isinstance(prior_precision, str):
        earlier.record.known_log_likelihood()
        structure = with_tuned_prior(structure, prior_precision)
        reasons["prior"] = describe_tuning(structure.prior)
    if earlier.likelihood.tunable == "logits":  # whose scale made up for the old prior
        reasons.pop("likelihood", None)
    record = replace(earlier.record, reasons=reasons)
    return Fit(earlier.linearisation, earlier.likelihood, structure, record)


def _check_result(problem: Problem, structure: Structure) -> None:
    """Raise an error if a fitted structure is not finite, or differs between processes."""
    check_finite(*structure.tensors().values())
    if problem.ranks.size > 1:
        # Eigenvectors that were rounded differently can differ wholly, and then so did the sums.
        tensors = *structure.tensors().values(), *structure.subset.tensors().values()
        state = structure.subset.names, *map(checksum, tensors)
        remedy = "Make the same call on each, on the same kind of device and number of threads."
        problem.ranks.agree(state, "their subsets or their rounding", remedy)


def count_coupled(problem: Problem, subset: Subset, structure: str) -> int:
    """Count the most coordinates whose joint curvature a structure estimates from the rows."""
    if structure in ("full", "low_rank", "implicit", "kernel") or (
        structure == "auto" and full_fits(problem, subset)
    ):
        return len(subset)
    return 1  # a Kronecker factor is a sum over every position of every row


def _warn_of_few_draws(passes: DataPasses, structure: Structure) -> None:
    """Warn if a Monte Carlo Fisher has too few rows for the directions that they determine."""
    rows = passes.tally.examples * passes.curvature.samples
    if passes.curvature.kind != "mc_fisher" or not structure.correlated:
        return
    coupled = (
        structure.core if isinstance(structure, Remainder) else torch.arange(len(structure.subset))
    )
    if _MOST_DETERMINED * rows >= len(coupled):
        return
    if isinstance(structure, Remainder):
        variances = structure.variances().double()
        determined = float((1 - structure.prior.diagonal(variances) * variances)[coupled].sum())
    else:
        determined = sum(structure.count_determined())
    if determined > _MOST_DETERMINED * rows:
        wanted = math.ceil(4 * len(coupled) / passes.tally.examples)
        message = (
            f"The Monte Carlo Fisher's {rows:,} rows determine {determined:,.0f} directions, "
            "and so probably miss others. The variances are then too large. Pass fisher_samples="
            f'{wanted}, curvature="ggn" or a smaller subset.'
        )
        passes.notes.append(message)
        warnings.warn(message, stacklevel=1)


def full_fits(problem: Problem, subset: Subset) -> bool:
    """Return whether a full covariance over `subset` is small, or fits the memory budget."""
    return len(subset) <= _ALWAYS_FULL or 32 * len(subset) ** 2 <= problem.budget


def _choose_structure(problem: Problem, subset: Subset, curvature: Curvature) -> tuple[str, str]:
    """Return the name of the structure that "auto" stands for, and the reason for it."""
    if full_fits(problem, subset):
        return "full", "a full covariance fits the budget"
    reason = "a full covariance exceeds the budget"
    if curvature.kind == "hessian":
        return "low_rank", reason
    if subset.support is not subset or any(part.chosen is not None for part in subset.parts):
        return "diag", f"{reason}, and Kronecker blocks need whole parameters"
    return "kfac", reason


def _check_combination(
    kind: type[Structure], curvature: Curvature, rank: int | None, size: int | None
) -> None:
    """Raise an error if a kind of structure cannot take this curvature, rank or size."""
    if curvature.kind == "hessian" and not kind.takes_hessian:
        others = " or ".join(map(json.dumps, _list_structures("takes_hessian")))
        raise SublaceError(
            f'curvature="hessian" does not go with structure="{kind.name}", which needs a sum of '
            f'outer products. Use structure={others}, or curvature="ggn".'
        )
    if rank is not None and positive_integer("rank", rank) and not kind.takes_rank:
        others = " or ".join(map(json.dumps, _list_structures("takes_rank")))
        raise SublaceError(f'structure="{kind.name}" has no rank. Leave it out, or use {others}.')
    if size is not None and positive_integer("size", size) and kind is not Kernel:
        raise SublaceError(
            f'size counts the examples that structure="kernel" keeps, and the structure is '
            f'"{kind.name}". Leave it out, or call subnetwork to choose so many weights.'
        )


def _list_structures(flag: str) -> list[str]:
    """Return the names of the structures for which a class-level flag is true."""
    return [name for name, kind in STRUCTURES.items() if getattr(kind, flag)]
