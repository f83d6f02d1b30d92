"""Functions drawn from the prior, to see what it implies."""

from torch import nn

from sublace.beliefs.base import Pinned
from sublace.beliefs.weights import Changes, Report, WeightBelief
from sublace.errors import SublaceError
from sublace.isolation import isolated
from sublace.likelihoods import Likelihood, as_likelihood
from sublace.naming import SubsetLike, named_subset
from sublace.network import Forward, Network
from sublace.posterior import Posterior
from sublace.priors import PriorMean, PriorPrecision, from_mean, make_prior
from sublace.runner import Runner


def prior(
    model: nn.Module,
    likelihood: str | Likelihood,
    *,
    subset: SubsetLike = "all",
    prior_precision: PriorPrecision = 1.0,
    prior_mean: PriorMean = None,
    forward: Forward | None = None,
) -> Posterior:
    """The posterior after no data: N(prior_mean, I / prior_precision) over the subset.

    Its predictions run each draw through the real network, and their `output_draws` are the
    functions. The arguments are those of `laplace`, except that a last layer needs its name.
    """
    if isinstance(prior_precision, str):
        raise SublaceError(
            "Without data there is nothing to tune prior_precision on. Give a number."
        )
    runner = Runner(network := Network(model, forward))
    with isolated(network.device):
        over = named_subset(runner, None, subset)
        density = make_prior(network, over, prior_precision, prior_mean)
        mean = -from_mean(network, over, prior_mean)
        changes = Changes(mean, deviations=density.diagonal(mean).rsqrt())
        report = Report("Prior", {"prior": density.describe()}, density.by_name(over))
        likelihood = as_likelihood(likelihood)
        return Posterior(WeightBelief(Pinned.of(runner), likelihood, 1, over, changes, report))
