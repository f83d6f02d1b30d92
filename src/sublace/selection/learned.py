"""Learns a mask by gradient descent on the Wasserstein distance to the KFAC posterior.

Each shortlisted weight has a hard concrete gate z (Louizos et al. 2018). With Z = diag(z) and the
precision P, the relaxed subnetwork has the covariance Z (Z (P - diag P) Z + diag P)^-1 Z. Wherever
the gates are 0 or 1, that is the inverse of the open weights' precision. A step costs the cube of
the number of open gates.
"""

import math

import torch
from torch import Tensor

from sublace.base.progress import track_steps
from sublace.selection.request import Choice, Request, top_indices
from sublace.structures.restriction import restrict_precision

_SHORTLIST_PER_CHOICE = 3
_LEAST_SHORTLIST = 256
_FIRST_LOGIT_RANGE = 4.0
_STEPS = 150
_LEARNING_RATE = 0.1
_TEMPERATURE = 2 / 3
_STRETCH = 0.1


def learned(request: Request) -> Choice:
    """Choose the weights whose gates are the likeliest to be open after learning a mask.

    KFAC's marginal variances give the shortlist of weights and the gates' starting values.
    """
    kfac, weights, size = request.kfac, request.candidates, request.size
    count = min(len(weights), max(_SHORTLIST_PER_CHOICE * size, _LEAST_SHORTLIST))
    listed = top_indices(kfac.variances(), count)
    if not size:
        return Choice(weights, listed[:0])
    among = weights.take(listed, "")
    precision = restrict_precision(kfac, among)
    covariance = restrict_precision(kfac, among, covariance=True)
    unit = covariance.diagonal().mean()  # which keeps the gradients within the optimiser's range
    precision, covariance = precision * unit, covariance / unit

    generator = torch.Generator().manual_seed(request.problem.seed)
    ranks = covariance.diagonal().argsort().argsort().to(covariance.dtype)
    logits = (ranks * _FIRST_LOGIT_RANGE / size).requires_grad_()
    optimiser = torch.optim.Adam([logits], lr=_LEARNING_RATE)
    for _ in track_steps(_STEPS, "Learning the mask", request.problem.progress):
        noise = torch.rand(count, generator=generator, dtype=logits.dtype).logit().to(logits.device)
        with torch.enable_grad():
            soft = torch.sigmoid((_shift_to_size(logits, size) + noise) / _TEMPERATURE)
            gates = (soft * (1 + 2 * _STRETCH) - _STRETCH).clamp(0, 1)
            optimiser.zero_grad()
            relaxed_distance(gates, precision, covariance).backward()
        optimiser.step()
    return Choice(weights, listed[top_indices(logits.detach(), size)])


def relaxed_distance(gates: Tensor, precision: Tensor, covariance: Tensor) -> Tensor:
    """Return the squared Wasserstein distance from the gated subnetwork to the whole posterior.

    `gates` is (weight,), from 0 to 1, and the two (weight, weight) matrices are the posterior's
    among those weights. The posterior's total variance is left out, since it is a constant.
    """
    active = gates.nonzero()[:, 0]
    z, own = gates[active], precision[active][:, active]
    factor = torch.linalg.cholesky(own * z * z[:, None] + (own.diagonal() * (1 - z * z)).diag())
    root = torch.linalg.solve_triangular(factor, z.diag(), upper=False)
    shared = torch.linalg.eigvalsh(root @ covariance[active][:, active] @ root.T)
    distance: Tensor = root.square().sum() - 2 * shared.clamp(min=1e-12).sqrt().sum()
    return distance


def _shift_to_size(logits: Tensor, size: int) -> Tensor:
    """Shift the gates' logits so that on average `size` gates are not shut.

    The gradient accounts for the shift, so that a step keeps that number.
    """
    from scipy.optimize import brentq  # slow to import

    fixed = logits.detach()
    reach = float(fixed.abs().max()) + 40
    shift = brentq(lambda shift: float((fixed + shift).sigmoid().sum()) - size, -reach, reach)
    slopes = (fixed + shift).sigmoid() * (-fixed - shift).sigmoid()
    # A gate is open with probability sigmoid(logit - offset).
    offset = _TEMPERATURE * math.log(_STRETCH / (1 + _STRETCH))
    shifted: Tensor = logits + (shift + offset) - (logits - fixed) @ slopes / slopes.sum()
    return shifted
