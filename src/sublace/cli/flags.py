"""The flags that say how a table is written, which `sublace fit` and `sublace predict` share."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from sublace.cli.tables.options import ReadOptions

Text = str | None


def _flag(text: str, *names: str, **settings: Any) -> Any:
    """Declare a flag whose help, `text`, appears under the heading "Reading the table"."""
    return typer.Option(*names, help=text, rich_help_panel="Reading the table", **settings)


def _collect_options(
    sep: Annotated[Text, _flag("A character, tab, whitespace or auto (the default).")] = None,
    decimal: Annotated[Text, _flag("The decimal mark: . (the default) or a comma.")] = None,
    thousands: Annotated[Text, _flag("The mark between thousands: , . ' space or none.")] = None,
    encoding: Annotated[Text, _flag("Such as cp1252 or utf-16. The default is utf-8.")] = None,
    skip_rows: Annotated[int | None, _flag("How many rows are above the header.", min=0)] = None,
    sheet: Annotated[Text, _flag("An Excel sheet's name, or its number from 1.")] = None,
    header: Annotated[
        bool | None,
        _flag("With no header, the columns are named 1, 2, 3 and so on.", "--header/--no-header"),
    ] = None,
    missing: Annotated[
        list[str] | None, _flag("A marker of missing values. Repeat it for more.")
    ] = None,
    day_first: Annotated[
        bool | None, _flag("The order in a date such as 01/02/2024.", "--day-first/--month-first")
    ] = None,
) -> ReadOptions:
    """Gather the values of the reading flags, which this signature declares for Typer."""
    markers = tuple(missing or ())
    return ReadOptions(
        sep, decimal, thousands, encoding, skip_rows, sheet, header, markers, day_first
    )


def add_reading_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the reading flags in place of its first parameter.

    That parameter then receives the flags' values as one `ReadOptions`.
    """
    flags = inspect.signature(_collect_options).parameters
    _, *own = inspect.signature(command).parameters.values()

    @wraps(command)
    def with_flags(**arguments: Any) -> None:
        command(_collect_options(*(arguments.pop(name) for name in flags)), **arguments)

    # Typer builds the command's flags from this signature.
    vars(with_flags)["__signature__"] = inspect.Signature([*own, *flags.values()])
    return with_flags
