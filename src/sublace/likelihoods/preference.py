"""Preferences between pairs of inputs, and the rewards of single inputs that explain them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sublace.data.batch import Batch
from sublace.likelihoods.base import Likelihood
from sublace.likelihoods.categorical import Categorical
from sublace.likelihoods.predictive import Predictive
from sublace.likelihoods.regression import NormalPredictive, Regression
from sublace.model.outputs import Outputs


@dataclass(frozen=True, init=False, repr=False)
class Preference(Categorical, name="preference"):
    """The likelihood that one of two inputs wins: `softmax(rewards)` (Bradley and Terry 1952).

    The model gives one reward for one input. Labelled data hold (example, 2, ...) pairs and the
    index of each winner. `predict` takes single inputs, and its `mean`, `epistemic` and `interval`
    are those of their rewards. Its name in a call is `"preference"`.

    Examples:
        >>> import torch, sublace
        >>> pairs, winners = torch.randn(20, 2, 3), torch.randint(2, (20,))
        >>> posterior = sublace.laplace(torch.nn.Linear(3, 1), (pairs, winners), "preference")
        >>> lower_bound = posterior.predict(torch.randn(5, 3)).interval(0.9)[0]
        >>> lower_bound.shape
        torch.Size([5, 1])
    """

    output_forms = ("pairs",)

    def __init__(self) -> None:
        super().__init__(dim=1)

    def _describe(self) -> str:
        return "Preference()"

    @property
    def of_single_inputs(self) -> Likelihood:
        return Reward()

    def saved_settings(self) -> dict[str, Any]:
        return {}

    def could_become(self, fitted: Likelihood) -> bool:
        return self.admits(fitted)

    def admits(self, other: Likelihood) -> bool:
        return isinstance(other, Preference)

    def latent_shape(self, batch: Batch) -> tuple[int, ...]:
        return Likelihood.latent_shape(self, batch)


class Reward(Regression):
    """The reward of a single input, which is the output itself and has no noise."""

    in_target_units = True

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return mean, variance, torch.zeros_like(mean)

    def predictive_kind(self, sampled: bool) -> type[Predictive]:
        return _RewardPredictive


class _RewardPredictive(NormalPredictive):
    """A normal distribution of each reward.

    A tuned `scale` multiplies the logits' mean and not their spread. The rewards keep the
    network's own units, so here it divides the spread.
    """

    def with_scale(self, outputs: Outputs) -> Outputs:
        return outputs.narrowed(outputs.mean.new_full(outputs.mean.shape[:1], self.scale**-2))

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.likelihood.moments(self.outputs.mean, self.outputs.var / self.scale**2)
