"""Independent yes-or-no answers, each from a logit of its own."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions
from torch.nn.functional import logsigmoid

from sublace.base.errors import SublaceError
from sublace.base.transfers import send
from sublace.data.batch import Batch
from sublace.likelihoods.classification import Classification
from sublace.likelihoods.shapes import diagonal_root, finite_targets, reshape_targets, target_shape


@dataclass(frozen=True, repr=False)
class Bernoulli(Classification, name="bernoulli"):
    """The likelihood of 0-or-1 targets, each with its own logit: `p(1) = sigmoid(output)`.

    It serves binary and multi-label classification. Its name in a call is `"bernoulli"`.

    Args:
        pos_weight: The weight of a positive answer in the loss that the model was trained on. It
            is one number, or one for each label.
        weight: The weight of both answers of each label in that loss.
        outputs: What the model returns, as for `Categorical`.

    Raises:
        SublaceError: If a weight is negative, or `outputs` is not one of its choices.

    Examples:
        >>> import torch, sublace
        >>> x, labels = torch.randn(20, 2), torch.randint(2, (20, 3))
        >>> posterior = sublace.laplace(torch.nn.Linear(2, 3), (x, labels), sublace.Bernoulli())
        >>> posterior.predict(x[:5]).probs.shape
        torch.Size([5, 3])
    """

    squashes = ("sigmoid",)

    _: KW_ONLY
    pos_weight: Any = None
    weight: Any = None
    outputs: str = "auto"

    def __post_init__(self) -> None:
        self._check_options("pos_weight", "weight")

    def distribution(self, output: Tensor) -> distributions.Distribution:
        return distributions.Bernoulli(logits=output)

    def log_probs(self, output: Tensor) -> Tensor:
        return logsigmoid(torch.stack([-output, output], dim=-1))

    def target_probs(self, output: Tensor, target: Tensor) -> Tensor:
        return torch.stack([1 - target, target], dim=-1)

    def like_output(self, probs: Tensor) -> Tensor:
        return probs[..., 1]

    def logits(self, log_probs: Tensor) -> Tensor:
        return log_probs[..., 1] - log_probs[..., 0]

    def check_targets(self, output: Tensor, batch: Batch) -> Tensor:
        target = finite_targets(output, batch).to(output.dtype)
        target = reshape_targets(target, output.shape, batch)
        batch.refuse(
            (target < 0) | (target > 1),
            "a label is out of range: with one logit for each, labels must be 0 or 1.",
        )
        return target

    def weigh_labels(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.pos_weight is None and self.weight is None:
            return target, None
        positive = target * _for_each_label(self.pos_weight, output)
        total = positive + 1 - target
        weights = total * _for_each_label(self.weight, output)
        return (positive / total).where(total > 0, target), weights

    def count_observations(self, target: Tensor) -> int:
        return target.numel()

    def latent_shape(self, batch: Batch) -> tuple[int, ...]:
        return target_shape(batch)

    def hessian_root(self, output: Tensor, target: Tensor, passes: int) -> Iterator[Tensor]:
        return diagonal_root((self.log_probs(output).sum(-1) / 2).exp(), passes)

    def simulate(
        self, output: Tensor, target: Tensor, count: int, random: np.random.Generator
    ) -> Tensor:
        uniform = torch.from_numpy(random.random((len(target), count, *target.shape[1:])))
        return (uniform.to(output).transpose(0, 1) < output.sigmoid()).to(output.dtype)


def _for_each_label(weights: Any, output: Tensor) -> Tensor:
    """Broadcast a loss's weights, or ones for None, to the shape of one example's output."""
    values = torch.tensor(1.0 if weights is None else weights, dtype=output.dtype)
    try:
        return send(values, output.device).expand(1, *output.shape[1:])
    except RuntimeError as error:
        raise SublaceError(
            f"The loss's weights have shape {tuple(values.shape)}, which does not fit outputs of "
            f"shape {tuple(output.shape[1:])}. For a weight for each example, use sublace.Observed."
        ) from error
