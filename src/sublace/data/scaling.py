"""Standardises the columns of an array or a tensor.

scikit-learn's `StandardScaler` takes a column for constant once its offset dwarfs its spread,
overflows on values past 1e154, and cannot be differentiated through.
"""

from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float64]
Array = TypeVar("Array", Floats, Tensor)


@dataclass(frozen=True, eq=False)
class Scaling(Generic[Array]):
    """The centre and the scale of each column."""

    centre: Array
    scale: Array

    @classmethod
    def of(cls, values: Array, pooled: bool = False) -> Self:
        """Measure the mean and the standard deviation along the first axis.

        A constant column keeps its unit. `pooled` columns share their mean variance.
        """
        columns = values if isinstance(values, Tensor) else torch.from_numpy(values.copy())
        # Dividing by a power of two is exact, and keeps every sum and square from overflowing.
        largest = columns.detach().abs().amax(0)
        unit = torch.exp2((largest.max() if pooled else largest).frexp().exponent.double() - 1)
        bounded = columns / unit
        variance = (bounded - bounded[0]).var(0, correction=0)  # exactly zero for a constant
        centre = (unit * bounded.mean(0)).where(variance > 0, columns[0])
        variance = variance.mean().expand_as(variance) if pooled else variance
        scale = variance.where(variance > 0, 1).sqrt() * unit.where(variance > 0, 1)
        if isinstance(values, Tensor):
            return cls(centre, scale)
        return cls(centre.numpy(), scale.numpy())

    def standardised(self, values: Array) -> Array:
        """Return the values less the centre, in units of the scale."""
        return (values - self.centre) / self.scale

    def restored(self, values: Array) -> Array:
        """Return standardised values in their original units."""
        return self.centre + self.scale * values
