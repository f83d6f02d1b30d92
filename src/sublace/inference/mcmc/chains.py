"""The Metropolis sampler, and the parts that all samplers share.

A sampler takes a whitened density, the (chain, coordinate) starts in its coordinates z, and a
schedule. It warms up, and then yields rounds of draws for as long as it is asked.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sublace.base import randomness
from sublace.base.progress import track_steps
from sublace.inference.whitening import Whitened

_METROPOLIS_THINNING = 8
# Shares of the warmup after which the coordinates are refined. The rest tunes only the step.
_WINDOWS = (0.15, 0.2, 0.35)
POINTS_TO_REFINE = 100
"""How many of each chain's latest draws refine the coordinates."""


@dataclass(frozen=True)
class ChainSchedule:
    """How long each chain runs, and with what steps."""

    draws: int
    """How many draws each chain gives in a round."""
    warmup: int
    """How many draws each chain drops before those."""
    thinning: int | None
    """How many steps each draw takes, or None for the sampler's default."""
    step_size: float | None
    """The size of a step in whitened coordinates, or None to tune it during the warmup."""
    tree_depth: int
    """A Hamiltonian trajectory takes at most 2 to this power of steps."""
    progress: bool | None

    @property
    def windows(self) -> list[int]:
        """The lengths of the parts of the warmup after which the coordinates are refined."""
        return [draws for share in _WINDOWS if (draws := int(share * self.warmup))]


Chains = tuple[Tensor, dict[str, float]]
"""A round's (draw, chain, coordinate) draws of z, and the diagnostics of all the rounds so far.

Those include the `thinning`, which is the number of steps that each of the draws took.
"""


def metropolis(density: Whitened, starts: Tensor, schedule: ChainSchedule) -> Iterator[Chains]:
    """Sample by Metropolis-Hastings, with proposals that leave the Laplace Gaussian invariant.

    Those are `z' = sqrt(1 - s^2) z + s noise` (Cotter et al. 2013). For a small step s that is a
    random walk, and for a Gaussian posterior s = 1 draws independently in any dimension.
    """

    def excess(z: Tensor) -> Tensor:
        return density.target.density(density.changes(z)) + z.square().sum(1) / 2

    thinning, step = schedule.thinning or _METROPOLIS_THINNING, min(schedule.step_size or 0.5, 1)
    z, value = starts, excess(starts)

    def move() -> float:
        nonlocal z, value
        proposal = math.sqrt(1 - step**2) * z + step * density.draw_noise(len(z))
        new = excess(proposal)
        taken, rate = accept_or_reject(new - value)
        z, value = proposal.where(taken[:, None], z), new.where(taken, value)
        return rate

    for _ in track_steps(schedule.warmup * thinning, "Warming up", schedule.progress):
        rate = move()
        if schedule.step_size is None:
            step = min(1.0, adapt_step(step, rate, 0.25))
    rates = []
    while True:
        kept = []
        for _ in track_steps(schedule.draws, "Metropolis", schedule.progress):
            rates.append(sum(move() for _ in range(thinning)) / thinning)
            kept.append(z)
        acceptance = sum(rates) / len(rates)
        yield torch.stack(kept), {"acceptance": acceptance, "step_size": step, "thinning": thinning}


def accept_or_reject(log_ratios: Tensor) -> tuple[Tensor, float]:
    """Return a mask of the proposals that pass the Metropolis test, and their mean chance of it.

    `log_ratios` are the proposals' log acceptance ratios. A NaN is rejected.
    """
    chances = log_ratios.nan_to_num(-math.inf).clamp(max=0).exp()
    return randomness.uniform(len(chances)).to(chances) < chances, float(chances.mean())


def adapt_step(step: float, rate: float, wanted: float) -> float:
    """Return a longer step if the acceptance `rate` exceeds the `wanted` one, or else a shorter."""
    return step * math.exp(0.3 * (rate - wanted))
