"""Checks a directed graph, and walks it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from sublace.base.errors import SublaceError

Graph = dict[str, list[str]]
"""Each column's parents. Every column is a key, and comes after its parents."""


def sort_graph(parents: Mapping[str, Sequence[str]]) -> Graph:
    """Check the user's graph, and return it in order, with a key for each parent too."""
    if not isinstance(parents, Mapping) or not parents:
        raise SublaceError(
            f"parents must map at least one column to a list of its parents, not be {parents!r}. "
            'For example: {"wet": ["rain", "sprinkler"]}.'
        )
    own = {}
    for child, names in parents.items():
        if isinstance(names, str) or not isinstance(names, Collection):
            raise SublaceError(
                f"The parents of {child!r} must be a list of names, not {names!r}. For a column "
                "with no parent, give an empty list."
            )
        if wrong := [name for name in (child, *names) if not isinstance(name, str)]:
            raise SublaceError(
                f"A column's name must be text, not {wrong[0]!r}. Rename the columns, as with "
                "frame.rename(columns=str)."
            )
        # A set's order changes between processes, and the draws would change with it.
        own[child] = sorted(names) if isinstance(names, set) else list(dict.fromkeys(names))
    try:
        return {name: own.get(name, []) for name in TopologicalSorter(own).static_order()}
    except CycleError as error:
        cycle = " -> ".join(map(repr, error.args[1]))
        raise SublaceError(f"The graph has the cycle {cycle}. Remove one of its edges.") from None


def with_ancestors(graph: Graph, names: Iterable[str], cut: Collection[str] = ()) -> list[str]:
    """Return the `names` and their ancestors in order. Those that are `cut` have no parents."""
    found = set(names)
    for name in reversed(graph):
        if name in found and name not in cut:
            found.update(graph[name])
    return [name for name in graph if name in found]


def refuse_unknown(argument: str, names: Iterable[str], graph: Graph) -> None:
    """Raise an error if an `argument` names a column that is not in the graph."""
    if unknown := [name for name in names if name not in graph]:
        raise SublaceError(
            f"{argument} names {unknown[0]!r}, which is not in the graph. Use one of "
            f"{', '.join(map(repr, graph))}."
        )
