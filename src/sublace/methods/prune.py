"""Pruning before inference: the weights that are not chosen become zero, in a copy of the model."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sublace.base.errors import SublaceError, positive_integer
from sublace.curvature.kinds import Curvature
from sublace.likelihoods import LikelihoodLike
from sublace.model.network import Forward
from sublace.priors import PriorMean, PriorPrecision
from sublace.problem import open_problem
from sublace.selection import RuleLike, apply_rule, describe_origin
from sublace.selection.request import Request
from sublace.structures import Structure
from sublace.subsets import Subset

_TOLERANCE = 1e-6
_MOST_ITERATIONS = 1000


def prune(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    size: int,
    rule: RuleLike = "obs",
    reference: Any = None,
    curvature: str = "auto",
    fisher_samples: int = 1,
    prior_precision: PriorPrecision = "auto",
    prior_mean: PriorMean = None,
    forward: Forward | None = None,
    memory: float | None = None,
    process_group: Any = None,
    seed: int = 0,
    progress: bool | None = None,
) -> tuple[nn.Module, Subset]:
    """Set all but `size` trainable weights to zero, in a copy of the model.

    Under `"obs"`, the Optimal Brain Surgeon (Hassibi et al. 1993), the survivors S make up for the
    removed weights R as well as the quadratic loss allows. They move by `P_SS^-1 P_SR w_R`, where P
    is the posterior's precision and w the trained weights. Give them a full covariance with
    `laplace(pruned, data, likelihood, subset=survivors)`.

    Args:
        size: How many trainable weights to keep.
        rule: Any rule of `select` that chooses single weights.

    The other arguments are those of `select` and `laplace`.

    Returns:
        The pruned copy of the model, and the subset of its surviving weights.

    Raises:
        SublaceError: If an argument is invalid, the rule chooses directions and not single weights,
            or the pruned model's output is NaN.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 3), torch.randn(30, 2)
        >>> data = x, torch.randint(3, (30,))
        >>> pruned, survivors = sublace.prune(model, data, "categorical", size=4)
        >>> sum(int(weight.count_nonzero()) for weight in pruned.parameters())
        4
    """
    size = positive_integer("size", size)
    args = model, data, likelihood, forward, memory, seed, progress, process_group
    with open_problem(*args, reference=reference, sampling=True) as problem:
        kind = Curvature.choose(curvature, fisher_samples, problem, 1)
        request = Request(problem, size, kind, prior_precision, prior_mean)
        pruned = problem.private_copy()
        choice, candidates = apply_rule(request, rule), request.candidates
        if choice.frame is not candidates:
            raise SublaceError(
                f"rule={rule!r} chooses {choice.frame.unit}, and only single weights can be "
                'pruned. Use "obs", "obd" or "magnitude".'
            )
        kept, weights = choice.indices.to(problem.network.device), request.weights
        survivors = weights[kept]
        if rule == "obs" and size < len(candidates):
            removed = weights.index_fill(0, kept, 0)
            survivors += _compensate(request.best_posterior, kept, removed)
        values = candidates.split(weights.zero_().index_copy_(0, kept, survivors))
        for name, value in values.items():
            pruned.parameters[name].copy_(value.view_as(pruned.parameters[name]))
        if pruned(problem.runner.inputs(problem.runner.sample(problem.data.first))).isnan().any():
            raise SublaceError(
                "The pruned model's output is NaN, as when weight normalisation loses a whole row. "
                "Keep more weights, or freeze the parameters that must stay."
            )
        return pruned.model, candidates.take(kept, describe_origin(rule))


def _compensate(posterior: Structure, kept: Tensor, removed: Tensor) -> Tensor:
    """Return the step `P_SS^-1 P_SR w_R` by which the kept weights S make up for the others R.

    P is the posterior's precision, `kept` holds the indices of S, and `removed` is the flat weights
    w with zeros at S. An exact P is solved densely, and any other by conjugate gradients.
    """
    from scipy.sparse.linalg import LinearOperator, cg  # slow to import

    pull = posterior.precision_matvec(removed.double()[None])[0, kept]
    if posterior.exact:
        exact: Tensor = torch.linalg.solve(posterior.dense()[kept][:, kept], pull)
        return exact.to(removed)

    def among_kept(product: Callable[[Tensor], Tensor]) -> Any:
        def multiply(values: NDArray[np.float64]) -> NDArray[np.float64]:
            vector = pull.new_zeros(len(removed)).index_copy_(0, kept, pull.new_tensor(values))
            return product(vector[None])[0, kept].cpu().numpy()

        return LinearOperator((len(kept), len(kept)), multiply, dtype=np.float64)

    solution, unfinished = cg(
        among_kept(posterior.precision_matvec),
        pull.cpu().numpy(),
        rtol=_TOLERANCE,
        maxiter=_MOST_ITERATIONS,
        M=among_kept(posterior.solve),
    )
    if unfinished:
        warnings.warn(
            f"The survivors' update had not converged after {_MOST_ITERATIONS} iterations. A "
            "larger prior_precision converges sooner.",
            stacklevel=1,
        )
    return removed.new_tensor(solution)
