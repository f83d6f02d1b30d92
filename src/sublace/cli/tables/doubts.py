"""Finds values that cannot be taken as they stand, and suggests how to settle them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, timedelta

import numpy as np

from sublace.base.errors import SublaceError
from sublace.cli.tables.column import Column
from sublace.cli.tables.options import ReadOptions
from sublace.cli.tables.table import Table
from sublace.cli.tables.wording import quote, quote_list

# A convention is a decimal mark and a thousands mark. Of two that fit alike, the earlier is chosen.
_UNGROUPED = [(".", None), (",", None)]
_GROUPED = [(".", ","), (",", "."), (",", "space"), (".", "space"), (".", "'")]
_MOST_MARKERS = 3
_FEWEST_VALUES = 10
_POINT_IN_DOUBT = "[-+\u2212]?[1-9][0-9]{0,2}[.][0-9]{3}"
_ACCOUNTANTS_NEGATIVE = re.compile(r"\(\d[\d.,]*\)|\d[\d.,]*-")
# A spreadsheet stores a date as a count of days. Few quantities stay within those of these years.
_DAY_ZERO = date(1899, 12, 30)
_FIRST_DAY, _LAST_DAY = ((date(year, 1, 1) - _DAY_ZERO).days for year in (1990, 2040))


def check_numbers(columns: Sequence[Column], otherwise: str) -> None:
    """Refuse columns of numbers that hold other text, in one message with every flag needed.

    `otherwise` is a clause that offers a further remedy, such as ", or --drop it". It may be empty.
    """
    faulty = [column for column in columns if column.strays.any()]
    if not faulty:
        return
    sentences = [f"{faulty[0].select_rows(faulty[0].strays).locate()} is not a plain number."]
    if conventions := _find_better_conventions(columns):
        flags = (ReadOptions(decimal=decimal, thousands=mark) for decimal, mark in conventions)
        sentences.append(f"Pass {' or '.join(each.flags() for each in flags)}.")
        columns = [_reread(column, *conventions[0]) for column in columns]
        faulty = [column for column in columns if column.strays.any()]
    if faulty:
        sentences.append(_suggest_remedy(faulty, otherwise))
    raise SublaceError(" ".join(sentences + find_suspect_markers(columns)))


def find_suspect_markers(columns: Sequence[Column]) -> list[str]:
    """Return a warning for each value, such as -200 or 9999, that may stand for a missing one.

    Such a value recurs at one end of a column's range, far from all the others.
    """
    places: dict[int, list[str]] = {}
    for column in columns:
        values, counts = np.unique(column.numbers[~np.isnan(column.numbers)], return_counts=True)
        if len(values) < _FEWEST_VALUES:
            continue
        low, high = values[0], values[-1]
        if counts[0] > 1 and low <= -9 and low % 1 == 0 and values[1] > low / 2:
            places.setdefault(int(low), []).append(column.name)
        if counts[-1] > 1 and re.fullmatch(r"99+\.0", str(high)) and values[-2] < high / 2:
            places.setdefault(int(high), []).append(column.name)
    return [
        f"{value} recurs far from the other values of {quote_list(names, 3)}: if it marks a "
        f"missing value, pass --missing {value}."
        for value, names in places.items()
    ]


def find_suspect_points(
    table: Table, columns: Sequence[Column], medians: Sequence[float] | None = None
) -> list[str]:
    """Return a warning if every full stop in the `columns` may mark thousands, as in 1.544.

    A few rows to predict may look like that by chance. So where the columns' training `medians` are
    given, the larger reading must also be the one nearer to the median, by ratio.
    """
    if not table.is_text or table.options.decimal or table.options.thousands:
        return []
    suspects = []
    for position, column in enumerate(columns):
        pointed = column.select_rows(~column.absent & column.matches(r".*\..*"))
        if not pointed.matches(_POINT_IN_DOUBT).all():
            return []
        if len(pointed.cells) and (
            medians is None
            or abs(medians[position]) > np.sqrt(1000) * np.median(np.abs(pointed.numbers))
        ):
            suspects.append(pointed)
    return [
        f"Took {column.locate()} for a decimal. If the full stop marks thousands, pass --decimal "
        "',' --thousands '.'. If not, --decimal '.' says so."
        for column in suspects[:1]
    ]


def find_suspect_dates(columns: Sequence[Column]) -> list[str]:
    """Return a warning for each column of numbers that may be dates that lost their format."""
    notes = []
    for column in columns:
        filled = column.select_rows(~column.absent)
        days = filled.numbers
        if len(days) and days.min() >= _FIRST_DAY and days.max() < _LAST_DAY:
            notes.append(
                f"Took {filled.locate()} for a number, but it may be a spreadsheet's date "
                f"({_DAY_ZERO + timedelta(days[0])}). If it holds dates, format them as dates. If "
                "not, name it in --numeric."
            )
    return notes


def find_suspect_spellings(column: Column) -> list[str]:
    """Return a warning if two of the column's categories or classes look like the same one.

    They differ only in final punctuation, the width of letters or invisible characters. They are
    not merged, since a saved model names its categories and such a difference may be meant.
    """
    seen: dict[str, int] = {}
    for row, words in column.words.drop_duplicates().items():
        letters = unicodedata.normalize("NFKC", words)
        visible = (each for each in letters if unicodedata.category(each) not in ("Cc", "Cf"))
        key = "".join(visible).rstrip(".,; ")
        if key and (first := seen.setdefault(key, row)) != row:
            return [
                f"Took {quote(column.cells[first])} in row {first} and {quote(column.cells[row])} "
                f"in row {row} for different values of {quote(column.name)}. If they are the "
                "same, spell them alike."
            ]
    return []


def _reread(column: Column, decimal: str, thousands: str | None) -> Column:
    """Return the column as it reads with other decimal and thousands marks."""
    return replace(column, options=replace(column.options, decimal=decimal, thousands=thousands))


def _find_better_conventions(columns: Sequence[Column]) -> list[tuple[str, str | None]]:
    """Return the (decimal, thousands) marks under which the fewest cells fail to parse.

    The list is empty if none beats the present marks. It has two pairs if both decimal marks do
    equally well, as for 1,234.
    """
    strays = {
        marks: sum(int(_reread(column, *marks).strays.sum()) for column in columns)
        for marks in _UNGROUPED + _GROUPED
    }
    fewest = min(strays.values())
    if fewest >= sum(int(column.strays.sum()) for column in columns):
        return []
    best: dict[str, str | None] = {}
    for (decimal, thousands), count in strays.items():
        if count == fewest:
            best.setdefault(decimal, thousands)
    return list(best.items())


def _suggest_remedy(faulty: Sequence[Column], otherwise: str) -> str:
    """Return advice on the cells of the `faulty` columns that are not numbers.

    They may be negative numbers as accountants write them, a row of units, wrongly split columns,
    markers of missing values or numbers with units. The clause `otherwise` ends the advice for the
    last two.
    """
    strays = [column.cells[column.strays] for column in faulty]
    texts = list(dict.fromkeys(text for cells in strays for text in cells.unique()))
    names = quote_list((column.name for column in faulty), 10)
    rows = {row for cells in strays for row in cells.index[:2]}
    if _ACCOUNTANTS_NEGATIVE.fullmatch(texts[0]):  # removing the marks would lose the sign
        return f"If {quote(texts[0])} is negative, write it and its like with a leading minus sign."
    if len(faulty) > 1 and len(rows) == 1:
        return (
            f"Row {rows.pop()} has text in {names}. If it holds units or names, remove it, or "
            "check --header and --skip-rows."
        )
    if any(re.search(r"\d[;\t]-?\d|\d +\S*\d +\S*\d+\.", text) for text in texts[:20]):
        return "If the columns were split wrongly, pass --sep, as in --sep ';' or --sep whitespace."
    if len(texts) <= _MOST_MARKERS:
        flags = ReadOptions(missing=tuple(texts)).flags()
        return f"Correct the text in {names}, or pass {flags} to count it as missing{otherwise}."
    return f"Remove units and other text from {names}, or mark it with --missing{otherwise}."
