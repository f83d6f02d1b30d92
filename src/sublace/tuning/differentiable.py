"""The Laplace evidence as a differentiable function of the prior's precisions and the noise.

With P = s G + diag(d), for a factor s on the curvature G, the derivatives of log det P are the
marginal variances v in d, and sum(1 - d v) / s in s. So every structure that has a log-determinant
and variances has a gradient, and no graph runs through its factorisation.
"""

import math
from typing import Any

import torch
from torch import Tensor

from sublace.base.errors import SublaceError, positive_number
from sublace.base.isolation import cpu_by_default, isolated
from sublace.priors import Prior, PriorPrecision, resolve_precisions
from sublace.structures.record import Fit


@cpu_by_default()
def differentiable_evidence(
    fit: Fit, centre: Tensor, precision: PriorPrecision | None, noise: float | Tensor | None
) -> Tensor:
    """Return a fit's log evidence under another prior `precision` and `noise`, or else its own.

    `centre` holds the (coordinate,) trained weights. The result is a float64 scalar on the CPU.
    """
    structure, record = fit.structure, fit.record
    if isinstance(precision, str):
        raise SublaceError(
            f"log_evidence takes the prior's values, not {precision!r}. To tune them, use "
            f"with_prior({precision!r}).log_evidence()."
        )
    values, network = structure.prior.values, fit.linearisation.runner.network
    if precision is not None:
        values = resolve_precisions(network, structure.subset, precision)
    log_likelihood = torch.tensor(record.known_log_likelihood(), dtype=torch.float64)
    scale = torch.ones_like(log_likelihood)
    if noise is not None:
        factor, count, misfit = _compare_noise(fit, noise)
        log_likelihood = log_likelihood + misfit * (1 - factor**-2) / 2 - count * factor.log()
        scale = factor**-record.curvature.noise_power
    with isolated(structure.like.device):
        trial = structure
        if precision is not None or noise is not None:
            prior = structure.admit(structure.prior.with_precisions(values))
            trial = structure.with_prior(prior, scale.item())
    function: Any = _LogDeterminant
    log_det: Tensor = function.apply(trial, scale, *values)
    return log_likelihood + _log_prior(structure.prior, centre, values) - log_det / 2


def _compare_noise(fit: Fit, noise: float | Tensor) -> tuple[Tensor, float, float]:
    """Return `noise` over the fit's own, the residuals' number, and their standardised squares."""
    own = getattr(fit.likelihood, "noise", None)
    if not fit.likelihood.conjugate or not isinstance(own, Tensor):
        raise SublaceError(
            f"noise is the standard deviation of a Gaussian likelihood, and this posterior has "
            f"{fit.likelihood!r}. Leave it out."
        )
    if len(own) > 1:
        raise SublaceError(
            f"This posterior has {len(own)} noise levels, and its curvature is summed over them. "
            "To vary the noise, fit it with one for all outputs, such as Gaussian(noise=1.0)."
        )
    if fit.record.misfit is None:
        raise SublaceError(
            "This posterior has no record of its residuals, which another noise needs. Its data "
            "had error bars, or its file is old. Leave noise out, or fit it again without them."
        )
    positive_number("noise", noise)
    level = torch.as_tensor(noise, dtype=torch.float64, device="cpu").reshape(())
    return level / own[0], *fit.record.misfit


def _log_prior(prior: Prior, centre: Tensor, values: list[Tensor]) -> Tensor:
    """Return the log density of the trained weights under the prior's mean and other precisions.

    It leaves out the powers of 2 pi, which cancel in the evidence.
    """
    terms = []
    parts = values, prior.sizes, prior.distances, prior.offsets or centre.split(prior.sizes)
    for d, size, distance, offset in zip(*parts, strict=True):
        if not d.dim():
            terms.append(size * d.log() - d * distance)
            continue
        squares = offset.cpu().double().square()
        if not math.isclose(float(squares.sum()), distance, rel_tol=1e-6):
            raise SublaceError(
                "This posterior's file lacks its prior_mean, which the evidence needs under a "
                "precision for each weight. Fit it again."
            )
        terms.append((d.log() - d * squares).sum())
    return torch.stack(terms).sum() / 2


class _LogDeterminant(torch.autograd.Function):
    """An autograd node for the log-determinant of a structure's precision."""

    @staticmethod
    def forward(context: Any, trial: Any, scale: Tensor, *values: Tensor) -> Tensor:
        """Return that of the `trial` structure, which already has this `scale` and these priors."""
        context.trial, context.scale = trial, scale.item()
        context.shapes = [each.shape for each in values]
        with isolated(trial.like.device):
            return scale.new_tensor(trial.log_det())

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients in the scale and in each part's precisions."""
        if torch.is_grad_enabled():
            raise SublaceError(
                "log_evidence has first derivatives only. Differentiate it without create_graph."
            )
        with isolated(context.trial.like.device):
            prior, variances = context.trial.prior, context.trial.variances().cpu().double()
            determined = (1 - prior.diagonal(variances) * variances).sum()
            parts = zip(variances.split(prior.sizes), context.shapes, strict=True)
            slopes = [cotangent * part.sum_to_size(shape) for part, shape in parts]
        return None, cotangent * determined / context.scale, *slopes
