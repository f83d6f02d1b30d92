"""Reads a delimited, Excel or Parquet file as a table of text, by one pandas call."""

import csv
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from pyarrow import parquet

from sublace.base.errors import SublaceError
from sublace.cli.tables.column import TEXT, Column
from sublace.cli.tables.options import EXCEL, PARQUET, SEPARATORS, ReadOptions
from sublace.cli.tables.table import Table
from sublace.cli.tables.wording import pluralise, quote_list

MAX_ROWS = 5_000_000
MAX_BYTES = 10**9
MAX_CELLS = 200_000_000

_LAYOUT = (
    "If a title or an empty line is above the header, pass --skip-rows with the number of such "
    "lines. Otherwise pass the separator, as in --sep ',' (also for a single column) or --sep "
    "whitespace, with --no-header if the columns have no names, or correct that line."
)


def read_table(path: Path, options: ReadOptions) -> Table:
    """Read a file in the format that its suffix names, or refuse it with a remedy.

    The cells stay text, since only a whole column shows whether 007 or NA is a word.
    """
    suffix = path.suffix.lower()
    notes: list[str] = []
    try:
        _check_size(path, path.stat().st_size, MAX_BYTES, "bytes")
        if suffix in PARQUET:
            return _read_parquet(path, options)
        cells = _read_sheet(path, options, notes) if suffix in EXCEL else _read_text(path, options)
    except SublaceError:
        raise
    except OSError as error:
        raise SublaceError(f"Cannot read {path}: {error.strerror or error}.") from error
    except UnicodeError as error:
        raise SublaceError(
            f"{path} is not {options.encoding or 'UTF-8'} text. Pass its encoding, such as "
            "--encoding cp1252 or --encoding utf-16. An Excel or Parquet file needs its extension."
        ) from error
    except (csv.Error, pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        if not path.stat().st_size:
            raise SublaceError(f"{path} is empty. Export the table again.") from error
        cause = str(error).strip()
        raise SublaceError(f"Cannot split {path} into columns ({cause}). {_LAYOUT}") from error
    except Exception as error:  # each reader has its own family of errors
        raise SublaceError(
            f"{path} is damaged, or not a {suffix or 'text'} file ({error}). Export it again."
        ) from error
    return _build_table(path, cells, options, notes)


def _check_size(path: Path, size: int, limit: int, unit: str) -> None:
    """Refuse a file whose `size`, counted in `unit`, is past the limit."""
    if size > limit:
        raise SublaceError(
            f"{path} is past the limit of {limit:,} {unit}. Fit on a sample, or predict in parts."
        )


def _read_text(path: Path, options: ReadOptions) -> pd.DataFrame:
    """Return the cells of a delimited text file, with its header and empty rows among them."""
    above = (options.skip_rows or 0) + (options.header is not False)
    with path.open("rb") as file:  # far quicker than parsing up to the limit
        lines = sum(block.count(b"\n") for block in iter(partial(file.read, 2**20), b""))
    _check_size(path, lines - above, MAX_ROWS, "rows")
    separator = SEPARATORS.get(options.sep or "auto", options.sep)
    return pd.read_csv(
        path,
        sep=separator,
        engine="python" if separator is None else "c",
        encoding=options.encoding or "utf-8-sig",
        skiprows=options.skip_rows,
        nrows=MAX_ROWS + 2,
        header=None,
        dtype=TEXT,
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,  # so that messages give true row numbers
    )


def _read_sheet(path: Path, options: ReadOptions, notes: list[str]) -> pd.DataFrame:
    """Return the cells of a workbook's chosen sheet as text, with its header among them.

    If there are several sheets and none was chosen, the first is read and a note says so.
    """
    with pd.ExcelFile(path, engine="calamine") as book:
        names = book.sheet_names
        choices = {str(number): name for number, name in enumerate(names, 1)}
        choices |= {name.casefold(): name for name in names}
        sheet = names[0] if options.sheet is None else choices.get(options.sheet.casefold())
        if sheet is None:
            raise SublaceError(
                f"{path} has no sheet {options.sheet!r}. Pass --sheet with a number from 1, or one "
                f"of {quote_list(names, 20)}."
            )
        if options.sheet is None and len(names) > 1:
            sheets = quote_list(names)
            notes.append(f"Read the first of the sheets {sheets}. --sheet picks another.")
        cells = pd.read_excel(
            book, sheet, skiprows=options.skip_rows, header=None, dtype=object, na_filter=False
        )
    return cells.map(partial(_spell_cell, options.point), na_action="ignore")


def _spell_cell(point: str, value: Any) -> str:
    """Return a stored value as it would be typed, with `point` as a number's decimal mark.

    A stored number then agrees with those that its column holds as text.
    """
    return str(value).replace(".", point) if isinstance(value, float) else str(value)


def _read_parquet(path: Path, options: ReadOptions) -> Table:
    """Read a Parquet file as a table of text, in which a named index becomes a column."""
    shape = parquet.read_metadata(path)
    _check_size(path, shape.num_rows, MAX_ROWS, "rows")
    _check_size(path, shape.num_rows * shape.num_columns, MAX_CELLS, "cells")
    frame = pd.read_parquet(path)
    frame = frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)
    frame.index += 1
    columns = []
    for name, values in frame.items():
        # As objects, lists and raw bytes become text too, and are then dropped like any other.
        cells = _to_text(values.map(str, na_action="ignore") if values.dtype == object else values)
        if pd.api.types.is_float_dtype(values):
            cells = cells.str.replace(".", options.point, regex=False)
        columns.append(Column(str(name).strip(), cells, options))
    return Table(path, columns, options)


def _to_text(values: pd.Series) -> pd.Series:
    """Return the values as stripped text, with "" for each missing one."""
    return values.astype(TEXT).fillna("").str.strip()


def _build_table(path: Path, cells: pd.DataFrame, options: ReadOptions, notes: list[str]) -> Table:
    """Make a table of raw cells: drop the empty rows, and name the columns from the header.

    The rows keep their numbers in the file. With whitespace as the separator, a short row is
    refused, since nothing shows which of its values is absent.
    """
    cells = pd.DataFrame({position: _to_text(values) for position, values in cells.items()})
    cells.index += 1 + (options.skip_rows or 0)
    filled = (cells != "").any(axis=1).astype(bool)
    empty, cells = cells.index[~filled], cells[filled]
    first_row = 1 + (options.skip_rows or 0)
    if options.header is False or cells.empty:
        names = [str(position + 1) for position in range(cells.shape[1])]
    else:
        names, first_row, cells = list(cells.iloc[0]), int(cells.index[0]) + 1, cells.iloc[1:]
    _check_size(path, len(cells), MAX_ROWS, "rows")
    columns = [Column(n, cells[p], options) for n, p in zip(names, cells.columns, strict=True)]
    table = Table(path, columns, options, notes, first_row)
    if SEPARATORS.get(options.sep or "") == r"\s+" and table.is_text:
        short = cells.index[cells.iloc[:, -1] == ""]
        if len(short):
            raise SublaceError(
                f"Row {short[0]} of {path} has too few values, and spaces do not show which is "
                "absent. Write NA in its place, or pass --skip-rows if a title is above it."
            )
    if len(gaps := empty[(empty > cells.index[0]) & (empty < cells.index[-1])]):
        notes.append(
            f"Skipped {pluralise(len(gaps), 'empty row')} inside the table, from row {gaps[0]}."
        )
    return table
