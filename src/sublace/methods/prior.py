"""Functions drawn from the prior, to see what it implies."""

from torch import nn

from sublace.base.errors import SublaceError
from sublace.base.isolation import isolated
from sublace.likelihoods import LikelihoodLike, as_likelihood
from sublace.model.network import Forward
from sublace.posteriors.base import FittedModel
from sublace.posteriors.posterior import Posterior
from sublace.posteriors.weights import Report, WeightBackend, WeightDistribution
from sublace.priors import PriorMean, PriorPrecision, make_prior, offset_from_mean
from sublace.subsets.naming import SubsetLike, resolve_subset


def prior(
    model: nn.Module,
    likelihood: LikelihoodLike,
    *,
    subset: SubsetLike = "all",
    prior_precision: PriorPrecision = 1.0,
    prior_mean: PriorMean = None,
    forward: Forward | None = None,
) -> Posterior:
    """Return the prior over a subset, as a posterior that has seen no data.

    That is `N(prior_mean, I / prior_precision)`, with the other weights at their present values.

    Args:
        subset: As for `laplace`, except that a last layer needs its name.
        prior_precision: Numbers or tensors, in any form that `laplace` takes.

    The other arguments are those of `laplace`.

    Returns:
        A posterior whose predictions run each draw through the real network. Their `output_draws`
            are the functions that the prior implies.

    Raises:
        SublaceError: If an argument is invalid, or `prior_precision` asks to be tuned.

    Examples:
        >>> import torch, sublace
        >>> functions = sublace.prior(torch.nn.Linear(1, 1), sublace.Gaussian(0.1))
        >>> functions.predict(torch.linspace(-1, 1, 50)[:, None], samples=5).output_draws.shape
        torch.Size([5, 50, 1])
    """
    if isinstance(prior_precision, str):
        raise SublaceError(
            "Without data there is nothing to tune prior_precision on. Give a number."
        )
    likelihood = as_likelihood(likelihood)
    fitted = FittedModel.wrap(model, forward, likelihood)
    network = fitted.network
    with isolated(network.device):
        over = resolve_subset(network, subset)
        density = make_prior(network, over, prior_precision, prior_mean)
        mean = -offset_from_mean(network, over, prior_mean)
        changes = WeightDistribution(mean, deviations=density.diagonal(mean).rsqrt())
        report = Report("Prior", {"prior": density.describe()}, density.by_name(over))
        return Posterior(WeightBackend(fitted, likelihood, 1, over, changes, report))
