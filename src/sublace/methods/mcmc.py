"""Markov chain Monte Carlo over any subset, through the real network."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sublace.base import errors
from sublace.base.memory import require
from sublace.inference.log_posterior import open_log_posterior
from sublace.inference.mcmc import ON_MINIBATCHES, SAMPLERS
from sublace.inference.mcmc.chains import Chains, ChainSchedule
from sublace.inference.mcmc.diagnostics import MIXED, measure_mixing
from sublace.inference.whitening import Whitened
from sublace.likelihoods import LikelihoodLike
from sublace.model.network import Forward
from sublace.posteriors.posterior import Posterior
from sublace.posteriors.report import to_posterior
from sublace.posteriors.weights import WeightDistribution
from sublace.priors import PriorMean, PriorPrecision
from sublace.problem import open_problem
from sublace.subsets.naming import SubsetLike

_DRAWS = 250
_LEAST_DRAWS = 8
# Chains that stop once they look mixed would stop on a lucky estimate, so they aim lower.
_AIM = 1.04
_MOST_ROUNDS = 8
_ESS_TO_MIX = 400
# Chains stop early if even the most rounds would leave them fewer effective draws than this.
_HOPELESS_ESS = 100
_ESS_TO_EXTRAPOLATE = 25
_DIFFUSING = "metropolis", "sgld"


def mcmc(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    subset: SubsetLike = "all",
    sampler: str = "nuts",
    chains: int = 4,
    draws: int | None = None,
    warmup: int = 200,
    thinning: int | None = None,
    step_size: float | None = None,
    tree_depth: int = 7,
    batch_size: int = 128,
    whiten: bool = True,
    prior_precision: PriorPrecision = "auto",
    prior_mean: PriorMean = None,
    forward: Forward | None = None,
    memory: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Posterior:
    """Draw from the exact posterior of a subset by Markov chain Monte Carlo.

    The chains sample `p(v | data) ∝ p(data | v) p(v)` for the subset's weights v, through the real
    network and with the other weights held fixed. Unless `draws` or `thinning` is given, chains
    whose predictions disagree run on, for up to eight times as long. If they still disagree, a
    warning says so and names a setting to change. `"nuts"` and `"hmc"` need the `mcmc` extra.

    Args:
        sampler: `"nuts"` (Hoffman and Gelman 2014), `"hmc"` (Neal 2011) or `"metropolis"`, or on
            minibatches `"sgld"` (Welling and Teh 2011) or `"sghmc"` (Chen et al. 2014).
        chains: How many independent chains to run.
        draws: How many draws each chain keeps, and never fewer than 8. By default it is 250, or
            what fits the memory budget.
        warmup: How many draws come before those. They tune the step and are dropped.
        thinning: How many steps each draw takes. By default it starts at 1 for `"nuts"` and
            `"hmc"` and at more for the others, and doubles while the chains have not mixed.
        step_size: The size of a step, in whitened coordinates. By default it is tuned.
        tree_depth: A Hamiltonian trajectory takes at most 2 to this power of steps.
        batch_size: The most examples in a step of the minibatch samplers.
        whiten: Whether to sample in the coordinates in which the Laplace posterior is standard.

    The other arguments are those of `laplace`. A prior or a noise that is to be tuned maximises the
    Laplace evidence.

    Returns:
        A posterior that holds the draws. Its `diagnostics` have the predictions' `r_hat` and `ess`,
            and its `to_arviz` returns the chains.

    Raises:
        SublaceError: If an argument is invalid, the extra is missing, the draws do not fit in
            memory, or a minibatch chain diverges.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 1), torch.randn(30, 2)
        >>> data, likelihood = (x, x[:, :1]), sublace.Gaussian(0.5)
        >>> options = {"sampler": "metropolis", "chains": 2, "warmup": 10, "thinning": 1}
        >>> posterior = sublace.mcmc(model, data, likelihood, **options)
        >>> posterior.predict(x, samples=10).output_draws.shape
        torch.Size([10, 30, 1])
    """
    run = SAMPLERS[errors.one_of("sampler", sampler, SAMPLERS)]
    chains, batched = errors.positive_integer("chains", chains), sampler in ON_MINIBATCHES
    if sampler in ("nuts", "hmc"):
        errors.import_extra("pyro", "mcmc")
    with open_problem(model, data, likelihood, forward, memory, seed, progress) as problem:
        over, device = problem.subset(subset), problem.network.device
        draw_bytes = 16 * chains * len(over)
        most_rounds = _MOST_ROUNDS if draws is None and thinning is None else 1
        if draws is None:
            draws = max(_LEAST_DRAWS, min(_DRAWS, problem.budget // draw_bytes))
        schedule = ChainSchedule(
            max(_LEAST_DRAWS, errors.positive_integer("draws", draws)),
            errors.non_negative_integer("warmup", warmup),
            None if thinning is None else errors.positive_integer("thinning", thinning),
            None if step_size is None else errors.positive_number("step_size", step_size),
            errors.positive_integer("tree_depth", tree_depth),
            progress,
        )
        what = f"Keeping {chains} x {draws} draws of {len(over):,} coordinates"
        require(draw_bytes * draws, device, what, "Ask for fewer, or choose a smaller subset.")
        size = errors.positive_integer("batch_size", batch_size) if batched else None
        with open_log_posterior(problem, over, prior_precision, prior_mean, size) as log_posterior:
            structure = log_posterior.laplace.structure
            density = Whitened.of(log_posterior, structure).centre_on_mode()
            starts = density.draw_starts(chains)
            if not whiten:
                density, starts = replace(density, root=None), density.apply_root(starts)
            rounds = run(density, starts, schedule)
            changes, diagnostics = _run_until_mixed(density, rounds, most_rounds)
        facts = {
            "sampler": f"{sampler}, {chains} chains of {schedule.draws} draws"
            + (f", whitened by a {structure.name} Laplace fit" if whiten else ""),
            "mixing": ", ".join(f"{name} {value:.4g}" for name, value in diagnostics.items()),
        }
        if not diagnostics["r_hat"] < MIXED:
            facts["note"] = (
                f"The chains have not mixed: their predictions have an R-hat of "
                f"{diagnostics['r_hat']:.2f}. {_name_remedy(sampler, schedule, diagnostics)}"
            )
            warnings.warn(facts["note"], stacklevel=2)
        kept = WeightDistribution.of(changes.to(problem.network.dtype))
        return to_posterior(problem, log_posterior, kept, "MCMC", facts, diagnostics, chains)


def _run_until_mixed(
    density: Whitened, rounds: Iterator[Chains], most: int
) -> tuple[Tensor, dict[str, float]]:
    """Double the chains' length until they mix, or until they would pass the `most` rounds.

    It returns the (draw, coordinate) changes of the weights, chain after chain, and diagnostics.
    The draws are thinned to as many as one round has.
    """
    (points, found), taken = next(rounds), 1
    while True:
        changes = torch.cat([density.changes(chain) for chain in points.unbind(1)])
        mixing = measure_mixing(density.target, changes, points.shape[1])
        hopeless = mixing["ess"] * most / taken < _HOPELESS_ESS
        if mixing["r_hat"] < _AIM or hopeless or taken >= most:
            return changes, found | {"thinning": taken * found["thinning"]} | mixing
        draws, parts = len(points), [points[1::2]]
        for number in range(taken, 2 * taken):
            more, found = next(rounds)
            parts.append(more[(-1 - number * draws) % (2 * taken) :: 2 * taken].clone())
        points, taken = torch.cat(parts), 2 * taken


def _name_remedy(sampler: str, schedule: ChainSchedule, diagnostics: dict[str, float]) -> str:
    """Return a sentence with the setting that should make unmixed chains mix."""
    if schedule.step_size is not None:
        return "Leave step_size, draws and thinning at their defaults, which adapt to the chains."
    longer = math.ceil(diagnostics["thinning"] * max(2, _ESS_TO_MIX / diagnostics["ess"]))
    if diagnostics["ess"] >= _ESS_TO_EXTRAPOLATE:
        return f"Pass thinning={longer}, for longer chains."
    # So few effective draws bound the length that is needed only from below.
    if sampler in _DIFFUSING:
        return 'Pass sampler="sghmc", whose momentum follows a curved posterior.'
    return f"Pass thinning={longer} or more, or choose a smaller subset."
