"""Turns columns into network inputs, through encodings that JSON can rebuild."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from sublace.base.errors import SublaceError
from sublace.cli.tables import dates
from sublace.cli.tables.column import Column, Floats, Mask
from sublace.cli.tables.planning import Plan
from sublace.cli.tables.reading import MAX_CELLS
from sublace.cli.tables.wording import pluralise, quote, quote_list

MAX_CATEGORIES = 50

# From this many rows without a value, and a tenth of all, the network learns what absence says.
_ENOUGH_MISSING = 30
_YEAR = 365.2425 * dates.DAY
_WIDTHS = {"trend": 1, "time of year": 2, "day of the week": 3, "time of day": 4}


@dataclass(frozen=True)
class Number:
    """The encoding of a column of numbers, which fills missing values with the training median."""

    name: str
    median: float
    flagged: bool
    """Whether a second input says that the value is missing."""
    imputed: bool = False
    """Whether a missing value to predict from is a gap, since training had too few to learn."""

    @classmethod
    def fit(cls, column: Column) -> "Number":
        """Learn the median of the training rows, and whether any of them lacks a value."""
        imputer = SimpleImputer(strategy="median", keep_empty_features=True)
        median = imputer.fit(column.numbers[:, None]).statistics_[0]
        missing, rows = int(column.absent.sum()), len(column.cells)
        imputed = missing < min(max(_ENOUGH_MISSING, rows / 10), rows / 2)
        return cls(column.name, float(median), missing > 0, imputed)

    @property
    def width(self) -> int:
        """The number of network inputs that the column becomes."""
        return 1 + self.flagged

    def transform(self, column: Column) -> Floats:
        """Return the column's network inputs, with the shape (row, width)."""
        missing = np.isnan(column.numbers)
        values = np.where(missing, self.median, column.numbers)
        return np.column_stack([values, missing] if self.flagged else [values])

    def find_gaps(self, column: Column) -> Mask:
        """Return a mask of the rows whose inputs are to be filled from similar rows."""
        return column.absent & self.imputed

    def describe(self, column: Column) -> str:
        """Say how the training column is encoded."""
        return "numbers" + _count_missing(column.absent)

    def describe_surprises(self, column: Column) -> list[str]:
        """Return a note on how many missing values are filled in, if any are."""
        if self.imputed:
            return _describe_gaps(self.name, column.absent)
        if not (count := int(column.absent.sum())):
            return []
        cells = pluralise(count, "missing value")
        if self.flagged:
            return [f"Marked {cells} of {quote(self.name)} as missing, as in the fit."]
        return [f"Filled {cells} of {quote(self.name)} with the training median, {self.median:g}."]


@dataclass(frozen=True)
class Category:
    """The one-hot encoding of a column of categories."""

    name: str
    common: list[str]
    """The categories that each have an input. A blank cell is the category ""."""
    rare: list[str]
    """The other categories seen in training. They and any unseen ones are zero in every input."""
    imputed: bool = False
    """Whether a blank cell to predict from is a gap, since training had none."""
    complete: bool = False
    """Whether an unseen category is a gap, since no training row was zero in every input."""

    @classmethod
    def fit(cls, column: Column) -> "Category":
        """Learn the training rows' categories, giving inputs to the `MAX_CATEGORIES` commonest."""
        counts = column.words.value_counts().sort_index()
        seen = list(counts.sort_values(ascending=False, kind="stable").index)
        common, rare = sorted(seen[:MAX_CATEGORIES]), sorted(seen[MAX_CATEGORIES:])
        return cls(column.name, common, rare, "" not in seen, not rare)

    @property
    def width(self) -> int:
        """The number of network inputs that the column becomes."""
        return len(self.common)

    def transform(self, column: Column) -> Floats:
        """Return the column's network inputs, with the shape (row, width)."""
        encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        encoder.fit(np.array(self.common, dtype=object)[:, None])
        return np.asarray(encoder.transform(column.words.to_numpy()[:, None]))

    def find_gaps(self, column: Column) -> Mask:
        """Return a mask of the rows whose inputs are to be filled from similar rows."""
        unseen: Mask = ~column.words.isin(self.common).to_numpy()
        return (column.blank & self.imputed) | (unseen & self.complete)

    def describe(self, column: Column) -> str:
        """Say how the training column is encoded."""
        pooled = f", pooled past the commonest {MAX_CATEGORIES}" if self.rare else ""
        return f"{column.words.nunique():,} categories{pooled}{_count_missing(column.blank)}"

    def describe_surprises(self, column: Column) -> list[str]:
        """Return notes on any gaps, and on any categories that were not seen in training."""
        gaps = column.blank & self.imputed
        unseen = column.cells[~column.words.isin(self.common + self.rare) & ~gaps]
        notes = _describe_gaps(self.name, gaps)
        if not unseen.empty:
            notes.append(
                f"{quote(self.name)} has categories not seen in training, in "
                f"{pluralise(len(unseen), 'row')}: {quote_list(unseen.unique())}. They count as "
                + ("missing." if self.complete else "none of the known ones.")
            )
        return notes


@dataclass(frozen=True)
class Moment:
    """The encoding of a column of dates or times of day, as a trend and the phases of cycles."""

    name: str
    parts: list[str]
    """Which of the trend, the time of year, the day of the week and the time of day are inputs."""
    median: float
    """The training median in seconds, which stands in for a missing value in training."""
    day_first: bool | None
    """The order of the training dates, if they showed one."""

    @classmethod
    def fit(cls, column: Column) -> "Moment":
        """Choose the cycles that the training rows go all the way round, in small enough steps."""
        seconds = dates.read_seconds(column)[~column.absent]
        seconds = seconds if len(seconds) else np.zeros(1)
        span, step = np.ptp(seconds), np.diff(np.unique(seconds)).min(initial=np.inf)
        chosen = {
            "trend": not column.holds_clocks,
            "time of year": span >= _YEAR and step < _YEAR / 2,
            "day of the week": span >= 14 * dates.DAY and step < 7 * dates.DAY,
            "time of day": column.holds_clocks
            or (span >= 2 * dates.DAY and np.ptp(seconds % dates.DAY) > 0),
        }
        parts = [part for part, wanted in chosen.items() if wanted]
        return cls(column.name, parts, float(np.median(seconds)), dates.find_order(column))

    @property
    def width(self) -> int:
        """The number of network inputs that the column becomes."""
        return sum(_WIDTHS[part] for part in self.parts)

    def transform(self, column: Column) -> Floats:
        """Return the column's network inputs, with the shape (row, width)."""
        seconds = np.nan_to_num(dates.read_seconds(column, self.day_first), nan=self.median)
        weekday = (seconds // dates.DAY + 3) % 7  # from Monday, as 1970 began on a Thursday
        inputs: dict[str, list[Any]] = {
            "trend": [(seconds - self.median) / _YEAR],
            "time of year": _trace_circle(seconds / _YEAR),
            "day of the week": [*_trace_circle(weekday / 7), weekday >= 5],
            "time of day": _trace_circle(seconds / dates.DAY)
            + _trace_circle(2 * seconds / dates.DAY),
        }
        return np.column_stack([each for part in self.parts for each in inputs[part]])

    def find_gaps(self, column: Column) -> Mask:
        """Return a mask of the rows whose inputs are to be filled from similar rows."""
        return column.absent

    def describe(self, column: Column) -> str:
        """Say how the training column is encoded."""
        kind = "times"
        if not column.holds_clocks:
            seconds = dates.read_seconds(column)[~column.absent]
            first, last = map(dates.spell_moment, (seconds.min(), seconds.max()))
            kind = f"dates from {first} to {last}"
        return f"{kind} ({', '.join(self.parts)}){_count_missing(column.absent)}"

    def describe_surprises(self, column: Column) -> list[str]:
        """Return notes on any gaps and guesses. Cells that are not as in training are refused."""
        dates.read_seconds(column, self.day_first)
        if not column.absent.all() and column.holds_clocks == ("trend" in self.parts):
            raise SublaceError(
                f"Cannot use {column.select_rows(~column.absent).locate()}. The fit had "
                f"{'dates' if column.holds_clocks else 'times of day'} there. Write it as one."
            )
        guesses = dates.describe_guesses(column, self.day_first)
        return guesses + _describe_gaps(self.name, column.absent)


Feature = Number | Category | Moment
KINDS: dict[str, type[Feature]] = {"number": Number, "category": Category, "moment": Moment}
"""The class of each kind of feature, by its name in a saved file."""


def fit_features(plan: Plan) -> list[Feature]:
    """Learn the encoding of each of the plan's inputs, refusing more than `MAX_CELLS` in all."""
    features: list[Feature] = [
        (Number if each in plan.numbers else Moment if each in plan.moments else Category).fit(each)
        for each in plan.inputs
    ]
    rows, width = len(plan.values), sum(feature.width for feature in features)
    if rows * width > MAX_CELLS:
        raise SublaceError(
            f"{rows:,} rows of {width:,} inputs (one for each category) are past the limit of "
            f"{MAX_CELLS:,} cells. Fit on a sample, or --drop some columns."
        )
    return features


def encode_rows(
    features: Sequence[Feature], columns: Sequence[Column], gaps: bool = False
) -> Floats:
    """Return the (row, input) matrix, given a column for each feature. Any `gaps` are left NaN."""
    blocks = []
    for feature, column in zip(features, columns, strict=True):
        block = feature.transform(column)
        blocks.append(
            np.where(feature.find_gaps(column)[:, None], np.nan, block) if gaps else block
        )
    return np.hstack(blocks)


def _trace_circle(turns: Floats) -> list[Floats]:
    """Return the sine and the cosine of so many turns, without rounding noise in a constant one."""
    angle = 2 * np.pi * (turns % 1)
    return [np.sin(angle).round(9), np.cos(angle).round(9)]


def _count_missing(absent: Mask) -> str:
    """Return a clause such as ", 3 missing", or nothing if no cell is `absent`."""
    return f", {absent.sum():,} missing" if absent.any() else ""


def _describe_gaps(name: str, gaps: Mask) -> list[str]:
    """Return a note on the `gaps` in the column `name`, if it has any."""
    if not gaps.any():
        return []
    cells = pluralise(int(gaps.sum()), "missing value")
    return [f"Filled {cells} of {quote(name)} from similar rows, which adds to the uncertainty."]
