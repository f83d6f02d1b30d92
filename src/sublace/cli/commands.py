"""The arguments of `sublace demo`, `sublace fit` and `sublace predict`.

A command's docstring is its --help text.
"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from sublace.cli import paths
from sublace.cli.flags import add_reading_flags
from sublace.cli.tables.options import ReadOptions


class Task(StrEnum):
    """The values of --task."""

    regression = "regression"
    classification = "classification"


def _column_flag(text: str) -> Any:
    """Declare a flag that names a column and may be repeated, with `text` as its help."""
    return Option(help=f"{text} Repeat it for more.", metavar="COLUMN")


def _design_flag(text: str) -> Any:
    """Declare a flag that names a column which says how the rows were measured."""
    return Option(help=text, metavar="COLUMN", rich_help_panel="How the rows were measured")


def _check_level(level: float) -> float:
    """Return the value of --level, refusing any but a probability strictly inside (0, 1)."""
    if not 0 < level < 1:
        raise BadParameter("Give a probability between 0 and 1, such as 0.95.")
    return level


_TABLE = "A CSV, TSV, Excel or Parquet file of up to 5,000,000 rows and 1 GB."
_TASK = "regression or classification, if not as detected."

Table = Annotated[Path, Argument(help=_TABLE, metavar="TABLE", callback=paths.check_table)]
Figure = Annotated[Path, Option(help="Where to write the figure.", callback=paths.check_figure)]


def demo(out: Figure = Path("sublace-demo.png")) -> None:
    """Train a small CNN on digits, and compare it with its posterior as the digits rotate."""
    from sublace.cli.demo import run_demo

    run_demo(out)


@add_reading_flags
def fit(
    options: ReadOptions,
    table: Table,
    target: Annotated[list[str], _column_flag("The column to predict.")],
    out: Annotated[Path, Option(help="Where to write the model.", callback=paths.check_model)],
    task: Annotated[Task | None, Option("--task", help=_TASK, metavar="TASK")] = None,
    plot: Annotated[
        Path | None, Option(help="Where to draw the calibration.", callback=paths.check_figure)
    ] = None,
    drop: Annotated[list[str] | None, _column_flag("Leave a column out.")] = None,
    numeric: Annotated[list[str] | None, _column_flag("Use a column as numbers.")] = None,
    categorical: Annotated[list[str] | None, _column_flag("Use a column as categories.")] = None,
    seed: Annotated[
        int, Option(help="For the split and the training.", metavar="N", min=0, max=10**9)
    ] = 0,
    report: Annotated[
        Path | None, Option(help="Where to write an HTML report.", callback=paths.check_report)
    ] = None,
    weight: Annotated[str | None, _design_flag("How many times each row counts.")] = None,
    error_bar: Annotated[
        list[str] | None, _design_flag("The target's standard deviation. One for each --target.")
    ] = None,
    group: Annotated[
        str | None, _design_flag("A subject or site, whose rows are held out together.")
    ] = None,
    time: Annotated[
        list[str] | None,
        _design_flag("The latest rows by it are held out. Repeat it to add a time of day."),
    ] = None,
) -> None:
    """Fit a model with uncertainty to every row of a table, and score it on held-out rows."""
    paths.check_distinct({"TABLE": table, "--out": out, "--plot": plot, "--report": report})
    if error_bar and len(error_bar) != len(target):
        raise BadParameter("Give one --error-bar for each --target, in the same order.")

    from sublace.cli.tables import fitting, planning

    drops, numbers, categories, times = (
        tuple(each or ()) for each in (drop, numeric, categorical, time)
    )
    shared = planning.Choices(
        target[0], task, drops, numbers, categories, weight, group=group, time=times
    )
    fitting.fit(table, options, shared.for_each(target, error_bar or []), out, plot, report, seed)


@add_reading_flags
def predict(
    options: ReadOptions,
    model: Annotated[
        Path, Argument(help="A file from sublace fit.", metavar="MODEL", callback=paths.check_input)
    ],
    table: Table,
    out: Annotated[Path, Option(help="Where to write the CSV file.", callback=paths.check_csv)],
    level: Annotated[
        float, Option(help="The probability of a regression interval.", callback=_check_level)
    ] = 0.9,
    keep: Annotated[list[str] | None, _column_flag("Copy a column, such as an id.")] = None,
) -> None:
    """Predict each row of a table, with its uncertainty. Reading flags default to the fit's."""
    paths.check_distinct({"MODEL": model, "TABLE": table, "--out": out})

    from sublace.cli.tables import predicting

    predicting.predict(model, table, options, out, level, keep or ())
