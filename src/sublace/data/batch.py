"""A batch of examples, whatever the structure of its inputs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sublace.errors import SublaceError


@dataclass(frozen=True)
class Batch:
    inputs: Any
    """A tensor, or tuples, lists and mappings of tensors and other values."""
    targets: Tensor | None
    origins: Tensor
    """(example,): the number of the user's batch that each example came from, for errors."""
    source: str = "the data"

    def __len__(self) -> int:
        return self.origins.shape[0]

    def __getitem__(self, rows: slice | list[int]) -> Batch:
        return self.rows(rows)

    def rows(self, rows: slice | list[int] | Tensor, shared: object = None) -> Batch:
        """Some of the examples. The input `shared` is left whole, whatever it looks like."""

        def cut(leaf: Any) -> Any:
            if leaf is shared or not self.has_rows(leaf):
                return leaf
            if isinstance(leaf, list) and isinstance(rows, list):
                return [leaf[row] for row in rows]
            return leaf[rows]

        targets = None if self.targets is None else self.targets[rows]
        return Batch(map_leaves(cut, self.inputs), targets, self.origins[rows], self.source)

    def copy(self) -> Batch:
        return replace(self, inputs=cloned(self.inputs), targets=cloned(self.targets))

    def on_cpu(self) -> Batch:
        """A copy that is small to pickle, and holds on to no device."""

        def move(leaf: Any) -> Any:
            return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf

        return replace(self, inputs=map_leaves(move, self.inputs), targets=move(self.targets))

    def has_rows(self, leaf: object) -> bool:
        """Whether an input looks as if it held one row for each example."""
        if isinstance(leaf, Tensor):
            return leaf.layout == torch.strided and leaf.shape[:1] == self.origins.shape
        return isinstance(leaf, list) and len(leaf) == len(self)

    def signature(self, sizes: bool = True) -> Hashable:
        """What batches must have in common to be joined; without `sizes`, to be of one kind."""

        def describe(leaf: Any) -> Hashable:
            if isinstance(leaf, list):
                return "list", self.has_rows(leaf)
            if self.has_rows(leaf):
                return leaf.dtype, leaf.shape[1:] if sizes else leaf.dim()
            if _is_constant(leaf):
                return repr(leaf)
            return type(leaf).__name__, getattr(leaf, "shape", None) if sizes else None

        names = tuple(self.inputs) if isinstance(self.inputs, Mapping) else None
        return names, *map(describe, leaves((self.inputs, self.targets)))

    @property
    def positional(self) -> tuple[Any, ...]:
        return tuple(self.inputs) if type(self.inputs) in (tuple, list) else (self.inputs,)

    @property
    def arity(self) -> int:
        return len(self.positional)

    @property
    def joinable(self) -> bool:
        return all(
            (isinstance(leaf, Tensor) and self.has_rows(leaf)) or _is_constant(leaf)
            for leaf in leaves(self.inputs)
        )

    def inputs_for(self, device: torch.device, dtype: torch.dtype | None) -> Any:
        """The inputs on the model's device, the real-valued ones in `dtype` if given."""

        def move(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf.to(device) if hasattr(leaf, "to") else leaf
            # A copy, since a model may write to its inputs and cannot save an inference tensor.
            return leaf.to(device, dtype if leaf.is_floating_point() else None, copy=True)

        return map_leaves(move, self.inputs)

    def refuse(self, faulty: Tensor, problem: str) -> None:
        """Raise, naming the user's batch, if `faulty` is true anywhere."""
        if faulty.any():
            example = int(faulty.nonzero()[0, 0]) if self.has_rows(faulty) else 0
            raise self.error(problem, example)

    def error(self, problem: str, example: int = 0) -> SublaceError:
        return SublaceError(f"In batch {int(self.origins[example])} of {self.source}, {problem}")


def join(batches: Sequence[Batch]) -> Batch:
    """Concatenate joinable batches that have the same signature."""
    first = batches[0]
    if len(batches) == 1:
        return first
    columns = zip(*(leaves((batch.inputs, batch.targets)) for batch in batches), strict=True)
    joined = (torch.cat(column) if first.has_rows(column[0]) else column[0] for column in columns)
    inputs, targets = map_leaves(lambda _: next(joined), (first.inputs, first.targets))
    return Batch(inputs, targets, torch.cat([batch.origins for batch in batches]), first.source)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Mapping):
        tree = tuple(tree.values())
    if _has_branches(tree):
        for branch in tree:
            yield from leaves(branch)
    else:
        yield tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if _has_branches(tree):
        return type(tree)(map_leaves(function, branch) for branch in tree)
    if not isinstance(tree, Mapping):
        return function(tree)
    mapped = copy.copy(tree) if isinstance(tree, dict) else {}  # of the same subclass
    mapped.update({key: map_leaves(function, branch) for key, branch in tree.items()})
    return mapped


def cloned(tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, tree)


def as_tensor(leaf: Any) -> Any:
    """Turn a numeric array or data frame into a tensor, and leave anything else as it is."""
    array = leaf.to_numpy() if hasattr(leaf, "to_numpy") else leaf
    if isinstance(array, np.ndarray) and array.dtype.kind in "biufc":
        return torch.from_numpy(np.require(array, requirements=["C", "W"]))
    return leaf


def _has_branches(tree: Any) -> bool:
    """A named tuple, such as a PackedSequence, is a leaf, and so is a list of numbers or text."""
    if type(tree) is list:
        return not all(isinstance(item, int | float | str) for item in tree)
    return type(tree) is tuple


def _is_constant(leaf: object) -> bool:
    return leaf is None or isinstance(leaf, bool | int | float)
