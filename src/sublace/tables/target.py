"""The column to predict: regression or classification, and its classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sublace.errors import SublaceError
from sublace.tables.column import NO_VALUE, Column, Mask
from sublace.tables.table import Table
from sublace.tables.wording import counted, listed, quoted

MAX_CLASSES = 1000
_FEW_VALUES = 10


@dataclass(frozen=True)
class Target:
    name: str
    classes: list[str] | None
    """As the table spells them, or None for regression."""


def is_numeric(column: Column, task: str | None) -> bool:
    """Whether every cell must be a number."""
    if task is not None:
        return task == "regression"
    return column.holds_numbers and not column.holds_codes


def labelled(table: Table, column: Column) -> Mask:
    """The rows that have a target."""
    if column.holds_numbers:
        return ~column.absent
    # NA may be a region. It is no word if the table also uses it for absent numbers.
    markers = tuple(
        marker
        for marker in NO_VALUE
        if not table.options.missing
        and column.among((marker,)).any()
        and any(other.holds_numbers and other.among((marker,)).any() for other in table.columns)
    )
    return ~column.blank & ~column.among(markers)


def encoded(column: Column, task: str | None, notes: list[str]) -> tuple[Target, NDArray[Any]]:
    """With each row's number or the index of its class. Every row must have a target."""
    name = quoted(column.name)
    numeric = not column.strays.any() and not column.absent.any() and not column.holds_codes
    distinct = np.unique(column.numbers) if numeric else column.words.unique()
    if len(distinct) == 1:
        raise SublaceError(f"The target {name} has only one value. Choose another --target.")
    if task is None:
        task = _task(name, distinct, notes) if numeric else "classification"
    if task == "regression":
        return Target(column.name, None), column.numbers
    if len(distinct) > min(MAX_CLASSES, len(column.cells) / 2):
        raise SublaceError(
            f"The target {name} has {len(distinct):,} different values in {len(column.cells):,} "
            f"rows, such as {quoted(column.cells.iloc[0])}: too many for classes. Choose another "
            "--target or, if they are numbers, pass --task regression."
        )
    _, codes = np.unique(column.numbers if numeric else column.words, return_inverse=True)
    spellings = [cells.value_counts().index for _, cells in column.cells.groupby(codes)]
    notes += [f"Took {listed(each)} for one class." for each in spellings if len(each) > 1]
    if len(doubtful := column.cells[column.among(NO_VALUE)]):
        notes.append(
            f"Took {quoted(doubtful.iloc[0])} for a class, in {counted(len(doubtful), 'row')}. If "
            "it marks a missing target, pass it to --missing."
        )
    return Target(column.name, [each[0] for each in spellings]), codes


def _task(name: str, values: NDArray[Any], notes: list[str]) -> str:
    few = len(values) <= _FEW_VALUES and not (values % 1).any()
    # Class codes start at 0 or 1, while a score from 3 to 9 is a quantity.
    if len(values) == 2 or (few and values[0] in (0, 1)):
        notes.append(
            f"Took the {len(values)} numbers of {name} for classes. If they are quantities, pass "
            "--task regression."
        )
        return "classification"
    if len(values) <= 2 * _FEW_VALUES:
        notes.append(
            f"Took the {len(values)} values of {name} for quantities. If they are classes, pass "
            "--task classification."
        )
    return "regression"
