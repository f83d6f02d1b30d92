"""Predictions of real-valued targets."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import torch
from torch import Tensor
from torch.distributions import Normal

from sublace.likelihoods.base import per_example
from sublace.likelihoods.regression import Regression
from sublace.predictive.prediction import Prediction


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _FromMoments(Prediction):
    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        raise NotImplementedError

    @property
    def mean(self) -> Tensor:
        return self._moments[0]

    @property
    def epistemic(self) -> Tensor:
        return self._moments[1]

    @property
    def aleatoric(self) -> Tensor:
        return self._moments[2]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GaussianPrediction(_FromMoments):
    """Each target is Gaussian with the predictive mean and variance, independently."""

    _likelihood: Regression

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._likelihood.moments(self._calibrated(self._outputs).mean, self.output_var)

    def _log_prob(self, target: Tensor) -> Tensor:
        return per_example(Normal(self.mean, self.total.sqrt()).log_prob(target))

    def _quantile(self, probability: float) -> Tensor:
        return self.mean + NormalDist().inv_cdf(probability) * self.total.sqrt()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MixturePrediction(_FromMoments):
    """For any likelihood: a mixture of it over draws of the outputs."""

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        components = [self._likelihood.distribution(draw) for draw in self._draws]
        means = torch.stack([component.mean for component in components])
        noise = torch.stack([component.variance for component in components]).mean(0)
        return means.mean(0), means.var(0, correction=0), noise

    def _log_prob(self, target: Tensor) -> Tensor:
        log_probs = [per_example(self._likelihood.log_prob(draw, target)) for draw in self._draws]
        return torch.stack(log_probs).logsumexp(0) - math.log(len(log_probs))

    def _quantile(self, probability: float) -> Tensor:
        return self._sorted_targets[round(probability * (len(self._sorted_targets) - 1))]

    @cached_property
    def _draws(self) -> Tensor:
        return torch.cat(
            list(self._calibrated(self._outputs).quadrature(self._samples, self._seed))
        )

    @cached_property
    def _sorted_targets(self) -> Tensor:
        # A quantile in the tail needs more draws than a mean does.
        return self.sample(8 * self._samples, self._seed).sort(0).values
