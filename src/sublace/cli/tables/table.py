"""Finds a table's columns by name, and explains why a name may not be among them."""

import difflib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sublace.base.errors import SublaceError
from sublace.cli.tables.column import Column, Mask, normalise
from sublace.cli.tables.options import EXCEL, PARQUET, ReadOptions
from sublace.cli.tables.wording import quote, quote_list

_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_TITLE_ROWS = 50
_NO_HEADER = "--no-header, which names the columns 1, 2, 3 and so on (as in --target 1)"


@dataclass(frozen=True)
class Table:
    """The columns of text that were read from a file. Its length, at least 1, counts the rows."""

    path: Path
    columns: list[Column]
    options: ReadOptions
    notes: list[str] = field(default_factory=list)
    """What the user should be told about how the table was understood."""
    first_row: int = 1
    """The number in the file of the row below the header, even if that row is empty."""

    def __post_init__(self) -> None:
        if not self.columns or not len(self):
            raise SublaceError(f"{self.path} has no rows of data. {self._suggest_flags()}")

    def __len__(self) -> int:
        return len(self.columns[0].cells)

    @property
    def names(self) -> list[str]:
        """The names of the columns, in order."""
        return [column.name for column in self.columns]

    @property
    def is_text(self) -> bool:
        """Whether the file is delimited text, and not Excel or Parquet."""
        return self.path.suffix.lower() not in EXCEL + PARQUET

    def select_rows(self, chosen: Mask | slice) -> "Table":
        """Return a table of only the chosen rows, which shares this one's list of notes."""
        return replace(self, columns=[column.select_rows(chosen) for column in self.columns])

    def find_all(self, name: str, others: Collection[str] = ()) -> list[Column]:
        """Return every column of this name, ignoring case and spacing if none matches exactly.

        A column whose name is in `others` is known to be another one, so it must match exactly.
        """
        exact = [column for column in self.columns if column.name == name.strip()]
        alike = (column for column in self.columns if normalise(column.name) == normalise(name))
        return exact or [column for column in alike if column.name not in others]

    def find(self, names: Sequence[str], others: Collection[str] = ()) -> list[Column]:
        """Return the one column of each name, refusing a name that has none or several.

        Names are matched as in `find_all`, which also explains `others`.
        """
        found = [self.find_all(name, others) for name in names]
        if absent := [name for name, columns in zip(names, found, strict=True) if not columns]:
            advice = self._explain_absence(absent, len(names))
            raise SublaceError(f"{self.path} has no column {quote_list(absent)}. {advice}")
        for name, columns in zip(names, found, strict=True):
            if len(columns) > 1:
                raise SublaceError(
                    f"{self.path} has {len(columns)} columns named {quote(name)}. Rename or "
                    "remove all but one."
                )
        return [columns[0] for columns in found]

    def check_header(self) -> None:
        """Refuse a header that looks like data, which a target such as 1 could match by chance."""
        if self.options.header is None and self._lacks_header():
            raise SublaceError(
                f"The first row of {self.path} looks like data: {quote_list(self.names)}. Pass "
                f"{self._suggest_whitespace()}{_NO_HEADER}, or --header if these are the names."
            )

    def _lacks_header(self) -> bool:
        """Return whether at least half of the names are numbers, other than a plain count."""
        names = [name for name in self.names if name]
        if self.path.suffix.lower() in PARQUET:
            return False
        if any(names == [str(start + n) for n in range(len(names))] for start in (0, 1)):
            return False
        numeric = [all(map(_NUMBER.fullmatch, re.split(r"[\s;]+", name))) for name in names]
        return 2 * sum(numeric) >= len(names)

    def _suggest_whitespace(self) -> str:
        """Return "--sep whitespace and " if a first cell holds several numbers, or else ""."""
        cells = [column.cells.iloc[0] for column in self.columns]
        spaced = any(sum(bool(_NUMBER.fullmatch(w)) for w in cell.split()) > 2 for cell in cells)
        return "--sep whitespace and " if spaced and self.is_text else ""

    def _explain_absence(self, absent: list[str], wanted: int) -> str:
        """Return advice on the `absent` names, which are among `wanted` names that were sought.

        If some were found, the table was read correctly. If none was, the cause may be a title
        above the header, a misspelling or a wrong reading flag.
        """
        keys = {normalise(name): name for name in self.names if name}
        present = f"Its columns are {quote_list(keys.values(), 20) or 'unnamed'}."
        if len(absent) < wanted:
            return f"{present} Add or rename what is absent."
        if row := self._find_row_with(absent[0]):
            header = " and --header" if self.options.header is False else ""
            return f"{present} If row {row} is the header, pass --skip-rows {row - 1}{header}."
        if self.options.header is False:
            return (
                f"Under --no-header, the columns are named 1 to {len(self.columns)}. If there "
                "should be more, pass --sep, as in --sep whitespace."
            )
        sought = normalise(absent[0])
        close = [each for each in keys if each.startswith(sought)]
        close = close or difflib.get_close_matches(sought, keys, 1, 0.75)
        guess = f" Did you mean {keys[close[0]]!r}?" if close and len(keys) > 1 else ""
        return f"{present}{guess} {self._suggest_flags()}"

    def _find_row_with(self, name: str) -> int | None:
        """Return the number of the first row near the top that holds `name`, or None.

        Such a row is probably the real header, below a title. The title may have suggested the
        wrong separator, so the name may be only a part of a cell.
        """
        if _NUMBER.fullmatch(name) or self.path.suffix.lower() in PARQUET:
            return None
        tops = (column.cells.iloc[:_TITLE_ROWS].items() for column in self.columns)
        rows = (
            row
            for top in tops
            for row, cell in top
            if normalise(name) in map(normalise, [cell, *re.split("[,;\t]", cell)])
        )
        return min(rows, default=None)

    def _suggest_flags(self) -> str:
        """Return the reading flags to try when this kind of file seems to be misread."""
        if self.path.suffix.lower() in PARQUET:
            return "Check that it is the right file."
        split = "--sep if it was split wrongly (--sep ',' for a single column)"
        return (
            f"Pass {split if self.is_text else '--sheet if the table is on another sheet'}, "
            "--skip-rows with the number of rows above the header, or --no-header if there is none."
        )
