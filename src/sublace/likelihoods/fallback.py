"""Predictives that are mixed with a fallback which knows nothing of the input.

The fallback's weight bounds the loss of a confident mistake, which no temperature and no variance
does (Meinke and Hein 2020).
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from sublace.likelihoods.links import ClassPredictive
from sublace.likelihoods.predictive import Predictive
from sublace.likelihoods.values import ValuePredictive
from sublace.model.outputs import centring_weights

# The epistemic share of a smaller entropy would be rounding error.
_LEAST_ENTROPY = 1e-2
_FEWEST_JOINT_DRAWS = 256
_SHIFTING_STEPS = 100


def soften(log_probs: Tensor, log_scale: Tensor, log_odds: Tensor) -> tuple[Tensor, Tensor]:
    """Return (..., class) log-probabilities under a scale, and those mixed with a uniform guess.

    `log_scale` and `log_odds`, the odds of the uniform guess, have shape (..., 1). A class that the
    model has masked out stays impossible.
    """
    uniform = centring_weights(log_probs.detach())
    masked = uniform == 0
    scaled = (log_probs.masked_fill(masked, 0) * log_scale.exp()).masked_fill(masked, -1e30)
    scaled = scaled.log_softmax(-1)
    flat = uniform.clamp(min=1e-30).log() + logsigmoid(log_odds)
    mixed = torch.logaddexp(scaled + logsigmoid(-log_odds), flat)
    return scaled, mixed.masked_fill(masked, -math.inf)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SoftenedClasses(ClassPredictive):
    """Class probabilities with a temperature and a share of a uniform guess for each position.

    The aleatoric part is the entropy under that temperature, less the share that the posterior
    finds epistemic. All that the uniform guess adds is epistemic.
    """

    before: Predictive
    """The predictive that is corrected."""
    source: Tensor
    """The (example, *position, class) log-probabilities that the temperature applies to."""
    log_scale: Tensor
    log_odds: Tensor

    @cached_property
    def log_probs(self) -> Tensor:
        return soften(self.source, self.log_scale, self.log_odds)[1]

    @cached_property
    def epistemic(self) -> Tensor:
        scaled = soften(self.source, self.log_scale, self.log_odds)[0]
        share = self.before.epistemic / self.before.total.clamp(min=_LEAST_ENTROPY)
        kept = (1 - share) * (-self.log_odds[..., 0]).sigmoid()
        return (self.total + kept * (scaled.exp() * scaled).sum(-1)).clamp(min=0)

    def _draw_outputs(self, count: int, seed: int) -> Tensor:
        """Draw logits. Joint draws are shifted until their mean probabilities are `probs`."""
        if not self.outputs.joint:
            return self._repeat_logits(count)
        draws = self.before._draw_outputs(max(count, _FEWEST_JOINT_DRAWS), seed)
        likelihood: Any = self.likelihood
        log_probs = likelihood.log_probs(draws.flatten(0, 1)).unflatten(0, draws.shape[:2])
        for _ in range(_SHIFTING_STEPS):  # iterative proportional fitting
            mean = log_probs.logsumexp(0) - math.log(len(draws))
            log_probs = (log_probs + (self.log_probs - mean).nan_to_num(0)).log_softmax(-1)
        logits = likelihood.logits(log_probs[:count].flatten(0, 1))
        return torch.unflatten(logits, 0, (count, -1))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HedgedValues(ValuePredictive):
    """A mixture of the predictive `near` the data with the targets' marginal distribution, `far`.

    The mean stays that of `near`, and `total` is the expected squared error about it.
    """

    near: ValuePredictive
    far: ValuePredictive
    weight: Tensor
    """The (example,) weight of `far`."""
    yardstick: tuple[Tensor, Tensor]
    """The centre and the unit of conformal intervals, which depend on no tuned prior or noise."""

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        mean, epistemic, aleatoric = self.near.moments
        missed = self.far.epistemic + (self.far.mean - mean).square()
        return mean, self._mix(epistemic, missed), self._mix(aleatoric, self.far.aleatoric)

    def log_prob(self, target: Tensor) -> Tensor:
        near = self.near.log_prob(target) + (-self.weight).log1p()
        far = self.far.log_prob(target) + self.weight.clamp(min=1e-30).log()
        return torch.logaddexp(near, far).where(self.weight > 0, near)

    def cdf(self, value: Tensor) -> Tensor:
        return self._mix(self.near.cdf(value), self.far.cdf(value))

    def sample(self, count: int, seed: int) -> Tensor:
        """Draw from either part. In a joint draw, the examples that fall back share one level."""
        near, random = self.near.sample(count, seed), np.random.default_rng([seed, 1])
        examples = 1 if self.outputs.joint else near.shape[1]
        marginal = self.far.with_scale(self.far.outputs)
        steps = torch.from_numpy(
            random.standard_normal((count, examples, *marginal.mean.shape[1:]))
        )
        far = self.far.add_noise(
            marginal.mean + steps.to(marginal.mean) * marginal.var.sqrt(), seed + 1
        )
        falls_back = (
            torch.from_numpy(random.random((count, examples))).to(self.weight) < self.weight
        )
        return far.where(falls_back.view(*near.shape[:2], *[1] * (near.dim() - 2)), near)

    def nonconformity(self, target: Tensor) -> Tensor:
        """Return each residual in units of the yardstick (Papadopoulos et al. 2008)."""
        centre, unit = self.yardstick
        return ((target - centre).abs() / unit).reshape(len(target), -1)

    def conformal_region(self, threshold: Tensor) -> tuple[Tensor, Tensor]:
        centre, unit = self.yardstick
        low, high = centre - threshold * unit, centre + threshold * unit
        if not self.likelihood.counts:
            return low, high
        low = low.clamp(min=0).ceil()  # which leaves out no count
        return low, high.floor().maximum(low)

    def _bracket(self, share: float) -> tuple[Tensor, Tensor]:
        """Bound a quantile by those of the two components, between which it lies."""
        lows, highs = zip(self.near._bracket(share), self.far._bracket(share), strict=True)
        return torch.minimum(*lows), torch.maximum(*highs)

    def _mix(self, near: Tensor, far: Tensor) -> Tensor:
        """Return the weighted mean of two tensors in the shape of the targets."""
        weight = self.weight.view(-1, *[1] * (near.dim() - 1))
        return (1 - weight) * near + weight * far
