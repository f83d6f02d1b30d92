"""The step by which an estimator's posterior predicts with what its members have learnt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from sublace.calibration.step import Step, apply_steps
from sublace.data.batch import Batch
from sublace.likelihoods import Likelihood
from sublace.likelihoods.links import ClassPredictive
from sublace.likelihoods.shapes import for_each_output, sum_per_example
from sublace.likelihoods.values import ValuePredictive
from sublace.model.runner import Runner
from sublace.posteriors.posterior import Posterior
from sublace.prediction.prediction import Prediction
from sublace.sklearn.stacking import student_log_density
from sublace.sklearn.warping import unwarp, warp


class Scatter(NamedTuple):
    """The (row, target) parameters of a Student-t distribution of the warped targets."""

    location: Tensor
    epistemic: Tensor
    aleatoric: Tensor
    noise: Tensor
    """The variance of an error bar, which adds to the other two."""
    degrees: Tensor
    bend: Tensor
    floor: Tensor
    """The least standardised target. All the probability below it lies on it."""

    @property
    def variance(self) -> Tensor:
        """The whole variance."""
        return self.epistemic + self.aleatoric + self.noise

    @property
    def scale(self) -> Tensor:
        """The Student-t's scale."""
        return (self.variance * (self.degrees - 2) / self.degrees).sqrt()


@dataclass(frozen=True, eq=False)
class CrossFitted(Step):
    """Takes the uncertainty from a `Committee`, which was calibrated on its held-out rows."""

    name = "cross_fitted"
    adaptive = reads_inputs = True

    def observe(self, runner: Runner, likelihood: Likelihood, batch: Batch) -> Tensor:
        network: Any = runner.network.running
        found: Tensor = network.describe(*replace(batch, inputs=runner.inputs(batch)).positional)
        return found

    def __call__(self, prediction: Prediction) -> Prediction:
        before, features = prediction._predictive, prediction._features
        assert features is not None
        shared: Any = before.likelihood, before.outputs, before.link, before.samples, before.seed
        if isinstance(before, ClassPredictive):
            vote = _Vote(*shared, information=features[:, 0], repeats=features[:, 1:])
            return replace(prediction, _predictive=vote)
        scatter = Scatter(*features.unbind(1))
        if (bars := getattr(before.likelihood, "bars", None)) is not None:
            mean = before.outputs.mean
            relative = scatter.bend * for_each_output(bars, mean) / (1 + scatter.bend * mean)
            scatter = scatter._replace(noise=relative.square().log1p() / scatter.bend.square())
        return replace(prediction, _predictive=_WarpedStudent(*shared, scatter=scatter))

    def describe(self) -> dict[str, str]:
        return {"calibration": "by the members' spread, fitted to the rows that each held out"}


def predict_calibrated(posterior: Posterior, inputs: Tensor) -> Prediction:
    """Return the posterior's predictive distribution of standardised inputs, without its novelty.

    A cross-fitted posterior needs no Jacobians for that, which are most of the cost of `predict`.
    """
    steps = posterior._backend.steps
    if not steps or not isinstance(steps[0], CrossFitted):  # as from a file of format 1
        return posterior.predict(inputs, progress=False)
    trained = posterior.predict(inputs, method="map", progress=False)
    network: Any = posterior._backend.fitted.network.running
    with torch.no_grad():
        return apply_steps(steps, replace(trained, _features=network.describe(inputs)))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Vote(ClassPredictive):
    """The members' mean probabilities, and their disagreement as the epistemic part."""

    information: Tensor
    repeats: Tensor
    """The (row, class) output of `Repeats`."""

    @cached_property
    def log_probs(self) -> Tensor:
        members = self.with_scale(self.outputs).mean.log_softmax(1)
        return members.logaddexp(self.repeats.log()).log_softmax(1)

    @cached_property
    def epistemic(self) -> Tensor:
        return self.information.clamp(min=0).minimum(self.total)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _WarpedStudent(ValuePredictive):
    """Independent targets that have Student's distribution once they are warped."""

    scatter: Scatter

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Under a bend they are a log-normal's, since a Student-t's exponential has none."""
        mean, own = self.outputs.mean, self.scatter
        spread = own.bend.square() * own.variance
        stretch = (1 + own.bend * mean).square() * spread.clamp(max=30).expm1() / spread
        return mean, stretch * own.epistemic, stretch * (own.aleatoric + own.noise)

    def log_prob(self, target: Tensor) -> Tensor:
        own = self.scatter
        warped = warp(target, own.bend)
        densities = student_log_density(warped - own.location, own.variance, own.degrees)
        densities = densities - own.bend * warped
        return sum_per_example(densities.where(warped.isfinite(), -torch.inf))

    def cdf(self, value: Tensor) -> Tensor:
        own = self.scatter
        gap = ((warp(value, own.bend) - own.location) / own.scale).detach()
        below = torch.from_numpy(special.stdtr(self._degrees, gap.numpy()))
        return below.where(value >= own.floor, 0)

    def quantile(self, share: float) -> Tensor:
        return self._from_standard(special.stdtrit(self._degrees, share))

    def covers(self, target: Tensor, levels: Sequence[float]) -> list[Tensor]:
        return self._covers_by_quantiles(target, levels)

    def sample(self, count: int, seed: int) -> Tensor:
        shape = count, *self.scatter.location.shape
        return self._from_standard(np.random.default_rng(seed).standard_t(self._degrees, shape))

    def _from_standard(self, standard: Any) -> Tensor:
        """Turn values of the standard Student-t into standardised targets."""
        own = self.scatter
        warped = own.location + own.scale * torch.from_numpy(standard)
        return unwarp(warped, own.bend).maximum(own.floor)

    @property
    def _degrees(self) -> Any:
        """The (target,) degrees of freedom, as an array."""
        return self.scatter.degrees[0].detach().numpy()
