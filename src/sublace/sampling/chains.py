"""Markov chains. Each sampler maps whitened starts to (draw, chain, coordinate) draws."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sublace.errors import SublaceError
from sublace.progress import counted
from sublace.sampling.whitening import Whitened

_METROPOLIS_THINNING = 8
_MOST_THINNING = 100
# Gradient noise heats a minibatch sampler by about a tenth at this step, times the batch's share.
_STEP_FOR_NOISE = 0.4
_LONGEST_STEP = 0.15


@dataclass(frozen=True)
class Schedule:
    draws: int
    warmup: int
    """Both for each chain, and in draws."""
    thinning: int | None
    """Steps for each draw."""
    step_size: float | None
    tree_depth: int
    progress: bool | None


Run = tuple[Tensor, dict[str, float]]
"""The draws, and what the sampler has to say of them."""


def metropolis(density: Whitened, starts: Tensor, schedule: Schedule) -> Run:
    """Metropolis-Hastings, with proposals that leave the Laplace Gaussian invariant.

    Those are z' = sqrt(1 - s^2) z + s noise (Cotter et al. 2013). For a small step s that is a
    random walk, and for a Gaussian posterior s = 1 draws independently in any dimension.
    """

    def excess(z: Tensor) -> Tensor:
        return density.target.density(density.changes(z)) + z.square().sum(1) / 2

    thinning, step = schedule.thinning or _METROPOLIS_THINNING, min(schedule.step_size or 0.5, 1)
    z, value, kept, rates = starts, excess(starts), [], []
    for warming, keep in _steps(schedule, thinning, "Metropolis"):
        proposal = math.sqrt(1 - step**2) * z + step * density.noise(len(z))
        new = excess(proposal)
        taken, rate = accepted(new - value)
        z, value = proposal.where(taken[:, None], z), new.where(taken, value)
        if warming and schedule.step_size is None:
            step = min(1.0, adapted(step, rate, 0.25))
        elif not warming:
            rates.append(rate)
        kept += [z] * keep
    return torch.stack(kept), {"acceptance": sum(rates) / len(rates), "step_size": step}


def sgld(density: Whitened, starts: Tensor, schedule: Schedule) -> Run:
    """Stochastic gradient Langevin dynamics (Welling and Teh 2011), at a constant step."""
    z, step = _langevin_warmup(density, starts, schedule)
    thinning = schedule.thinning or min(math.ceil(1 / step), _MOST_THINNING)
    minibatches, kept = density.target.minibatches(), []
    for _, keep in _steps(schedule, thinning, "SGLD", warmup=False):
        gradient = _finite(*density(z, next(minibatches)))
        z = z + step / 2 * gradient + math.sqrt(step) * density.noise(len(z))
        kept += [z] * keep
    return torch.stack(kept), {"step_size": step}


def sghmc(density: Whitened, starts: Tensor, schedule: Schedule) -> Run:
    """Stochastic gradient Hamiltonian Monte Carlo (Chen et al. 2014), with a friction of one."""
    z, step = _langevin_warmup(density, starts, schedule)
    thinning = schedule.thinning or min(math.ceil(0.5 / step), _MOST_THINNING)
    minibatches, kept = density.target.minibatches(), []
    momentum, remaining = density.noise(len(z)), math.exp(-step)
    for _, keep in _steps(schedule, thinning, "SGHMC", warmup=False):
        momentum = remaining * momentum + math.sqrt(1 - remaining**2) * density.noise(len(z))
        momentum += step * _finite(*density(z, next(minibatches)))
        z = z + step * momentum
        kept += [z] * keep
    return torch.stack(kept), {"step_size": step}


def _langevin_warmup(density: Whitened, z: Tensor, schedule: Schedule) -> tuple[Tensor, float]:
    """Steps are checked against their own minibatch, and shrink until few of them fail."""
    target = density.target
    longest = min(_LONGEST_STEP, _STEP_FOR_NOISE / target.minibatch_count)
    step, minibatches = schedule.step_size or longest, target.minibatches()
    for _ in counted(schedule.warmup, "Warming up", schedule.progress):
        terms, noise = next(minibatches), density.noise(len(z))
        value, gradient = density(z, terms)
        proposal = z + step / 2 * gradient + math.sqrt(step) * noise
        new, new_gradient = density(proposal, terms)
        back = noise + math.sqrt(step) / 2 * (gradient + new_gradient)
        taken, rate = accepted(new - value + (noise.square() - back.square()).sum(1) / 2)
        z = proposal.where(taken[:, None], z)
        step = schedule.step_size or min(longest, adapted(step, rate, 0.7))
    return z, step


def accepted(log_ratios: Tensor) -> tuple[Tensor, float]:
    """Which proposals are taken, and their mean probability of that."""
    chances = log_ratios.nan_to_num(-math.inf).clamp(max=0).exp()
    return torch.rand(len(chances)).to(chances) < chances, float(chances.mean())


def adapted(step: float, rate: float, wanted: float) -> float:
    return step * math.exp(0.3 * (rate - wanted))


def _steps(
    schedule: Schedule, thinning: int, title: str, warmup: bool = True
) -> Iterator[tuple[bool, bool]]:
    """For each step, whether it warms up, and whether its result is a draw."""
    first = schedule.warmup * thinning * warmup
    for step in counted(first + schedule.draws * thinning, title, schedule.progress):
        yield step < first, step >= first and (step + 1) % thinning == 0


def _finite(value: Tensor, gradient: Tensor) -> Tensor:
    if not value.isfinite().all():
        raise SublaceError("A chain diverged. Pass a smaller step_size, or a longer warmup.")
    return gradient
