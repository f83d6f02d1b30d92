"""Writes the tables and figures of the studies and the benchmarks into the manual."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy.stats import sem

from studies.settings import MANUAL, PAGES


def table(name: str, rows: Sequence[Mapping[str, object]], page: str = "studies.md") -> None:
    """Replace the table that follows the comment `<!-- table: name -->`."""
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    markdown = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    found = _find(name, page)
    text = found.string[: found.start(1)] + markdown + found.string[found.end(1) :]
    PAGES.mkdir(parents=True, exist_ok=True)
    (PAGES / page).write_text(text, encoding="utf-8")


def read(name: str, page: str = "studies.md") -> list[dict[str, str]]:
    """Return the rows of a table that `table` wrote."""
    lines = _find(name, page)[1].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]


def _find(name: str, page: str) -> re.Match[str]:
    source = PAGES / page if (PAGES / page).exists() else MANUAL / page
    mark = f"<!-- table: {name} -->"
    if found := re.search(rf"{mark}\n((?:\|.*\n)*)", source.read_text(encoding="utf-8")):
        return found
    raise SystemExit(f"{source} has no line {mark} under which to put the table.")


def figure(name: str, drawn: Figure) -> None:
    PAGES.mkdir(parents=True, exist_ok=True)
    drawn.savefig(PAGES / f"{name}.png", dpi=100)


def standard_error(values: ArrayLike) -> float:
    return float(sem(values)) if len(values) > 1 else 0.0


def estimate(values: ArrayLike, style: str = ".2f") -> str:
    """The mean, and its standard error if there are several values."""
    error = f" ± {standard_error(values):{style.lstrip('+')}}" if len(values) > 1 else ""
    return f"{np.mean(values):{style}}{error}"


def plain(title: str) -> str:
    """For a figure, which has no Markdown."""
    return title.replace("`", "")
