"""Weight tying by a Dirichlet process (Roth and Pernkopf 2020)."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sublace.base.errors import SublaceError, positive_integer, positive_number
from sublace.base.progress import track_steps
from sublace.inference.log_posterior import LogPosterior, open_log_posterior
from sublace.likelihoods import LikelihoodLike
from sublace.model.network import Forward
from sublace.priors import PriorPrecision
from sublace.priors.partitions import TiedChain, Vector
from sublace.problem import open_problem
from sublace.subsets import Subset, Subspace
from sublace.subsets.naming import SubsetLike

_MOVES = 3  # of every group's value, in each sweep
_CLIMBING_STEPS = 200
_MOST_HARM = 0.25  # to the log-likelihood of a training example


def tie_weights(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    within: SubsetLike = "all",
    concentration: float = 1.0,
    sweeps: int = 20,
    prior_precision: PriorPrecision = "auto",
    forward: Forward | None = None,
    memory: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> tuple[nn.Module, Subset]:
    """Tie weights into groups with one value each, by a Dirichlet process (Roth and Pernkopf 2020).

    The weights of each parameter are drawn from its own `G ~ DP(concentration, N(0, 1 / d))`, so
    that many are equal. Gibbs sampling (Neal 2000) draws the groups from their posterior through
    the real network, and the values then climb to their mode given those groups. For each weight,
    a sweep runs all the data once for each group that it could join, which suits up to a few
    thousand weights.

    Args:
        within: The weights to tie, in any form of `subset` that names single weights.
        concentration: A larger one gives more groups. Under the prior, n weights form about
            `concentration log(1 + n / concentration)` of them.
        sweeps: How many times each weight's group is drawn. The last draw is kept.
        prior_precision: The precision d of the groups' values, with one number for each parameter.

    The other arguments are those of `laplace`. A prior or a noise that is to be tuned maximises the
    Laplace evidence before the weights are tied.

    Returns:
        A copy of the model with the tied weights, and a subspace with a direction for each group.
            Any method takes the two as its model and its `subset`, and its draws stay tied. A
            coordinate is a group's value times the square root of the group's size.

    Raises:
        SublaceError: If an argument is invalid, or the weights of a parameter differ in precision.

    Examples:
        >>> import torch, sublace
        >>> x, likelihood = torch.randn(50, 6), sublace.Gaussian(0.1)
        >>> data = x, x[:, :3].sum(1, keepdim=True)
        >>> model = torch.nn.Linear(6, 1, bias=False)
        >>> model.weight.data = torch.linalg.lstsq(*data).solution.T
        >>> tied, groups = sublace.tie_weights(model, data, likelihood, sweeps=2)
        >>> len(tied.weight.unique()) == len(groups) < 6
        True
        >>> posterior = sublace.laplace(tied, data, likelihood, subset=groups)
    """
    concentration = positive_number("concentration", concentration)
    sweeps = positive_integer("sweeps", sweeps)
    with open_problem(model, data, likelihood, forward, memory, seed, progress) as problem:
        over, network = problem.subset(within), problem.network
        if over.support is not over:
            raise SublaceError(f"within={over!r} holds directions. Name single weights to tie.")
        with open_log_posterior(problem, over, prior_precision, None, None) as target:
            if (prior := target.laplace.structure.prior).per_weight:
                raise SublaceError(
                    "prior_precision has a value for each weight, but tied weights share their "
                    "prior. Give one number for each parameter."
                )
            trained = over.gather(network.parameters).double().cpu().numpy()

            def log_likelihood(points: Vector) -> Vector:
                changes = torch.from_numpy(points - trained).to(target.prior_mean)
                scores = [target.score(changes, batch) for batch in target.batches()]
                return torch.stack(scores).sum(0).cpu().numpy()

            settings = over.sizes, prior.precisions, concentration
            chain = TiedChain(trained, *settings, log_likelihood, np.random.default_rng(seed))
            for step in track_steps(sweeps * len(over), "Tying", progress):
                for _ in range(_MOVES if step % len(over) == 0 else 0):
                    chain.move_values()
                chain.reassign(step % len(over))
            members = torch.zeros(len(groups := chain.groups()), len(over), dtype=torch.float64)
            for row, group in zip(members, groups, strict=True):
                row[group] = 1
            weights = _climb(target, members, torch.from_numpy(chain.weights), trained)
            before, after = log_likelihood(np.stack([trained, weights.numpy()])) / target.examples
        if not before - after < _MOST_HARM * problem.mean_weight:
            warnings.warn(
                f"Tying lowered the training examples' mean log-likelihood from {before:.3g} to "
                f"{after:.3g}. Take more sweeps or a larger concentration, or tie fewer weights.",
                stacklevel=2,
            )
        tied = problem.private_copy()
        for part, values in zip(over.parts, weights.split(over.sizes), strict=True):
            parameter = tied.parameters[part.name]
            flat = parameter.flatten().clone()
            flat[part.indices] = values.to(flat)
            parameter.copy_(flat.view_as(parameter))
        directions, origin = members.to(network.device), "groups of tied weights"
        return tied.model, Subspace.spanned_by(over, directions, network.dtype, origin)


def _climb(target: LogPosterior, members: Tensor, start: Tensor, trained: Vector) -> Tensor:
    """Return the (weight,) values at the mode, given which weights are each group's `members`."""
    from scipy.optimize import minimize  # slow to import

    sizes, precisions = members.sum(1), target.precisions.cpu().double()

    def loss(values: Vector) -> tuple[float, Vector]:
        weights = torch.from_numpy(values) @ members
        changes = (weights - torch.from_numpy(trained)).to(target.prior_mean)
        density, slope = (each[0].cpu().double() for each in target(changes[None]))
        if not density.isfinite():
            return math.inf, np.zeros_like(values)
        # The density has the prior of every weight, and a group's value has only one.
        surplus = precisions * weights * (1 - (1 / sizes) @ members)
        return -float(density + surplus @ weights / 2), -(members @ (slope + surplus)).numpy()

    first, options = (members @ start / sizes).numpy(), {"maxiter": _CLIMBING_STEPS}
    found = minimize(loss, first, jac=True, method="L-BFGS-B", options=options)
    return torch.from_numpy(found.x) @ members
