"""Reads the column to predict: whether it is for regression or classification, and its classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sublace.base.errors import SublaceError
from sublace.cli.tables.column import NO_VALUE, Column, Mask
from sublace.cli.tables.table import Table
from sublace.cli.tables.wording import pluralise, quote, quote_list

MAX_CLASSES = 1000
_FEW_VALUES = 10


@dataclass(frozen=True)
class TargetColumn:
    """The name of the column to predict, and its classes if it has any."""

    name: str
    classes: list[str] | None
    """The classes as the table spells them, or None for regression."""
    error_bar: str | None = None
    """The name of the column that holds each value's standard deviation, if there is one."""


def is_numeric(column: Column, task: str | None) -> bool:
    """Return whether every cell of the target must be a number, given the value of --task."""
    if task is not None:
        return task == "regression"
    return column.holds_numbers and not column.holds_codes


def find_labelled_rows(table: Table, column: Column) -> Mask:
    """Return a mask of the table's rows that have a value in the target `column`."""
    if column.holds_numbers:
        return ~column.absent
    # NA may be a region. It is no word if the table also uses it for absent numbers.
    markers = tuple(
        marker
        for marker in NO_VALUE
        if not table.options.missing
        and column.equals_any(marker).any()
        and any(other.holds_numbers and other.equals_any(marker).any() for other in table.columns)
    )
    return ~column.blank & ~column.equals_any(*markers)


def encode(column: Column, task: str | None, notes: list[str]) -> tuple[TargetColumn, NDArray[Any]]:
    """Return the target's description, and each row's number or the index of its class.

    Every row must have a target. A `task` of None is inferred, and guesses are added to `notes`. A
    target with one value, or with too many classes, is refused.
    """
    name = quote(column.name)
    numeric = not column.strays.any() and not column.absent.any() and not column.holds_codes
    distinct = np.unique(column.numbers) if numeric else column.words.unique()
    if len(distinct) == 1:
        raise SublaceError(f"The target {name} has only one value. Choose another --target.")
    if task is None:
        task = _infer_task(name, distinct, notes) if numeric else "classification"
    if task == "regression":
        return TargetColumn(column.name, None), column.numbers
    if len(distinct) > min(MAX_CLASSES, len(column.cells) / 2):
        raise SublaceError(
            f"The target {name} has {len(distinct):,} different values in {len(column.cells):,} "
            f"rows, such as {quote(column.cells.iloc[0])}: too many for classes. Choose another "
            "--target or, if they are numbers, pass --task regression."
        )
    _, codes = np.unique(column.numbers if numeric else column.words, return_inverse=True)
    spellings = [cells.value_counts().index for _, cells in column.cells.groupby(codes)]
    notes += [f"Took {quote_list(each)} for one class." for each in spellings if len(each) > 1]
    if len(doubtful := column.cells[column.equals_any(*NO_VALUE)]):
        notes.append(
            f"Took {quote(doubtful.iloc[0])} for a class, in {pluralise(len(doubtful), 'row')}. If "
            "it marks a missing target, pass it to --missing."
        )
    return TargetColumn(column.name, [each[0] for each in spellings]), codes


def _infer_task(name: str, values: NDArray[Any], notes: list[str]) -> str:
    """Choose classification or regression from a numeric target's sorted distinct `values`.

    Where the choice is in doubt, a note that calls the target `name` says how to reverse it.
    """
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
