"""Writes measured rows into the tables of docs/benchmarks.md."""

import sys
from collections.abc import Iterable

from benchmarks.rows import Row

PAGE = "benchmarks.md"
_KEYS = "Job", "Workload", "Case"


def write(name: str, measured: Iterable[Row]) -> None:
    """Put rows in place of their predecessors in the named table, and keep its other rows.

    The table's header says which columns it takes. Its "Other run" is the ratio that is replaced.
    """
    # Imported here, to keep matplotlib out of the memory of the processes that measure.
    from studies import pages

    table = {_key(row): row for row in pages.read(name, PAGE)}
    columns = list(next(iter(table.values())))
    for row in measured:
        cells = row | {"Other run": table.get(_key(row), {}).get("Ratio", "")}
        if reason := _fault(cells, columns):
            print(f"Not written: {', '.join(_key(row))} ({reason})", file=sys.stderr)
        else:
            table[_key(row)] = {column: cells[column] for column in columns}
    pages.table(name, list(table.values()), PAGE)
    print(f"The table is in {pages.PAGES / PAGE}. Check the hardware that the page names.")


def _key(row: Row) -> tuple[str, ...]:
    return tuple(row[key] for key in _KEYS if key in row)


def _fault(row: Row, columns: list[str]) -> str | None:
    """Say why a row must not stand in the manual, if it must not."""
    if "random inputs" in row.get("Note", ""):
        return "random inputs"
    if row.get("Ratio") == "results differ":
        return "results differ"
    return next((f"no {column}" for column in columns if column not in row), None)
