"""The local learning coefficient (Watanabe 2009; Lau et al. 2023)."""

import math
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from sublace.base.errors import SublaceError, positive_integer, positive_number
from sublace.base.progress import track_steps
from sublace.curvature.passes import estimate_noise
from sublace.inference.log_posterior import open_log_posterior
from sublace.inference.mcmc.chains import ChainSchedule
from sublace.inference.mcmc.diagnostics import MIXED, find_worst_mixing
from sublace.inference.mcmc.minibatch import sghmc
from sublace.inference.whitening import Whitened
from sublace.likelihoods import LikelihoodLike
from sublace.model.network import Forward
from sublace.problem import open_problem
from sublace.subsets.naming import SubsetLike

_LEAST_DRAWS = 8
# The sampler adapts after every few steps, and the loss is taken after several such moves.
_STEPS_A_MOVE, _MOVES_A_DRAW = 2, 5
_STEPS = _STEPS_A_MOVE * _MOVES_A_DRAW
# The loss forgets its value as fast as friction replaces the momentum, so that is kept high.
_LEAST_FRICTION = 0.5
# The weights count as a minimum if a better point takes less than this share from the estimate.
_MOST_DESCENT = 0.25
# The localisation hides the loss if even the stiffest direction counts for less than this.
_LEAST_COUNT = 0.8
_POWER_STEPS = 30


def learning_coefficient(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    subset: SubsetLike = "all",
    localisation: float = 1.0,
    chains: int = 4,
    steps: int = 2000,
    batch_size: int = 1024,
    forward: Forward | None = None,
    memory: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> float:
    """Estimate the local learning coefficient at a model's weights (Lau et al. 2023).

    The coefficient is half the number of parameters for a regular model, and less for a singular
    one such as a network (Watanabe 2009). For n examples whose mean loss is L, the estimate at the
    weights w is `n b (E L(v) - L(w))` with `b = 1 / log n`. The mean is over the density that is
    proportional to `exp(-n b L(v) - localisation |v - w|^2 / 2)`, which SGHMC samples. A warning
    says if its chains disagree, if w is not near a minimum of the loss, or if the localisation is
    too strong for the weights' units.

    Args:
        subset: The weights that may vary, in any form that `laplace` takes.
        localisation: The precision that holds the chains near w. A direction counts only if the
            tempered loss `n b L` curves more than this along it.
        chains: How many independent chains to run.
        steps: How many steps each chain takes, and never fewer than 80. Half as many again come
            before those, and tune the sampler.
        batch_size: The most examples in a step. The loss is taken on all the data every ten steps.

    The other arguments are those of `laplace`. An unknown noise is that of the residuals.

    Returns:
        The estimate. Twice it is an effective number of parameters.

    Raises:
        SublaceError: If an argument is invalid, or there are fewer than three examples.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(3, 1), torch.randn(500, 3)
        >>> data, likelihood = (x, model(x).detach()), sublace.Gaussian(0.5)
        >>> round(sublace.diagnostics.learning_coefficient(model, data, likelihood, steps=600))
        2
    """
    pull = positive_number("localisation", localisation)
    chains, size = positive_integer("chains", chains), positive_integer("batch_size", batch_size)
    draws = max(_LEAST_DRAWS, positive_integer("steps", steps) // _STEPS)
    with open_problem(model, data, likelihood, forward, memory, seed, progress) as problem:
        if (examples := problem.count(problem.data) * problem.mean_weight) < 3:
            raise SublaceError(
                f"The learning coefficient is a limit of many examples, and the data have "
                f"{examples:g}. Pass the training set."
            )
        known = estimate_noise(problem, problem.data)
        tempered = replace(problem, likelihood=known.tempered(math.log(examples)))
        over, centre = problem.subset(subset), dict(problem.network.parameters)
        with open_log_posterior(tempered, over, pull, centre, size) as target:

            def loss(changes: torch.Tensor) -> torch.Tensor:
                return -target.density(changes) - pull * changes.square().sum(1) / 2

            density = Whitened.of(target, target.laplace.structure).centre_on_mode()
            own, least = loss(torch.stack([0 * density.centre, density.centre])).tolist()
            warmup = draws * _MOVES_A_DRAW // 2
            schedule = ChainSchedule(_MOVES_A_DRAW, warmup, _STEPS_A_MOVE, None, 1, False)
            # From a Laplace draw, a network's chain falls so far that it passes for unstable.
            starts = density.centre.new_zeros(chains, len(over))
            rounds = sghmc(density, starts, schedule, _LEAST_FRICTION)
            points = (next(rounds)[0][-1] for _ in track_steps(draws, "Sampling", progress))
            losses = torch.stack([loss(density.changes(z)) for z in points])  # (draw, chain)
            count = _weigh_stiffest_direction(density)
            largest = max(float(centre[name].detach().abs().max()) for name in over.names)
    estimate = float(losses.mean() - own)
    r_hat, _ = find_worst_mixing(losses.T.reshape(-1, 1), chains)
    if own - least > max(0.5, _MOST_DESCENT * (estimate + own - least)):
        warnings.warn(
            f"The weights are not at a minimum of the loss, which lowers the learning coefficient "
            f"by about {own - least:.3g}. Train for longer, or with less weight decay.",
            stacklevel=2,
        )
    # Small weights may be at a singular point, where a loss with no curvature still counts.
    if count < _LEAST_COUNT and pull * largest**2 > 1:
        warnings.warn(
            f"The localisation is too strong for weights as large as {largest:.3g}, which lowers "
            f"the learning coefficient: no direction counts for more than {count:.0%}. Pass "
            f"localisation={pull * max(count, 1e-6) / (1 - count) / 100:.1g}.",
            stacklevel=2,
        )
    if not r_hat < MIXED:
        warnings.warn(
            f"The chains have not mixed: their losses have an R-hat of {r_hat:.2f}. Pass "
            f"steps={4 * draws * _STEPS}, or a larger localisation.",
            stacklevel=2,
        )
    return estimate


def _weigh_stiffest_direction(density: Whitened) -> float:
    """Return the largest `h / (h + localisation)` over the tempered loss's curvatures h.

    Those are the eigenvalues of `I - localisation R^T R`, for the root R of the whitening.
    """
    z = density.draw_noise(1)
    for _ in range(_POWER_STEPS):
        z = nn.functional.normalize(z)
        z = z - density.apply_root_transpose(density.target.precisions * density.apply_root(z))
    return float(z.norm())
