"""Class probabilities from Gaussian logits."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sublace.likelihoods import Categorical
from sublace.likelihoods.classification import Classification, expected_log
from sublace.predictive.outputs import Outputs, centring_weights
from sublace.predictive.prediction import Prediction

LINKS = ("auto", "shared_probit", "centred_probit", "probit", "mc", "bridge")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ClassPrediction(Prediction):
    """Probabilities through a link, and their entropy in two parts.

    The probit link scales each logit by 1 / sqrt(1 + pi var / 8) (MacKay 1992). A softmax ignores
    a shift common to all logits, and no data reduce the variance of that shift, so the centred
    probit first subtracts the logits' mean. The shared probit, which is the default, then gives all
    classes their mean variance, and so never changes which one is the most probable.

    The Monte Carlo link averages over draws of the logits. The Laplace bridge maps the centred
    logits to a Dirichlet distribution (Hobbhahn et al. 2022).

    The total is the entropy of the link's own probabilities. Its epistemic share is the share that
    mutual information has under the draws, which for the Monte Carlo link is the definition. The
    bridge has its mutual information in closed form.
    """

    _likelihood: Classification
    _link: str

    @cached_property
    def probs(self) -> Tensor:
        return self._likelihood.like_output(self._log_probs.exp())

    @cached_property
    def total(self) -> Tensor:
        return _entropy(self._log_probs)

    @cached_property
    def epistemic(self) -> Tensor:
        if self._link == "bridge":
            log_alpha = self._log_concentrations
            excess = _digamma_excess(log_alpha) - _digamma_excess(log_alpha.logsumexp(-1, True))
            information = (self._log_probs.exp() * excess).sum(-1).to(self.total.dtype)
            return information.clamp(min=0).minimum(self.total)
        log_probs, expected_entropy = self._averages
        entropy = _entropy(log_probs)
        share = (entropy - expected_entropy) / entropy.clamp(min=torch.finfo(entropy.dtype).tiny)
        return self.total * share.clamp(0, 1)

    @property
    def aleatoric(self) -> Tensor:
        return self.total - self.epistemic

    @property
    def _uncertainty(self) -> Tensor:
        return self.total

    def _draw_outputs(self, count: int, seed: int) -> Tensor:
        if self.output_cov is not None and self.output_cov.dim() == 2:
            return super()._draw_outputs(count, seed)
        # Labels that are drawn independently should have the frequencies of `probs`.
        logits = self._likelihood.logits(self._log_probs)
        return logits.expand(count, *logits.shape)

    def _log_prob(self, target: Tensor) -> Tensor:
        return expected_log(
            self._likelihood.target_probs(self.output_mean, target), self._log_probs
        )

    @cached_property
    def _log_probs(self) -> Tensor:
        """(example, *position, class)"""
        if self._link == "mc":
            return self._averages[0]
        if self._link == "bridge":
            return self._log_concentrations.log_softmax(-1).to(self.output_mean.dtype)
        logits = self._calibrated(self._outputs) if self._link == "probit" else self._logits
        var = logits.var
        if self._link in ("auto", "shared_probit") and isinstance(self._likelihood, Categorical):
            shared = (self._weights * self._likelihood.classes_last(var)).sum(-1, keepdim=True)
            var = self._likelihood.like_output(shared)
        return self._likelihood.log_probs(logits.mean * (1 + math.pi / 8 * var).rsqrt())

    @cached_property
    def _log_concentrations(self) -> Tensor:
        """log((1 - 2 / C + exp(m) sum(exp(-m)) / C^2) / var), over the C classes not masked out."""
        mean, variance = self._logits.mean.double(), self._logits.var.double()
        if isinstance(self._likelihood, Categorical):
            mean, variance = map(self._likelihood.classes_last, (mean, variance))
        else:  # as two centred logits
            mean, variance = torch.stack([-mean, mean], -1) / 2, variance[..., None] / 4
        live = self._weights > 0
        classes = live.sum(-1, keepdim=True).double().clamp(min=2)
        inverse_sum = (-mean).masked_fill(~live, -math.inf).logsumexp(-1, keepdim=True)
        scaled = torch.logaddexp((1 - 2 / classes).log(), mean + inverse_sum - 2 * classes.log())
        return (scaled - variance.clamp(min=1e-200).log()).masked_fill(~live, -1e300)

    @cached_property
    def _logits(self) -> Outputs:
        softmax = isinstance(self._likelihood, Categorical)
        return self._calibrated(self._outputs.centred() if softmax else self._outputs)

    @cached_property
    def _weights(self) -> Tensor:
        """(example, *position, class): equal for the classes that are not masked out."""
        if isinstance(self._likelihood, Categorical):
            return centring_weights(self._likelihood.classes_last(self.output_mean))
        return self.output_mean.new_full((*self.output_mean.shape, 2), 0.5)

    @cached_property
    def _averages(self) -> tuple[Tensor, Tensor]:
        """Over draws of the logits: the log of the mean probabilities, and the mean entropy."""
        log_sum = self.output_mean.new_tensor(-math.inf)
        entropy, count = self.output_mean.new_zeros(()), 0
        for draws in self._logits.quadrature(self._samples, self._seed):
            log_probs = self._likelihood.log_probs(draws.flatten(0, 1)).unflatten(
                0, draws.shape[:2]
            )
            log_sum = torch.logaddexp(log_sum, log_probs.logsumexp(0))
            entropy, count = entropy + _entropy(log_probs).sum(0), count + len(draws)
        return log_sum - math.log(count), entropy / count


def _digamma_excess(log_alpha: Tensor) -> Tensor:
    """digamma(alpha + 1) - log(alpha), which vanishes for a large alpha."""
    bounded = log_alpha.clamp(-700, 30)
    return torch.digamma(bounded.exp() + 1) - bounded


def _entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs.clamp(min=torch.finfo(log_probs.dtype).min)).sum(-1)
