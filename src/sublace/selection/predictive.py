"""Chooses the coordinates that keep the most predictive variance on the reference inputs.

For a set S of coordinates that variance is tr(J_S P_SS^-1 J_S^T), where J is the reference's
Jacobian and P is the posterior's precision.
"""

import math

import torch
from torch import Tensor

from sublace.base import memory
from sublace.curvature.dense import GramSum
from sublace.curvature.passes import DataPasses
from sublace.curvature.sums import DiagonalSum
from sublace.selection.request import Choice, Request, top_indices
from sublace.structures import Full, Remainder
from sublace.structures.full import cholesky_with_jitter
from sublace.subsets import Subset

_CONTENDERS = 2048
COUPLED = 4096
# The curvature, the reference's products and the temporaries of their sums, in float64.
_BYTES_PER_ENTRY = 32
_STEPS_PER_UPDATE = 256
# Below this many multiply-adds, float32 products would save under a second.
_MUCH_WORK = 2**36


def predictive(request: Request) -> Choice:
    """Choose the coordinates of KFAC's eigenbasis that keep the most predictive variance.

    It makes a shortlist and then eliminates from it, in two passes over the data and the reference.
    The second pass takes the whole curvature of the shortlist, which holds the core's own and its
    coupling to the rest of the shortlist. So the posterior needs no further pass.
    """
    # The choice costs the cube of their number, and a remainder makes up for a worse one.
    wanted = max((2 if request.remainder else 3) * request.size, _CONTENDERS)
    frame = request.eigenbasis
    count = _count_affordable(request, max(wanted, COUPLED) if request.remainder else wanted)
    listed, order = make_shortlist(request, frame, count).sort()
    passes, diagonal, curvature = _measure_shortlist(request, frame, listed)
    prior = request.prior_in(frame)

    places = (order < wanted).nonzero()[:, 0]
    on_reference = request.reference.passes(frame.take(listed[places], frame.origin))
    on_reference.run(products := GramSum(on_reference))
    factor = cholesky_with_jitter(_take_square(curvature, places), prior.at(listed[places]))[0]
    places = places[_eliminate(torch.cholesky_inverse(factor), products.result(), request.size)]
    if diagonal is None:
        subset = frame.take(listed[places], frame.origin)
        full = Full(subset, request.prior_in(subset), _take_square(curvature, places))
        return Choice(frame, listed[places], (passes, full))
    others = torch.ones_like(listed, dtype=torch.bool).index_fill_(0, places, False).nonzero()[:, 0]
    core, coupled = listed[places], listed[others]
    rows = curvature[places][:, torch.cat([places, others])]
    structure = Remainder(frame, prior, diagonal, core, coupled, rows, curvature.diagonal()[others])
    return Choice(frame, core, (passes, structure))


def _measure_shortlist(
    request: Request, frame: Subset, listed: Tensor
) -> tuple[DataPasses, Tensor | None, Tensor]:
    """Sum the curvature among the `listed` coordinates of `frame`, in one pass over the data.

    Return the passes, the diagonal over the whole frame if a remainder needs it or else None, and
    the (listed, listed) curvature.
    """
    dtype = request.problem.network.dtype
    passes = request.passes(frame if request.remainder else frame.take(listed, frame.origin))
    squares = [DiagonalSum(passes)] if request.remainder else []
    split = request.training_rows * len(listed) ** 2 > _MUCH_WORK
    products = GramSum(passes, listed if request.remainder else None, split)
    passes.run(products, *squares, extra=4 * len(listed))
    return passes, squares[0].values.to(dtype) if squares else None, products.result()


def make_shortlist(
    request: Request, frame: Subset, count: int, besides: Tensor | None = None
) -> Tensor:
    """Return the numbers of the `count` most promising coordinates of `frame`, best first.

    They are taken in turn from two rankings, with J the reference's Jacobian and P the precision.
    mean(J_j^2) / P_jj is the variance that coordinate j keeps alone. mean(J_j^2) finds those that
    keep little alone, but whose presence lets others move without upsetting the fit. The
    coordinates in `besides` rank last.
    """
    precisions, squares = request.precisions_in(frame), request.squares_in(frame)
    if besides is not None:
        squares.index_fill_(0, besides, -1)
    rankings = []
    for scores in (squares, precisions.reciprocal_().mul_(squares)):
        best = top_indices(scores, count)
        rankings.append(best[scores[best].argsort(descending=True, stable=True)])
    distinct = list(dict.fromkeys(torch.stack(rankings, dim=1).flatten().tolist()))
    return torch.tensor(distinct[:count], dtype=torch.long, device=squares.device)


def _eliminate(covariance: Tensor, products: Tensor, count: int) -> Tensor:
    """Drop the least useful coordinate until `count` are left, and return the indices of those.

    With Z the covariance of those left and M = J^T J the `products` of the reference's Jacobian,
    dropping j loses N_jj / Z_jj of the predictive variance, where N = Z M Z. Unlike adding them one
    by one, this sees the coordinates that carry variance only together.
    """
    covariance = covariance.mT.contiguous()  # symmetric, and this way its rows lie together
    moved = covariance @ products @ covariance
    left = torch.arange(len(covariance), device=covariance.device)
    while len(left) > count:
        steps = min(_STEPS_PER_UPDATE, len(left) - count)
        kept, c, w = _drop_least_useful(covariance, moved, steps)
        left, c, w = left[kept], c[:, kept], w[:, kept]
        covariance = _take_square(covariance, kept).addmm_(c.T, c, alpha=-1)
        moved = _take_square(moved, kept).addmm_(torch.cat([c, w]).T, torch.cat([w, c]), alpha=-1)
    return left


def _drop_least_useful(
    covariance: Tensor, moved: Tensor, steps: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Drop `steps` coordinates one by one, and leave the update of the matrices to the caller.

    `covariance` and `moved` are the Z and N of `_eliminate`. Return the indices that are left, and
    two (step, coordinate) tensors c and w. A step takes c c^T from Z and c w^T + w c^T from N.
    """
    variances, norms = covariance.diagonal().clone(), moved.diagonal().clone()
    least = torch.finfo(variances.dtype).eps * variances  # which only rounding could undercut
    c, w = covariance.new_zeros(2, steps, len(covariance))
    gone = torch.zeros_like(variances, dtype=torch.bool)
    for step in range(steps):
        losses = (norms / variances).masked_fill_(gone, math.inf)
        j = int(losses.argmin())
        gone[j], scale = True, variances[j].rsqrt()
        c[step] = (covariance[j] - c[:step, j] @ c[:step]) * scale
        column = moved[j] - c[:step, j] @ w[:step] - w[:step, j] @ c[:step]
        w[step] = column * scale - c[step] * (losses[j] / 2)
        variances = torch.maximum(variances - c[step].square(), least)
        norms -= 2 * c[step] * w[step]
    return (~gone).nonzero()[:, 0], c, w


def _take_square(matrix: Tensor, indices: Tensor) -> Tensor:
    """Return a copy of the square submatrix whose rows and columns are `indices`."""
    return matrix.index_select(0, indices).index_select(1, indices)


def _count_affordable(request: Request, wanted: int) -> int:
    """Return the length of the shortlist, which is `wanted` if the memory budget allows.

    It is at least a quarter more than the size asked for, if there are so many weights. An error is
    raised if that does not fit in memory.
    """
    affordable = math.isqrt(request.problem.budget // _BYTES_PER_ENTRY)
    count = min(len(request.candidates), max(min(wanted, affordable), request.size * 5 // 4))
    device = request.problem.network.device
    fits = math.isqrt(memory.free_bytes(device) // _BYTES_PER_ENTRY) * 4 // 5
    what = f'Choosing {request.size:,} coordinates by rule="predictive"'
    memory.require(_BYTES_PER_ENTRY * count**2, device, what, f"About size={fits:,} would fit.")
    return count
