"""Which rows and columns of a table a fit uses, and as what."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sublace.errors import SublaceError
from sublace.tables import target as targets
from sublace.tables.column import Column, key
from sublace.tables.doubts import check_numbers, suspected_markers
from sublace.tables.table import Table
from sublace.tables.target import Target
from sublace.tables.wording import counted, listed, quoted

MIN_ROWS = 20

_NUMBERS, _CATEGORIES = "numbers", "categories"
_ID = re.compile(r"(.*[\W_])?id|id[\W_].*|index|key|no\.?|nr\.?|#|row(names)?|unnamed: \d+")
_SENTENCE_WORDS = 6


@dataclass(frozen=True)
class Choices:
    """What the user said about the columns."""

    target: str
    task: str | None = None
    drop: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    """Its columns hold only the rows that have a target."""

    target: Target
    values: NDArray[Any]
    numbers: list[Column]
    categories: list[Column]
    dropped: list[tuple[str, str]]
    """Each name with its reason."""


def planned(table: Table, choices: Choices) -> Plan:
    table.check_header()
    table = _usable_rows(table, choices)
    [target] = table.find([choices.target])
    roles = _chosen_roles(table, choices, target)
    inputs = [column for column in table.columns if column is not target]
    roles = {column: roles.get(column) or _role(column, len(inputs)) for column in inputs}
    numbers = [column for column in inputs if roles[column] == _NUMBERS]
    categories = [column for column in inputs if roles[column] == _CATEGORIES]
    table.find([column.name for column in numbers + categories])  # which refuses repeated names

    checked, otherwise = numbers, ", or name the column in --categorical or --drop"
    if targets.is_numeric(target, choices.task):
        checked = [*numbers, target]
        otherwise += " (--task classification for the target)" if target.strays.any() else ""
    check_numbers(checked, otherwise)
    table.notes.extend(suspected_markers(checked))
    _note_categories(categories, table.notes)

    dropped = [
        (column.name or f"(column {position})", roles[column])
        for position, column in enumerate(table.columns, 1)
        if roles.get(column) not in (None, _NUMBERS, _CATEGORIES)
    ]
    if not numbers and not categories:
        reasons = listed(f"{name}: {reason}" for name, reason in dropped) or "there is no other"
        raise SublaceError(
            f"{table.path} has no column to predict {quoted(target.name)} from ({reasons}). Name "
            "one in --numeric or --categorical, or pass --sep if the table was split wrongly."
        )
    return Plan(*targets.encoded(target, choices.task, table.notes), numbers, categories, dropped)


def _usable_rows(table: Table, choices: Choices) -> Table:
    [target] = table.find([choices.target])
    usable = targets.labelled(table, target)
    if not usable.all():
        cells = target.cells[~usable]
        table.notes.append(
            f"Left out {counted(len(cells), 'row')} with no target ({listed(cells.unique())})."
        )
    if usable[-1] and any(map(_ends_in_total, table.columns)):
        usable[-1] = False
        table.notes.append(f"Left out row {target.cells.index[-1]}, which sums the rows above it.")
    if usable.sum() < MIN_ROWS:
        raise SublaceError(
            f"{table.path} has {counted(int(usable.sum()), 'row')} with a value of "
            f"{quoted(target.name)}. A fit needs at least {MIN_ROWS}."
        )
    return table if usable.all() else table.rows(usable)


def _ends_in_total(column: Column) -> bool:
    above, last = column.numbers[:-1], column.numbers[-1]
    # Only a value far above the others can equal their sum by more than chance.
    stands_out = (above > 0).any() and last > 3 * np.nanmax(np.abs(above))
    return bool(stands_out and np.isclose(np.nansum(above), last, rtol=1e-4, atol=0))


def _chosen_roles(table: Table, choices: Choices, target: Column) -> dict[Column, str]:
    roles: dict[Column, str] = {}
    flagged = {_NUMBERS: choices.numeric, _CATEGORIES: choices.categorical, "--drop": choices.drop}
    for role, names in flagged.items():
        for name in names:
            for column in table.named(name) or table.find([name]):
                if column is target or roles.setdefault(column, role) != role:
                    raise SublaceError(
                        f"{quoted(name)} has two roles. Name it in only one of --target, --drop, "
                        "--numeric and --categorical."
                    )
    return roles


def _role(column: Column, inputs: int) -> str:
    """Numbers, categories, or the reason to drop it."""
    if column.blank.all() or (column.absent.all() and column.words.nunique() == 1):
        return "empty"
    if not column.name:
        return "no name"
    if column.holds_dates:
        return "dates"
    if column.holds_numbers and not column.holds_codes:
        if column.strays.any():
            return "ids" if _ID.fullmatch(key(column.name)) else _NUMBERS
        if len(np.unique(column.numbers)) == 1:
            return "constant"
        return "ids or row numbers" if inputs > 1 and _numbers_rows(column) else _NUMBERS
    counts = column.words.value_counts()
    if len(counts) == 1:
        return "constant"
    counts = counts.drop("", errors="ignore")
    if len(counts) > max(counts.sum() / 2, 1):
        return "codes with leading zeros" if column.holds_codes else "ids or free text"
    lengths = [len(words.split()) for words in counts.index]
    return (
        "free text" if counts.min() == 1 and np.median(lengths) >= _SENTENCE_WORDS else _CATEGORIES
    )


def _numbers_rows(column: Column) -> bool:
    values, rows = column.numbers, np.asarray(column.cells.index)
    if (values % 1).any() or len(np.unique(values)) < len(values):
        return False
    # Rows that were left out make gaps in the count.
    steps = np.diff(values)
    counts = values[0] in (0, 1) and ((steps >= 1) & (steps <= np.diff(rows))).all()
    return bool(counts or _ID.fullmatch(key(column.name)))


def _note_categories(columns: list[Column], notes: list[str]) -> None:
    for column in columns:
        name = quoted(column.name)
        if column.holds_codes:
            notes.append(
                f"Took {name} for categories, as it has leading zeros. If it holds quantities, "
                "name it in --numeric."
            )
        distinct = column.rows(~column.blank & ~np.asarray(column.cells.duplicated()))
        repeated = distinct.words[distinct.words.duplicated()]
        if len(repeated):
            spellings = listed(distinct.cells[distinct.words == repeated.iloc[0]])
            notes.append(f"Spellings such as {spellings} count as one category of {name}.")
