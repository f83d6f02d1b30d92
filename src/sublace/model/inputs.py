"""Refuses inputs that the model cannot take, and says what it expected and what came."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.transfers import one_read, when_read
from sublace.data.batch import Batch, leaves


def describe_inputs(batch: Batch) -> list[Any]:
    """Return, in JSON's types, each input's kind and the shape of one example of it."""
    return [
        ["real" if leaf.is_floating_point() else "integer", list(leaf.shape[1:])]
        if isinstance(leaf, Tensor) and not leaf.is_nested
        else [type(leaf).__name__, None]
        for leaf in leaves(batch.inputs)
    ]


@contextmanager
def explain_inputs(batch: Batch, expected: list[Any] | None) -> Iterator[None]:
    """Turn a failure on inputs to predict into an error that sets them beside the `expected`.

    A failure on inputs like those of the fit is not theirs, and passes as it is.
    """
    try:
        yield
    except (
        RuntimeError,
        TypeError,
        IndexError,
        ValueError,
        AttributeError,
        AssertionError,
    ) as error:
        own = isinstance(error, SublaceError | torch.OutOfMemoryError)
        if own or batch.targets is not None or describe_inputs(batch) == expected:
            raise
        raise _mismatch(batch, expected, f"The model says: {error}") from error


def check_batch_axis(batch: Batch, expected: list[Any] | None) -> None:
    """Refuse a tensor in the shape of one example, on which the model gave no row for each."""
    if isinstance(batch.inputs, Tensor) and expected and list(batch.inputs.shape) == expected[0][1]:
        raise _mismatch(batch, expected, "For one example, pass inputs[None].")


def _mismatch(batch: Batch, expected: list[Any] | None, remark: str) -> SublaceError:
    """Return the error that a batch's inputs are not what the model takes."""
    came = " and ".join(map(_describe_input, leaves(batch.inputs)))
    if isinstance(batch.inputs, list | int | float):
        came, remark = "from a list", f"A list holds batches, so make it a tensor. {remark}"
    wanted = " and ".join(_describe_form(*form) for form in expected or ())
    fitted = f", and the fit had {wanted}" if wanted else ""
    return batch.error(f"the inputs are {came}{fitted}. {remark}")


def _describe_input(leaf: Any) -> str:
    """Say what one input is."""
    if isinstance(leaf, Tensor):
        return f"a tensor of {leaf.dtype} with shape {tuple(leaf.shape)}"
    return f"a {type(leaf).__name__}"


def _describe_form(kind: str, shape: list[int] | None) -> str:
    """Put one entry of `describe_inputs` into words."""
    if shape is None:
        return f"a {kind}"
    return f"a tensor of {kind} numbers with shape ({', '.join(['example', *map(str, shape)])})"


def check_finite_inputs(batch: Batch) -> None:
    """Refuse inputs that hold NaN or infinity. Those after the first may hold minus infinity."""

    def judge(number: int, leaf: Tensor, total: Tensor) -> None:
        if not math.isfinite(total):
            masked = leaf.isneginf() & (number > 0)  # as an additive attention mask is
            batch.refuse(
                ~(leaf.isfinite() | masked),
                "the inputs hold NaN or infinity. Remove or impute those values.",
            )

    with one_read():
        for number, leaf in enumerate(leaves(batch.inputs)):
            if isinstance(leaf, Tensor) and leaf.is_floating_point() and not leaf.is_sparse:
                when_read(leaf.detach().sum(), partial(judge, number, leaf))
