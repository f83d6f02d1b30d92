"""Conversions between a Gaussian process's standardised columns and the user's data."""

from typing import Any

import torch
from torch import Tensor, nn

from sublace.base.errors import SublaceError
from sublace.data.batch import leaves
from sublace.data.scaling import Scaling


class RawInputs(nn.Module):
    """A stand-in for `features`, so that data are read and checked as they are for any model."""

    def __init__(self) -> None:
        super().__init__()
        self.one = nn.Parameter(torch.ones((), dtype=torch.float64))  # a model needs a parameter

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        """Return all the inputs side by side as (example, column), with named ones sorted."""
        parts = list(leaves((*inputs, *(named[name] for name in sorted(named)))))
        if not all(isinstance(part, Tensor) and part.dim() for part in parts):
            raise SublaceError(
                "Without features=, the inputs must be numeric tensors or arrays with a row for "
                "each example. Convert them, or pass a network that reads them."
            )
        return self.one * torch.cat([as_columns(part.to(self.one)) for part in parts], dim=1)


def as_columns(values: Tensor) -> Tensor:
    """Flatten (example, ...) values to (example, column), in float64."""
    return values.reshape(len(values), -1).double()


def standardise_inputs(values: Tensor, scaling: Scaling[Tensor]) -> Tensor:
    """Return the standardised (example, column) points that the kernel sees."""
    columns = as_columns(values)
    if columns.shape[1] != len(scaling.centre):
        raise SublaceError(
            f"The Gaussian process takes {len(scaling.centre)} columns, and these inputs give "
            f"{columns.shape[1]}. Pass them in the shape of the training inputs."
        )
    return scaling.standardised(columns.to(scaling.centre))


def restore_moments(
    scaling: Scaling[Tensor], mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance of standardised outputs in the targets' units."""
    return scaling.restored(mean), scaling.scale.square() * variance
