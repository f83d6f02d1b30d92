"""`sublace predict`: from a saved model and a table to a CSV file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from sublace.base import files
from sublace.base.errors import SublaceError
from sublace.base.progress import track_examples
from sublace.cli.tables import dates
from sublace.cli.tables.column import Column, Floats
from sublace.cli.tables.design import read_error_bars
from sublace.cli.tables.doubts import check_numbers, find_suspect_markers, find_suspect_points
from sublace.cli.tables.features import Moment, Number
from sublace.cli.tables.model import TableModel
from sublace.cli.tables.options import ReadOptions
from sublace.cli.tables.predictor import Predictor
from sublace.cli.tables.reading import read_table
from sublace.cli.tables.table import Table
from sublace.cli.tables.wording import pluralise, print_notes, quote
from sublace.cli.tables.writing import escape_formulas, round_to_uncertainty

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class _Task:
    """One target's predictor, with the table's column for each feature, and any error bars."""

    predictor: Predictor
    columns: list[Column]
    bars: Floats | None

    def predict(self, rows: slice, level: float) -> pd.DataFrame:
        """Return the output table of some rows, with intervals of probability `level`."""
        columns = [column.select_rows(rows) for column in self.columns]
        return self.predictor.predict(
            columns, self.bars if self.bars is None else self.bars[rows], level
        )


def predict(
    saved: Path, path: Path, flags: ReadOptions, out: Path, level: float, keep: Sequence[str]
) -> None:
    """Apply the model in the file `saved` to the table at `path`, and write a CSV file to `out`.

    The table is read as in the fit, except where `flags` say otherwise. `level` is the probability
    of a regression interval, and `keep` names the columns to copy to the output.
    """
    model = TableModel.load(saved)
    remembered = model.source.choose_options(path).drop_overridden(flags)
    reminder = [f"Read with {remembered.flags()}, as in the fit."] if remembered.flags() else []
    try:
        table = read_table(path, remembered | flags)
        named = _name_by_position(model, table) if table.options.header is False else table
        tasks = [_match_columns(each, named, model.source.names) for each in model.predictors]
        kept = table.find(keep)
    except SublaceError as error:
        raise SublaceError(" ".join([str(error), *reminder])) from error
    written = _write_predictions(table, tasks, kept, level, model.tidy_output, out)
    if written > len(table):
        table.notes.append("Each empty row has a row of blanks in the output.")
    print_notes(dict.fromkeys(reminder + table.notes))
    print(f"Wrote {pluralise(written, 'row')} to {out}.")


def _match_columns(predictor: Predictor, table: Table, names: list[str]) -> _Task:
    """Find the table's column for each of the predictor's features, refusing unreadable cells.

    `names` are those of the training table. Missing values, unseen categories and suspect numbers
    are added to `table.notes`.
    """
    features = predictor.features
    columns = table.find([feature.name for feature in features], names)
    pairs = list(zip(features, columns, strict=True))
    numbers = [column for feature, column in pairs if isinstance(feature, Number)]
    check_numbers(numbers, "")
    table.notes.extend(find_suspect_markers(numbers))
    medians = [feature.median for feature in features if isinstance(feature, Number)]
    table.notes.extend(find_suspect_points(table, numbers, medians))
    for position, (feature, column) in enumerate(pairs):
        table.notes.extend(feature.describe_surprises(column))
        if isinstance(feature, Moment):
            columns[position] = dates.settle(column, feature.day_first)
    return _Task(predictor, columns, _find_error_bars(predictor.target.error_bar, table, names))


def _find_error_bars(name: str | None, table: Table, names: list[str]) -> Floats | None:
    """Return the error bars in the column `name`, if any, with a note on the rows without one."""
    if name is None:
        return None
    bars = np.full(len(table), np.nan)
    if table.find_all(name, names):
        bars = read_error_bars(table.find([name], names)[0], required=False)
    if count := int(np.isnan(bars).sum()):
        table.notes.append(
            f"Found no error bar {quote(name)} for {pluralise(count, 'row')}. The intervals there "
            "are for a measurement as noisy as those of the fit."
        )
    return bars


def _name_by_position(model: TableModel, table: Table) -> Table:
    """Give a headerless table the training table's column names, with or without the targets."""
    names, targets = model.source.names, [each.target.name for each in model.predictors]
    if len(table.columns) == len(names) - len(targets):
        names = [name for name in names if name not in targets]
        table.notes.append(f"Took the {pluralise(len(targets), 'absent column')} for the target.")
    if len(table.columns) != len(names):
        raise SublaceError(
            f"{table.path} has {pluralise(len(table.columns), 'column')} and no header. It needs "
            f"the {len(names)} of the fit, with or without the target. Check --sep, or pass "
            "--header."
        )
    pairs = zip(table.columns, names, strict=True)
    return replace(table, columns=[replace(column, name=name) for column, name in pairs])


def _write_predictions(
    table: Table, tasks: list[_Task], kept: list[Column], level: float, tidy: bool, out: Path
) -> int:
    """Predict in chunks, write the results and the `kept` columns as CSV, and count the rows.

    An empty row of the table gets a row of blanks. `tidy` numbers are rounded and have the table's
    decimal mark. The file at `out` is replaced only once every row is written.
    """
    rows, numbers, following = range(len(table)), table.columns[0].cells.index, table.first_row
    chunks = (rows[start : start + _ROWS_AT_ONCE] for start in rows[::_ROWS_AT_ONCE])
    marks = {"decimal": ",", "sep": ";"} if tidy and table.options.point == "," else {}
    with files.atomic_write(out) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        for chunk in track_examples(chunks, "Predicting", len(rows), None):
            part, frames = slice(chunk.start, chunk.stop), []
            for task in tasks:
                frame = task.predict(part, level)
                prefix = f"{task.predictor.target.name}_" if len(tasks) > 1 else ""
                frames.append((round_to_uncertainty(frame) if tidy else frame).add_prefix(prefix))
            frames += [pd.DataFrame({c.name: c.cells.iloc[part].to_numpy(object)}) for c in kept]
            frame = pd.concat(frames, axis=1).set_axis(numbers[part])
            if len(repeated := frame.columns[frame.columns.duplicated()]):
                raise SublaceError(
                    f"The output would have two columns named {quote(repeated[0])}. Rename the "
                    "column, or give it to --keep only once."
                )
            frame = escape_formulas(frame).reindex(range(following, frame.index[-1] + 1))
            frame.to_csv(file, header=chunk.start == 0, index=False, lineterminator="\n", **marks)
            following = frame.index[-1] + 1
    return following - table.first_row
