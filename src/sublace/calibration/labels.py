"""A classifier's correction: a temperature and a share of a uniform guess for each input.

A linear map takes an input's distances from the training data, and its logits' margins, to those
two numbers (Tomani et al. 2022). It is fitted to the validation data together with changed copies
of them, which show what the distances look like when the network is no longer to be trusted.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from sublace.calibration.step import Step
from sublace.likelihoods.fallback import SoftenedClasses, soften
from sublace.likelihoods.shapes import expected_log
from sublace.model.outputs import centring_weights
from sublace.prediction.prediction import Prediction

# The weight of the changed copies in the fit, as the clean loss goes from zero to one nat a label.
_SHIFTED_SHARES = 0.15, 0.5
# It is halved while it costs the clean data over this share of their loss, or this much a label.
_RELATIVE_HARM, _ABSOLUTE_HARM = 0.02, 0.003
# The map has a Gaussian prior as strong as this many examples, so few rows leave a plain scale.
_PRIOR_ROWS = 10
_FEW_ROWS = 50
# Shift may soften a prediction without limit, but sharpens it by at most this log-factor.
_MOST_SHARPENING = 0.5
# The fit is trusted at least this far from the mean, which is about four standard deviations.
_LEAST_REACH = 3.0
_FIRST_LOG_ODDS = -5.0
_WIDEST_GAP = 1e3
_ITERATIONS = 60


class LabelRows(NamedTuple):
    """Labels to fit to, one to a row."""

    log_probs: Tensor
    truth: Tensor
    features: Tensor

    @classmethod
    def of(
        cls,
        prediction: Prediction,
        target: Tensor,
        from_mean: bool,
        most: int,
        random: torch.Generator,
    ) -> Self:
        """Take at random up to `most` of a prediction's labels that are not ignored."""
        predictive: Any = prediction._predictive
        log_probs = _source(prediction, from_mean)
        truth = predictive.likelihood.target_probs(prediction.output_mean, target)
        observed = (truth.sum(-1) > 0).nonzero()
        places = tuple(
            observed[torch.randperm(len(observed), generator=random)[:most].sort().values].T
        )
        features = _add_margins(prediction, log_probs)
        return cls(*(each[places].cpu() for each in (log_probs, truth, features)))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the rows of several parts."""
        return cls(*map(torch.cat, zip(*parts, strict=True)))


@dataclass(frozen=True, eq=False)
class Soften(Step):
    """Divides the logits by a temperature and mixes in a uniform guess, both set by the input.

    Neither changes which class is the likeliest.
    """

    name = "soften"
    adaptive = True

    from_mean: bool
    """Whether it starts from the logits' mean, and not from the probabilities under the link."""
    centre: Tensor
    deviation: Tensor
    """With `centre`, the (feature,) standardisation."""
    weights: Tensor
    """The (2 feature + 1, 2) map to the log-scale and the log-odds, with its bias last."""
    reach: Tensor
    """The size of each expanded feature beyond which the fit saw none, and so cannot be trusted."""
    masks: bool
    """Whether the model ruled out any class of the validation data, by a logit far below all."""
    plain: float
    """The log-scale that temperature scaling would give."""
    examples: int
    copies: int
    entropy: tuple[float, float] | None = None
    """The usual mean and deviation of the log entropy, where that is a term of the novelty."""

    @classmethod
    def fit(
        cls, clean: LabelRows, copies: Sequence[LabelRows], examples: int, from_mean: bool
    ) -> Self:
        """Minimise the mean loss of the `clean` rows of so many `examples`, and of their copies."""
        rows, plain = LabelRows.join([clean, *copies]), _fit_plain_scale(clean, examples)
        centre, deviation = clean.features.mean(0), clean.features.std(0, correction=0) + 1e-3
        start = torch.zeros(2 * len(centre) + 1, 2, dtype=centre.dtype)
        start[-1] = torch.tensor([plain, _FIRST_LOG_ODDS + math.log(_trust(examples))])
        step = cls(
            from_mean,
            centre,
            deviation,
            start,
            torch.full_like(start[:, 0], math.inf),
            bool((centring_weights(clean.log_probs) == 0).any()),
            plain,
            examples,
            len(copies),
        )
        basis, count = step._expand(rows.features), len(clean.truth)
        usual = float(_plain_losses(clean, plain).mean())
        share = float(np.interp(usual, (0, 1), _SHIFTED_SHARES)) * _trust(examples) if copies else 0
        for _ in range(4):
            shares = [1 - share] + [share / max(1, len(copies))] * len(copies)
            parts = zip(shares, (clean, *copies), strict=True)
            weights = torch.cat([torch.full((n := len(p.truth),), s / max(1, n)) for s, p in parts])
            step = step._optimise(rows, basis, weights.to(basis), start)
            harm = float(step._losses(rows, basis, step.weights)[:count].mean()) - usual
            if not share or harm <= max(_ABSOLUTE_HARM, _RELATIVE_HARM * usual):
                break
            share /= 2
        return replace(step, reach=basis.abs().amax(0).clamp(min=_LEAST_REACH))

    def with_usual_entropy(self, clean: LabelRows) -> Self:
        """Return the step with the corrected entropy as a term of the novelty.

        The entropy shows inputs that lie between the classes, and close to all of them.
        """
        corrections = self._correct(self._expand(clean.features), self.weights)
        logs = _log_entropy(soften(clean.log_probs, *corrections)[1])
        return replace(self, entropy=(float(logs.mean()), float(logs.std(correction=0)) + 1e-3))

    def __call__(self, prediction: Prediction) -> Prediction:
        before, source = prediction._predictive, _source(prediction, self.from_mean)
        if not self.masks:  # then a vast gap between the logits comes of a strange input
            source = source.maximum(source.amax(-1, True) - _WIDEST_GAP)
        basis = self._expand(_add_margins(prediction, source))
        log_scale, log_odds = self._correct(basis, self.weights.to(basis))
        # Past anything that was fitted, the uniform guess takes over whatever the map says.
        beyond = (basis.abs() - self.reach.to(basis)).amax(-1, True).clamp(min=1e-12)
        log_odds = torch.logaddexp(log_odds, 2 * beyond.expm1().log())
        shared = before.likelihood, before.outputs, before.link, before.samples, before.seed
        after = SoftenedClasses(
            *shared, before=before, source=source, log_scale=log_scale, log_odds=log_odds
        )
        novelty = prediction.novelty
        if self.entropy is not None:
            logs = _log_entropy(after.log_probs.detach()).reshape(source.shape[0], -1).mean(1)
            novelty = novelty + (logs - self.entropy[0]) / self.entropy[1]
        return replace(prediction, _predictive=after, _novelty=novelty.clone)

    def describe(self) -> dict[str, str]:
        return {
            "calibration": f"a temperature and a uniform share for each input, fitted to "
            f"{self.examples:,} validation examples and {self.copies} changed copies"
        }

    def _expand(self, features: Tensor) -> Tensor:
        """Return the standardised features with their tails drawn in, their sizes and a one."""
        scores = (features - self.centre.to(features)) / self.deviation.to(features)
        scores = 2 * (scores / 2).asinh()
        return torch.cat([scores, scores.abs(), torch.ones_like(scores[..., :1])], -1)

    def _correct(self, basis: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (..., 1) log-scale and log-odds that `weights` give to an expanded basis."""
        log_scale, log_odds = (basis @ weights).split(1, -1)
        most = self.plain + _MOST_SHARPENING
        return most - softplus(most - log_scale, beta=8), log_odds

    def _losses(self, rows: LabelRows, basis: Tensor, weights: Tensor) -> Tensor:
        """Return each row's negative log-likelihood under these `weights`."""
        return -expected_log(rows.truth, soften(rows.log_probs, *self._correct(basis, weights))[1])

    def _optimise(self, rows: LabelRows, basis: Tensor, shares: Tensor, start: Tensor) -> Self:
        """Minimise the rows' losses, weighted by `shares`, under a prior centred on `start`."""
        precision = torch.full_like(start, _PRIOR_ROWS / self.examples / _trust(self.examples))
        precision[-1] = 1 / (2 * self.examples)

        def loss(weights: Tensor) -> Tensor:
            penalty = (precision * (weights - start).square()).sum()
            return shares @ self._losses(rows, basis, weights) + penalty

        return replace(self, weights=_minimise(loss, self.weights))


def _trust(examples: int) -> float:
    """Return a number that goes from zero to one as the examples grow from few to many."""
    return examples / (examples + _FEW_ROWS)


def _source(prediction: Prediction, from_mean: bool) -> Tensor:
    """Return the (example, *position, class) log-probabilities that the correction starts from."""
    predictive = prediction._predictive
    if from_mean:
        return predictive.likelihood.class_scores(prediction.output_mean)
    return predictive.log_probs


def _add_margins(prediction: Prediction, log_probs: Tensor) -> Tensor:
    """Return each position's features: its example's distances, and two margins of its logits."""
    features, weights = prediction._features, centring_weights(log_probs.detach())
    assert features is not None
    first, second = log_probs.clamp(min=-1e4).topk(2).values.unbind(-1)
    mean = (weights * log_probs.masked_fill(weights == 0, 0)).sum(-1)
    margins = torch.stack([first - second, first - mean], -1).clamp(min=0).log1p()
    features = features.to(margins).view(features.shape[0], *[1] * (margins.dim() - 2), -1)
    return torch.cat([features.expand(*margins.shape[:-1], -1), margins], -1)


def _log_entropy(log_probs: Tensor) -> Tensor:
    """Return the logarithm of the entropy of (..., class) log-probabilities."""
    entropy = -(log_probs.exp() * log_probs.clamp(min=-1e4)).sum(-1)
    return entropy.clamp(min=1e-30).log()


def _plain_losses(rows: LabelRows, log_scale: Tensor | float) -> Tensor:
    """Return each row's negative log-likelihood under one scale for all."""
    log_scale = torch.as_tensor(log_scale).to(rows.log_probs)
    return -expected_log(rows.truth, soften(rows.log_probs, log_scale, log_scale.detach())[0])


def _fit_plain_scale(rows: LabelRows, examples: int) -> float:
    """Return temperature scaling's log-scale (Guo et al. 2017), under a standard normal prior."""

    def loss(log_scale: Tensor) -> Tensor:
        return _plain_losses(rows, log_scale).mean() + log_scale.square().sum() / (2 * examples)

    starts = torch.arange(-8.0, 3).to(rows.log_probs).split(1)  # the loss is not convex in the log
    return float(_minimise(loss, min(starts, key=lambda start: float(loss(start)))))


def _minimise(loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """Return the point at which L-BFGS stops, from `start`."""
    point = start.clone().requires_grad_()
    optimiser = torch.optim.LBFGS(
        [point], max_iter=_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        optimiser.zero_grad()
        (value := loss(point)).backward()
        return value.detach()

    optimiser.step(evaluate)
    return point.detach() if point.isfinite().all() else start
