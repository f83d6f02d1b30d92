"""Inputs and targets as standardised columns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sublace.data.batch import leaves
from sublace.errors import SublaceError


class RawInputs(nn.Module):
    """Stands in for `features`, so that data are read and checked as they are for any model."""

    def __init__(self) -> None:
        super().__init__()
        self.one = nn.Parameter(torch.ones((), dtype=torch.float64))  # a model needs a parameter

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        parts = list(leaves((*inputs, *(named[name] for name in sorted(named)))))
        if not all(isinstance(part, Tensor) and part.dim() for part in parts):
            raise SublaceError(
                "Without features=, the inputs must be numeric tensors or arrays with a row for "
                "each example. Convert them, or pass a network that reads them."
            )
        return self.one * torch.cat([as_columns(part.to(self.one)) for part in parts], dim=1)


def as_columns(values: Tensor) -> Tensor:
    """(example, column), in float64."""
    return values.reshape(len(values), -1).double()


@dataclass(frozen=True, eq=False)
class Units:
    centre: Tensor
    """(column,)"""
    scale: Tensor

    @classmethod
    def of(cls, columns: Tensor, pooled: bool = False) -> Units:
        """By the mean and standard deviation. A constant keeps its unit."""
        variances = (columns - columns[0]).var(0, correction=0)  # exactly zero for a constant
        variances = variances.mean().expand_as(variances) if pooled else variances
        return cls(columns.mean(0), variances.where(variances > 0, 1).sqrt())

    def standardised(self, values: Tensor) -> Tensor:
        columns = as_columns(values)
        if columns.shape[1] != len(self.centre):
            raise SublaceError(
                f"The Gaussian process takes {len(self.centre)} columns, and these inputs give "
                f"{columns.shape[1]}. Pass them in the shape of the training inputs."
            )
        return (columns.to(self.centre) - self.centre) / self.scale

    def restored(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        return self.centre + self.scale * mean, self.scale.square() * variance
