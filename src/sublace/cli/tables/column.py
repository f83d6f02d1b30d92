"""One column of text, and the numbers or words that it may stand for."""

import re
import unicodedata
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sublace.cli.tables.options import ReadOptions
from sublace.cli.tables.wording import quote

TEXT = "string[pyarrow]"

Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]

NO_VALUE = ("na", "n/a", "n.a.", "nan", "null", "<na>", "?", "#n/a")
# Among words, these could be words too.
_NO_NUMBER = (*NO_VALUE, "none", "-", "--", ".", "#div/0!", "#value!", "#num!", "#ref!", "#name?")

# Larger values are markers or mistakes, and would overflow in a variance.
_LARGEST = 1e100
_GROUPS = {",": ",", ".": r"\.", "'": "['\u2019]", "space": "[ \u00a0\u202f]"}
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = "(?:0?[1-9]|[12][0-9]|3[01])"
DATE = (
    rf"(?:\d{{4}}[-/.]{_DAY}[-/.]{_DAY}|{_DAY}[-/.]{_DAY}[-/.](?:\d\d)?\d\d|\d{{4}}-\d\d"
    rf"|\d\d?\.?[- ]{_MONTH}\.?[- ]\d{{2,4}}|{_MONTH}\.? \d\d?,? \d{{4}})(?:,?[ t]\d.*)?"
)
CLOCK = r"(?:[01]?\d|2[0-3])(?::[0-5]\d(?::[0-5]\d(?:\.\d+)?)?|\.[0-5]\d\.[0-5]\d)(?: ?[ap]m)?"
_TIME_OR_ORDINAL = r"[0-2]\d\.[0-5]\d\.[0-5]\d|\d+(?:st|nd|rd|th)"
_NUMBER_LIKE = (
    "[-+\u2212(<>~]? ?(?:[$€£¥₹]|usd|eur|gbp|chf)? ?-?[.,]?"
    "[0-9][0-9.,;'\u2019 \t\u00a0\u202f]*(?:e[-+]?[0-9]+)?(?:[^0-9 ]{1,8}[23]?)?"
)


def normalise(text: str) -> str:
    """Return the form in which names and categories are compared.

    It ignores letter case, extra spaces, how accents are encoded, and a whole number's final .0.
    """
    words = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return re.sub(r"^([-+]?\d+)[.,]0+$", r"\1", words)


@dataclass(frozen=True, eq=False)
class Column:
    """A table's column as text, which can be read as numbers or as categories."""

    name: str
    cells: pd.Series
    """The stripped text of each cell, indexed by the row's number in the file."""
    options: ReadOptions
    """The reading flags, which say how numbers and missing values are written."""

    def select_rows(self, chosen: Mask | slice) -> "Column":
        """Return the column with only the chosen rows, which keep their row numbers."""
        return replace(self, cells=self.cells.iloc[chosen])

    def locate(self) -> str:
        """Quote the first cell, and say where it is."""
        cells = self.cells
        return f"{quote(cells.iloc[0])} in row {cells.index[0]} of column {quote(self.name)}"

    def matches(self, pattern: str) -> Mask:
        """Return a mask of the cells whose whole text, in lower case, matches the regex."""
        return np.asarray(self.cells.str.lower().str.fullmatch(f"(?:{pattern})"), bool)

    def equals_any(self, *texts: str) -> Mask:
        """Return a mask of the cells that equal one of the texts, in any letter case."""
        return np.asarray(self.cells.str.lower().isin([t.strip().lower() for t in texts]), bool)

    @cached_property
    def blank(self) -> Mask:
        """A mask of the cells that are empty or named in --missing, where -200 covers -200.0."""
        markers = self.options.missing
        marked = self.equals_any("", *markers)
        if not markers:
            return marked
        values = pd.to_numeric(pd.Series(markers).str.replace(",", "."), errors="coerce")
        return marked | np.isin(self._parsed, values)

    @cached_property
    def absent(self) -> Mask:
        """A mask of the cells that are blank or hold a usual marker of no number, such as NA."""
        return self.blank | self.equals_any(*_NO_NUMBER)

    @cached_property
    def numbers(self) -> Floats:
        """The number in each cell, or NaN where it is blank or holds something else."""
        return np.where(self.blank, np.nan, self._parsed)

    @cached_property
    def strays(self) -> Mask:
        """A mask of the cells that are neither a number nor a known marker of a missing one."""
        return np.asarray(np.isnan(self.numbers) & ~self.absent)

    @cached_property
    def words(self) -> pd.Series:
        """Each cell as a category: its normalised text, or "" where it is blank."""
        codes, distinct = self.cells.mask(self.blank, "").factorize()
        keys = np.array([normalise(text) for text in distinct], dtype=object)
        return pd.Series(keys[codes], self.cells.index, dtype=object)

    @cached_property
    def holds_dates(self) -> bool:
        """Whether most of the cells that have a value look like dates."""
        dates = self.select_rows(self.strays).matches(DATE).sum()
        return bool(2 * dates > (~self.absent).sum() and not self.holds_clocks)

    @cached_property
    def holds_clocks(self) -> bool:
        """Whether every value is a time of day. 10.03.04 is one only if others are no dates."""
        filled = self.select_rows(~self.absent)
        return bool(filled.matches(CLOCK).all() and not filled.matches(DATE).all())

    @cached_property
    def holds_numbers(self) -> bool:
        """Whether most cells, or most distinct cells, are numbers, however they are written."""
        strays = self.select_rows(self.strays)
        like = strays.matches(_NUMBER_LIKE) & ~strays.matches(f"{_TIME_OR_ORDINAL}|{DATE}")
        words = strays.cells[~like]
        filled = self.cells[~self.absent]
        return bool(2 * len(words) < len(filled) or 2 * words.nunique() < filled.nunique())

    @cached_property
    def holds_codes(self) -> bool:
        """Whether the values are all digits, some with a leading zero that a number would lose."""
        filled = self.select_rows(~self.absent)
        return bool(filled.matches("0[0-9]+").any() and filled.matches("[0-9]+").all())

    @cached_property
    def _parsed(self) -> Floats:
        """The cells parsed with the decimal and thousands marks, before --missing applies.

        A cell that is no number, or whose magnitude reaches 1e100, gives NaN.
        """
        point, group = re.escape(self.options.point), _GROUPS.get(self.options.thousands or "")
        whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+)" if group else "[0-9]+"
        digits = f"(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)"
        valid = self.matches(f"[-+\u2212]?{digits}(?:e[-+]?[0-9]+)?")
        text = self.cells[valid]
        if group:
            text = text.str.replace(group, "", regex=True)
        for typed, plain in ((self.options.point, "."), ("\u2212", "-")):
            text = text.str.replace(typed, plain, regex=False)
        values = np.full(len(valid), np.nan)
        values[valid] = text.astype("float64[pyarrow]")
        return np.where(np.abs(values) < _LARGEST, values, np.nan)
