"""Refuses a bad path before the work, not after it.

A check of one path is a Typer callback: it returns the path, or raises `BadParameter`.
"""

import os
from itertools import combinations
from pathlib import Path

from typer import BadParameter

from sublace.cli.tables.options import EXCEL, PARQUET

_FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
_NOT_CSV = (".tsv", *EXCEL, *PARQUET)


def check_input(path: Path) -> Path:
    """Return the path of a file to read, refusing one that is not an existing regular file."""
    if not path.is_file():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise BadParameter(f"{path} {cause}. Give the path of a saved file.")
    return path


def check_table(path: Path) -> Path:
    """Return the path of a table to read, refusing a saved model given in its place."""
    with check_input(path).open("rb") as file:
        # A safetensors file starts with its JSON header's length, in eight bytes.
        is_model = file.read(9)[4:] == b"\0\0\0\0{"
    if is_model:
        raise BadParameter(
            f"{path} is a saved model, not a table. To predict, name the model first: "
            "sublace predict MODEL TABLE."
        )
    return path


def check_model(path: Path) -> Path:
    """Return the path to write a model to, refusing one that is named like a table."""
    if path.suffix.lower() in (".csv", *_NOT_CSV):
        raise BadParameter("The model is not a table. End its name in .safetensors.")
    return _check_output(path)


def check_csv(path: Path) -> Path:
    """Return the path to write predictions to, refusing the suffix of another table format."""
    if path.suffix.lower() in _NOT_CSV:
        raise BadParameter("The predictions are written as CSV. End the name in .csv.")
    return _check_output(path)


def check_figure(path: Path | None) -> Path | None:
    """Return the path to write a figure to, if any, refusing all but PNG, PDF and SVG."""
    if path is None:
        return None
    if path.suffix.lower() not in _FIGURE_SUFFIXES:
        raise BadParameter(f"End the name in one of {', '.join(_FIGURE_SUFFIXES)}.")
    return _check_output(path)


def check_report(path: Path | None) -> Path | None:
    """Return the path to write a report to, if any, refusing a name that is not a web page's."""
    if path is None:
        return None
    if path.suffix.lower() not in (".html", ".htm"):
        raise BadParameter("The report is written as HTML. End the name in .html.")
    return _check_output(path)


def check_distinct(paths: dict[str, Path | None]) -> None:
    """Refuse two paths to the same file. The keys name the arguments, for the message."""
    given = {name: path for name, path in paths.items() if path is not None}
    for (one, first), (other, second) in combinations(given.items(), 2):
        both_exist = first.exists() and second.exists()
        if first.samefile(second) if both_exist else first.resolve() == second.resolve():
            raise BadParameter(f"{one} and {other} are both {second}. Give each its own file.")


def _check_output(path: Path) -> Path:
    """Return the path of a file to write, refusing one that could not be written."""
    folder = path.resolve().parent
    if path.exists() and not path.is_file():
        raise BadParameter(f"{path} is not a regular file. Give the name of one.")
    if not folder.is_dir():
        raise BadParameter(f"The folder {folder} does not exist. Create it first.")
    if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise BadParameter(f"There is no permission to write {path}. Choose another place.")
    return path
