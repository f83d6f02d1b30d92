"""Keep the most predictive variance, tr(J_S P_SS^-1 J_S^T), on the reference inputs."""

import math

import torch
from torch import Tensor

from sublace import memory
from sublace.curvature.dense import DiagonalSum, GramSum
from sublace.curvature.passes import check_finite
from sublace.selection.request import Choice, Request, largest
from sublace.structures import Remainder
from sublace.subsets import Subset

_SHORTLIST_PER_CHOICE = 4
_SHORTLIST = 4096
# The curvature, the reference's products and the temporaries of their sums, in float64.
_BYTES_PER_ENTRY = 32


def predictive(request: Request) -> Choice:
    """Greedily, from a shortlist. It takes two passes over the data, and two over the reference.

    The second pass takes the whole curvature of the shortlist, which holds the core's own and its
    coupling to the rest of the shortlist. So the posterior needs no further pass.
    """
    frame = request.eigenbasis
    listed = shortlist(request, frame, _shortlist_size(request))
    among = frame.take(listed, frame.origin)
    passes = request.passes(frame if request.remainder else among)
    if request.remainder:
        squares, products = DiagonalSum(passes), GramSum(passes, listed)
        passes.run(squares, products, extra=4 * len(listed))
    else:
        passes.run(products := GramSum(passes))
    curvature = products.result()
    del products

    on_reference = request.reference.passes(among)
    on_reference.run(products := GramSum(on_reference))
    prior = request.prior_in(frame)
    places = greedy(curvature, prior.at(listed), products.result(), request.size).sort().values
    if not request.remainder:
        return Choice(frame, listed[places])
    others = torch.ones_like(listed, dtype=torch.bool).index_fill_(0, places, False).nonzero()[:, 0]
    structure = Remainder(
        frame,
        prior,
        squares.values.to(request.problem.network.dtype),
        listed[places],
        listed[others],
        curvature[places][:, torch.cat([places, others])],
        curvature.diagonal()[others],
    )
    return Choice(frame, structure.core, (passes, structure))


def shortlist(request: Request, frame: Subset, count: int, besides: Tensor | None = None) -> Tensor:
    """The coordinates that would each keep the most variance alone, mean(J_j^2) / P_jj."""
    device = request.problem.network.device
    if besides is None and count >= len(frame):
        return torch.arange(len(frame), device=device)
    precisions = request.precisions_in(frame)
    scores = request.squares_in(frame).div_(precisions)
    check_finite(scores)
    return largest(scores if besides is None else scores.index_fill_(0, besides, -1), count)


def greedy(curvature: Tensor, prior: Tensor, products: Tensor, count: int) -> Tensor:
    """The pivots of a Cholesky factorisation of P that carries along the reference's Jacobian.

    With R what is left of that Jacobian, and s the Schur complement's diagonal, adding coordinate
    j gains |R_j|^2 / s_j. Only the `products` M = R^T R are needed. A step subtracts c c^T from P
    and c w^T + w c^T from M, but just their diagonals and the pivot's column are ever formed.
    """
    schur, norms = curvature.diagonal() + prior, products.diagonal().clone()
    steps = curvature.new_zeros(count, 2, len(prior))  # (step, c or w, coordinate)
    pivots = torch.zeros(count, dtype=torch.long, device=curvature.device)
    for step in range(count):
        gains = (norms / schur).index_fill_(0, pivots[:step], -math.inf)
        pivots[step] = pivot = gains.argmax()
        at_pivot = steps[:step, :, pivot]
        of_precision = curvature[pivot] - at_pivot[:, 0] @ steps[:step, 0]
        of_products = products[pivot] - at_pivot.flip(1).flatten() @ steps[:step].flatten(0, 1)
        of_precision[pivot] = schur[pivot]
        c = steps[step, 0] = of_precision * schur[pivot].rsqrt()
        w = steps[step, 1] = of_products * schur[pivot].rsqrt() - c * gains[pivot] / 2
        schur = torch.maximum(schur - c * c, prior)  # which only rounding could undercut
        norms -= 2 * c * w
    return pivots


def _shortlist_size(request: Request) -> int:
    affordable = math.isqrt(request.problem.budget // _BYTES_PER_ENTRY)
    wanted = max(_SHORTLIST_PER_CHOICE * request.size, _SHORTLIST)
    count = min(len(request.candidates), max(min(wanted, affordable), request.size * 5 // 4))
    device = request.problem.network.device
    fits = math.isqrt(memory.free_bytes(device) // _BYTES_PER_ENTRY) * 4 // 5
    what = f'Choosing {request.size:,} coordinates by rule="predictive"'
    memory.require(_BYTES_PER_ENTRY * count**2, device, what, f"About size={fits:,} would fit.")
    return count
