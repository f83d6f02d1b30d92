"""Variational inference (Blundell et al. 2015; Titsias and Lazaro-Gredilla 2014)."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR

from sublace.base.errors import (
    SublaceError,
    import_extra,
    one_of,
    positive_integer,
    positive_number,
)
from sublace.base.memory import require
from sublace.base.progress import track_steps
from sublace.base.ranks import Ranks
from sublace.fitting import full_fits
from sublace.inference.log_posterior import LogPosterior, open_log_posterior
from sublace.inference.vi.families import Family, FullRankFamily, LowRankFamily, MeanFieldFamily
from sublace.inference.vi.flow import FlowFamily
from sublace.inference.whitening import Whitened
from sublace.likelihoods import LikelihoodLike
from sublace.model.network import Forward
from sublace.posteriors.posterior import Posterior
from sublace.posteriors.report import to_posterior
from sublace.posteriors.weights import WeightDistribution
from sublace.priors import PriorMean, PriorPrecision
from sublace.problem import open_problem
from sublace.subsets import RankOne
from sublace.subsets.naming import SubsetLike

_FAMILIES: dict[str, type[Family]] = {
    "mean_field": MeanFieldFamily,
    "low_rank": LowRankFamily,
    "full": FullRankFamily,
    "flow": FlowFamily,
    "rank_one": MeanFieldFamily,
}
# The final bound takes this many steps' draws on all the data, at about a tenth of the fit's cost.
_ROUNDS_FOR_THE_BOUND = 8, 100
_PAIRS_FOR_THE_MEAN = 8
# A fit underfits if its mean outputs lose this many nats for each target to the network's.
_MOST_LOSS = 0.1
_SMALL_SUBSET = 100


def variational(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    subset: SubsetLike = "all",
    family: str = "mean_field",
    rank: int = 10,
    draws: int = 2000,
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
    """Fit the distribution that maximises the evidence lower bound (Blundell et al. 2015).

    For a distribution q over the subset's weights v, that bound is
    `ELBO = E_q(log p(data | v) + log p(v)) + entropy(q)`. The fit starts at the posterior's mode,
    and follows reparameterised gradients through the real network. A warning says if its mean
    outputs fit the training data clearly worse than the network's do, and names a remedy.

    Args:
        family: A Gaussian whose covariance is a diagonal (`"mean_field"`), that plus a few
            directions (`"low_rank"`), or `"full"`. `"flow"` bends the full one by a normalising
            flow (Rezende and Mohamed 2015), and needs the `mcmc` extra. `"rank_one"` makes each of
            the subset's weight matrices `W * (r s^T)`, to first order in its random factors r and
            s (Dusenberry et al. 2020), and fits a mean field over an orthonormal basis of them.
        rank: How many directions `"low_rank"` has.
        draws: How many draws of a `"flow"` the posterior keeps in place of the flow itself.
        steps: How many steps Adam takes. Its rate follows a cosine to zero.
        batch_size: The most examples in a step, over all ranks. Each one's part is rounded up.
        learning_rate: Adam's first rate, in units of the Laplace posterior's standard deviations.

    The other arguments are those of `laplace`. A prior or a noise that is to be tuned maximises the
    Laplace evidence.

    Returns:
        The posterior, whose `diagnostics` have an estimate of the final `elbo`.

    Raises:
        SublaceError: If an argument is invalid, the extra is missing, or the bound diverges.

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
        kind = _FAMILIES[one_of("family", family, _FAMILIES)]
        rank, draws = positive_integer("rank", rank), positive_integer("draws", draws)
        steps, size = positive_integer("steps", steps), positive_integer("batch_size", batch_size)
        rate = positive_number("learning_rate", learning_rate)
        over, ranks, network = problem.subset(subset), problem.ranks, problem.network
        named = len(over)  # what another family would be given
        if family == "rank_one":
            over = RankOne.of(over, network.parameters, network.dtype)
        if family == "flow":
            import_extra("pyro", "mcmc")
            what = f"A flow over {len(over):,} coordinates, with {draws:,} draws,"
            needed = 16 * len(over) * (draws + 50 * len(over))
            require(needed, network.device, what, "Choose a smaller subset.")
        full = issubclass(kind, FullRankFamily) or full_fits(problem, over)
        options = prior_precision, prior_mean, size, "full" if full else "diag"
        with open_log_posterior(problem, over, *options) as log_posterior:
            whitened = Whitened.of(log_posterior, log_posterior.laplace.structure).centre_on_mode()
            with ranks.drawing(alike=True):
                fitted = kind(whitened, min(rank, len(over)))
            mean = _maximise_elbo(whitened, fitted, steps, rate)
            epochs = steps * size // max(size, log_posterior.examples)
            elbo = _estimate_elbo(log_posterior, fitted, mean, epochs)
            some = mean + _draw_alike(fitted, _PAIRS_FOR_THE_MEAN, ranks)[0]
            loss = _measure_underfit(log_posterior, some, whitened.centre)
            if family == "flow":
                kept = mean + _draw_alike(fitted, draws, ranks)[0][:draws]  # not their opposites
                changes = WeightDistribution.of(kept.to(network.dtype))
            else:
                # Laid out as they will be after loading: a GPU rounds another layout differently.
                parts = mean[0], *fitted.covariance_factors()
                factors: Any = (t if t is None else t.to(network.dtype).contiguous() for t in parts)
                changes = WeightDistribution(*factors)
        facts = {"family": f"{family}, after {steps:,} steps", "ELBO": f"about {elbo:.1f}"}
        if loss > _MOST_LOSS:
            facts["note"] = (
                f"The variational posterior underfits: its mean outputs lose {loss:.2g} nats for "
                "each training target to the network's. "
            ) + _name_remedy(fitted, named, steps)
            warnings.warn(facts["note"], stacklevel=2)
        return to_posterior(problem, log_posterior, changes, "Variational", facts, {"elbo": elbo})


def _maximise_elbo(whitened: Whitened, family: Family, steps: int, rate: float) -> Tensor:
    """Train the `family` in place by Adam, together with a mean, and return that.

    The mean is a (1, coordinate) change of the trained weights. It starts at the `whitened` centre.
    """
    log_posterior, shift = whitened.target, torch.zeros_like(whitened.centre)[None]
    ranks = log_posterior.problem.ranks
    groups = [{"params": [shift.requires_grad_()]}, *family.parameter_groups(rate)]
    optimiser = torch.optim.Adam(groups, rate, betas=(0.9, 0.99), maximize=True)
    schedule, minibatches = CosineAnnealingLR(optimiser, steps), log_posterior.minibatches()
    for _ in track_steps(steps, "Variational", log_posterior.problem.progress):
        optimiser.zero_grad()
        with torch.enable_grad():
            offsets, entropies = _draw_alike(family, family.pairs, ranks)
            changes = whitened.changes(shift) + offsets
            value, gradient = log_posterior(changes, next(minibatches))
            if not value.isfinite().all():
                raise SublaceError("The ELBO diverged. Lower learning_rate, or narrow the prior.")
            ((changes * gradient).sum(1) + entropies).mean().backward()
        optimiser.step()
        schedule.step()
    return whitened.changes(shift)


def _draw_alike(family: Family, pairs: int, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """Draw the same offsets on every rank, so that all score their shards at one point."""
    with ranks.drawing(alike=True):
        return family.draw(pairs)


def _estimate_elbo(log_posterior: LogPosterior, family: Family, mean: Tensor, epochs: int) -> float:
    """Return the ELBO on all the data, from more draws if the fit took more `epochs`."""
    least, most = _ROUNDS_FOR_THE_BOUND
    bounds = []
    for _ in range(min(most, max(least, epochs // 4))):
        offsets, entropies = _draw_alike(family, family.pairs, log_posterior.problem.ranks)
        bounds.append(log_posterior.density(mean + offsets) + entropies)
    constant = (mean.shape[1] + log_posterior.precisions.log().sum()) / 2
    return float(torch.cat(bounds).mean() + constant)


def _measure_underfit(log_posterior: LogPosterior, changes: Tensor, mode: Tensor) -> float:
    """Return the nats for each target that the mean outputs of some draws lose to the network's.

    That is nothing for a linear model, whatever the family. Either the trained weights or the
    `mode` may have overfitted, so the worse of the two counts as the network.
    """
    points, totals = torch.cat([0 * mode[None], mode[None], changes]), mode.new_zeros(4).double()
    for batch in log_posterior.batches():
        parts = points.split(log_posterior.points_at_once(batch))
        outputs = (each for some in parts for each in log_posterior.outputs(some, batch, {}))
        compared = next(outputs), next(outputs), sum(outputs, torch.tensor(0.0)) / len(changes)
        totals[:3] += torch.stack([batch.term.log_probs(each).sum() for each in compared])
        totals[3] += log_posterior.likelihood.count_observations(batch.term.target)
    log_posterior.problem.ranks.sum_over_ranks(totals)
    return float((totals[:2].min() - totals[2]) / totals[3].clamp(min=1))


def _name_remedy(family: Family, coordinates: int, steps: int) -> str:
    """Return a sentence with the setting that should mend a fit that underfits."""
    if coordinates > _SMALL_SUBSET:
        return 'Pass family="full" and subset=sublace.select(model, data, likelihood, size=50).'
    if not isinstance(family, FullRankFamily):
        return 'Pass family="full" with this subset.'
    return f"Pass steps={max(1000, 4 * steps)}, or choose a smaller subset."
