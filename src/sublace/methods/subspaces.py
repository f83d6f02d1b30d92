"""Subspaces for inference that come from training (Izmailov et al. 2019).

Both pass through the model's own weights. The posterior within one comes from any other method.
"""

import math
from itertools import islice
from typing import Any

import torch
from torch import nn

from sublace.base import randomness
from sublace.base.errors import SublaceError, positive_integer
from sublace.base.memory import require
from sublace.base.progress import track_steps
from sublace.likelihoods import LikelihoodLike
from sublace.model.network import Forward
from sublace.priors import PriorMean, PriorPrecision
from sublace.problem import open_problem
from sublace.subsets import Subset, Subspace
from sublace.subsets.naming import SubsetLike
from sublace.training.trajectory import Trajectory


def trajectory_subspace(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    size: int,
    within: SubsetLike = "all",
    epochs: int = 30,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    prior_precision: PriorPrecision = "auto",
    prior_mean: PriorMean = None,
    forward: Forward | None = None,
    memory: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Subset:
    """Find the span of the leading principal components of SGD's iterates (Izmailov et al. 2019).

    SGD goes on from the trained weights at a constant rate, in a copy of the model.

    Args:
        size: How many components to keep.
        within: The weights that SGD moves, in any form of `subset`.
        epochs: How many epochs to run. One iterate is kept for each, or twice `size` if more.

    The other arguments are those of `swag`.

    Returns:
        A subspace through the model's own weights, which any method takes as its `subset`.

    Raises:
        SublaceError: If an argument is invalid, the iterates do not fit in memory, or SGD diverges
            or moves in fewer than `size` directions.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 3), torch.randn(30, 2)
        >>> data = x, torch.randint(3, (30,))
        >>> subspace = sublace.trajectory_subspace(model, data, "categorical", size=2, epochs=4)
        >>> sublace.laplace(model, data, "categorical", subset=subspace).precision().shape
        torch.Size([2, 2])
    """
    size, epochs = positive_integer("size", size), positive_integer("epochs", epochs)
    with open_problem(model, data, likelihood, forward, memory, seed, progress) as problem:
        over, count, network = problem.subset(within), max(epochs, 2 * size), problem.network
        what = f"Keeping {count} iterates of {len(over):,} coordinates"
        require(24 * count * len(over), network.device, what, "Choose fewer, with within=.")
        path = Trajectory(problem, over, batch_size, learning_rate, prior_precision, prior_mean)
        iterates = torch.stack(list(path.iterates(count, epochs / count)))
        _, lengths, components = torch.linalg.svd(iterates - iterates.mean(0), full_matrices=False)
        if (rank := int((lengths > torch.finfo(lengths.dtype).eps * lengths[0]).sum())) < size:
            raise SublaceError(f"SGD moved in only {rank} directions. Ask for no more than that.")
        directions = over.lift(components[:size])
        return Subspace.spanned_by(over.support, directions, network.dtype, "SGD's trajectory")


def curve_subspace(
    model: nn.Module,
    other: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    epochs: int = 50,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    prior_precision: PriorPrecision = "auto",
    prior_mean: PriorMean = None,
    forward: Forward | None = None,
    memory: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Subset:
    """Find the plane of a low-loss curve from `model` to `other` (Garipov et al. 2018).

    The curve is the quadratic Bezier curve `w(t) = (1 - t) w_model + t w_other + 2 t (1 - t) b`,
    whose bend b is trained by Adam on the loss at random t between 0 and 1.

    Args:
        other: A second trained network of the same architecture.
        epochs: How many passes over the data train the bend.
        learning_rate: Adam's first rate, which follows a cosine to zero. By default it is a
            twentieth of the typical distance between a weight in one model and in the other.

    The other arguments are those of `swag`.

    Returns:
        A subspace through the model's own weights, which any method takes as its `subset`. The
            first of its two directions leads straight to `other`.

    Raises:
        SublaceError: If an argument is invalid, the two models have different architectures or the
            same weights, or training diverges.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 3), torch.randn(30, 2)
        >>> data = x, torch.randint(3, (30,))
        >>> other = torch.nn.Linear(2, 3)
        >>> len(sublace.curve_subspace(model, other, data, "categorical", epochs=2))
        2
    """
    epochs = positive_integer("epochs", epochs)
    with open_problem(model, data, likelihood, forward, memory, seed, progress) as problem:
        weights = problem.subset("all")
        start = weights.gather(problem.network.parameters)
        end = weights.gather(weights.parameters_of(other)).to(start) - start
        if not end.any():
            raise SublaceError(
                "The two models have the same weights. Train other from another seed."
            )
        rate = float(end.square().mean().sqrt()) / 20 if learning_rate is None else learning_rate
        path = Trajectory(problem, weights, batch_size, rate, prior_precision, prior_mean)
        bend, steps = torch.zeros_like(end), epochs * len(path.batches)
        optimiser = torch.optim.Adam([bend], path.rate)
        batches = islice(path.batches.forever(), steps)
        for step, batch in zip(track_steps(steps, "Curve", progress), batches, strict=True):
            time = float(randomness.uniform())
            share = 2 * time * (1 - time)
            bend.grad = share * path.slope(time * end + share * bend, batch)[1]
            optimiser.param_groups[0]["lr"] = path.rate * (1 + math.cos(math.pi * step / steps)) / 2
            optimiser.step()
        plane, dtype = torch.stack([end, bend]), problem.network.dtype
        return Subspace.spanned_by(weights, plane, dtype, "a low-loss curve's plane")
