"""Targets that come with a weight, an error bar or an exposure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from sublace.base.errors import SublaceError
from sublace.data.batch import Batch, Known, as_tensor


@dataclass(eq=False, init=False)  # Lightning refuses a batch with a frozen one
class Observed:
    """Targets with what else is known of each. It goes wherever targets go.

    It can be indexed like a tensor, so a `TensorDataset` takes it, and a `DataLoader` collates a
    dataset's items. Each optional argument may be one number for all the examples.

    Args:
        values: The targets.
        weight: How many times each example counts. A weight of 2 is a repeated row.
        noise: The known standard deviation of each example, or of each of its targets, for
            `"gaussian"` or `"student_t"`. It takes the place of the likelihood's own noise.
        exposure: The time or the area over which each count was taken, for `"poisson"` or
            `"negative_binomial"`. The output is then the log of the rate for one unit of it.

    Raises:
        SublaceError: If an argument is not an array of numbers.

    Examples:
        >>> import torch, sublace
        >>> x, y, bars = torch.randn(20, 2), torch.randn(20, 1), 1 + torch.rand(20)
        >>> data = x, sublace.Observed(y, noise=bars)
        >>> sublace.laplace(torch.nn.Linear(2, 1), data, "gaussian").predict(x[:3]).mean.shape
        torch.Size([3, 1])
    """

    values: Tensor
    weight: Tensor | None
    noise: Tensor | None
    exposure: Tensor | None

    def __init__(
        self, values: Any, weight: Any = None, noise: Any = None, exposure: Any = None
    ) -> None:
        given = {"values": values, "weight": weight, "noise": noise, "exposure": exposure}
        for name, each in given.items():
            absent = each is None and name != "values"
            setattr(self, name, None if absent else _as_numbers(name, each))

    def __len__(self) -> int:
        return len(self.values)

    def size(self, dim: int) -> int:
        """Return the length of an axis of the values, as `TensorDataset` asks."""
        return self.values.size(dim)

    def __getitem__(self, rows: Any) -> Self:
        fields = vars(self).values()
        return type(self)(*(t[rows] if t is not None and t.dim() else t for t in fields))


def read_known(batch: Batch, **fields: Any) -> Known:
    """Check the weights, error bars and exposures of a batch's examples, and give each a row."""
    checked = {}
    for name, given in fields.items():
        if given is None:
            continue
        values = _as_numbers(name, given).detach().double()
        values = values if values.dim() else values.expand(len(batch))
        if len(values) != len(batch) or (name == "weight" and values.numel() != len(batch)):
            raise batch.error(
                f"there are {len(batch)} examples, but {name} has shape {tuple(values.shape)}. "
                "Give one for each example."
            )
        allowed, sign = (
            (values >= 0, "not negative") if name == "weight" else (values > 0, "positive")
        )
        batch.refuse(~(allowed & values.isfinite()), f"each {name} must be finite and {sign}.")
        checked[name] = values.flatten() if name == "weight" else values
    return Known(**checked)


def split_observed(observed: Observed, batch: Batch) -> Known:
    """Return the checked fields of a batch's `observed` targets, other than their values."""
    return read_known(batch, **{name: getattr(observed, name) for name in Known._fields})


def _as_numbers(name: str, given: Any) -> Tensor:
    """Return an array as a tensor. Python's floats keep all their digits."""
    try:
        found = as_tensor(given)
        return found if isinstance(found, Tensor) else torch.as_tensor(np.array(found))
    except (TypeError, ValueError, RuntimeError) as error:
        raise SublaceError(f"{name} must be an array of numbers ({error}).") from error


def _collate(items: Sequence[Observed], *, collate_fn_map: Any = None) -> Observed:
    """Stack some examples' fields, for torch's `default_collate`."""
    fields = {}
    for name in vars(items[0]):
        column = [getattr(item, name) for item in items]
        if len({each is None for each in column}) > 1:
            raise SublaceError(f"Only some examples have a {name}. Give one to all, or to none.")
        fields[name] = None if column[0] is None else collate(column, collate_fn_map=collate_fn_map)
    return Observed(**fields)


default_collate_fn_map[Observed] = _collate  # the way to extend it that torch documents
