"""A column whose cells are the times of events, as a Poisson process."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sublace.base.errors import SublaceError, positive_integer
from sublace.graphical.columns import Column, as_cells, read_arrays
from sublace.graphical.families import Family, Tally


@dataclass(frozen=True)
class PoissonProcess:
    """The kind of a column in which each cell lists the times of that row's events.

    The events are a Poisson process whose rate r is constant within each of some equal bins, and
    whose log-rates are a posterior's outputs given the parents. A cell's log density is
    `sum log r(t) - integral r(t) dt`, with the sum over its events. The column's children see the
    number of events in each bin.

    Args:
        start: The time at which every row's observation starts.
        end: The time at which it ends.
        bins: The number of bins. With one, the rate does not change with time.

    Raises:
        SublaceError: If `start` and `end` are not finite numbers in that order, or `bins` is not a
            positive integer.

    Examples:
        >>> import pandas as pd
        >>> from sublace.graphical import BayesianNetwork, PoissonProcess
        >>> frame = pd.DataFrame({"calls": [[9.5, 14.0], [], [11.2], [10.1, 10.4, 16.0]] * 5})
        >>> network = BayesianNetwork({"calls": []}, kinds={"calls": PoissonProcess(9, 17, bins=2)})
        >>> network.fit(frame).sample(3)["calls"][0].ndim
        1
    """

    start: float
    end: float
    bins: int = 8

    def __post_init__(self) -> None:
        positive_integer("bins", self.bins)
        numbers = isinstance(self.start, Real) and isinstance(self.end, Real)
        if not numbers or not -math.inf < self.start < self.end < math.inf:
            raise SublaceError(
                f"A PoissonProcess cannot run from {self.start!r} to {self.end!r}. Give two finite "
                "numbers, with the earlier first."
            )


@dataclass(frozen=True)
class Events(Column):
    """A column of events' times, whose values are the counts in equal bins."""

    kind = "events"

    start: float
    end: float
    bins: int
    usual: float = 1.0
    """The mean count in a bin, which sets the scale of the features."""

    @classmethod
    def of(cls, cells: pd.Series, process: PoissonProcess) -> "Events":
        """Measure a column that has some values."""
        settings = cells.name, float(process.start), float(process.end), int(process.bins)
        return cls(*settings, float(cls(*settings).read(cells).nanmean()) or 1.0)

    @property
    def _width(self) -> float:
        """The length of a bin."""
        return (self.end - self.start) / self.bins

    def read(self, cells: pd.Series) -> Tensor:
        counts = np.full((len(cells), self.bins), math.nan)
        for row, times in enumerate(read_arrays(cells, self.name)):
            if times is None:
                continue
            if times.ndim > 1 or not ((self.start <= times) & (times <= self.end)).all():
                raise SublaceError(
                    f"Each cell of {self.name!r} must list times from {self.start:g} to "
                    f"{self.end:g}, and one is {times.tolist()!r:.60}. Correct it, or widen the "
                    "PoissonProcess."
                )
            places = ((times - self.start) / self._width).astype(int).clip(max=self.bins - 1)
            counts[row] = np.bincount(places, minlength=self.bins)
        return torch.from_numpy(counts)

    def write(self, values: Tensor, random: np.random.Generator) -> pd.Series:
        places = (np.repeat(np.arange(self.bins), row) for row in values.long().numpy())
        times = (self.start + self._width * (each + random.random(len(each))) for each in places)
        return as_cells([np.sort(each) for each in times])

    def repeat(self, cell: Any, count: int) -> pd.Series:
        return as_cells(read_arrays(as_cells([cell] * count), self.name))

    def features(self, values: Tensor) -> Tensor:
        return (values - self.usual) / math.sqrt(self.usual)

    def families(self, values: Tensor) -> list[Family]:
        return [Tally("poisson")]

    def log_factor(self, read: Tensor, values: Tensor) -> Tensor:
        # Given its count, a bin's events are uniform, and could have come in any order.
        return ((values + 1).lgamma() - values * math.log(self._width)).sum(2)
