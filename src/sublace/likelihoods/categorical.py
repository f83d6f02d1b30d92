"""One of several classes, from a softmax over logits."""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions

from sublace.base.errors import SublaceError
from sublace.base.transfers import send
from sublace.data.batch import Batch
from sublace.likelihoods import shapes
from sublace.likelihoods.base import Likelihood
from sublace.likelihoods.bernoulli import Bernoulli
from sublace.likelihoods.classification import Classification

# Loose enough for probabilities that were rounded to half precision.
_SUM_TOLERANCE = 0.01
_MOST_CLASSES = 100_000


@dataclass(frozen=True, repr=False)
class Categorical(Classification, name="categorical"):
    """The likelihood of one class out of several: `p(class) = softmax(output)` along one axis.

    Targets are class indices, or one-hot or soft labels. A single logit is taken as a `Bernoulli`.
    Its name in a call is `"categorical"`.

    Args:
        dim: The axis of the classes. Left out, it follows from the shape of the targets.
        ignore_index: A label that marks a position, such as padding, as unobserved.
        weight: The weight of each class in the loss that the model was trained on.
        label_smoothing: The share of each label that this loss spread over all the classes.
        outputs: What the model returns: `"logits"`, `"probabilities"` or `"log_probabilities"`.
            `"auto"` looks at its last operation.

    Raises:
        SublaceError: If a weight is negative, or another argument is out of its range.

    Examples:
        >>> import torch, sublace
        >>> x, labels = torch.randn(20, 2), torch.randint(3, (20,))
        >>> posterior = sublace.laplace(torch.nn.Linear(2, 3), (x, labels), sublace.Categorical())
        >>> posterior.likelihood
        Categorical(dim=1, ignore_index=-100)
    """

    squashes = "softmax", "sigmoid"
    shift_invariant = True

    dim: int | None = None
    ignore_index: int = -100
    _: KW_ONLY
    weight: Any = None
    label_smoothing: float = 0.0
    outputs: str = "auto"

    def __post_init__(self) -> None:
        self._check_options("weight")
        if not 0 <= self.label_smoothing < 1:
            raise SublaceError(f"label_smoothing must be in [0, 1), not {self.label_smoothing!r}.")

    def classes_last(self, values: Tensor) -> Tensor:
        return values.movedim(shapes.output_axis(self.dim or -1, values), -1)

    def distribution(self, output: Tensor) -> distributions.Distribution:
        return distributions.Categorical(logits=self.classes_last(output))

    def log_probs(self, output: Tensor) -> Tensor:
        return self.classes_last(output).log_softmax(-1)

    def target_probs(self, output: Tensor, target: Tensor) -> Tensor:
        if target.is_floating_point():
            return target
        classes = torch.arange(self.classes_last(output).shape[-1], device=output.device)
        observed = (target != self.ignore_index)[..., None]
        return ((target[..., None] == classes) & observed).to(output.dtype)

    def like_output(self, probs: Tensor) -> Tensor:
        return probs.movedim(-1, -1 if self.dim is None else self.dim)

    def infer_settings(self, output: Tensor, batch: Batch) -> Likelihood:
        if self.dim is not None:
            axis = shapes.output_axis(self.dim, output)
        elif output.dim() <= 2:
            axis = output.dim() - 1
        else:
            axis = _find_class_axis(output, batch)
        if axis and output.shape[axis] > 1:
            return self.with_settings(dim=axis)
        if self.weight is not None or self.label_smoothing:
            raise SublaceError(
                "The model gives one logit, and class weights or label smoothing need one for each "
                "class. Use sublace.Bernoulli(pos_weight=...), with soft labels for smoothing."
            )
        return Bernoulli(outputs=self.outputs).tempered(self.temperature)

    def weigh_labels(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.weight is None and not self.label_smoothing:
            return target, None
        mass = self.target_probs(output, target)  # (example, *position, class)
        mass = mass.lerp(mass.mean(-1, keepdim=True), self.label_smoothing)
        if self.weight is None:
            return mass, None
        weight = send(torch.tensor(self.weight, dtype=mass.dtype), mass.device)
        if weight.shape != mass.shape[-1:]:
            raise SublaceError(
                f"There are {weight.numel()} class weights and {mass.shape[-1]} classes. Give one "
                "for each."
            )
        total = (mass * weight).sum(-1, keepdim=True)
        return (mass * weight / total).where(total > 0, mass), self.like_output(
            total.expand_as(mass)
        )

    def check_targets(self, output: Tensor, batch: Batch) -> Tensor:
        target = shapes.finite_targets(output, batch)
        *positions, classes = self.classes_last(output).shape
        if target.shape == output.shape:
            target = self.classes_last(target).to(output.dtype)
            batch.refuse(
                (target < 0).any(-1) | ((target.sum(-1) - 1).abs() > _SUM_TOLERANCE),
                "targets shaped like the logits must be one-hot or probabilities. For several "
                'labels an example, use the "bernoulli" likelihood.',
            )
            return target
        target = shapes.reshape_targets(target, tuple(positions), batch)
        if target.dtype != torch.long:
            fractional = target != target.long()
            batch.refuse(fractional, 'a label is not an integer. For regression, use "gaussian".')
        target = target.long()
        outside = ((target < 0) | (target >= classes)) & (target != self.ignore_index)
        batch.refuse(
            outside,
            lambda: (
                f"the label {int(target[outside][0])} is out of range for {classes} classes. "
                f"Labels run from 0 to {classes - 1}, or are ignore_index={self.ignore_index}."
            ),
        )
        return target

    def count_observations(self, target: Tensor) -> int:
        return int(self._observed_mask(target).sum())

    def ignored_mask(self, target: Tensor) -> Tensor | None:
        return ~self._observed_mask(target).reshape(len(target), -1)

    def output_groups(self, output: Tensor) -> Tensor:
        outputs = torch.arange(output[0].numel()).view(1, *output.shape[1:])
        return self.classes_last(outputs).flatten(0, -2)

    def identify(self, output: Tensor) -> Tensor:
        return self.log_probs(output).clamp(min=-1e30)

    def could_become(self, fitted: Likelihood) -> bool:
        return isinstance(fitted, type(self) | Bernoulli) and self.admits(fitted)

    def latent_shape(self, batch: Batch) -> tuple[int, ...]:
        """Return a logit for each class up to the largest label, or the shape of soft labels."""
        if math.prod(shape := shapes.target_shape(batch)) > 1:
            return shape
        labels = shapes.finite_targets(torch.ones(0).double(), batch).double()
        labels = labels.masked_fill(labels == self.ignore_index, 0)
        batch.refuse(labels >= _MOST_CLASSES, "a label is huge. Number the classes from 0.")
        return (max(2, int(labels.max()) + 1),)

    def hessian_rank(self, output: Tensor) -> int:
        classes = self.classes_last(output).shape[-1]
        return output[0].numel() // classes * (classes - 1)

    def hessian_root(self, output: Tensor, target: Tensor, passes: int) -> Iterator[Tensor]:
        """Yield the columns of the Cholesky factor of diag(p) - p p^T, for probabilities p.

        With q_j the probability of the classes after j, column j is sqrt(p_j q_j / (p_j + q_j))
        times 1 at j and -p_i / q_j at each i after j (Tanabe and Sagae 1992). The last column is
        zero, and is left out.
        """
        logits = self.classes_last(output)
        examples, classes = len(output), logits.shape[-1]
        observed = self._observed_mask(target).view(examples, -1)  # (example, position)
        probs = logits.double().softmax(-1).view(examples, -1, classes) * observed[..., None]
        after = probs.flip(-1).cumsum(-1).flip(-1)[..., 1:].clamp(min=1e-300)
        lengths = (probs[..., :-1] * (after / (probs[..., :-1] + after))).sqrt()
        every = torch.arange(classes, device=output.device)
        # Leaving out the positions without a label takes a read, which one position does not repay.
        positions = every[:1] if observed.shape[1] == 1 else observed.any(0).nonzero()[:, 0]
        columns = torch.cartesian_prod(positions, every[:-1])
        for position, column in (block.T for block in columns.split(passes) if len(block)):
            j = column[:, None]
            later = probs[:, position] * (every > j) / after[:, position, column, None]
            # (example, pass, class)
            values = ((every == j).double() - later) * lengths[:, position, column, None]
            root = output.new_zeros(examples, len(column), *probs.shape[1:])
            root[:, torch.arange(len(column), device=output.device), position] = values.to(root)
            root = root.transpose(0, 1).reshape(-1, *logits.shape[1:])
            yield self.like_output(root).unflatten(0, (-1, examples))

    def simulate(
        self, output: Tensor, target: Tensor, count: int, random: np.random.Generator
    ) -> Tensor:
        observed = self._observed_mask(target)
        cumulative = self.classes_last(output)[observed].softmax(-1).cumsum(-1)[:, :-1]
        uniform = torch.from_numpy(random.random((len(cumulative), count))).to(output)
        labels = torch.full((count, *observed.shape), self.ignore_index, device=output.device)
        labels[:, observed] = torch.searchsorted(cumulative.contiguous(), uniform).T
        return labels

    def _observed_mask(self, target: Tensor) -> Tensor:
        """Return a boolean (example, *position) mask of the labels that are not ignored."""
        return target.sum(-1) > 0 if target.is_floating_point() else target != self.ignore_index


def _find_class_axis(output: Tensor, batch: Batch) -> int:
    """Find the one axis of the logits that the batch's targets leave for the classes."""
    if batch.targets is None:
        raise SublaceError(
            f"Without targets it is unclear which axis of logits of shape {tuple(output.shape)} "
            "holds the classes. Name it with sublace.Categorical(dim=...)."
        )
    target, shape = shapes.finite_targets(output, batch), list(output.shape)
    axes = range(1, output.dim())
    if list(target.shape) == shape:
        wide = [axis for axis in axes if shape[axis] > 1]
        found = [axis for axis in wide if ((target.sum(axis) - 1).abs() < _SUM_TOLERANCE).all()]
        found = found or [axis for axis in axes if shape[axis] == 1][:1]
    else:
        positions = shapes.squeeze_shape(target.shape)
        found = [a for a in axes if shapes.squeeze_shape(shape[:a] + shape[a + 1 :]) == positions]
        if target.dim() == output.dim():  # the class axis is there, with length one
            found = [axis for axis in found if target.shape[axis] == 1] or found
        found = [axis for axis in found if shape[axis] > 1] or found[:1]
    if len(found) != 1:
        problem = f"the classes could be on any of the axes {found}" if found else "no axis fits"
        raise batch.error(
            f"for logits of shape {tuple(shape[1:])} and targets of shape "
            f"{tuple(target.shape[1:])} an example, {problem}. Check the targets, and name the "
            "class axis with sublace.Categorical(dim=...)."
        )
    return found[0]
