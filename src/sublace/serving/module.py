"""The module that `Posterior.to_module` returns.

It runs the same calibration as `predict`, on a variance that takes no backward pass. Nothing here
may read a tensor's values or call `len` on a batch, since an export would fix both.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any, Self

import torch
from torch import Tensor, nn

from sublace.base.errors import SublaceError
from sublace.calibration.distances import Distances
from sublace.calibration.step import Step, apply_steps
from sublace.data.batch import clone_leaves, tensor_leaves
from sublace.likelihoods import Likelihood
from sublace.model.network import Forward
from sublace.model.outputs import Outputs
from sublace.model.recorder import LayerRecorder
from sublace.model.results import ResultReader
from sublace.prediction.options import Options
from sublace.prediction.prediction import Prediction, apply_link
from sublace.serving.onnx import write_onnx


@dataclass(frozen=True, eq=False)
class Pass:
    """What one forward pass has shown."""

    output: Tensor
    mask: Tensor | None
    """The (example, position) marks of the positions that are not padding, if any."""
    features: Tensor | None
    """The (example, feature) distances from the training data, if they are measured."""
    embedding: Tensor | None
    """The (example, feature) summary of the last layer at which they are measured."""
    head_input: Tensor | None
    """What the last layer was given, if its weights are the random ones."""


@dataclass(frozen=True, eq=False)
class Reading:
    """How to call a model, and what to note during the call."""

    caller: Forward
    results: ResultReader
    likelihood: Likelihood
    axes: int
    """How many axes the output has."""
    mask: str | int | None
    """The padding mask's key among the inputs, or else its place among their tensors."""
    distances: Distances | None
    head: str | None = None
    """The name of the last layer's weight, if its input is needed."""

    def __call__(self, model: nn.Module, inputs: Any) -> Pass:
        tensors, names = tensor_leaves(inputs), self.distances.layers if self.distances else []
        if not tensors or tensors[0].shape[0] == 0:
            raise SublaceError("The module needs a batch of tensors with at least one example.")
        mask = None
        if isinstance(self.mask, int):
            mask = tensors[self.mask]
        elif isinstance(inputs, Mapping):
            mask = inputs.get(self.mask or "attention_mask")
        recorder = LayerRecorder.of(model, names, tensors[0].shape[0], mask, self.head)
        with recorder:
            output = self.results(partial(self.caller, model, inputs))
        output = output.to(torch.promote_types(output.dtype, torch.float32))
        output = output[None] if output.dim() < self.axes else output  # after a squeeze()
        summaries = recorder.summarise(output, names)
        if self.distances is None:
            return Pass(output, mask, None, None, recorder.head_input)
        features = self.distances.measure(output, summaries, self.likelihood)
        return Pass(output, mask, features, summaries.get(names[-1]), recorder.head_input)


@dataclass(frozen=True)
class Thresholds:
    """The guarantees' thresholds at one level and one risk, each None if it is not served."""

    nonconformity: Tensor | None = None
    confidence: float | None = None


class ServedModel(nn.Module):
    """A copy of a model, which returns its calibrated prediction as a dictionary of tensors.

    It keeps no state between calls, so any number of threads may share it.

    Attributes:
        fidelity: How far its results were from `predict`'s, on example inputs that it was not
            fitted to. See `Posterior.to_module`.
    """

    def __init__(
        self,
        model: nn.Module,
        reading: Reading,
        spread: Callable[[Pass], Outputs],
        steps: Sequence[Step],
        options: Options,
        thresholds: Thresholds,
    ) -> None:
        super().__init__()
        self.model, self._reading, self._spread = model, reading, spread
        self._steps, self._options, self._thresholds = steps, options, thresholds
        self.fidelity: dict[str, float] = {}
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, since the calibration holds for no other."""
        for module in self.modules():  # not eval(), which some models override to merge weights
            module.training = False
        return self

    def forward(self, inputs: Any) -> dict[str, Tensor]:
        """Predict a batch: a tensor, a tuple of positional arguments or a mapping of keywords."""
        device = next(self.model.parameters()).device.type
        if torch.is_autocast_enabled(device):  # whose rounding would pass for novelty
            with torch.autocast(device, enabled=False):
                return self.forward(inputs)
        seen = self._reading(self.model, clone_leaves(inputs))
        prediction = apply_link("glm", self._spread(seen), self._reading.likelihood, self._options)
        prediction = replace(prediction, _features=seen.features, _masks=(seen.mask,))
        prediction = apply_steps(self._steps, prediction)
        fields = ["probs" if self._classifies else "mean", "total", "epistemic", "novelty"]
        found = {name: getattr(prediction, name) for name in fields}
        return found | self._apply_thresholds(prediction)

    def to_onnx(self, path: str | PathLike[str], example_inputs: Any) -> None:
        """Write an ONNX file with named outputs, which takes batches of any size.

        It needs the `onnx` extra.

        Args:
            path: Where to write. Weights of over 2 GB go in a second file beside it.
            example_inputs: One batch of tensors, in the form that the module takes. The axes of
                integer inputs, such as the length of a sentence, are left free where they can be.
        """
        write_onnx(self, path, example_inputs)

    def _apply_thresholds(self, prediction: Prediction) -> dict[str, Tensor]:
        """Return the outputs that carry a guarantee."""
        found, thresholds = dict[str, Tensor](), self._thresholds
        if prediction._guarantees is not None:
            found["familiarity"] = prediction.familiarity
        if thresholds.nonconformity is not None:
            threshold = thresholds.nonconformity.to(prediction.output_mean)
            region = prediction._predictive.conformal_region(threshold)
            found |= (
                {"sets": region} if self._classifies else {"lower": region[0], "upper": region[1]}
            )
        if thresholds.confidence is not None:
            found["accept"] = prediction._average_confidence() > thresholds.confidence
        return found

    @property
    def _classifies(self) -> bool:
        """Whether the targets are labels."""
        return self._reading.likelihood.tunable == "logits"

    def extra_repr(self) -> str:
        return ", ".join(f"{name} off by {gap:.2g}" for name, gap in self.fidelity.items())
