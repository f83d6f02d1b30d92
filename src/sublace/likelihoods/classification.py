"""The base class of the likelihoods of labels."""

from abc import ABC, abstractmethod
from dataclasses import fields
from typing import Any, ClassVar

import torch
from torch import Tensor

from sublace.base.errors import SublaceError, one_of
from sublace.data.batch import Batch
from sublace.likelihoods.base import Likelihood
from sublace.likelihoods.links import ClassPredictive
from sublace.likelihoods.predictive import Predictive
from sublace.likelihoods.shapes import expected_log
from sublace.model.outputs import centring_weights

_SETTINGS = "dim", "ignore_index", "weight", "pos_weight", "label_smoothing", "outputs"


class Classification(Likelihood, ABC):
    """A likelihood whose outputs are logits.

    Its methods put the classes on the last axis, where a Bernoulli has two of them.
    """

    tunable = "logits"
    squashes: ClassVar[tuple[str, ...]]
    """The operations that may end a model which returns probabilities."""
    outputs: str

    def _check_options(self, *weights: str) -> None:
        """Check `outputs`, and turn the fields that are named in `weights` into lists."""
        one_of("outputs", self.outputs, ["auto", "logits", "probabilities", "log_probabilities"])
        for name in (name for name in weights if getattr(self, name) is not None):
            values = torch.as_tensor(getattr(self, name), dtype=torch.float64)
            if not (values.isfinite().all() and (values >= 0).all() and values.any()):
                raise SublaceError(
                    f"{name} must be finite, not negative and not all zero, not {values.tolist()}."
                )
            vars(self)[name] = values.tolist()

    @property
    def output_forms(self) -> tuple[str, ...]:  # type: ignore[override]
        """A model's last operation is looked at, unless it is said to return logits."""
        said = () if self.outputs == "auto" else (self.outputs,)
        return () if self.outputs == "logits" else (*self.squashes, *said)

    def saved_settings(self) -> dict[str, Any]:
        """Return the positional fields, and those others that differ from their defaults."""
        own = ((f, getattr(self, f.name)) for f in fields(self))  # type: ignore[arg-type]
        built_in = ((f, value) for f, value in own if f.name in _SETTINGS)
        return {f.name: value for f, value in built_in if not f.kw_only or value != f.default}

    def _describe(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self.saved_settings().items())
        return f"{type(self).__name__}({settings})"

    def weighted_log_prob(self, output: Tensor, target: Tensor, weights: Tensor) -> Tensor:
        weights = self.classes_last(weights) if self.shift_invariant else weights[..., None]
        return expected_log(self.target_probs(output, target) * weights, self.log_probs(output))

    @abstractmethod
    def log_probs(self, output: Tensor) -> Tensor:
        """Return the (example, *position, class) log-probabilities that the logits give."""

    @abstractmethod
    def target_probs(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the targets as (example, *position, class) probabilities, zero where ignored."""

    @abstractmethod
    def like_output(self, probs: Tensor) -> Tensor:
        """Rearrange (example, *position, class) probabilities into the shape of the output."""

    def logits(self, log_probs: Tensor) -> Tensor:
        """Return an output that has these (example, *position, class) log-probabilities."""
        return self.like_output(log_probs)

    def classes_last(self, values: Tensor) -> Tensor:
        """Move the class axis of values shaped like the output to the end, if there is one."""
        return values

    def output_confidence(self, output: Tensor) -> Tensor:
        """Return log(1 + m), where m is the largest logit less the mean of the logits."""
        logits = self.log_probs(output)  # (example, *position, class)
        weights = centring_weights(logits)
        largest = logits.amax(-1) - (weights * logits.masked_fill(weights == 0, 0)).sum(-1)
        return largest.log1p().reshape(logits.shape[0], -1)

    def class_scores(self, output: Tensor) -> Tensor:
        return self.log_probs(output)

    def one_label(self, output: Tensor, batch: Batch) -> Tensor | None:
        truth = self.target_probs(output, self.check_targets(output, batch))
        return truth.reshape(len(truth), -1) if truth.shape[1:-1].numel() == 1 else None

    def predictive_kind(self, sampled: bool) -> type[Predictive]:
        return ClassPredictive

    def departs(self, trained: Tensor, sampled: Tensor) -> Tensor:
        """Mark where the draws' mean overturns a label of which the trained network was sure."""
        probs = self.log_probs(sampled.flatten(0, 1)).exp().unflatten(0, sampled.shape[:2]).mean(0)
        sure, label = self.log_probs(trained).exp().max(-1)
        overturned: Tensor = (sure > 0.9) & (probs.argmax(-1) != label)
        return overturned

    def best_constant(self, output: Tensor, target: Tensor) -> Tensor:
        truth = self.target_probs(output, target)  # (example, *position, class)
        counts = truth.flatten(0, -2).sum(0) if self.shift_invariant else truth.sum(0)
        return self.logits((counts + 1).log().log_softmax(-1).expand_as(truth))

    def admits(self, other: Likelihood) -> bool:
        # A single logit turns one kind into the other.
        return isinstance(other, Classification) and other.of_single_inputs is None

    def scale_outputs(self, output: Tensor, factor: float) -> Tensor:
        return output * factor

    def log_prob(self, output: Tensor, target: Tensor) -> Tensor:
        return expected_log(self.target_probs(output, target), self.log_probs(output))
