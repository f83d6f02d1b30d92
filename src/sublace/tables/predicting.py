"""`sublace predict`: from a saved model and a table to a CSV file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from sublace import files
from sublace.errors import SublaceError
from sublace.progress import tracked
from sublace.tables.column import Column
from sublace.tables.doubts import check_numbers, suspected_markers
from sublace.tables.features import Number
from sublace.tables.model import TableModel
from sublace.tables.options import ReadOptions
from sublace.tables.reading import read
from sublace.tables.table import Table
from sublace.tables.wording import counted, quoted, tell

_ROWS_AT_ONCE = 4096
_FORMULA = r"(?![-+]\d*[.,]?\d+$)[-+=@\uff0b\uff0d\uff1d\uff20]"


def predict(
    saved: Path, path: Path, given: ReadOptions, out: Path, level: float, keep: Sequence[str]
) -> None:
    model = TableModel.load(saved)
    remembered = model.source.options_for(path).left_open_by(given)
    reminder = [f"Read with {remembered.flags()}, as in the fit."] if remembered.flags() else []
    try:
        table = read(path, remembered | given)
        columns = matched(model, table)
        kept = table.find(keep)
    except SublaceError as error:
        raise SublaceError(" ".join([str(error), *reminder])) from error
    _write(model, columns, kept, level, out)
    tell(reminder + table.notes)
    print(f"Wrote {counted(len(table), 'row')} to {out}.")


def matched(model: TableModel, table: Table) -> list[Column]:
    """A checked column for each of the model's features."""
    if table.options.header is False:
        table = _named_by_position(model, table)
    columns = table.find([feature.name for feature in model.features], model.source.names)
    pairs = list(zip(model.features, columns, strict=True))
    numbers = [column for feature, column in pairs if isinstance(feature, Number)]
    check_numbers(numbers, "")
    table.notes.extend(suspected_markers(numbers))
    table.notes.extend(note for feature, column in pairs for note in feature.surprises(column))
    return columns


def _named_by_position(model: TableModel, table: Table) -> Table:
    names = model.source.names
    if len(table.columns) == len(names) - 1:
        names = [name for name in names if name != model.target.name]
        table.notes.append("Took the one absent column for the target.")
    if len(table.columns) != len(names):
        raise SublaceError(
            f"{table.path} has {counted(len(table.columns), 'column')} and no header. It needs the "
            f"{len(names)} of the fit, with or without the target. Check --sep, or pass --header."
        )
    pairs = zip(table.columns, names, strict=True)
    return replace(table, columns=[replace(column, name=name) for column, name in pairs])


def _write(
    model: TableModel, columns: list[Column], kept: list[Column], level: float, out: Path
) -> None:
    rows = range(len(columns[0].cells))
    chunks = (rows[start : start + _ROWS_AT_ONCE] for start in rows[::_ROWS_AT_ONCE])
    with files.replacing(out) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        for chunk in tracked(chunks, "Predicting", len(rows), None):
            part = slice(chunk.start, chunk.stop)
            frame = model.predict([column.rows(part) for column in columns], level)
            for column in kept:
                if column.name in frame:
                    raise SublaceError(
                        f"The output would have two columns named {quoted(column.name)}. Rename "
                        "the column, or give it to --keep only once."
                    )
                frame[column.name] = column.cells.iloc[part].to_numpy(object)
            _inert(frame).to_csv(file, header=chunk.start == 0, index=False, lineterminator="\n")


def _inert(frame: pd.DataFrame) -> pd.DataFrame:
    """With an apostrophe before any text that a spreadsheet would run as a formula."""

    def escaped(texts: pd.Series) -> pd.Series:
        # The csv module leaves a lone carriage return unquoted, which would end the row.
        texts = texts.astype(object).str.replace("\r\n?", "\n", regex=True)
        return texts.str.replace(f"^(?={_FORMULA})", "'", regex=True)

    for name in frame.columns.difference(frame.select_dtypes("number").columns):
        frame[name] = escaped(frame[name])
    return frame.set_axis(escaped(frame.columns.to_series()), axis=1)
