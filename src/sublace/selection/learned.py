"""A mask learnt by gradient descent on the Wasserstein distance to the KFAC posterior.

Each shortlisted weight has a hard concrete gate z (Louizos et al. 2018). With Z = diag(z), the
relaxed subnetwork has the covariance Z (Z (P - diag P) Z + diag P)^-1 Z, which is P_SS^-1 wherever
the gates are 0 or 1. A step costs the cube of the number of open gates.
"""

import math

import torch
from torch import Tensor

from sublace.progress import counted
from sublace.selection.request import Choice, Request, largest
from sublace.structures.restriction import restricted

_SHORTLIST_PER_CHOICE = 3
_LEAST_SHORTLIST = 256
_FIRST_SPREAD = 4.0
_STEPS = 150
_LEARNING_RATE = 0.1
_TEMPERATURE = 2 / 3
_STRETCH = 0.1


def learned(request: Request) -> Choice:
    """The marginal variances give the shortlist and the start. The likeliest gates are chosen."""
    kfac, weights, size = request.kfac, request.candidates, request.size
    count = min(len(weights), max(_SHORTLIST_PER_CHOICE * size, _LEAST_SHORTLIST))
    listed = largest(kfac.variances(), count)
    if not size:
        return Choice(weights, listed[:0])
    among = weights.take(listed, "")
    precision, covariance = restricted(kfac, among), restricted(kfac, among, covariance=True)
    unit = covariance.diagonal().mean()  # which keeps the gradients within the optimiser's range
    precision, covariance = precision * unit, covariance / unit

    generator = torch.Generator().manual_seed(request.problem.seed)
    ranks = covariance.diagonal().argsort().argsort().to(covariance.dtype)
    logits = (ranks * _FIRST_SPREAD / size).requires_grad_()
    optimiser = torch.optim.Adam([logits], lr=_LEARNING_RATE)
    for _ in counted(_STEPS, "Learning the mask", request.problem.progress):
        noise = torch.rand(count, generator=generator, dtype=logits.dtype).logit().to(logits.device)
        with torch.enable_grad():
            soft = torch.sigmoid((_with_expected_size(logits, size) + noise) / _TEMPERATURE)
            gates = (soft * (1 + 2 * _STRETCH) - _STRETCH).clamp(0, 1)
            optimiser.zero_grad()
            relaxed_distance(gates, precision, covariance).backward()
        optimiser.step()
    return Choice(weights, listed[largest(logits.detach(), size)])


def relaxed_distance(gates: Tensor, precision: Tensor, covariance: Tensor) -> Tensor:
    """The squared distance, less the full posterior's total variance, which is a constant."""
    active = gates.nonzero()[:, 0]
    z, own = gates[active], precision[active][:, active]
    factor = torch.linalg.cholesky(own * z * z[:, None] + (own.diagonal() * (1 - z * z)).diag())
    root = torch.linalg.solve_triangular(factor, z.diag(), upper=False)
    shared = torch.linalg.eigvalsh(root @ covariance[active][:, active] @ root.T)
    distance: Tensor = root.square().sum() - 2 * shared.clamp(min=1e-12).sqrt().sum()
    return distance


def _with_expected_size(logits: Tensor, size: int) -> Tensor:
    """Shifted so that on average `size` gates are not shut. The gradient keeps that so."""
    from scipy.optimize import brentq  # slow to import

    fixed = logits.detach()
    reach = float(fixed.abs().max()) + 40
    shift = brentq(lambda shift: float((fixed + shift).sigmoid().sum()) - size, -reach, reach)
    slopes = (fixed + shift).sigmoid() * (-fixed - shift).sigmoid()
    # A gate is open with probability sigmoid(logit - offset).
    offset = _TEMPERATURE * math.log(_STRETCH / (1 + _STRETCH))
    shifted: Tensor = logits + (shift + offset) - (logits - fixed) @ slopes / slopes.sum()
    return shifted
