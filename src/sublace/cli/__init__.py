"""The `sublace` command. Each subcommand imports what it needs, so that --help stays quick."""

import typer

from sublace.cli import commands
from sublace.cli.failures import OneLineErrors

app = typer.Typer(cls=OneLineErrors, add_completion=False, no_args_is_help=True)


@app.callback()
def main() -> None:
    """Calibrated uncertainty for a trained PyTorch network, or for a table."""


app.command()(commands.demo)
app.command()(commands.fit)
app.command()(commands.predict)
