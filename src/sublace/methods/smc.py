"""Sequential Monte Carlo for a partly Bayesian network (Zhao et al. 2024)."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sublace.base import randomness
from sublace.base.errors import SublaceError, positive_integer, positive_number
from sublace.base.memory import require
from sublace.base.progress import track_steps
from sublace.inference.log_posterior import LogPosterior, open_log_posterior
from sublace.inference.smc.particles import Particles
from sublace.likelihoods import LikelihoodLike
from sublace.model.network import Forward
from sublace.model.runner import Runner
from sublace.posteriors.posterior import Posterior
from sublace.posteriors.report import to_posterior
from sublace.posteriors.weights import WeightDistribution
from sublace.priors import PriorMean, PriorPrecision
from sublace.problem import Problem, open_problem
from sublace.subsets.naming import SubsetLike

_PARTICLES_PER_STEP = 16


def smc(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    subset: SubsetLike = "last_layer",
    particles: int = 500,
    moves: int = 3,
    batch_size: int = 128,
    learn_others: bool = False,
    epochs: int = 20,
    learning_rate: float = 1e-3,
    prior_precision: PriorPrecision = "auto",
    prior_mean: PriorMean = None,
    forward: Forward | None = None,
    memory: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Posterior:
    """Carry particles over a subset from the prior to the posterior, and estimate the evidence.

    This is sequential Monte Carlo (Chopin 2002) for a partly Bayesian network (Zhao et al. 2024).
    The particles are reweighted by one minibatch after another, then resampled and moved whenever
    their weights grow uneven.

    Args:
        particles: How many particles there are. Each ends as one draw of the posterior.
        moves: How many Hamiltonian moves each particle makes after each resampling.
        batch_size: How many examples are taken in at a time.
        learn_others: Whether the other trainable weights take gradient steps on the particles'
            estimate of the marginal likelihood, in a copy. The posterior keeps them, and a last run
            from the prior gives the particles and the evidence at those weights.
        epochs: How many passes over the data `learn_others` takes.
        learning_rate: Adam's rate for `learn_others`.

    The other arguments are those of `laplace`. A prior or a noise that is to be tuned maximises the
    Laplace evidence.

    Returns:
        A posterior that holds the particles. Its `diagnostics` have the standard error of
            `log_evidence()`, which supposes that the moves mix.

    Raises:
        SublaceError: If an argument is invalid, the data or the particles do not fit in memory, no
            particle has a finite likelihood, or `learn_others` has no weights to learn.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 3), torch.randn(30, 2)
        >>> data = x, torch.randint(3, (30,))
        >>> posterior = sublace.smc(model, data, "categorical", particles=50, moves=1)
        >>> posterior.log_evidence() < 0
        True
    """
    count, moves = positive_integer("particles", particles), positive_integer("moves", moves)
    size = positive_integer("batch_size", batch_size)
    with open_problem(model, data, likelihood, forward, memory, seed, progress) as problem:
        over, final, learnt = problem.subset(subset), problem, {}
        what = f"{count} particles of {len(over):,} coordinates"
        require(64 * count * len(over), problem.network.device, what, "Choose fewer of either.")
        prior = prior_precision, prior_mean
        if learn_others:
            rounds = positive_integer("epochs", epochs)
            rate = positive_number("learning_rate", learning_rate)
            with open_log_posterior(problem, over, *prior, size, replay=False) as log_posterior:
                learnt = _learn_others(log_posterior, count, moves, rounds, rate)
            final = _replace_weights(problem, learnt)
        with open_log_posterior(final, over, *prior, size) as log_posterior:
            swarm = Particles(log_posterior, count, moves)
            swarm.run()
        error = swarm.evidence_variance**0.5
        diagnostics = {"log_evidence": swarm.log_evidence, "log_evidence_error": error}
        diagnostics |= {"stages": swarm.stages, "acceptance": swarm.acceptance}
        facts = {
            "particles": f"{count}, resampled {swarm.stages} times",
            "evidence": f"{swarm.log_evidence:.2f} ± {error:.2f} on the log scale",
        } | ({"others": f"learnt for {epochs} epochs"} if learnt else {})
        changes = WeightDistribution.of(swarm.changes.to(problem.network.dtype))
        return to_posterior(problem, log_posterior, changes, "SMC", facts, diagnostics, 1, learnt)


def _learn_others(
    log_posterior: LogPosterior, particles: int, moves: int, epochs: int, rate: float
) -> dict[str, Tensor]:
    """Train the weights outside the subset on the marginal likelihood, and return them by name.

    Its gradient is that of the log-likelihood, on average over particles from the subset's
    posterior. The particles move after each epoch, to keep up with the weights.
    """
    swarm, problem = Particles(log_posterior, particles, moves), log_posterior.problem
    subset, weights = log_posterior.subset, log_posterior.weights
    whole = len(subset) == len(subset.support)
    covered = {part.name for part in subset.support.parts if whole and part.chosen is None}
    names = [name for name in problem.network.candidates if name not in covered]
    # They share memory with the log posterior's weights, so the particles' moves see each step.
    others = {name: weights[name].detach().requires_grad_() for name in names}
    if not others:
        raise SublaceError("The subset holds every trainable weight. Leave learn_others out.")
    optimiser, start = torch.optim.Adam(others.values(), rate), subset.gather(weights)
    swarm.run()
    for _ in track_steps(epochs, "Learning", problem.progress):
        for batch in log_posterior.batches():
            count = min(_PARTICLES_PER_STEP, log_posterior.points_at_once(batch))
            some = swarm.changes[randomness.permutation(len(swarm.changes))[:count]]
            optimiser.zero_grad()
            with torch.enable_grad():
                (-log_posterior.log_likelihood(some, batch, others).mean() / len(batch)).backward()
            optimiser.step()
            # The subset's own coordinates belong to the particles, so any step in them is undone.
            now = weights | others
            for name, weight in subset.displaced(now, start - subset.gather(now)).items():
                if name in others:
                    others[name].copy_(weight)
        swarm.move([(batch, 1.0) for batch in log_posterior.batches()])
    return {name: weight.detach().clone() for name, weight in others.items()}


def _replace_weights(problem: Problem, weights: dict[str, Tensor]) -> Problem:
    """Return the same problem for a copy of the model that has these named `weights`."""
    copy = problem.private_copy()
    for name, weight in weights.items():
        copy.parameters[name].copy_(weight)
    return replace(problem, runner=Runner(copy))
