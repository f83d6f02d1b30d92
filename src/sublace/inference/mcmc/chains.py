"""The Metropolis and minibatch samplers, and the parts that all samplers share.

A sampler takes a whitened density, the (chain, coordinate) starts in its coordinates z, and a
schedule. It returns (draw, chain, coordinate) draws of z, and its diagnostics.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sublace.base import randomness
from sublace.base.errors import SublaceError
from sublace.base.progress import track_steps
from sublace.inference.whitening import Whitened

_METROPOLIS_THINNING = 8
_MOST_THINNING = 100
# Gradient noise heats a minibatch sampler by about a tenth at this step, times the batch's share.
_STEP_FOR_NOISE = 0.4
_LONGEST_STEP = 0.15


@dataclass(frozen=True)
class ChainSchedule:
    """How long each chain runs, and with what steps."""

    draws: int
    """How many draws each chain keeps."""
    warmup: int
    """How many draws each chain drops before those."""
    thinning: int | None
    """How many steps each draw takes, or None for the sampler's default."""
    step_size: float | None
    """The size of a step in whitened coordinates, or None to tune it during the warmup."""
    tree_depth: int
    """A Hamiltonian trajectory takes at most 2 to this power of steps."""
    progress: bool | None


Chains = tuple[Tensor, dict[str, float]]
"""A sampler's (draw, chain, coordinate) draws, and its diagnostics by name."""


def metropolis(density: Whitened, starts: Tensor, schedule: ChainSchedule) -> Chains:
    """Sample by Metropolis-Hastings, with proposals that leave the Laplace Gaussian invariant.

    Those are `z' = sqrt(1 - s^2) z + s noise` (Cotter et al. 2013). For a small step s that is a
    random walk, and for a Gaussian posterior s = 1 draws independently in any dimension.
    """

    def excess(z: Tensor) -> Tensor:
        return density.target.density(density.changes(z)) + z.square().sum(1) / 2

    thinning, step = schedule.thinning or _METROPOLIS_THINNING, min(schedule.step_size or 0.5, 1)
    z, value, kept, rates = starts, excess(starts), [], []
    for warming, keep in _iterate_steps(schedule, thinning, "Metropolis"):
        proposal = math.sqrt(1 - step**2) * z + step * density.draw_noise(len(z))
        new = excess(proposal)
        taken, rate = accept_or_reject(new - value)
        z, value = proposal.where(taken[:, None], z), new.where(taken, value)
        if warming and schedule.step_size is None:
            step = min(1.0, adapt_step(step, rate, 0.25))
        elif not warming:
            rates.append(rate)
        kept += [z] * keep
    return torch.stack(kept), {"acceptance": sum(rates) / len(rates), "step_size": step}


def sgld(density: Whitened, starts: Tensor, schedule: ChainSchedule) -> Chains:
    """Sample by stochastic gradient Langevin dynamics (Welling and Teh 2011) at a constant step."""
    z, step = _warm_up(density, starts, schedule)
    thinning = schedule.thinning or min(math.ceil(1 / step), _MOST_THINNING)
    minibatches, kept = density.target.minibatches(), []
    for _, keep in _iterate_steps(schedule, thinning, "SGLD", warmup=False):
        gradient = _check_gradient(*density(z, next(minibatches)))
        z = z + step / 2 * gradient + math.sqrt(step) * density.draw_noise(len(z))
        kept += [z] * keep
    return torch.stack(kept), {"step_size": step}


def sghmc(density: Whitened, starts: Tensor, schedule: ChainSchedule) -> Chains:
    """Sample by stochastic gradient Hamiltonian Monte Carlo (Chen et al. 2014) with friction 1."""
    z, step = _warm_up(density, starts, schedule)
    thinning = schedule.thinning or min(math.ceil(0.5 / step), _MOST_THINNING)
    minibatches, kept = density.target.minibatches(), []
    momentum, remaining = density.draw_noise(len(z)), math.exp(-step)
    for _, keep in _iterate_steps(schedule, thinning, "SGHMC", warmup=False):
        momentum = remaining * momentum + math.sqrt(1 - remaining**2) * density.draw_noise(len(z))
        momentum += step * _check_gradient(*density(z, next(minibatches)))
        z = z + step * momentum
        kept += [z] * keep
    return torch.stack(kept), {"step_size": step}


def _warm_up(density: Whitened, z: Tensor, schedule: ChainSchedule) -> tuple[Tensor, float]:
    """Warm chains up from `z` by Langevin steps, and return their ends and the step size.

    Each step is accepted or rejected on its own minibatch. Unless the schedule fixes their size,
    they shrink until few of them fail.
    """
    target = density.target
    longest = min(_LONGEST_STEP, _STEP_FOR_NOISE / target.minibatch_count)
    step, minibatches = schedule.step_size or longest, target.minibatches()
    for _ in track_steps(schedule.warmup, "Warming up", schedule.progress):
        terms, noise = next(minibatches), density.draw_noise(len(z))
        value, gradient = density(z, terms)
        proposal = z + step / 2 * gradient + math.sqrt(step) * noise
        new, new_gradient = density(proposal, terms)
        back = noise + math.sqrt(step) / 2 * (gradient + new_gradient)
        taken, rate = accept_or_reject(new - value + (noise.square() - back.square()).sum(1) / 2)
        z = proposal.where(taken[:, None], z)
        step = schedule.step_size or min(longest, adapt_step(step, rate, 0.7))
    return z, step


def accept_or_reject(log_ratios: Tensor) -> tuple[Tensor, float]:
    """Return a mask of the proposals that pass the Metropolis test, and their mean chance of it.

    `log_ratios` are the proposals' log acceptance ratios. A NaN is rejected.
    """
    chances = log_ratios.nan_to_num(-math.inf).clamp(max=0).exp()
    return randomness.uniform(len(chances)).to(chances) < chances, float(chances.mean())


def adapt_step(step: float, rate: float, wanted: float) -> float:
    """Return a longer step if the acceptance `rate` exceeds the `wanted` one, or else a shorter."""
    return step * math.exp(0.3 * (rate - wanted))


def _iterate_steps(
    schedule: ChainSchedule, thinning: int, title: str, warmup: bool = True
) -> Iterator[tuple[bool, bool]]:
    """Yield, for each step of a chain, whether it warms up and whether its result is a draw.

    `title` labels the progress bar. Without `warmup`, the steps of the warmup are left out.
    """
    first = schedule.warmup * thinning * warmup
    for step in track_steps(first + schedule.draws * thinning, title, schedule.progress):
        yield step < first, step >= first and (step + 1) % thinning == 0


def _check_gradient(value: Tensor, gradient: Tensor) -> Tensor:
    """Return the gradient, or raise an error if a chain's log density `value` is not finite."""
    if not value.isfinite().all():
        raise SublaceError("A chain diverged. Pass a smaller step_size, or a longer warmup.")
    return gradient
