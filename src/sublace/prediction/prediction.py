"""The `Prediction` that `Posterior.predict` returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from sublace.base.errors import SublaceError, non_negative_integer, positive_integer, probability
from sublace.base.isolation import cpu_by_default
from sublace.data.batch import Batch, Known, as_tensor
from sublace.data.observed import Observed, read_known
from sublace.likelihoods import Likelihood
from sublace.likelihoods.mixture import mix_predictives
from sublace.likelihoods.predictive import NotOfferedError, Predictive
from sublace.model.outputs import Outputs
from sublace.prediction.guarantees import Guarantees
from sublace.prediction.options import Options

_OUTPUT_DRAWS = 256
# A draw of a whole vocabulary is dear, and one shared variance is too rough to gain from more.
_WIDE_DRAWS = 64


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """The predictive distribution of the targets of some inputs, from `Posterior.predict`.

    It is the likelihood averaged over the posterior of the weights w: `p(y | x) = E p(y | f(x,
    w))`. Derived fields are computed on first use. A field that does not apply, such as a
    regression's `probs`, raises a `SublaceError` that is also an `AttributeError`.

    Examples:
        >>> import torch, sublace
        >>> x, y = torch.randn(20, 2), torch.randn(20, 1)
        >>> prediction = sublace.laplace(torch.nn.Linear(2, 1), (x, y), "gaussian").predict(x[:5])
        >>> prediction.mean.shape
        torch.Size([5, 1])
        >>> low, high = prediction.interval(0.9)
        >>> bool((low < high).all())
        True
        >>> prediction.log_prob(y[:5]).shape, prediction.sample(10).shape
        (torch.Size([5]), torch.Size([10, 5, 1]))
    """

    method: str
    """The predictive that ran, which tells what `"auto"` chose."""
    _predictive: Predictive
    _novelty: Callable[[], Tensor] | None = None
    _features: Tensor | None = None
    _guarantees: Guarantees | None = None
    _masks: tuple[Tensor | None, ...] = ()
    """For each chunk of the inputs, any mask of the positions that are not padding."""
    _rebuild: Callable[[Known], Predictive] | None = None
    """Makes the predictive of a mixture or a calibration anew, for error bars or exposures."""

    def __repr__(self) -> str:
        likelihood, shape = self._predictive.likelihood, tuple(self.output_mean.shape)
        return f"Prediction({self.method}, {likelihood!r}, {shape})"

    @property
    def output_mean(self) -> Tensor:
        """The mean of the network's raw outputs, in their shape, before any calibrated scale."""
        return self._predictive.outputs.mean

    @property
    def output_var(self) -> Tensor:
        """The variance of the network's raw outputs, in their shape."""
        return self._predictive.outputs.var

    @property
    def output_cov(self) -> Tensor | None:
        """The covariance of the raw outputs, or None unless `predict` was asked for it.

        With N examples of C flattened outputs, it is (N, C, C) for `covariance="outputs"` and (N C,
        N C) for `"joint"`.
        """
        return self._predictive.outputs.cov

    @property
    def output_draws(self) -> Tensor | None:
        """The (draw, example, ...) raw outputs of sampled networks, or None if none were run."""
        draws = self._predictive.outputs.draws
        return None if draws is None else draws.transpose(0, 1)

    @property
    def mean(self) -> Tensor:
        """The predictive mean, for regression."""
        return self._predictive.mean

    @property
    def probs(self) -> Tensor:
        """The class probabilities, in the shape of the logits, for classification."""
        return self._predictive.probs

    @property
    def epistemic(self) -> Tensor:
        """The uncertainty that more data would remove: a variance, or mutual information."""
        return self._predictive.epistemic

    @property
    def aleatoric(self) -> Tensor:
        """The uncertainty that would remain: the noise's variance, or the expected entropy."""
        return self._predictive.aleatoric

    @property
    def total(self) -> Tensor:
        """The sum of `epistemic` and `aleatoric`: a variance, or an entropy in nats."""
        return self._predictive.total

    @cached_property
    def novelty(self) -> Tensor:
        """An (example,) score that ranks unfamiliar inputs above familiar ones.

        By default it is measured while predicting. A Laplace posterior whose `summary()` names no
        distances takes a second look at the inputs on first use, so neither they nor the model may
        have changed by then. It has no gradient.
        """
        if self._novelty is not None:
            return self._novelty()
        return self._predictive.doubt.detach().reshape(self.output_mean.shape[0], -1).mean(1)

    @cpu_by_default()
    def given(self, *, noise: Any = None, exposure: Any = None) -> Self:
        """Return the prediction of targets that have these error bars or these exposures.

        Without this, a count is predicted for one unit of exposure, and a real target for the
        likelihood's own noise.

        Args:
            noise: The targets' standard deviations, as for `Observed`.
            exposure: The counts' exposures, as for `Observed`.

        Returns:
            A prediction with the same raw outputs and the same calibration.

        Raises:
            SublaceError: If the likelihood takes no such values, or they do not fit the outputs.
        """
        batch = Batch(None, None, torch.zeros(len(self.output_mean), dtype=torch.long))
        return self._given(read_known(batch, noise=noise, exposure=exposure))

    def _given(self, known: Known) -> Self:
        """Return the prediction under error bars or exposures that have been checked."""
        if known.noise is None and known.exposure is None:
            return self
        rebuild = self._rebuild or self._predictive.given
        return replace(self, _predictive=rebuild(known), _rebuild=rebuild)

    def log_prob(self, targets: Any) -> Tensor:
        """Return the log predictive density of each example's targets.

        Args:
            targets: One target for each example, in any form that the fit takes. The error bars and
                exposures of an `Observed` apply, and its weights do not.

        Returns:
            A tensor of shape (example,), in nats.

        Raises:
            SublaceError: If the targets do not fit the outputs, or the noise is unknown.
        """
        if isinstance(targets, Observed):
            given = self.given(noise=targets.noise, exposure=targets.exposure)
            return given.log_prob(targets.values)
        self._predictive.require_noise()
        return self._predictive.log_prob(self._check_targets(targets))

    @cpu_by_default()
    def _check_targets(self, targets: Any) -> Tensor:
        """Check a user's targets, and return them as a tensor in the likelihood's shape."""
        if isinstance(targets, Observed):
            raise SublaceError("This takes plain targets. Pass their values, and use given().")
        targets, examples = torch.as_tensor(as_tensor(targets)), len(self.output_mean)
        if targets.shape[:1] != (examples,):
            raise SublaceError(
                f"The prediction is for {examples} examples, but the targets have shape "
                f"{tuple(targets.shape)}. Pass one target for each example."
            )
        batch = Batch(None, targets, torch.zeros(examples, dtype=torch.long))
        return self._predictive.likelihood.check_targets(self.output_mean, batch)

    def sample(self, n: int, seed: int = 0) -> Tensor:
        """Draw targets from the predictive distribution, noise included.

        Examples are independent, unless `predict` was asked for the joint covariance.

        Args:
            n: The number of draws.
            seed: Seeds the draws. The global random state is left alone.

        Returns:
            A tensor of shape (n, example, ...).
        """
        return self._predictive.sample(positive_integer("n", n), non_negative_integer("seed", seed))

    def interval(self, level: float = 0.9, *, conformal: bool = False) -> tuple[Tensor, Tensor]:
        """Return the central interval that holds each target with probability `level`.

        Args:
            level: A probability between 0 and 1.
            conformal: Whether to guarantee that probability for data like the validation data,
                whatever the model (Papadopoulos et al. 2008). It needs a calibrated posterior.

        Returns:
            The lower and the upper ends, each in the shape of `mean`.

        Raises:
            SublaceError: If the targets are labels, the noise is unknown, or a conformal interval
                lacks a calibration or enough validation examples for this level.
        """
        level = probability("level", level)
        if not conformal or self._predictive.likelihood.tunable == "logits":
            return self._predictive.interval(level)
        ends: tuple[Tensor, Tensor] = self._conformal_region(level)
        return ends

    def sets(self, level: float = 0.9) -> Tensor:
        """Return sets of classes that hold the label with probability at least `level`.

        That holds on average over data like the validation data, whatever the model (Sadinle et al.
        2019). A set may be empty. With a label for each position, it holds for a random position.

        Args:
            level: A probability between 0 and 1.

        Returns:
            Booleans in the shape of `probs`. For yes-or-no labels, a last axis of two says whether
            "no" and whether "yes" is in the set.

        Raises:
            SublaceError: If the targets are not labels, the posterior is not calibrated, or it had
                too few validation examples for this level. The message says how many are needed.
        """
        _ = self._predictive.log_probs  # which a regression refuses
        held: Tensor = self._conformal_region(probability("level", level))
        return held

    def accept(self, risk: float = 0.05) -> Tensor:
        """Say which examples to answer, so that at most a share `risk` of those answers is wrong.

        That holds with 90% confidence, for data like the validation data (Geifman and El-Yaniv
        2017). If no confidence is that safe, it accepts nothing and warns.

        Args:
            risk: The error rate to stay under, between 0 and 1.

        Returns:
            Booleans of shape (example,), which are false where the model should abstain.

        Raises:
            SublaceError: If the targets are not labels, the posterior is not calibrated, or it had
                too few validation examples for this risk. The message says how many are needed.
        """
        confidence = self._average_confidence()
        return confidence > self._require_guarantees().least_confidence(probability("risk", risk))

    @property
    def familiarity(self) -> Tensor:
        """The (example,) conformal p-value of `novelty`, in (0, 1] (Bates et al. 2023).

        For data like the validation data it is at most p with probability at most p. It is never
        below one over the number of held-out examples plus one, which `summary()` gives.
        """
        return self._require_guarantees().p_values(self.novelty)

    def _average_confidence(self) -> Tensor:
        """Return each example's mean confidence over the positions that are not padding."""
        confidence = self._predictive.confidence
        masks = [m for m in self._masks if m is not None and m.shape[1:] == confidence.shape[1:]]
        if self.output_mean.dim() < 3 or sum(m.shape[0] for m in masks) != confidence.shape[0]:
            return confidence.mean(1)
        real = (torch.cat(masks) != 0).to(confidence)
        return (confidence * real).sum(1) / real.sum(1).clamp(min=1)

    def _conformal_region(self, level: float) -> Any:
        """Return the sets or the intervals that are guaranteed at this level."""
        guarantees = self._require_guarantees()
        if not guarantees.suits(self._predictive.doubt.shape):
            raise SublaceError(
                "These outputs have other columns than those of the validation data."
            )
        return self._predictive.conformal_region(guarantees.threshold(level).to(self.output_mean))

    def _require_guarantees(self) -> Guarantees:
        """Return the scores of the held-out examples, or say how to get them."""
        if self._guarantees is None:
            raise NotOfferedError(
                "This prediction has no guarantees. Fit with validation= or use sublace.calibrate, "
                "with at least six examples, and predict without link=, samples= or another method."
            )
        return self._guarantees


def apply_link(
    method: str, outputs: Outputs, likelihood: Likelihood, options: Options
) -> Prediction:
    """Turn a distribution over the network's outputs into a prediction of the targets."""
    kind = likelihood.predictive_kind(sampled=outputs.draws is not None)
    samples = _WIDE_DRAWS if method == "top_glm" else options.samples or _OUTPUT_DRAWS
    if method == "moments":  # whose samples are directions among the inputs
        samples = _OUTPUT_DRAWS
    return Prediction(method, kind(likelihood, outputs, options.link, samples, options.seed))


def mix_predictions(members: Sequence[Prediction]) -> Prediction:
    """Return an ensemble's prediction, which is the equal mixture of its members'."""
    predictive = mix_predictives([member._predictive for member in members])
    own_novelty = all(member._novelty for member in members)
    novelty = partial(_mean_novelty, members) if own_novelty else None
    return Prediction(members[0].method, predictive, novelty, _rebuild=partial(_mix_given, members))


def _mix_given(members: Sequence[Prediction], known: Known) -> Predictive:
    """Return the mixture of the members' predictives, given error bars or exposures."""
    return mix_predictives([member._given(known)._predictive for member in members])


def _mean_novelty(members: Sequence[Prediction]) -> Tensor:
    """Return the mean of the members' (example,) novelty scores."""
    return torch.stack([member.novelty for member in members]).mean(0)
