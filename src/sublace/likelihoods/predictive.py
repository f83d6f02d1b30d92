"""The distribution of the targets once the uncertainty of the outputs is integrated out.

A likelihood names its own kind of `Predictive`, and a `Prediction` shows one to the user.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.randomness import own_draws, seeded
from sublace.data.batch import Known
from sublace.model.outputs import Outputs

if TYPE_CHECKING:
    from sublace.likelihoods.base import Likelihood


class NotOfferedError(SublaceError, AttributeError):
    """The error for a field that a kind of prediction lacks, such as a regression's `probs`.

    It is also an AttributeError, so that `hasattr` tells which fields a prediction has.
    """


class Reliability(NamedTuple):
    """The points of a reliability diagram, and the names of its two axes."""

    claimed: Tensor
    """The confidence, or the level of the interval, at each point."""
    found: Tensor
    """The share of the targets that bore the claim out."""
    counts: Tensor | None
    """How many targets each point rests on, where that differs between the points."""
    labels: tuple[str, str]


@dataclass(frozen=True, eq=False, repr=False)
class Predictive(ABC):
    """The likelihood, averaged over a distribution of the network's outputs."""

    likelihood: Likelihood
    outputs: Outputs
    link: str
    """How class probabilities follow from uncertain logits: one of `links.LINKS`."""
    samples: int
    """How many draws of the outputs an expectation takes, where it has no closed form."""
    seed: int
    scale: float = 1.0
    """A factor on the logits' mean or on a predicted noise, which leaves `outputs` as they are."""

    @property
    def mean(self) -> Tensor:
        """The mean of real-valued targets."""
        self._refuse("mean", "probs")

    @property
    def probs(self) -> Tensor:
        """The class probabilities, in the shape of the logits."""
        self._refuse("probs", "mean")

    @property
    def log_probs(self) -> Tensor:
        """The (example, *position, class) log-probabilities."""
        self._refuse("probs", "mean")

    @property
    @abstractmethod
    def epistemic(self) -> Tensor:
        """The uncertainty that more data would remove."""

    @property
    @abstractmethod
    def aleatoric(self) -> Tensor:
        """The uncertainty that would remain with unlimited data."""

    @property
    def total(self) -> Tensor:
        """The sum of the epistemic and the aleatoric uncertainty."""
        return self.epistemic + self.aleatoric

    @property
    def doubt(self) -> Tensor:
        """The uncertainty that best ranks unfamiliar inputs, for want of a novelty score."""
        return self.epistemic

    @abstractmethod
    def log_prob(self, target: Tensor) -> Tensor:
        """Return each example's log-density, for targets that the likelihood has checked."""

    def loss(self, target: Tensor, smoothing: float = 0.0) -> Tensor:
        """Return each example's negative log-density, which tuning minimises.

        For labels, a `smoothing` share of each label goes to the second most probable class.
        """
        return -self.log_prob(target)

    def interval(self, level: float) -> tuple[Tensor, Tensor]:
        """Return the ends of the central interval that holds a target with probability `level`."""
        self._refuse("interval", "probs")

    def sample(self, count: int, seed: int) -> Tensor:
        """Return (draw, example, ...) draws of the targets, noise included."""
        self.require_noise()
        return self.add_noise(self._draw_outputs(count, seed), seed)

    def add_noise(self, outputs: Tensor, seed: int) -> Tensor:
        """Draw a target from the likelihood for each of the (draw, example, *output) outputs."""
        with seeded(seed), own_draws():
            noise = self.likelihood.distribution(outputs.flatten(0, 1))
            targets: Tensor = noise.rsample() if noise.has_rsample else noise.sample()
        return targets.view(len(outputs), -1, *targets.shape[1:])

    @abstractmethod
    def score_terms(
        self, target: Tensor, level: float, weight: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return what `evaluate` sums over the chunks of the data, under (example,) weights.

        Returns:
            The terms of each score, with their `"count"`, and a vector of signed gaps between
            what was claimed and what was found, from which the calibration error follows.
        """

    @abstractmethod
    def reliability(self, target: Tensor) -> Reliability:
        """Compare the confidence that was claimed with how often the targets bear it out."""

    def nonconformity(self, target: Tensor) -> Tensor:
        """Return (example, position) scores that grow with a target's surprise, NaN if ignored."""
        raise NotImplementedError

    def conformal_region(self, threshold: Tensor) -> Any:
        """Return the targets whose nonconformity is at most `threshold`: a set or an interval."""
        raise NotImplementedError

    def judge_guesses(self, target: Tensor) -> Tensor:
        """Return (example, position) ones where the likeliest label is wrong, NaN if ignored."""
        self._refuse("error rate", "interval")

    @property
    def confidence(self) -> Tensor:
        """The (example, position) log-odds of the likeliest label against the second."""
        self._refuse("confidence to accept an answer by", "interval")

    def given(self, known: Known) -> Predictive:
        """Return the predictive of targets whose error bars or exposures are `known`."""
        return replace(self, likelihood=self.likelihood.given(known))

    def scaled(self, factor: float) -> Predictive:
        """Return the predictive with its logits, or its predicted noise, multiplied by `factor`."""
        return replace(self, scale=self.scale * factor)

    def widened(self, factor: float) -> Predictive:
        """Return the predictive with its noise multiplied by `factor`, if it has one to scale."""
        if self.likelihood.holds_noise:
            return replace(self, likelihood=self.likelihood.scale_noise(factor))
        return self.scaled(factor) if self.likelihood.tunable == "predicted noise" else self

    def with_scale(self, outputs: Outputs) -> Outputs:
        """Return the `outputs` with their mean moved by `scale`, and their spread unchanged."""
        if self.scale == 1:
            return outputs
        return outputs.moved_to(self.likelihood.scale_outputs(outputs.mean, self.scale))

    def require_noise(self) -> None:
        """Raise a `SublaceError` if the likelihood's noise was neither given nor estimated."""
        if self.likelihood.needs_noise:
            raise SublaceError(
                "This posterior saw no data, so it knows no noise, and offers only the mean and "
                "its variance. Make it with Gaussian(noise=...) or with validation data."
            )

    def _draw_outputs(self, count: int, seed: int) -> Tensor:
        """Return (draw, example, *output) draws of the outputs, for `sample` to add noise to."""
        return self.with_scale(self.outputs).sample(count, seed)

    def _refuse(self, field: str, other: str) -> NoReturn:
        """Raise the error that this predictive has no `field`, and that `other` serves instead."""
        message = f"A prediction under {self.likelihood!r} has no {field}. Use {other}."
        raise NotOfferedError(message)
