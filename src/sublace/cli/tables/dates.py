"""Reads a column of dates or times of day, and settles whether the day or the month is first."""

import numpy as np
import pandas as pd

from sublace.base.errors import SublaceError
from sublace.cli.tables.column import CLOCK, DATE, TEXT, Column, Floats
from sublace.cli.tables.options import ReadOptions

DAY = 86_400.0
"""The seconds in a day."""

_DAY_AND_MONTH = r"^(\d\d?)[-/.](\d\d?)[-/.]\d"
_DOTTED_TIME = r"^(\d+)\.(\d+)\.", r"\1:\2:"
_ZONE = r"(:\d\d(?:\.\d+)?(?: ?[ap]m)?) ?(?:z|utc|gmt)?(?:[-+]\d\d(?::?\d\d)?)?$"
_ORDER = "Pass --day-first or --month-first, or write the dates as in 2024-12-31."


def read_seconds(column: Column, usual: bool | None = None) -> Floats:
    """Return each cell's seconds since 1970, or since midnight for a time of day. NaN is absent.

    The clock is read as it is written, whatever its zone. `usual` says whether the day is first if
    neither the flags nor the cells do. A cell that is no date, or may be two, is refused.
    """
    filled = column.select_rows(~column.absent & ~np.asarray(column.cells.duplicated()))
    texts = filled.cells.str.lower().astype(object).str.replace(_ZONE, r"\1", regex=True)
    if column.holds_clocks:
        texts = "1970-01-01 " + texts.str.replace(*_DOTTED_TIME, regex=True)
    texts = texts.where(filled.matches(CLOCK if column.holds_clocks else DATE))
    day_first = find_order(column, usual)
    # pandas would also swap the day and the month of 2024-01-02.
    swapped = filled.matches(f"{_DAY_AND_MONTH}.*") & bool(day_first)
    seconds = np.full(len(texts), np.nan)
    for rows, first in ((swapped, True), (~swapped, False)):
        moments = pd.to_datetime(
            texts[rows], format="mixed", dayfirst=first, errors="coerce", utc=True
        )
        seconds[rows] = (moments - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    if (faulty := np.isnan(seconds)).any():
        raise SublaceError(
            f"{filled.select_rows(faulty).locate()} is not a date or a time like 2024-12-31 or "
            "18:30. Correct it, or pass it to --missing."
        )
    return np.asarray(pd.Series(seconds, filled.cells).reindex(column.cells))


def find_order(column: Column, usual: bool | None = None) -> bool | None:
    """Return whether the day is before the month, by the flags, the cells or else as is `usual`.

    None says that no cell shows or needs an order. An order in doubt or in conflict is refused.
    """
    if column.holds_clocks:
        return None
    first, second = _read_day_and_month(column)
    shown = {True: first > 12, False: second > 12}
    order = column.options.day_first
    if order is None and (shown[True].any() or shown[False].any()):
        order = bool(shown[True].sum() >= shown[False].sum())
    order = usual if order is None else order
    if order is None and (doubtful := np.abs(first - second) > 0).any():
        raise SublaceError(
            f"{column.select_rows(doubtful).locate()} may start with the day or with the month. "
            f"{_ORDER}"
        )
    if order is not None and shown[not order].any():
        raise SublaceError(
            f"{column.select_rows(shown[not order]).locate()} cannot start with the "
            f"{'day' if order else 'month'}, as the dates are read. Spell them alike. {_ORDER}"
        )
    return order


def settle(column: Column, usual: bool | None = None) -> Column:
    """Return the column in ISO 8601, which is quick to read, with its former order as an option.

    Any part of it then reads as the whole does. As they were written, a few rows might not show the
    order of the day and the month, or that 10.03.04 is a time.
    """
    moments = pd.to_datetime((1e6 * read_seconds(column, usual)).round(), unit="us")
    texts = moments.strftime("%H:%M:%S.%f" if column.holds_clocks else "%Y-%m-%d %H:%M:%S.%f")
    cells = pd.Series(texts, column.cells.index, TEXT).fillna("")
    return Column(column.name, cells, ReadOptions(day_first=find_order(column, usual)))


def describe_guesses(column: Column, usual: bool | None = None) -> list[str]:
    """Return a note on how a date was read if its year has two digits, or its order is `usual`."""
    if column.holds_clocks:
        return []
    first, second = _read_day_and_month(column)
    settled = column.options.day_first is not None or (np.fmax(first, second) > 12).any()
    guessed = column.matches(r"\d\d?[-/.]\d\d?[-/.]\d\d(?:\D.*)?")
    advice = "If that is wrong, write the dates as in 2024-12-31."
    if not settled and (doubtful := np.abs(first - second) > 0).any():
        guessed, advice = doubtful, f"That is the order of the fit. {_ORDER}"
    if not (guessed := guessed & ~column.absent).any():
        return []
    day = spell_moment(read_seconds(column, usual)[guessed][0])
    return [f"Took {column.select_rows(guessed).locate()} for {day}. {advice}"]


def spell_moment(seconds: float) -> str:
    """Return the date that lies so many seconds after the start of 1970, as in 2024-12-31."""
    return str(pd.Timestamp(int(seconds), unit="s").date())


def _read_day_and_month(column: Column) -> Floats:
    """Return the (2, row) numbers before the year in dates such as 01/02/2024, or else NaN."""
    codes, texts = column.cells.mask(column.absent, "").factorize()
    return np.asarray(texts.astype(object).str.extract(_DAY_AND_MONTH).take(codes).T, dtype=float)
