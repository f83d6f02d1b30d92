"""Predictives of numbers, which have moments, intervals and a coverage."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from sublace.base.errors import probability
from sublace.likelihoods.predictive import Predictive, Reliability
from sublace.likelihoods.shapes import for_each_output, repeat_rows, sum_per_example

_HALVINGS = 20
_LARGEST_COUNT = 2.0**50
_LEVELS = [step / 20 for step in range(1, 20)]


class ValuePredictive(Predictive):
    """A predictive of numbers, whose quantiles come from its `cdf`, or from draws without one."""

    @property
    @abstractmethod
    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the epistemic variance and the aleatoric variance."""

    @abstractmethod
    def cdf(self, value: Tensor) -> Tensor:
        """Return the probability that each target is at most `value`."""

    @property
    def mean(self) -> Tensor:
        return self.moments[0]

    @property
    def epistemic(self) -> Tensor:
        return self.moments[1]

    @property
    def aleatoric(self) -> Tensor:
        self.require_noise()
        return self.moments[2]

    def interval(self, level: float) -> tuple[Tensor, Tensor]:
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def quantile(self, share: float) -> Tensor:
        """Return the value below which each target lies with probability `share`."""
        if self.likelihood.counts:
            return self._count_quantile(share)
        low, high = (end.detach() for end in self._bracket(share))
        if (high - low).isfinite().all():
            with suppress(NotImplementedError, ValueError):  # torch's, outside a support
                for _ in range(_HALVINGS):
                    middle = (low + high) / 2
                    below = self.cdf(middle) < share
                    low, high = middle.where(below, low), high.where(below, middle)
                return self._attach_gradient((low + high) / 2)
        return self._sorted_targets[round(share * (len(self._sorted_targets) - 1))]

    def covers(self, target: Tensor, levels: Sequence[float]) -> list[Tensor]:
        """Return for each level whether its interval holds each target."""
        self.require_noise()
        try:  # one value of the distribution function spares the search for every interval's ends
            up_to = self.cdf(target)
            below = self.cdf(target - 1) if self.likelihood.counts else up_to
            least = torch.maximum(1 - 2 * up_to, 2 * below - 1)
        except (NotImplementedError, ValueError):
            return self._covers_by_quantiles(target, levels)
        return [least <= level for level in levels]

    def score_terms(
        self, target: Tensor, level: float, weight: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        *by_level, covered = self.covers(target, [*_LEVELS, probability("level", level)])
        errors = (self.mean - target).square().double()
        count = for_each_output(weight, errors)
        pairs = zip(by_level, _LEVELS, strict=True)
        gaps = [((held.double() - each) * count).sum() for held, each in pairs]
        terms = {"count": count, "rmse": errors * count, "coverage": covered * count}
        return terms, torch.stack(gaps) / len(_LEVELS)

    def reliability(self, target: Tensor) -> Reliability:
        found = torch.stack([held.double().mean() for held in self.covers(target, _LEVELS)])
        labels = "level of the interval", "coverage"
        return Reliability(torch.tensor(_LEVELS), found.cpu(), None, labels)

    @torch.no_grad()
    def _count_quantile(self, share: float) -> Tensor:
        """Return the least whole number that each count stays within with probability `share`."""
        self.require_noise()
        ends = (end.double().nan_to_num(0, _LARGEST_COUNT, 0) for end in self._bracket(share))
        low, high = (end.clamp(0, _LARGEST_COUNT) for end in ends)
        low, high = low.floor() - 1, high.ceil().where(self.total.isfinite(), _LARGEST_COUNT)
        while (high - low > 1).any():
            middle = ((low + high) / 2).ceil()
            below = self.cdf(middle) < share
            low, high = middle.where(below, low), high.where(below, middle)
        return high.to(self.mean)

    def _bracket(self, share: float) -> tuple[Tensor, Tensor]:
        """Return bounds on a quantile, by Cantelli's inequality."""
        below, above = (
            (self.total * odds).sqrt() for odds in ((1 - share) / share, share / (1 - share))
        )
        return self.mean - below, self.mean + above

    def _attach_gradient(self, quantile: Tensor) -> Tensor:
        """Give a quantile that was found by search the gradient that keeps its `cdf` constant."""
        if not (self.mean.requires_grad and torch.is_grad_enabled()):
            return quantile
        cumulative = self.cdf(point := quantile.detach().requires_grad_())
        (density,) = torch.autograd.grad(cumulative.sum(), point, retain_graph=True)
        return quantile - (cumulative - cumulative.detach()) / density.clamp(min=1e-30)

    def _covers_by_quantiles(self, target: Tensor, levels: Sequence[float]) -> list[Tensor]:
        """Return for each level whether each target lies between the ends of its interval."""
        return [(low <= target) & (target <= high) for low, high in map(self.interval, levels)]

    @cached_property
    def _sorted_targets(self) -> Tensor:
        """Draws of the targets as (draw, example, ...), sorted along the first axis."""
        # A quantile in the tail needs more draws than a mean does.
        return self.sample(8 * self.samples, self.seed).sort(0).values


class DrawMixture(ValuePredictive):
    """The predictive of any likelihood: an equal mixture of it over draws of the outputs."""

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        components = self.likelihood.distribution(self._draws.flatten(0, 1))
        means, noise = map(self._unflatten, (components.mean, components.variance))
        return means.mean(0), means.var(0, correction=0), noise.mean(0)

    def log_prob(self, target: Tensor) -> Tensor:
        log_probs = self.likelihood.log_prob(self._draws.flatten(0, 1), self._repeat(target))
        return self._unflatten(sum_per_example(log_probs)).logsumexp(0) - math.log(len(self._draws))

    def cdf(self, value: Tensor) -> Tensor:
        cumulative = self.likelihood.cdf(self._draws.flatten(0, 1), self._repeat(value))
        return self._unflatten(cumulative).mean(0)

    def _unflatten(self, values: Tensor) -> Tensor:
        """Split the first axis of (draw * example, ...) values into (draw, example, ...)."""
        return torch.unflatten(values, 0, self._draws.shape[:2])

    def _repeat(self, values: Tensor) -> Tensor:
        """Repeat (example, ...) values for each draw of the outputs, as (draw * example, ...)."""
        return repeat_rows(values, len(self._draws) * len(values))

    @cached_property
    def _draws(self) -> Tensor:
        """The (draw, example, *output) draws of the outputs that the mixture is over."""
        return torch.cat(list(self.with_scale(self.outputs).quadrature(self.samples, self.seed)))
