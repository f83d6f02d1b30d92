"""One column of text, and the numbers or words that it may stand for."""

import re
import unicodedata
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sublace.tables.options import ReadOptions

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
_DATE = (
    rf"(?:\d{{4}}[-/.]{_DAY}[-/.]{_DAY}|{_DAY}[-/.]{_DAY}[-/.](?:\d\d)?\d\d|\d{{4}}-\d\d"
    rf"|\d\d?\.?[- ]{_MONTH}\.?[- ]\d{{2,4}}|{_MONTH}\.? \d\d?,? \d{{4}})(?:,?[ t]\d.*)?"
)
_TIME_OR_ORDINAL = r"[0-2]\d\.[0-5]\d\.[0-5]\d|\d+(?:st|nd|rd|th)"
_NUMBER_LIKE = (
    "[-+\u2212(<>~]? ?(?:[$€£¥₹]|usd|eur|gbp|chf)? ?-?[.,]?"
    "[0-9][0-9.,;'\u2019 \t\u00a0\u202f]*(?:e[-+]?[0-9]+)?(?:[^0-9 ]{1,8}[23]?)?"
)


def key(text: str) -> str:
    """What is left of a name or a category when case, spacing and a final .0 do not count."""
    words = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return re.sub(r"^([-+]?\d+)[.,]0+$", r"\1", words)


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    cells: pd.Series
    """Stripped text, indexed by the row's number in the file."""
    options: ReadOptions

    def rows(self, chosen: Mask | slice) -> "Column":
        return replace(self, cells=self.cells.iloc[chosen])

    def matches(self, pattern: str) -> Mask:
        """Where the whole cell matches, in any letter case."""
        return np.asarray(self.cells.str.lower().str.fullmatch(f"(?:{pattern})"), bool)

    def among(self, texts: tuple[str, ...]) -> Mask:
        return np.asarray(self.cells.str.lower().isin([t.strip().lower() for t in texts]), bool)

    @cached_property
    def blank(self) -> Mask:
        """Empty, or marked by --missing, where -200 also stands for -200.0."""
        markers = self.options.missing
        marked = self.among(("", *markers))
        if not markers:
            return marked
        values = pd.to_numeric(pd.Series(markers).str.replace(",", "."), errors="coerce")
        return marked | np.isin(self._parsed, values)

    @cached_property
    def absent(self) -> Mask:
        """Where a column of numbers would have none."""
        return self.blank | self.among(_NO_NUMBER)

    @cached_property
    def numbers(self) -> Floats:
        return np.where(self.blank, np.nan, self._parsed)

    @cached_property
    def strays(self) -> Mask:
        """Neither a number nor a known way to write that there is none."""
        return np.asarray(np.isnan(self.numbers) & ~self.absent)

    @cached_property
    def words(self) -> pd.Series:
        """Each cell's `key`, or "" where it is blank."""
        codes, distinct = self.cells.mask(self.blank, "").factorize()
        keys = np.array([key(text) for text in distinct], dtype=object)
        return pd.Series(keys[codes], self.cells.index, dtype=object)

    @cached_property
    def holds_dates(self) -> bool:
        return bool(2 * self.rows(self.strays).matches(_DATE).sum() > (~self.absent).sum())

    @cached_property
    def holds_numbers(self) -> bool:
        """Whether most cells, or most distinct cells, are numbers, however they are written."""
        strays = self.rows(self.strays)
        like = strays.matches(_NUMBER_LIKE) & ~strays.matches(f"{_TIME_OR_ORDINAL}|{_DATE}")
        words = strays.cells[~like]
        filled = self.cells[~self.absent]
        return bool(2 * len(words) < len(filled) or 2 * words.nunique() < filled.nunique())

    @cached_property
    def holds_codes(self) -> bool:
        """Whether it has only digits, some with a leading zero that a number would lose."""
        filled = self.rows(~self.absent)
        return bool(filled.matches("0[0-9]+").any() and filled.matches("[0-9]+").all())

    @cached_property
    def _parsed(self) -> Floats:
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
