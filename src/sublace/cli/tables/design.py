"""Reads the columns that say how the rows were measured: weights, error bars, groups and time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sublace.base.errors import SublaceError
from sublace.cli.tables import dates
from sublace.cli.tables.column import Column, Floats, Mask
from sublace.cli.tables.doubts import check_numbers
from sublace.cli.tables.wording import quote, quote_list

# One is held out for the scores, and the estimator holds out another of those that remain.
_FEWEST_GROUPS = 3
_FEWEST_TIMES = 4


@dataclass(frozen=True)
class Design:
    """What is known of each row, under the names of the estimators' arguments."""

    sample_weight: Floats | None = None
    noise: Floats | None = None
    groups: NDArray[np.intp] | None = None
    time: Floats | None = None

    @property
    def arguments(self) -> dict[str, NDArray[Any]]:
        """The fields that were given, by name."""
        return {name: values for name, values in vars(self).items() if values is not None}

    def select_rows(self, chosen: Mask) -> "Design":
        """Return the design of only the chosen rows."""
        return Design(**{name: values[chosen] for name, values in self.arguments.items()})


def read_weights(column: Column) -> Floats:
    """Return the numbers of the --weight column, refusing any that is absent or negative."""
    check_numbers([column], "")
    _refuse(column, ~(column.numbers >= 0), "Each --weight must be a number from zero up.")
    return column.numbers


def read_error_bars(column: Column, required: bool) -> Floats:
    """Return the positive numbers of the --error-bar column, with NaN for any not `required`."""
    check_numbers([column], "")
    faulty = ~(column.numbers > 0) & (required | ~column.absent)
    _refuse(column, faulty, "Each --error-bar must be a standard deviation above zero.")
    return column.numbers


def read_groups(column: Column) -> NDArray[np.intp]:
    """Return the number of each row's group, refusing a row with none, or too few groups."""
    _refuse(column, column.blank, "Each row needs a --group.")
    labels, groups = np.unique(column.words, return_inverse=True)
    if len(labels) < _FEWEST_GROUPS:
        raise SublaceError(
            f"The --group {quote(column.name)} has only {quote_list(labels)}. Holding out whole "
            f"groups needs at least {_FEWEST_GROUPS}. Leave the flag out to use it as an input."
        )
    return groups


def read_time(columns: Sequence[Column]) -> Floats:
    """Return each row's time, from numbers, from dates, or from a date and a time of day."""
    kinds = sorted((column.holds_dates, column.holds_clocks) for column in columns)
    if len(columns) > 1 and kinds != [(False, True), (True, False)]:
        cells = " and ".join(column.locate() for column in columns)
        raise SublaceError(
            f"Cannot make a --time of {cells}. Give one column, or one of dates and one of times "
            "of day, written as in 2024-12-31 and 18:30."
        )
    time = np.zeros(len(columns[0].cells))
    for column in columns:
        _refuse(column, column.absent, "Each row needs a --time.")
        if column.holds_numbers and not column.holds_clocks:
            check_numbers([column], "")
            time += column.numbers
        else:
            time += dates.read_seconds(column)
    if len(np.unique(time)) < _FEWEST_TIMES:
        raise SublaceError(
            f"The --time {quote(columns[0].name)} has too few different values. Holding out the "
            f"latest needs at least {_FEWEST_TIMES}. Leave the flag out to use it as an input."
        )
    return time


def _refuse(column: Column, faulty: Mask, rule: str) -> None:
    """Refuse the first of the column's `faulty` cells, if there is one, and state the `rule`."""
    if faulty.any():
        cell = column.select_rows(faulty).locate()
        raise SublaceError(f"Cannot use {cell}. {rule} Correct the cell, or remove the row.")
