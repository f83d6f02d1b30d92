"""Numbers that cannot be taken as they stand, and the flags that would settle them."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sublace.errors import SublaceError
from sublace.tables.column import Column
from sublace.tables.options import ReadOptions
from sublace.tables.wording import listed, quoted

_CONVENTIONS = [
    (".", None),
    (",", None),
    (".", ","),
    (",", "."),
    (",", "space"),
    (".", "space"),
    (".", "'"),
]
_MOST_MARKERS = 3
_FEWEST_VALUES = 10


def check_numbers(columns: Sequence[Column], otherwise: str) -> None:
    """Refuse stray cells, in one message with every flag that the table needs."""
    faulty = [column for column in columns if column.strays.any()]
    if not faulty:
        return
    first = faulty[0].cells[faulty[0].strays]
    cause = f"{quoted(first.iloc[0])} in row {first.index[0]} of column {quoted(faulty[0].name)}"
    sentences = [f"{cause} is not a plain number."]
    if conventions := _better_conventions(columns):
        flags = (ReadOptions(decimal=decimal, thousands=mark) for decimal, mark in conventions)
        sentences.append(f"Pass {' or '.join(each.flags() for each in flags)}.")
        columns = [_under(column, *conventions[0]) for column in columns]
        faulty = [column for column in columns if column.strays.any()]
    if faulty:
        sentences.append(_remedy(faulty, otherwise))
    raise SublaceError(" ".join(sentences + suspected_markers(columns)))


def suspected_markers(columns: Sequence[Column]) -> list[str]:
    """A warning for each value such as -200 or 9999 that recurs far from all the others."""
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
        f"{value} recurs far from the other values of {listed(names, 3)}: if it marks a missing "
        f"value, pass --missing {value}."
        for value, names in places.items()
    ]


def _under(column: Column, decimal: str, thousands: str | None) -> Column:
    return replace(column, options=replace(column.options, decimal=decimal, thousands=thousands))


def _better_conventions(columns: Sequence[Column]) -> list[tuple[str, str | None]]:
    """The marks that leave the fewest strays: two where 1,234 could be either."""
    strays = {
        marks: sum(int(_under(column, *marks).strays.sum()) for column in columns)
        for marks in _CONVENTIONS
    }
    fewest = min(strays.values())
    if fewest >= sum(int(column.strays.sum()) for column in columns):
        return []
    best: dict[str, str | None] = {}
    for (decimal, thousands), count in strays.items():
        if count == fewest:
            best.setdefault(decimal, thousands)
    return list(best.items())


def _remedy(faulty: Sequence[Column], otherwise: str) -> str:
    strays = [column.cells[column.strays] for column in faulty]
    texts = list(dict.fromkeys(text for cells in strays for text in cells.unique()))
    names = listed((column.name for column in faulty), 10)
    rows = {row for cells in strays for row in cells.index[:2]}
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
