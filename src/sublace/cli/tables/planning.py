"""Decides which rows and columns of a table a fit uses, and as what."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sublace.base.errors import SublaceError
from sublace.cli.tables import counters, dates, design, doubts
from sublace.cli.tables import target as targets
from sublace.cli.tables.column import Column, Mask, normalise
from sublace.cli.tables.design import Design
from sublace.cli.tables.table import Table
from sublace.cli.tables.target import TargetColumn
from sublace.cli.tables.wording import pluralise, quote, quote_list

MIN_ROWS = 20

_NUMBERS, _CATEGORIES, _MOMENTS = _USED = "numbers", "categories", "moments"
_ROW_NUMBERS = "ids or row numbers"
_ID = re.compile(r"(.*[\W_])?id|id[\W_].*|index|key|no\.?|nr\.?|#|row(names)?|unnamed: \d+")
_SENTENCE_WORDS = 6


@dataclass(frozen=True)
class Choices:
    """What the user said about the columns, in the flags of the same names."""

    target: str
    task: str | None = None
    drop: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    weight: str | None = None
    error_bar: str | None = None
    group: str | None = None
    time: tuple[str, ...] = ()
    other_targets: tuple[str, ...] = ()
    other_error_bars: tuple[str, ...] = ()

    def for_each(self, targets: Sequence[str], error_bars: Sequence[str]) -> list["Choices"]:
        """Return the choices for each of the `targets`, which have an error bar each or none."""
        return [
            replace(
                self,
                target=target,
                error_bar=error_bars[place] if error_bars else None,
                other_targets=(*targets[:place], *targets[place + 1 :]),
                other_error_bars=tuple(error_bars),
            )
            for place, target in enumerate(targets)
        ]


@dataclass(frozen=True)
class Plan:
    """The columns that a fit uses and drops. Those in use hold only the rows with a target."""

    target: TargetColumn
    values: NDArray[Any]
    """Each row's target: a number, or the index of its class."""
    numbers: list[Column]
    """The input columns that are read as numbers."""
    categories: list[Column]
    """The input columns that are read as categories."""
    moments: list[Column]
    """The input columns that are read as dates or times of day."""
    design: Design
    time: str | None
    """The name of the --time column, or of the one with dates if there are two."""
    reserved: list[tuple[str, str]]
    """The name of each column that a flag gives another job, with that job."""
    dropped: list[tuple[str, str]]
    """The name of each unused column, with the reason."""

    @property
    def inputs(self) -> list[Column]:
        """The input columns in order of name, so that the table's order does not change the fit."""
        columns = self.numbers + self.categories + self.moments
        return sorted(columns, key=lambda column: (normalise(column.name), column.name))

    def select_rows(self, chosen: Mask) -> "Plan":
        """Return the plan of only the chosen rows."""
        return replace(
            self,
            values=self.values[chosen],
            numbers=[column.select_rows(chosen) for column in self.numbers],
            categories=[column.select_rows(chosen) for column in self.categories],
            moments=[column.select_rows(chosen) for column in self.moments],
            design=self.design.select_rows(chosen),
        )


def plan_fit(table: Table, choices: Choices) -> Plan:
    """Decide the task, the rows to use and each column's role, or refuse the table with a remedy.

    The user's `choices` prevail over what the cells suggest. Guesses that the user should know of
    are added to `table.notes`.
    """
    table.check_header()
    table = _keep_usable_rows(table, choices)
    [target], times = table.find([choices.target]), table.find(choices.time)
    reserved = _reserve_columns(table, choices, target)
    flagged = _assign_flagged_roles(table, choices, [target, *reserved])
    inputs = [column for column in table.columns if column is not target and column not in reserved]
    roles = {
        column: flagged.get(column) or _infer_role(column, len(inputs) == 1 or column in times)
        for column in inputs
    }
    numbers, categories, moments = ([c for c in inputs if roles[c] == role] for role in _USED)

    checked, otherwise = numbers, ", or name the column in --categorical or --drop"
    if targets.is_numeric(target, choices.task):
        checked = [*numbers, target]
        otherwise += " (--task classification for the target)" if target.strays.any() else ""
    else:
        table.notes.extend(doubts.find_suspect_spellings(target))
    doubts.check_numbers(checked, otherwise)
    table.notes.extend(doubts.find_suspect_markers(checked))
    table.notes.extend(doubts.find_suspect_points(table, checked))
    table.notes.extend(doubts.find_suspect_dates([c for c in numbers if c not in flagged]))
    _note_categories(categories, table.notes)
    described, values = targets.encode(target, choices.task, table.notes)
    known = _read_design(table, choices, described)
    if choices.error_bar is not None:
        described = replace(described, error_bar=table.find([choices.error_bar])[0].name)

    counting = [c for c in inputs if roles[c] == _ROW_NUMBERS and not _is_named_as_id(c)]
    if counting and counters.order_predicts(values, bool(described.classes), numbers):
        roles |= dict.fromkeys(counting, _NUMBERS)
        numbers += counting
        table.notes.append(
            f"Kept {quote_list(column.name for column in counting)}, which counts the rows but "
            f"predicts {quote(target.name)}. If that is only because the table is sorted, name it "
            "in --drop."
        )
    table.notes.extend(note for column in moments for note in dates.describe_guesses(column))
    dropped = [
        (column.name or f"(column {position})", roles[column])
        for position, column in enumerate(table.columns, 1)
        if roles.get(column) not in (None, *_USED)
    ]
    # This refuses repeated names.
    if not table.find([column.name for column in numbers + categories + moments]):
        reasons = "; ".join(f"{quote(name)}: {reason}" for name, reason in dropped[:5])
        raise SublaceError(
            f"{table.path} has no column to predict {quote(target.name)} from "
            f"({reasons or 'there is no other'}). Name one in --numeric or --categorical, or pass "
            "--sep if the table was split wrongly."
        )
    jobs = [(column.name, job) for column, job in reserved.items()]
    jobs += [(column.name, "the time, which orders the rows") for column in times]
    moments = [dates.settle(column) for column in moments]
    time = next((column.name for column in times if not column.holds_clocks), None)
    return Plan(described, values, numbers, categories, moments, known, time, jobs, dropped)


def _reserve_columns(table: Table, choices: Choices, target: Column) -> dict[Column, str]:
    """Return the job of each column that is no input by a flag, refusing a column with two."""
    flags = {
        "another target": choices.other_targets,
        "the weights": [choices.weight],
        "error bars": [choices.error_bar, *choices.other_error_bars],
        "the groups": [choices.group],
    }
    jobs: dict[Column, str] = {}
    for job, names in flags.items():
        for column in table.find([name for name in names if name is not None]):
            if column is target or jobs.setdefault(column, job) != job:
                raise _two_roles(column.name)
    for column in table.find(choices.time):
        if column is target or column in jobs:
            raise _two_roles(column.name)
    return jobs


def _read_design(table: Table, choices: Choices, target: TargetColumn) -> Design:
    """Read the columns of --weight, --error-bar, --group and --time."""
    weight, bars, group = (
        None if name is None else table.find([name])[0]
        for name in (choices.weight, choices.error_bar, choices.group)
    )
    if bars and target.classes:
        raise SublaceError(
            f"{quote(target.name)} holds classes, which have no error bars. Leave out --error-bar, "
            "or pass --task regression."
        )
    if group:
        table.notes.extend(doubts.find_suspect_spellings(group))
    return Design(
        design.read_weights(weight) if weight else None,
        design.read_error_bars(bars, required=True) if bars else None,
        design.read_groups(group) if group else None,
        design.read_time(table.find(choices.time)) if choices.time else None,
    )


def _two_roles(name: str) -> SublaceError:
    """Return the error for a column that flags give two roles."""
    return SublaceError(
        f"{quote(name)} has two roles. Name it only once among --target, --weight, --error-bar, "
        "--group, --time, --drop, --numeric and --categorical."
    )


def _keep_usable_rows(table: Table, choices: Choices) -> Table:
    """Leave out rows with no target or no weight and a final row of totals, and refuse too few."""
    [target] = table.find([choices.target])
    usable = targets.find_labelled_rows(table, target)
    if len(cells := target.cells[~usable]):
        count = pluralise(len(cells), "row")
        table.notes.append(f"Left out {count} with no target ({quote_list(cells.unique())}).")
    if usable[-1] and any(map(_ends_in_total, table.columns)):
        usable[-1] = False
        table.notes.append(f"Left out row {target.cells.index[-1]}, which sums the rows above it.")
    if choices.weight is not None:
        weightless = usable & (table.find([choices.weight])[0].numbers == 0)
        if zeros := int(weightless.sum()):
            table.notes.append(f"Left out {pluralise(zeros, 'row')} with a weight of zero.")
        usable &= ~weightless
    if usable.sum() < MIN_ROWS:
        raise SublaceError(
            f"{table.path} has {pluralise(int(usable.sum()), 'row')} with a value of "
            f"{quote(target.name)}. A fit needs at least {MIN_ROWS}."
        )
    return table if usable.all() else table.select_rows(usable)


def _ends_in_total(column: Column) -> bool:
    """Return whether the column's last number is the sum of those above it."""
    above, last = column.numbers[:-1], column.numbers[-1]
    # Only a value far above the others can equal their sum by more than chance.
    stands_out = (above > 0).any() and last > 3 * np.nanmax(np.abs(above))
    return bool(stands_out and np.isclose(np.nansum(above), last, rtol=1e-4, atol=0))


def _assign_flagged_roles(table: Table, choices: Choices, taken: list[Column]) -> dict[Column, str]:
    """Return the role of each column that is named in --numeric, --categorical or --drop.

    A column named in two of them, or in one while another flag has `taken` it, is refused.
    """
    roles: dict[Column, str] = {}
    flagged = {_NUMBERS: choices.numeric, _CATEGORIES: choices.categorical, "--drop": choices.drop}
    for role, names in flagged.items():
        for name in names:
            for column in table.find_all(name) or table.find([name]):
                if column in taken or roles.setdefault(column, role) != role:
                    raise _two_roles(name)
    return roles


def _infer_role(column: Column, may_count: bool) -> str:
    """Return "numbers", "categories", "moments", or else the reason to drop the column.

    A column that `may_count` the rows, as the only input or the time may, is not dropped for that.
    """
    if column.blank.all() or (column.absent.all() and column.words.nunique() == 1):
        return "empty"
    if not column.name:
        return "no name"
    if column.holds_dates or column.holds_clocks:
        try:
            seconds = dates.read_seconds(column)
        except SublaceError as error:
            return f"dates that cannot be read. {error}"
        return _MOMENTS if np.nanmin(seconds) < np.nanmax(seconds) else "constant"
    if column.holds_numbers and not column.holds_codes:
        if column.strays.any():
            return "ids" if _is_named_as_id(column) else _NUMBERS
        if len(np.unique(column.numbers)) == 1:
            return "constant"
        return _ROW_NUMBERS if not may_count and _is_row_id(column) else _NUMBERS
    counts = column.words.value_counts()
    if len(counts) == 1:
        return "constant"
    counts = counts.drop("", errors="ignore")
    if len(counts) > max(counts.sum() / 2, 1):
        return "codes with leading zeros" if column.holds_codes else "ids or free text"
    lengths = [len(words.split()) for words in counts.index]
    is_prose = counts.min() == 1 and np.median(lengths) >= _SENTENCE_WORDS
    return "free text" if is_prose else _CATEGORIES


def _is_row_id(column: Column) -> bool:
    """Return whether a column has distinct whole numbers that count rows or are named as ids."""
    values = column.numbers
    if (values % 1).any() or len(np.unique(values)) < len(values):
        return False
    return counters.counts_rows(column) or _is_named_as_id(column)


def _is_named_as_id(column: Column) -> bool:
    """Return whether the column has a name such as id, index or row."""
    return bool(_ID.fullmatch(normalise(column.name)))


def _note_categories(columns: list[Column], notes: list[str]) -> None:
    """Add notes on digits that were taken for categories, and on spellings that are alike."""
    for column in columns:
        name = quote(column.name)
        if column.holds_codes:
            notes.append(
                f"Took {name} for categories, as it has leading zeros. If it holds quantities, "
                "name it in --numeric."
            )
        distinct = column.select_rows(~column.blank & ~np.asarray(column.cells.duplicated()))
        repeated = distinct.words[distinct.words.duplicated()]
        if len(repeated):
            spellings = quote_list(distinct.cells[distinct.words == repeated.iloc[0]])
            notes.append(f"Spellings such as {spellings} count as one category of {name}.")
        notes.extend(doubts.find_suspect_spellings(column))
