"""The base class of the likelihoods with normal noise, and their predictive in closed form."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from sublace.data.batch import Batch
from sublace.likelihoods.base import Likelihood
from sublace.likelihoods.predictive import Predictive
from sublace.likelihoods.shapes import finite_targets, reshape_targets, sum_per_example
from sublace.likelihoods.values import DrawMixture, ValuePredictive


class Regression(Likelihood, ABC):
    """A likelihood of real targets that are normal given the outputs, unless a subclass differs."""

    allows_infinite_outputs = False

    @abstractmethod
    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the targets' mean, epistemic variance and aleatoric variance.

        The network's outputs are taken as Gaussian, with this `mean` and `variance`.
        """

    def distribution(self, output: Tensor) -> Distribution:
        mean, _, noise = self.moments(output, torch.zeros_like(output))
        return Normal(mean, noise.sqrt(), validate_args=False)

    def check_targets(self, output: Tensor, batch: Batch) -> Tensor:
        batch.refuse(output.isinf(), "the model's output is infinite. Check the inputs.")
        target = finite_targets(output, batch).to(output.dtype)
        return reshape_targets(target, self.distribution(output).batch_shape, batch)

    def predictive_kind(self, sampled: bool) -> type[Predictive]:
        return NormalPredictive if self._is_normal and not sampled else DrawMixture

    @property
    def _is_normal(self) -> bool:
        """Whether the noise is normal, which it is unless a subclass overrides `distribution`."""
        return type(self).distribution is Regression.distribution

    def simulate(
        self, output: Tensor, target: Tensor, count: int, random: np.random.Generator
    ) -> Tensor:
        if not self._is_normal:
            return super().simulate(output, target, count, random)
        noise = torch.from_numpy(random.standard_normal((len(target), count, *target.shape[1:])))
        distribution = self.distribution(output)
        return distribution.mean + distribution.stddev * noise.to(output).transpose(0, 1)


class NormalPredictive(ValuePredictive):
    """The predictive in which each target is independently normal, with the total variance."""

    likelihood: Regression

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.likelihood.moments(self.with_scale(self.outputs).mean, self.outputs.var)

    def log_prob(self, target: Tensor) -> Tensor:
        return sum_per_example(Normal(self.mean, self.total.sqrt()).log_prob(target))

    def cdf(self, value: Tensor) -> Tensor:
        cumulative: Tensor = Normal(self.mean, self.total.sqrt()).cdf(value)
        return cumulative

    def quantile(self, share: float) -> Tensor:
        return self.mean + NormalDist().inv_cdf(share) * self.total.sqrt()

    def covers(self, target: Tensor, levels: Sequence[float]) -> list[Tensor]:
        return self._covers_by_quantiles(target, levels)
