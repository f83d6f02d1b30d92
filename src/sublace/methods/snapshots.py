"""An ensemble from one run of SGD with a cyclical rate (Huang et al. 2017; Garipov et al. 2018)."""

import math
from typing import Any

import torch
from torch import nn

from sublace.base.errors import positive_integer
from sublace.likelihoods import LikelihoodLike
from sublace.model.network import Forward
from sublace.posteriors.guard import warn_if_unsound
from sublace.posteriors.posterior import Posterior
from sublace.posteriors.weights import Report, WeightBackend, WeightDistribution
from sublace.priors import PriorMean, PriorPrecision
from sublace.problem import open_problem
from sublace.subsets.naming import SubsetLike
from sublace.training.trajectory import Trajectory


def snapshots(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    subset: SubsetLike = "all",
    cycles: int = 10,
    epochs: int = 4,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    prior_precision: PriorPrecision = "auto",
    prior_mean: PriorMean = None,
    forward: Forward | None = None,
    memory: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Posterior:
    """Make an ensemble of the weights after each cycle of SGD (Huang et al. 2017).

    SGD goes on from the trained weights, in a copy of the model. In each cycle its rate follows a
    cosine to zero.

    Args:
        cycles: How many cycles to run. Each gives one draw of the posterior.
        epochs: How many epochs each cycle takes.
        learning_rate: The rate at the start of each cycle. By default it is chosen as for `swag`.

    The other arguments are those of `swag`.

    Returns:
        A posterior that holds one draw for each cycle.

    Raises:
        SublaceError: If an argument is invalid, or SGD diverges.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 3), torch.randn(30, 2)
        >>> data = x, torch.randint(3, (30,))
        >>> posterior = sublace.snapshots(model, data, "categorical", cycles=3, epochs=1)
        >>> posterior.predict(x).output_draws.shape
        torch.Size([3, 30, 3])
    """
    cycles, epochs = positive_integer("cycles", cycles), positive_integer("epochs", epochs)
    with open_problem(model, data, likelihood, forward, memory, seed, progress) as problem:
        over = problem.subset(subset)
        path = Trajectory(problem, over, batch_size, learning_rate, prior_precision, prior_mean)
        ends = path.iterates(cycles, epochs, lambda time: (1 + math.cos(math.pi * time)) / 2)
        changes = WeightDistribution.of(draws := torch.stack(list(ends)))
        buffers = path.statistics(torch.cat([draws, changes.mean[None]]))
        facts = {
            "prior": path.prior.describe(),
            "SGD": f"{cycles} cycles of {epochs} epochs, from the rate {path.rate:.3g}",
        }
        report, likelihood = Report("Snapshot", facts, path.prior.by_name(over)), path.likelihood
        backend = WeightBackend.of(problem, likelihood, over, changes, report, statistics=buffers)
        warn_if_unsound(backend, problem)
        return Posterior(backend)
