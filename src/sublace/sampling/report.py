"""The posterior that a method has found for a target."""

from collections.abc import Mapping

from torch import Tensor

from sublace.beliefs.weights import Changes, Report, WeightBelief
from sublace.problem import Problem
from sublace.sampling.target import Target


def believed(
    problem: Problem,
    target: Target,
    changes: Changes,
    title: str,
    facts: dict[str, str],
    diagnostics: dict[str, float],
    chains: int = 1,
    fixed: Mapping[str, Tensor] | None = None,
) -> WeightBelief:
    prior, reasons = target.laplace.structure.prior, target.laplace.record.reasons
    shared = {"likelihood": repr(target.likelihood), "prior": prior.describe()}
    shared = {k: f"{v} ({reasons[k]})" if k in reasons else v for k, v in shared.items()}
    report = Report(title, shared | facts, prior.by_name(target.subset), diagnostics, chains)
    return WeightBelief.of(
        problem, target.likelihood, target.subset, changes, report, fixed=fixed or {}
    )
