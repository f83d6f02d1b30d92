"""The `sublace` command. Each subcommand imports what it needs, so that --help stays quick."""

from pathlib import Path
from typing import Annotated

import typer

from sublace.cli import tables
from sublace.cli.failures import OneLineErrors
from sublace.cli.paths import figure_path

app = typer.Typer(cls=OneLineErrors, add_completion=False, no_args_is_help=True)


@app.callback()
def main() -> None:
    """Calibrated uncertainty for a trained PyTorch network, or for a table."""


@app.command()
def demo(
    out: Annotated[
        Path, typer.Option(help="Where to write the figure.", callback=figure_path)
    ] = Path("sublace-demo.png"),
) -> None:
    """Train a small CNN on digits, and compare it with its posterior as the digits rotate."""
    from sublace.demo import run

    run(out)


app.command()(tables.fit)
app.command()(tables.predict)
