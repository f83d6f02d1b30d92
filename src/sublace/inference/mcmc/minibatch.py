"""The samplers that follow minibatch gradients, with no Metropolis test of their draws."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.progress import track_steps
from sublace.inference.mcmc.chains import (
    POINTS_TO_REFINE,
    Chains,
    ChainSchedule,
    accept_or_reject,
    adapt_step,
)
from sublace.inference.whitening import Whitened

_MOST_THINNING = 100
# Gradient noise heats a sampler by at most about a tenth at this step, times the batch's share.
_STEP_FOR_NOISE = 0.4
_LONGEST_STEP = 0.15
# In the warmup, these rates of the log step balance where one draw in fifty overheats.
_GROWTH, _CUT = 0.03, 1.6
_MARGIN, _LATE_CUT = 0.7, 0.1
# At a fixed step, a chain has diverged once it is this many times too hot.
_RUNAWAY = 1e4


def sgld(density: Whitened, starts: Tensor, schedule: ChainSchedule) -> Iterator[Chains]:
    """Sample by stochastic gradient Langevin dynamics (Welling and Teh 2011) at a constant step."""
    z, step = _warm_up_langevin(density, starts, schedule)
    thinning = schedule.thinning or min(math.ceil(1 / step), _MOST_THINNING)
    minibatches = density.target.minibatches(shuffle=False)
    while True:
        kept = []
        for _ in track_steps(schedule.draws, "SGLD", schedule.progress):
            for _ in range(thinning):
                value, gradient = density(z, next(minibatches))
                _check_finite(value)
                z = z + step / 2 * gradient + math.sqrt(step) * density.draw_noise(len(z))
            kept.append(z)
        yield torch.stack(kept), {"step_size": step, "thinning": thinning}


def sghmc(
    density: Whitened, starts: Tensor, schedule: ChainSchedule, least_friction: float = 0.1
) -> Iterator[Chains]:
    """Sample by stochastic gradient Hamiltonian Monte Carlo (Chen et al. 2014).

    The warmup tunes the step, refines the coordinates, and lowers the friction until the momentum
    lasts for as long as a chain takes to cross the posterior.
    """
    chains, shrink = _Momenta(density, starts, schedule), None
    for length in schedule.windows:
        recent = chains.draw(length, warming=True)[-POINTS_TO_REFINE:].flatten(0, 1)
        if isinstance(density.root, Tensor):
            back = torch.eye(len(density.root)).to(recent) if shrink is None else shrink
            shrink = density.estimate_shrinkage(recent @ back)
            recent, chains.z = (z @ back @ shrink.inverse() for z in (recent, chains.z))
            chains.density = replace(density, root=shrink @ density.root)
        width = float(recent.std(0, correction=0).max())
        chains.friction = max(least_friction, 1 / max(1.0, width))
    if rest := schedule.warmup - sum(schedule.windows):
        chains.draw(rest, warming=True)
    if chains.overheated:
        chains.step *= _MARGIN
    chains.overheated, chains.thinning = 0, chains.count_steps()
    while True:
        draws = chains.draw(schedule.draws, warming=False)
        found = {"step_size": chains.step, "friction": chains.friction}
        found |= {"divergences": chains.overheated, "thinning": chains.thinning}
        yield draws if shrink is None else draws @ shrink, found


class _Momenta:
    """Chains with momentum and friction, whose step shrinks whenever one of them overheats.

    A step that is too long for the local curvature pumps energy into a chain. That shows as a
    momentum far beyond a standard normal's, and the chain then goes back to its last draw. A step
    that the schedule fixes is not changed, and a chain that runs away under it is an error.
    """

    def __init__(self, density: Whitened, starts: Tensor, schedule: ChainSchedule) -> None:
        from scipy.stats import chi2  # slow to import

        self.density, self.z, self._schedule = density, starts, schedule
        self.step = schedule.step_size or _find_longest_step(density)
        self.friction, self.thinning, self.overheated = 1.0, schedule.thinning, 0
        self._momentum = density.draw_noise(len(starts))
        self._minibatches = density.target.minibatches(shuffle=False)
        self._hottest = 1.25 * float(chi2.isf(1e-6, starts.shape[1]))

    def count_steps(self) -> int:
        """Count the steps of a draw, which by default last half as long as the momentum does."""
        return self.thinning or min(math.ceil(0.5 / (self.friction * self.step)), _MOST_THINNING)

    def draw(self, count: int, warming: bool) -> Tensor:
        """Return the next (draw, chain, coordinate) draws. The step grows only while `warming`."""
        kept, title = [], "Warming up" if warming else "SGHMC"
        for _ in track_steps(count, title, self._schedule.progress):
            z, momentum, value, heat = self._move()
            if self._schedule.step_size is None:
                cool = (heat < self._hottest) & value.isfinite()
                z = z.where(cool[:, None], self.z)
                momentum = momentum.where(cool[:, None], self.density.draw_noise(len(z)))
                hot = len(z) - int(cool.sum())
                change = _GROWTH - _CUT * hot / len(z) if warming else -_LATE_CUT * min(hot, 4)
                self.step = min(self.step * math.exp(change), _find_longest_step(self.density))
                self.overheated += hot
            else:
                _check_finite(value.where(heat < _RUNAWAY * self._hottest, -math.inf))
            self.z, self._momentum = z, momentum
            kept.append(z)
        return torch.stack(kept)

    def _move(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Take a draw's steps. Return points, momenta, log densities and peak squared momenta."""
        z, momentum, remaining = self.z, self._momentum, math.exp(-self.friction * self.step)
        heat = z.new_zeros(len(z))
        for _ in range(self.count_steps()):
            z = z + self.step * momentum  # first, so that the heat also vouches for the last point
            value, gradient = self.density(z, next(self._minibatches))
            noise = math.sqrt(1 - remaining**2) * self.density.draw_noise(len(z))
            momentum = remaining * momentum + noise + self.step * gradient
            heat = heat.maximum(momentum.square().sum(1))
        return z, momentum, value, heat


def _warm_up_langevin(
    density: Whitened, z: Tensor, schedule: ChainSchedule
) -> tuple[Tensor, float]:
    """Warm chains up from `z` by Langevin steps, and return their ends and the step size.

    Each step is accepted or rejected on its own minibatch. Unless the schedule fixes their size,
    they shrink until few of them fail.
    """
    longest = _find_longest_step(density)
    step, minibatches = schedule.step_size or longest, density.target.minibatches()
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


def _find_longest_step(density: Whitened) -> float:
    """Return the longest step at which the minibatches' noise does little harm."""
    return min(_LONGEST_STEP, _STEP_FOR_NOISE / density.target.minibatch_count)


def _check_finite(value: Tensor) -> None:
    """Raise an error if a chain's log density is not finite."""
    if not value.isfinite().all():
        raise SublaceError("A chain diverged. Pass a smaller step_size, or a longer warmup.")
