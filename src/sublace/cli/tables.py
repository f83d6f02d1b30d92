"""The arguments of `sublace fit` and `sublace predict`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from sublace.cli.paths import check_distinct, csv_path, figure_path, input_path, model_path
from sublace.tables.options import ReadOptions


class Task(StrEnum):
    regression = "regression"
    classification = "classification"


def _reading(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Reading the table", **settings)


def _columns(text: str) -> Any:
    return typer.Option(help=f"{text} Repeat it for more.", metavar="COLUMN")


def _level(level: float) -> float:
    if not 0 < level < 1:
        raise typer.BadParameter("Give a probability between 0 and 1, such as 0.95.")
    return level


_TABLE = "A CSV, TSV, Excel or Parquet file of up to 5,000,000 rows and 1 GB."

Table = Annotated[Path, typer.Argument(help=_TABLE, metavar="TABLE", callback=input_path)]
Sep = Annotated[str | None, _reading("A character, tab, whitespace or auto (the default).")]
Decimal = Annotated[str | None, _reading("The decimal mark: . (the default) or a comma.")]
Thousands = Annotated[str | None, _reading("The mark between thousands: , . ' space or none.")]
Encoding = Annotated[str | None, _reading("Such as cp1252 or utf-16. The default is utf-8.")]
SkipRows = Annotated[int | None, _reading("How many rows are above the header.", min=0)]
Sheet = Annotated[str | None, _reading("An Excel sheet's name, or its number from 1.")]
Header = Annotated[
    bool | None,
    _reading("With no header, the columns are named 1, 2, 3 and so on.", "--header/--no-header"),
]
Missing = Annotated[list[str] | None, _reading("A marker of missing values. Repeat it for more.")]


def fit(
    table: Table,
    target: Annotated[str, typer.Option(help="The column to predict.", metavar="COLUMN")],
    out: Annotated[Path, typer.Option(help="Where to write the model.", callback=model_path)],
    task: Annotated[
        Task | None,
        typer.Option(help="regression or classification, if not as detected.", metavar="TASK"),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Where to draw the calibration.", callback=figure_path)
    ] = None,
    drop: Annotated[list[str] | None, _columns("Leave a column out.")] = None,
    numeric: Annotated[list[str] | None, _columns("Use a column as numbers.")] = None,
    categorical: Annotated[list[str] | None, _columns("Use a column as categories.")] = None,
    seed: Annotated[
        int, typer.Option(help="For the split and the training.", metavar="N", min=0, max=10**9)
    ] = 0,
    sep: Sep = None,
    decimal: Decimal = None,
    thousands: Thousands = None,
    encoding: Encoding = None,
    skip_rows: SkipRows = None,
    sheet: Sheet = None,
    header: Header = None,
    missing: Missing = None,
) -> None:
    """Train a small network with a posterior on a table, and score it on held-out rows."""
    check_distinct({"TABLE": table, "--out": out, "--plot": plot})
    markers = tuple(missing or ())
    options = ReadOptions(sep, decimal, thousands, encoding, skip_rows, sheet, header, markers)

    from sublace.tables import fitting, planning

    roles = (tuple(names or ()) for names in (drop, numeric, categorical))
    fitting.fit(table, options, planning.Choices(target, task, *roles), out, plot, seed)


def predict(
    model: Annotated[
        Path, typer.Argument(help="A file from sublace fit.", metavar="MODEL", callback=input_path)
    ],
    table: Table,
    out: Annotated[Path, typer.Option(help="Where to write the CSV file.", callback=csv_path)],
    level: Annotated[
        float, typer.Option(help="The probability of a regression interval.", callback=_level)
    ] = 0.9,
    keep: Annotated[list[str] | None, _columns("Copy a column, such as an id.")] = None,
    sep: Sep = None,
    decimal: Decimal = None,
    thousands: Thousands = None,
    encoding: Encoding = None,
    skip_rows: SkipRows = None,
    sheet: Sheet = None,
    header: Header = None,
    missing: Missing = None,
) -> None:
    """Predict each row of a table, with its uncertainty. Reading flags default to the fit's."""
    check_distinct({"MODEL": model, "TABLE": table, "--out": out})
    markers = tuple(missing or ())
    options = ReadOptions(sep, decimal, thousands, encoding, skip_rows, sheet, header, markers)

    from sublace.tables import predicting

    predicting.predict(model, table, options, out, level, keep or ())
