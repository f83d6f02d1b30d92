"""Checks and reshapes targets and outputs, for any likelihood."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.transfers import send
from sublace.data.batch import Batch


def sum_per_example(values: Tensor) -> Tensor:
    """Sum (example, ...) values over every axis but the first."""
    return values.reshape(len(values), -1).sum(1)


def finite_targets(output: Tensor, batch: Batch) -> Tensor:
    """Return a copy of the batch's targets on the output's device, refusing NaN and infinity.

    Floating-point targets also take the output's dtype.
    """
    assert batch.targets is not None
    target = batch.targets
    if target.is_floating_point() or target.is_complex():
        batch.refuse(~target.isfinite(), "the targets hold NaN or infinity. Remove those examples.")
    dtype = output.dtype if target.is_floating_point() else None
    return send(target, output.device, dtype, copy=True)


def reshape_targets(target: Tensor, shape: tuple[int, ...], batch: Batch) -> Tensor:
    """Give the targets this `shape` by adding or dropping axes of length one, or raise an error.

    They are never broadcast. `batch` lets the error say where in the data they came from.
    """
    if len(target) != shape[0] or squeeze_shape(target.shape) != squeeze_shape(shape):
        raise batch.error(
            f"each target has shape {tuple(target.shape[1:])}, but the model's output calls for "
            f"{tuple(shape[1:])}. Reshape the targets, or pick the outputs with forward=."
        )
    return target.reshape(shape)


def repeat_rows(values: Tensor, count: int) -> Tensor:
    """Repeat (example, ...) values one after another until they have `count` rows."""
    if values.shape[0] == count:
        return values
    return values.expand(count // len(values), *values.shape).flatten(0, 1)


def for_each_output(values: Tensor, output: Tensor) -> Tensor:
    """Expand values for each example, or for each of its targets, to the shape of `output`.

    The output may hold several copies of the examples, one after another.
    """
    if values[0].numel() == 1:
        values = values.reshape(-1, *[1] * (output.dim() - 1))
    elif squeeze_shape(values.shape) == squeeze_shape(output.shape):
        values = values.reshape(-1, *output.shape[1:])
    else:
        raise SublaceError(
            f"An example's noise or exposure has shape {tuple(values.shape[1:])}, but its output "
            f"has {tuple(output.shape[1:])}. Give one number for each example, or for each target."
        )
    return repeat_rows(send(values, output.device, output.dtype), len(output)).expand_as(output)


def diagonal_root(scales: Tensor, passes: int) -> Iterator[Tensor]:
    """Yield the columns of diag(scales), for each example of the (example, *output) `scales`.

    Each block has the shape (pass, example, *output), and holds at most `passes` columns.
    """
    count = scales[0].numel()
    outputs = torch.arange(count, device=scales.device)
    for block in outputs.split(passes):
        yield (block[:, None] == outputs).view(-1, 1, *scales.shape[1:]) * scales


def squeeze_shape(shape: Sequence[int]) -> list[int]:
    """Return an (example, ...) shape without its first axis or any axis of length one."""
    return [size for size in shape[1:] if size != 1]


def output_axis(dim: int, output: Tensor) -> int:
    """Check that a user's `dim` names an axis of the output, and count it from the front."""
    if not 0 < abs(dim) < output.dim():
        raise SublaceError(
            f"dim={dim} does not fit an output of shape {tuple(output.shape)}. It must name one "
            "of the axes after the first, which counts the examples."
        )
    return dim % output.dim()


def expected_log(weights: Tensor, log_probs: Tensor) -> Tensor:
    """Return each example's sum of `weights * log_probs`, in which 0 * -inf is 0."""
    return sum_per_example(weights * log_probs.masked_fill(weights == 0, 0))


def target_shape(batch: Batch) -> tuple[int, ...]:
    """Return the shape of one example's target."""
    assert batch.targets is not None
    return tuple(batch.targets.shape[1:])
