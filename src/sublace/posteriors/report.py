"""Wraps the result of a sampler or a variational fit as a `Posterior`."""

from collections.abc import Mapping

from torch import Tensor

from sublace.inference.log_posterior import LogPosterior
from sublace.posteriors.agreement import require_same
from sublace.posteriors.guard import warn_if_unsound
from sublace.posteriors.posterior import Posterior
from sublace.posteriors.weights import Report, WeightBackend, WeightDistribution
from sublace.problem import Problem


def to_posterior(
    problem: Problem,
    log_posterior: LogPosterior,
    changes: WeightDistribution,
    title: str,
    facts: dict[str, str],
    diagnostics: dict[str, float],
    chains: int = 1,
    fixed: Mapping[str, Tensor] | None = None,
) -> Posterior:
    """Return the `Posterior` of a distribution that a method has fitted to a log-posterior.

    Args:
        problem: The model and the data of the fit.
        log_posterior: What was approximated, with its subset, likelihood and prior.
        changes: The distribution that was found, over changes to the trained weights.
        title: The name of the method, such as "MCMC".
        facts: Lines for the summary, by their labels.
        diagnostics: The method's own measures of how well it did.
        chains: How many chains the draws come from.
        fixed: Parameters that take the place of the model's own.
    """
    likelihood, subset = log_posterior.likelihood, log_posterior.subset
    prior, reasons = log_posterior.laplace.structure.prior, log_posterior.laplace.record.reasons
    shared = {"likelihood": repr(likelihood), "prior": prior.describe()}
    shared = {k: f"{v} ({reasons[k]})" if k in reasons else v for k, v in shared.items()}
    report = Report(title, shared | facts, prior.by_name(subset), diagnostics, chains)
    backend = WeightBackend.of(problem, likelihood, subset, changes, report, fixed=fixed or {})
    require_same(backend, problem.ranks)
    warn_if_unsound(backend, problem)
    return Posterior(backend)
