"""Words the quotations, lists and counts in one-line messages."""

import sys
from collections.abc import Iterable


def quote(text: str) -> str:
    """Return the text in quotation marks, cut to 60 characters."""
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def quote_list(texts: Iterable[str], most: int = 5) -> str:
    """Quote the first `most` texts and count the rest, as in "'a', 'b' and 3 more"."""
    every = list(texts)
    shown = ", ".join(map(quote, every[:most]))
    return shown if len(every) <= most else f"{shown} and {len(every) - most:,} more"


def pluralise(number: int, noun: str) -> str:
    """Return a count with its noun, as in "1 row" or "2,000 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def print_notes(notes: Iterable[str]) -> None:
    """Print each note to stderr, on a line of its own."""
    for note in notes:
        print(f"Note: {note}", file=sys.stderr)
