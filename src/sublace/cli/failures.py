"""Reports every failure as one line on stderr and a non-zero exit code."""

import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from sublace.base.errors import SublaceError

_INTERRUPTED = 130


class OneLineErrors(TyperGroup):
    """A group of commands that prints each error and warning as one line, with no traceback."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse the command line, and report a usage error in one line."""
        with _report_failures() if args else nullcontext():  # a bare `sublace` prints its help
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        """Run the chosen command, and report each warning or failure in one line."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a name may not suit the locale
        with _report_failures(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _print_line(f"Warning: {message}")
            return super().invoke(ctx)


@contextmanager
def _report_failures() -> Iterator[None]:
    """Turn an exception raised inside the block into a one-line message and an exit code."""
    try:
        yield
    except (typer.Exit, SystemExit, BrokenPipeError):
        raise
    except KeyboardInterrupt:
        _fail("Interrupted. No file was left half written.", _INTERRUPTED)
    except SublaceError as error:
        _fail(str(error))
    except MemoryError:
        _fail("Out of memory. Use fewer rows or columns.")
    except BaseException as error:  # a panic in a reader written in Rust is no Exception
        # Usage errors come from click or from typer's copy of it, depending on the version.
        if hasattr(error, "format_message"):
            _fail(error.format_message(), getattr(error, "exit_code", 2))
        _fail(f"Unexpected {type(error).__name__}: {error}")


def _fail(message: str, code: int = 1) -> NoReturn:
    """Print an error message and exit with `code`."""
    _print_line(f"Error: {message}")
    raise typer.Exit(code)


def _print_line(message: str) -> None:
    """Print a message to stderr, with its lines joined into one."""
    print(" ".join(line.strip() for line in message.splitlines()), file=sys.stderr)
