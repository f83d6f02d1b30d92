"""A regression's correction: far from the data, fall back on the targets' marginal distribution.

There a linearised variance is either far too wide or, where the mean is wrong, far too narrow. So
the variance is capped at the marginal's, and the marginal is mixed in as an input's variance or its
distance from the training data outgrows what is usual. Both apply only as far as the model is
nonlinear, so that a linear one extrapolates as it should.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.calibration.detectors import mean_log_distance
from sublace.calibration.step import Step
from sublace.likelihoods import Likelihood
from sublace.likelihoods.fallback import HedgedValues
from sublace.likelihoods.predictive import Predictive
from sublace.likelihoods.values import ValuePredictive
from sublace.model.outputs import Outputs
from sublace.prediction.prediction import Prediction

# The share of held-out examples whose variance and distance count as usual.
_USUAL = 0.95
# The posterior always keeps a share, so the marginal costs at most a few nats where it is right.
_MOST_WEIGHT = 0.9
_FLOORS = (0.0, 0.003, 0.01, 0.03, 0.1)
_RATES = (1.0, 2.0, 4.0, 8.0)
# The noise's factor has a prior at one that is as strong as this many examples.
_PRIOR_ROWS = 2

Labelled = Sequence[tuple[Prediction, Tensor]]
"""Predictions of some chunks, each with its checked targets."""


@dataclass(frozen=True, eq=False)
class Hedge(Step):
    """Caps the variance, and mixes the prediction with the marginal distribution of the targets.

    The marginal's weight is `nonlinearity (1 - (1 - floor) r^-rate)` times 0.9, where r is the
    larger of the ratios of the variance and of the squared distance to their usual values, and at
    least one.
    """

    name = "hedge"
    adaptive = True

    centre: Tensor
    spread: Tensor
    """With `centre`, the (column,) mean and variance of the outputs over the data."""
    target_spread: Tensor
    """The (column,) variance of the targets."""
    misfit: Tensor
    """The (column,) mean squared residual, in units of the likelihood's own variance."""
    most_noise: Tensor
    """The (column,) largest variance of the targets, or of the likelihood for any example."""
    nonlinearity: float
    """From 0 for a linear model, to 1 where its curvature dwarfs its errors."""
    usual_variance: float
    usual_distance: float
    examples: int
    noise: float = 1.0
    """A factor on the noise."""
    floor: float = 0.0
    rate: float = _RATES[0]

    @classmethod
    def fit(
        cls, clean: Labelled, copies: Labelled, bends: Sequence[Tensor], scale_noise: bool
    ) -> Self:
        """Fit to held-out predictions, and to those of any changed `copies` of their inputs.

        `bends` are the outputs at the midpoints of pairs of inputs, less the mean of the outputs
        at their ends. Without any, the model counts as nonlinear.
        """
        likelihood = clean[0][0]._predictive.likelihood
        pool = partial(_pool_columns, likelihood)
        outputs, targets = pool(p.output_mean for p, _ in clean), pool(t for _, t in clean)
        plain = [(*_moments_at_mean(p._predictive), t) for p, t in clean]
        errors = pool((t - mean).square() for mean, _, t in plain).mean(0)
        misfit = pool((t - mean).square() / variance for mean, variance, t in plain).mean(0)
        spread, target_spread = (each.var(0, correction=0) for each in (outputs, targets))
        nonlinearity = 1.0
        if bends:
            bent = float((pool(bends).square().mean(0) / spread.clamp(min=1e-300)).mean())
            unexplained = float((errors / target_spread.clamp(min=1e-300)).mean())
            nonlinearity = -math.expm1(-4 * bent / max(unexplained, 1e-6))
        variances = torch.cat([_mean_variance(p) for p, _ in clean]).double()
        distances = torch.cat([_log_square_distance(p) for p, _ in clean]).double()
        step = cls(
            outputs.mean(0),
            spread,
            target_spread,
            misfit,
            pool(variance for _, variance, _ in plain).amax(0).maximum(target_spread),
            nonlinearity,
            usual_variance=float(variances.quantile(_USUAL)),
            usual_distance=float(distances.quantile(_USUAL)),
            examples=len(distances),
        )
        for ratio, powers in ((1.5, range(-6, 13)), (1.06, range(-4, 5))) if scale_noise else ():
            factors = [replace(step, noise=step.noise * ratio**power) for power in powers]
            step = min(factors, key=lambda each: each._loss(clean))
        step = min((replace(step, floor=each) for each in _FLOORS), key=lambda s: s._loss(clean))
        if not copies:
            return step
        rates = [replace(step, rate=each) for each in _RATES]
        return min(rates, key=lambda each: each._loss(clean) + each._loss(copies))

    def __call__(self, prediction: Prediction) -> Prediction:
        before = prediction._predictive
        likelihood, outputs = before.likelihood, before.outputs
        like = likelihood.mean_and_variance(torch.zeros_like(outputs.mean))[0]
        most = likelihood.spread_columns(self.most_noise, like) / max(self.nonlinearity, 1e-30)
        bounded = replace(before, outputs=likelihood.bound_noise(outputs, most))
        centre, spread = (
            likelihood.spread_columns(t, outputs.mean) for t in (self.centre, self.spread)
        )
        variance = _mean_variance(prediction)
        cap = _per_example(spread + (outputs.mean - centre).square()) + self.usual_variance
        excess = (self.nonlinearity * variance / cap.clamp(min=1e-30)).clamp(min=1)
        near = replace(bounded, outputs=bounded.outputs.narrowed(1 / excess)).widened(self.noise)
        marginal = Outputs(centre, spread, outputs.groups)
        kind = likelihood.predictive_kind(sampled=False)
        far = kind(likelihood, marginal, before.link, before.samples, before.seed, before.scale)
        by_distance = (_log_square_distance(prediction) - self.usual_distance).clamp(min=0)
        by_variance = (variance / (self.usual_variance or math.inf)).clamp(min=1).log()
        kept = (1 - self.floor) * (-self.rate * by_distance.maximum(by_variance)).exp()
        weight = self.nonlinearity * (1 - kept) * _MOST_WEIGHT
        yardstick = self._measure_yardstick(bounded, self.nonlinearity * -(-by_distance).expm1())
        shared = likelihood, outputs, before.link, before.samples, before.seed
        far = far.widened(self.noise)
        assert isinstance(near, ValuePredictive) and isinstance(far, ValuePredictive)
        hedged = HedgedValues(*shared, near=near, far=far, weight=weight, yardstick=yardstick)
        return replace(prediction, _predictive=hedged)

    def describe(self) -> dict[str, str]:
        noise = "" if self.noise == 1 else f", with the noise scaled by {self.noise:.3g}"
        most = f"up to {self.nonlinearity * _MOST_WEIGHT:.0%} of the targets' marginal far away"
        return {"calibration": f"{most}, fitted to {self.examples:,} validation examples{noise}"}

    def _measure_yardstick(self, predictive: Predictive, doubt: Tensor) -> tuple[Tensor, Tensor]:
        """Return the centre and the unit of conformal intervals, which widen with `doubt`.

        Any tuned factor on the noise cancels against `misfit`, and the posterior's variance is left
        out. So the rows that set a threshold may have helped to tune those.
        """
        likelihood = predictive.likelihood
        mean, variance = _moments_at_mean(predictive)
        misfit, spread = (
            likelihood.spread_columns(t, mean) for t in (self.misfit, self.target_spread)
        )
        square = misfit * variance + doubt.view(-1, *[1] * (spread.dim() - 1)) * spread
        return mean, square.clamp(min=torch.finfo(square.dtype).tiny).sqrt()

    def _loss(self, data: Labelled) -> float:
        """Return the summed negative log-likelihood of `data`, with the prior on the noise."""
        losses = (self(prediction)._predictive.loss(target) for prediction, target in data)
        total = sum(float(each.double().nan_to_num(1e30, 1e30).sum()) for each in losses)
        return total + _PRIOR_ROWS * math.log(self.noise) ** 2


def can_hedge(prediction: Prediction, target: Tensor) -> bool:
    """Say whether a likelihood has a mean and a variance, and takes any real outputs.

    The marginal's outputs are Gaussian, so they leave a range such as that of a positive rate.
    """
    likelihood, output = prediction._predictive.likelihood, prediction.output_mean
    try:
        plain = likelihood.distribution(output)
        mirrored = likelihood.distribution(-output).log_prob(target)
        has_moments = plain.mean.isfinite().all() and plain.variance.shape == plain.mean.shape
        return bool(has_moments and not mirrored.isnan().any())
    except (NotImplementedError, SublaceError, ValueError):
        return False


def _pool_columns(likelihood: Likelihood, chunks: Iterable[Tensor]) -> Tensor:
    """Return the chunks' (observation, column) values, as one column if their columns differ."""
    tables = [likelihood.by_column(chunk).double().cpu() for chunk in chunks]
    alike = len({table.shape[1] for table in tables}) == 1
    return torch.cat([table if alike else table.reshape(-1, 1) for table in tables])


def _moments_at_mean(predictive: Predictive) -> tuple[Tensor, Tensor]:
    """Return the targets' mean and variance at the mean output. A heavy tail's variance is one."""
    mean, variance = predictive.likelihood.mean_and_variance(predictive.outputs.mean)
    return mean, variance.where(variance.isfinite() & (variance > 0), 1)


def _mean_variance(prediction: Prediction) -> Tensor:
    """Return each example's mean variance of the outputs."""
    return _per_example(prediction.output_var)


def _log_square_distance(prediction: Prediction) -> Tensor:
    """Return the logarithm of each example's typical squared distance from the training data."""
    assert prediction._features is not None
    return 2 * mean_log_distance(prediction._features).to(prediction.output_mean)


def _per_example(values: Tensor) -> Tensor:
    """Return the mean over all axes but the first."""
    return values.reshape(values.shape[0], -1).mean(1)
