"""Variational inference (Blundell et al. 2015; Titsias and Lazaro-Gredilla 2014)."""

from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

from sublace.base.errors import SublaceError, one_of, positive_integer, positive_number
from sublace.base.progress import track_steps
from sublace.base.ranks import Ranks
from sublace.fitting import full_fits
from sublace.inference.log_posterior import open_log_posterior
from sublace.inference.vi.families import FAMILIES, Family
from sublace.inference.whitening import Whitened
from sublace.likelihoods import LikelihoodLike
from sublace.model.network import Forward
from sublace.posteriors.posterior import Posterior
from sublace.posteriors.report import to_posterior
from sublace.posteriors.weights import WeightDistribution
from sublace.priors import PriorMean, PriorPrecision
from sublace.problem import open_problem
from sublace.subsets.naming import SubsetLike

_PAIRS = 2  # of opposite draws, in each step
_PAIRS_FOR_THE_BOUND = 16


def variational(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    subset: SubsetLike = "all",
    family: str = "mean_field",
    rank: int = 10,
    steps: int = 1000,
    batch_size: int = 256,
    learning_rate: float = 0.03,
    prior_precision: PriorPrecision = "auto",
    prior_mean: PriorMean = None,
    forward: Forward | None = None,
    memory: float | None = None,
    process_group: Any = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Posterior:
    """Fit the Gaussian that maximises the evidence lower bound (Blundell et al. 2015).

    For a Gaussian q over the subset's weights v, that bound is
    `ELBO = E_q(log p(data | v) + log p(v)) + entropy(q)`. The fit starts at the posterior's mode,
    and follows reparameterised gradients through the real network.

    Args:
        family: The form of the covariance: a diagonal (`"mean_field"`), that plus a few directions
            (`"low_rank"`), or `"full"`.
        rank: How many directions `"low_rank"` has.
        steps: How many steps Adam takes. Its rate follows a cosine to zero.
        batch_size: The most examples in a step, over all ranks. Each one's part is rounded up.
        learning_rate: Adam's first rate, in units of the Laplace posterior's standard deviations.

    The other arguments are those of `laplace`. A prior or a noise that is to be tuned maximises the
    Laplace evidence.

    Returns:
        The posterior, whose `diagnostics` have an estimate of the final `elbo`.

    Raises:
        SublaceError: If an argument is invalid, or the bound diverges.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 3), torch.randn(30, 2)
        >>> data = x, torch.randint(3, (30,))
        >>> posterior = sublace.variational(model, data, "categorical", steps=10)
        >>> list(posterior.diagnostics)
        ['elbo']
    """
    args = model, data, likelihood, forward, memory, seed, progress, process_group
    with open_problem(*args) as problem:
        kind, rank = FAMILIES[one_of("family", family, FAMILIES)], positive_integer("rank", rank)
        steps, size = positive_integer("steps", steps), positive_integer("batch_size", batch_size)
        rate = positive_number("learning_rate", learning_rate)
        over, ranks = problem.subset(subset), problem.ranks
        structure = "full" if family == "full" or full_fits(problem, over) else "diag"
        prior = prior_precision, prior_mean
        with open_log_posterior(problem, over, *prior, size, structure) as log_posterior:
            whitened = Whitened.of(log_posterior, log_posterior.laplace.structure).centre_on_mode()
            with ranks.drawing(alike=True):
                gaussian = kind(whitened, min(rank, len(over)))
            mean = _maximise_elbo(whitened, gaussian, steps, rate)
            draws = (mean + _draw_alike(gaussian, 1, ranks) for _ in range(_PAIRS_FOR_THE_BOUND))
            expected = torch.cat([log_posterior.density(pair) for pair in draws]).mean()
            constant = (len(over) + log_posterior.precisions.log().sum()) / 2
            elbo = float(expected + gaussian.half_log_det() + constant)
        dtype = problem.network.dtype
        # Laid out as they will be after loading, since a GPU rounds another layout differently.
        parts = gaussian.covariance_factors()
        deviations, root = (None if t is None else t.detach().to(dtype).contiguous() for t in parts)
        changes = WeightDistribution(mean[0].to(dtype), deviations, root)
        facts = {"family": f"{family}, after {steps:,} steps", "ELBO": f"about {elbo:.1f}"}
        return to_posterior(problem, log_posterior, changes, "Variational", facts, {"elbo": elbo})


def _maximise_elbo(whitened: Whitened, gaussian: Family, steps: int, rate: float) -> torch.Tensor:
    """Train the `gaussian`'s covariance in place by Adam, together with a mean, and return that.

    The mean is a (1, coordinate) change of the trained weights. It starts at the `whitened` centre.
    """
    log_posterior, shift = whitened.target, torch.zeros_like(whitened.centre)[None]
    ranks = log_posterior.problem.ranks
    parameters = [each.requires_grad_() for each in (shift, *gaussian.parameters)]
    optimiser = torch.optim.Adam(parameters, rate, betas=(0.9, 0.99), maximize=True)
    schedule, minibatches = CosineAnnealingLR(optimiser, steps), log_posterior.minibatches()
    for _ in track_steps(steps, "Variational", log_posterior.problem.progress):
        optimiser.zero_grad()
        with torch.enable_grad():
            changes = whitened.changes(shift) + _draw_alike(gaussian, _PAIRS, ranks)
            value, gradient = log_posterior(changes, next(minibatches))
            if not value.isfinite().all():
                raise SublaceError("The ELBO diverged. Lower learning_rate, or narrow the prior.")
            ((changes * gradient).sum() / len(changes) + gaussian.half_log_det()).backward()
        optimiser.step()
        schedule.step()
    return whitened.changes(shift)


def _draw_alike(gaussian: Family, pairs: int, ranks: Ranks) -> torch.Tensor:
    """Draw the same pairs of offsets on every rank, so that all score their shards at one point."""
    with ranks.drawing(alike=True):
        return gaussian.draw_offsets(pairs)
