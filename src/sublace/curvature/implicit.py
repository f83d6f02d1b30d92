"""Exact draws of the weights without a matrix: solve P z = r for r drawn from N(0, P)."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sublace import memory
from sublace.curvature.evidence import PRECISION_RANGE, prior_at, typical_precisions
from sublace.curvature.operator import Operator, row_cost
from sublace.curvature.passes import Passes, Sum
from sublace.jacobians.jacobian import Jacobian
from sublace.priors import Prior
from sublace.ranks import Ranks
from sublace.structures import Implicit
from sublace.structures.implicit import lacks

_DRAWS = 64, 4096
_MOST_ITERATIONS = 1000
_TUNING_ROUNDS = 30
# The solver's error as a share of a draw, both measured in the posterior's standard deviations.
_TOLERANCE = 0.003
_COPIES = 8
_FLOAT64_UP_TO = 2**22


def implicit(
    passes: Passes, prior: Prior, earlier: Implicit | None, groups: Sequence[int] | None = None
) -> Implicit:
    """With `groups`, their precisions are tuned by MacKay's fixed point, from the draws."""
    if earlier:
        lacks("the earlier curvature, which an update needs")
    network, size = passes.problem.network, len(passes.subset)
    count = passes.rank or int(np.clip(2**20 // size, *_DRAWS))
    dtype = torch.float64 if count * size <= _FLOAT64_UP_TO else network.dtype
    each = _COPIES * size * dtype.itemsize
    memory.require(
        count * each,
        network.device,
        f'structure="implicit" with {count} draws of {size:,} weights',
        f'About rank={memory.free_bytes(network.device) // each} would fit. "kfac" needs far less.',
    )
    generator = torch.Generator().manual_seed(passes.problem.seed)
    from_prior = torch.randn(count, size, generator=generator, dtype=dtype).to(network.device)
    if rank := passes.problem.ranks.rank:  # whose noise must be independent of the others'
        generator.manual_seed(int(torch.randint(2**32, (rank,), generator=generator)[-1]))
    from_data = _NoiseSum(torch.zeros_like(from_prior), generator)
    passes.run(from_data, extra=row_cost(passes, count))

    operator, draws = Operator(passes), None
    if groups is not None:
        prior = prior_at(prior, groups, typical_precisions(prior, groups))
    for remaining in reversed(range(_TUNING_ROUNDS)):
        diagonal = prior.diagonal(from_prior)
        right_side = from_data.total + from_prior * diagonal.sqrt()
        draws = _conjugate_gradients(passes, operator, diagonal, right_side, draws)
        if groups is None or not remaining:
            break
        # Its mean is 1 - d P^-1 on the diagonal: how far the data determine each weight. Unlike
        # 1 - d z^2, it has no noise from the directions that keep their prior.
        shares = (from_prior * (from_prior - diagonal.sqrt() * draws)).mean(0).split(prior.sizes)
        determined = np.bincount(groups, [float(share.sum()) for share in shares])
        distances = np.maximum(np.bincount(groups, prior.distances), 1e-300)
        tuned = prior_at(prior, groups, np.clip(determined / distances, *PRECISION_RANGE))
        if np.allclose(tuned.precisions, prior.precisions, rtol=0.005, atol=0):
            break
        prior = tuned
    assert draws is not None
    return Implicit(passes.subset, prior, draws.to(network.dtype))


class _NoiseSum(Sum):
    """Rows with standard normal coefficients, whose sum has the curvature as its covariance."""

    def __init__(self, total: Tensor, generator: torch.Generator) -> None:
        self.total, self._generator = total, generator

    def add(self, jacobian: Jacobian) -> None:
        shape = len(self.total), *jacobian.empty.shape[:2]
        noise = torch.randn(shape, generator=self._generator, dtype=self.total.dtype)
        jacobian.add_transpose_times(self.total, noise.to(self.total.device))

    def add_up(self, ranks: Ranks) -> None:
        ranks.add_up(self.total)


def _conjugate_gradients(
    passes: Passes, operator: Operator, diagonal: Tensor, right_side: Tensor, start: Tensor | None
) -> Tensor:
    """Solve (G + diagonal) z = right_side for each row, with the prior as the preconditioner."""
    solution = torch.zeros_like(right_side) if start is None else start
    residual = (
        right_side.clone() if start is None else right_side - operator(start) - diagonal * start
    )
    step = residual / diagonal
    # Since P is at least the prior's precision, this bounds the squared error in the norm of P.
    error = (residual * step).sum(1, keepdim=True)
    tiny = torch.finfo(error.dtype).tiny
    for _ in range(_MOST_ITERATIONS):
        if error.mean() <= _TOLERANCE**2 * len(diagonal):
            return solution
        image = operator(step).addcmul_(step, diagonal)
        length = error / (step * image).sum(1, keepdim=True).clamp(min=tiny)
        solution.addcmul_(step, length)
        residual.addcmul_(image, length, value=-1)
        preconditioned = residual / diagonal
        error, previous = (residual * preconditioned).sum(1, keepdim=True), error
        step = preconditioned.addcmul_(step, error / previous.clamp(min=tiny))
    note = (
        f"Conjugate gradients had not converged after {_MOST_ITERATIONS} iterations, so variances "
        "may be too small. A larger prior_precision converges sooner."
    )
    if note not in passes.notes:
        passes.notes.append(note)
        warnings.warn(note, stacklevel=1)
    return solution
