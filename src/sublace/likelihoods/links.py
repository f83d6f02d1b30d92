"""Links, which turn a distribution over logits into class probabilities."""

from __future__ import annotations

import math
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sublace.likelihoods.predictive import Predictive, Reliability
from sublace.likelihoods.shapes import expected_log, for_each_output, sum_per_example
from sublace.model.outputs import Outputs, centring_weights

if TYPE_CHECKING:
    from sublace.likelihoods.classification import Classification

LINKS = ("auto", "shared_probit", "centred_probit", "probit", "mc", "bridge")
_BINS = 15
# A class below this log-probability is one that the model has masked out.
_MASKED = -90


class ClassPredictive(Predictive):
    """The predictive of labels: probabilities through a link, and their entropy in two parts.

    The probit link scales each logit by 1 / sqrt(1 + pi var / 8) (MacKay 1992). A softmax ignores a
    shift common to all logits, and no data reduce the variance of that shift, so the centred probit
    first subtracts the logits' mean. The shared probit, which is the default, then gives all
    classes their mean variance, and so never changes which one is the most probable.

    The Monte Carlo link averages over draws of the logits. The Laplace bridge maps the centred
    logits to a Dirichlet distribution (Hobbhahn et al. 2022).

    The total is the entropy of the link's own probabilities. Its epistemic share is the share that
    mutual information has under the draws, which for the Monte Carlo link is the definition. The
    bridge has its mutual information in closed form.
    """

    likelihood: Classification

    @cached_property
    def probs(self) -> Tensor:
        return self.likelihood.like_output(self.log_probs.exp())

    @cached_property
    def total(self) -> Tensor:
        return _entropy(self.log_probs)

    @cached_property
    def epistemic(self) -> Tensor:
        if self._link == "bridge":
            log_alpha = self._log_concentrations
            excess = _digamma_excess(log_alpha) - _digamma_excess(log_alpha.logsumexp(-1, True))
            information = (self.log_probs.exp() * excess).sum(-1).to(self.total.dtype)
            return information.clamp(min=0).minimum(self.total)
        log_probs, expected_entropy = self._averages
        entropy = _entropy(log_probs)
        share = (entropy - expected_entropy) / entropy.clamp(min=torch.finfo(entropy.dtype).tiny)
        return self.total * share.clamp(0, 1)

    @property
    def aleatoric(self) -> Tensor:
        return self.total - self.epistemic

    @property
    def doubt(self) -> Tensor:
        return self.total

    def _draw_outputs(self, count: int, seed: int) -> Tensor:
        if self.outputs.joint:
            return super()._draw_outputs(count, seed)
        return self._repeat_logits(count)

    def _repeat_logits(self, count: int) -> Tensor:
        """Return logits under which independent labels have the frequencies of `probs`."""
        logits = self.likelihood.logits(self.log_probs)
        return logits.expand(count, *logits.shape)

    def log_prob(self, target: Tensor) -> Tensor:
        return expected_log(self.likelihood.target_probs(self.outputs.mean, target), self.log_probs)

    def loss(self, target: Tensor, smoothing: float = 0.0) -> Tensor:
        if not smoothing:
            return -self.log_prob(target)
        observed = self.likelihood.target_probs(self.outputs.mean, target).sum(-1)
        alone = self.likelihood.log_probs(self.outputs.mean).topk(2).values[..., 1]
        second = self.log_probs.topk(2).values[..., 1].where(alone > _MASKED, 0)
        return -self.log_prob(target).lerp(sum_per_example(observed * second), smoothing)

    def score_terms(
        self, target: Tensor, level: float, weight: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        probs, truth, weights = self._select_observed(target, weight)
        counts, confidence, correct = _bin_by_confidence(probs, truth, weights)
        # A yes-or-no answer has two classes inside, and each holds the whole of its error.
        brier = (probs - truth).square().sum(-1) / (1 if self.likelihood.shift_invariant else 2)
        terms = {"count": counts, "accuracy": correct, "brier": brier * weights}
        return terms, confidence - correct

    def reliability(self, target: Tensor) -> Reliability:
        bins = _bin_by_confidence(*self._select_observed(target, torch.ones(len(target)))).cpu()
        counts, confidence, correct = bins[:, bins[0] > 0]
        labels = "confidence", "accuracy"
        return Reliability(confidence / counts, correct / counts, counts, labels)

    def nonconformity(self, target: Tensor) -> Tensor:
        """Return the negative log-probability of each label (Sadinle et al. 2019)."""
        truth = self.likelihood.target_probs(self.outputs.mean, target)
        scores = -self.log_probs.gather(-1, truth.argmax(-1, True))[..., 0]
        return scores.masked_fill(truth.sum(-1) == 0, math.nan).reshape(len(scores), -1)

    def conformal_region(self, threshold: Tensor) -> Tensor:
        held = -self.log_probs <= threshold[..., None]
        return self.likelihood.like_output(held) if self.likelihood.shift_invariant else held

    def judge_guesses(self, target: Tensor) -> Tensor:
        truth = self.likelihood.target_probs(self.outputs.mean, target)
        wrong = (self.log_probs.argmax(-1) != truth.argmax(-1)).to(truth.dtype)
        return wrong.masked_fill(truth.sum(-1) == 0, math.nan).reshape(len(wrong), -1)

    @property
    def confidence(self) -> Tensor:
        first, second = self.log_probs.detach().topk(2).values.unbind(-1)
        return (first - second).reshape(first.shape[0], -1)

    def _select_observed(self, target: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the predicted and the true (label, class) probabilities of labels not ignored.

        The third result is the (label,) weight that each has from its example's.
        """
        truth = self.likelihood.target_probs(self.outputs.mean, target).double()
        weights, observed = for_each_output(weight, truth[..., 0]), truth.sum(-1) > 0
        return self.log_probs.detach().exp()[observed].double(), truth[observed], weights[observed]

    @property
    def _link(self) -> str:
        """The link that runs. By default, the probabilities of sampled networks are averaged."""
        return "mc" if self.link == "auto" and self.outputs.draws is not None else self.link

    @cached_property
    def log_probs(self) -> Tensor:
        """The (example, *position, class) log-probabilities under the link."""
        if self._link == "mc":
            return self._averages[0]
        if self._link == "bridge":
            return self._log_concentrations.log_softmax(-1).to(self.outputs.mean.dtype)
        logits = self.with_scale(self.outputs) if self._link == "probit" else self._logits
        var = logits.var
        if self._link in ("auto", "shared_probit") and self.likelihood.shift_invariant:
            shared = (self._weights * self.likelihood.classes_last(var)).sum(-1, keepdim=True)
            var = self.likelihood.like_output(shared)
        return self.likelihood.log_probs(logits.mean * (1 + math.pi / 8 * var).rsqrt())

    @cached_property
    def _log_concentrations(self) -> Tensor:
        """The logs of the Laplace bridge's Dirichlet parameters, as (example, *position, class).

        A parameter is (1 - 2 / C + exp(m) sum(exp(-m)) / C^2) / var, where m and var are the mean
        and variance of a centred logit, and C counts the classes that are not masked out.
        """
        mean, variance = self._logits.mean.double(), self._logits.var.double()
        if self.likelihood.shift_invariant:
            mean, variance = map(self.likelihood.classes_last, (mean, variance))
        else:  # as two centred logits
            mean, variance = torch.stack([-mean, mean], -1) / 2, variance[..., None] / 4
        live = self._weights > 0
        classes = live.sum(-1, keepdim=True).double().clamp(min=2)
        inverse_sum = (-mean).masked_fill(~live, -math.inf).logsumexp(-1, keepdim=True)
        scaled = torch.logaddexp((1 - 2 / classes).log(), mean + inverse_sum - 2 * classes.log())
        return (scaled - variance.clamp(min=1e-200).log()).masked_fill(~live, -1e300)

    @cached_property
    def _logits(self) -> Outputs:
        """The distribution of the logits, centred under a softmax and multiplied by `scale`."""
        softmax = self.likelihood.shift_invariant
        return self.with_scale(self.outputs.centred() if softmax else self.outputs)

    @cached_property
    def _weights(self) -> Tensor:
        """The (example, *position, class) weights of a mean over the classes not masked out."""
        if self.likelihood.shift_invariant:
            return centring_weights(self.likelihood.classes_last(self.outputs.mean))
        return self.outputs.mean.new_full((*self.outputs.mean.shape, 2), 0.5)

    @cached_property
    def _averages(self) -> tuple[Tensor, Tensor]:
        """The log of the mean probabilities, and the mean entropy, over draws of the logits."""
        log_sum = self.outputs.mean.new_tensor(-math.inf)
        entropy, count = self.outputs.mean.new_zeros(()), 0
        for draws in self._logits.quadrature(self.samples, self.seed):
            log_probs = self.likelihood.log_probs(draws.flatten(0, 1)).unflatten(0, draws.shape[:2])
            log_sum = torch.logaddexp(log_sum, log_probs.logsumexp(0))
            entropy, count = entropy + _entropy(log_probs).sum(0), count + len(draws)
        # Normalising, unlike subtracting the count's logarithm, keeps the digits of a sure class.
        return log_sum.log_softmax(-1), entropy / count


def _digamma_excess(log_alpha: Tensor) -> Tensor:
    """Return digamma(alpha + 1) - log(alpha), which vanishes for a large alpha."""
    bounded = log_alpha.clamp(-700, 30)
    return torch.digamma(bounded.exp() + 1) - bounded


def _entropy(log_probs: Tensor) -> Tensor:
    """Return the entropy in nats over the last axis, to which an impossible class adds nothing."""
    return -(log_probs.exp() * log_probs.clamp(min=torch.finfo(log_probs.dtype).min)).sum(-1)


def _bin_by_confidence(probs: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
    """Return (3, bin) weighted sums by confidence: of labels, confidence and right guesses.

    `probs` and `truth` are the predicted and the true (label, class) probabilities.
    """
    confidence, guess = probs.max(-1)
    bins = ((confidence * _BINS).ceil().long() - 1).clamp(0, _BINS - 1)
    columns = torch.stack([torch.ones_like(confidence), confidence, guess == truth.argmax(-1)])
    return columns.new_zeros(3, _BINS).index_add(1, bins, columns * weights)
