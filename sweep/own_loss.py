"""Finds out which label a model's own loss scores each of its outputs against."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import isclose
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss, pad
from torch.overrides import TorchFunctionMode

from sweep.case import Case
from sweep.models import IGNORED

TOLERANCE = 2e-5


@dataclass(frozen=True)
class OwnLoss:
    """The mean cross-entropy in a model's loss."""

    nll: float
    targets: Tensor
    """The (example, position) or (example,) label of each vector of logits."""
    note: str
    """How the model's `loss` differs from `nll`, if it does."""


def own_loss(case: Case) -> OwnLoss:
    """Return the one alignment of the labels that explains the model's loss.

    A loss that is summed, or has a penalty added, is explained by the cross-entropy inside it.
    """
    with torch.no_grad(), _CrossEntropies(case.batch["labels"].numel()) as inside:
        output = case.model(**case.batch)
    loss, logits = float(output.loss.mean()), output.logits.double()
    aligned = [
        (float(cross_entropy(logits.flatten(0, -2), targets.flatten())), targets)
        for targets in _alignments(case.batch["labels"], logits)
    ]
    for value in loss, *inside.means:
        found = [targets for nll, targets in aligned if isclose(nll, value, rel_tol=TOLERANCE)]
        if len(found) == 1:
            note = f"Its own loss is {loss:.4f}, and the mean cross-entropy in it is {value:.4f}."
            return OwnLoss(value, found[0], "" if value == loss else note)
    raise ValueError(
        f"Its own loss is {loss:.4f}, and the alignments of the labels give "
        f"{[round(nll, 4) for nll, _ in aligned]} for logits of shape {tuple(logits.shape)}."
    )


def _alignments(labels: Tensor, logits: Tensor) -> Iterator[Tensor]:
    """Yield the labels as they are and shifted by one, behind the positions of any prompt."""
    if labels.dim() == 1:
        yield labels
        return
    prompt = logits.shape[1] - labels.shape[1]
    yield pad(labels, (prompt, 0), value=IGNORED)
    yield pad(labels[:, 1:], (prompt, 1), value=IGNORED)
    if prompt:  # whose last position may predict the first label
        yield pad(labels, (prompt - 1, 1), value=IGNORED)


class _CrossEntropies(TorchFunctionMode):
    """Keeps the plain mean of each cross-entropy that is computed under it.

    ProphetNet scores several streams at once, of which the logits are the first. So the mean over
    as many rows as there are `labels` is kept too.
    """

    def __init__(self, labels: int) -> None:
        self._labels = labels
        self.means: list[float] = []

    def __torch_function__(self, func: Callable, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (cross_entropy, nll_loss):
            for rows in slice(None), slice(self._labels):
                mean = func(args[0][rows], args[1][rows], ignore_index=kwargs["ignore_index"])
                self.means.append(float(mean))
        return func(*args, **kwargs or {})
