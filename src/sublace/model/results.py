"""Reads what a model returned as the outputs that a likelihood takes.

A classifier may end in a softmax or a sigmoid, and a regression may return a mean and a variance.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sublace.base.errors import SublaceError
from sublace.data.batch import tensor_leaves

_SQUASHES = {"softmax": "softmax", "sigmoid": "sigmoid", "sigmoid_": "sigmoid in place"}
_SQUASHES |= {"special_softmax": "softmax", "special_expit": "sigmoid", "log_sigmoid": "sigmoid"}


@dataclass
class ResultReader:
    """Turns a model's result into one tensor. Its first result settles how."""

    forms: tuple[str, ...] = ()
    """What the likelihood takes besides its own outputs: "softmax", "sigmoid" or "variance".

    With "probabilities" or "log_probabilities", the user has said that the model returns those.
    """
    probabilities: bool | None = None
    """Whether the model returns probabilities, once that is known."""
    sums_to_one: bool = False

    def __call__(self, run: Callable[[], Any]) -> Tensor:
        """Return the output of `run`, which calls the model."""
        if "log_probabilities" in self.forms:
            return self._from_logs(self._pick(run()))
        if self.probabilities is False or "sigmoid" not in self.forms:
            return self._pick(run())
        with (last := _LastSquash()):
            output = self._pick(run())
        last_step = last.result is not None and _same_entries(output, last.result)
        if self.probabilities is None:
            self.sums_to_one = _sums_to_one(output)
            bounded = output.numel() > 0 and bool(output.min() >= 0 and output.max() <= 1)
            # A few logits may sum to one by chance, but only roughly.
            exactly = _sums_to_one(output, 8 * torch.finfo(output.dtype).eps + 1e-6)
            if said := "probabilities" in self.forms:
                _require(bounded and (self.sums_to_one or not self._has_classes(output)), "")
            squashed = bounded and output in last.squashed
            self.probabilities = said or last_step or exactly or squashed
        if not self.probabilities:
            return output
        if last_step and last.kind in self.forms:
            return last.logits.to(output.dtype).reshape(output.shape)
        # An average of softmaxes, say, or one column of one.
        limits = torch.finfo(output.dtype)
        if "softmax" in self.forms and self.sums_to_one:
            return output.clamp(min=limits.tiny).log()
        return output.clamp(limits.tiny, 1 - limits.eps / 2).logit()

    def _from_logs(self, output: Tensor) -> Tensor:
        """Return the logits of log-probabilities. Those of a softmax are logits already."""
        if self.probabilities is None:
            classes = self._has_classes(output)
            _require(_sums_to_one(output.exp()) if classes else bool(output.max() <= 0), "log_")
            self.probabilities = True
        if self._has_classes(output):
            return output
        return output - (-output.expm1()).clamp(min=torch.finfo(output.dtype).tiny).log()

    def _has_classes(self, output: Tensor) -> bool:
        """Say whether the output is that of a softmax, and not of independent sigmoids."""
        return "softmax" in self.forms and any(size > 1 for size in output.shape[1:])

    def _pick(self, result: Any) -> Tensor:
        """Return the tensor that a result is or holds, or refuse it."""
        output = getattr(result, "logits", result)
        pair = isinstance(output, tuple | list) and len(output) == 2
        pair = pair and all(isinstance(t, Tensor) and t.shape == output[0].shape for t in output)
        if pair and "variance" in self.forms:
            return _join_moments(*output)
        if not isinstance(output, Tensor) or not output.is_floating_point():
            found = output.dtype if isinstance(output, Tensor) else type(output).__name__
            hint = ' For (mean, variance), use the likelihood "heteroscedastic".' if pair else ""
            raise SublaceError(
                f"The model returned a {found}, not a floating-point tensor or an object with "
                f".logits. Pass forward=lambda model, inputs: ... to pick the output.{hint}"
            )
        return output


class _LastSquash(TorchFunctionMode):
    """Notes the last softmax or sigmoid that ran, with what went in and what came out.

    `squashed` holds the results of all of them, and whatever was computed from those alone.
    """

    kind = ""
    logits: Tensor
    result: Tensor | None = None

    def __init__(self) -> None:
        super().__init__()
        self.squashed: Any = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if args and (kind := _SQUASHES.get(getattr(func, "__name__", ""))):
            self.kind, self.logits, self.result = kind, args[0], result
            self.squashed[result] = True
        elif self.squashed:
            real = [t for t in tensor_leaves(args) if t.is_floating_point() and t.dim()]
            if real and all(tensor in self.squashed for tensor in real):
                self.squashed.update((tensor, True) for tensor in tensor_leaves(result))
        return result


def _require(holds: bool, prefix: str) -> None:
    """Refuse a model that was said to return probabilities, or their logs, and does not."""
    if not holds:
        raise SublaceError(
            f'The likelihood has outputs="{prefix}probabilities", but the model returns other '
            'numbers. Pass outputs="logits" if they are those.'
        )


def _join_moments(mean: Tensor, variance: Tensor) -> Tensor:
    """Return the means and then the log-variances, on one last axis."""
    if mean.dim() < 2:
        mean, variance = mean[..., None], variance[..., None]
    if not torch.compiler.is_compiling() and (variance < 0).any():
        raise SublaceError(
            "The model returned a pair whose second part is negative, and so is no variance. For a "
            "log-variance, pass forward=lambda model, inputs: torch.cat(model(inputs), -1)."
        )
    return torch.cat([mean, variance.clamp(min=torch.finfo(variance.dtype).tiny).log()], -1)


def _same_entries(output: Tensor, result: Tensor) -> bool:
    """Say whether the output is `result`, in the same shape or in another."""
    if output is result:
        return True
    alike = output.numel() == result.numel() and output.is_contiguous() and result.is_contiguous()
    return alike and output._base is result


def _sums_to_one(output: Tensor, tolerance: float = 0.01) -> bool:
    """Say whether the output is not negative, and sums to one along an axis of several classes."""
    axes = (axis for axis in range(1, output.dim()) if output.shape[axis] > 1)
    gaps = ((output.detach().float().sum(axis) - 1).abs().max() for axis in axes)
    return bool(output.numel() and output.min() >= 0) and any(gap < tolerance for gap in gaps)
