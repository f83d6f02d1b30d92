"""A batch of examples, whatever the structure of its inputs."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.transfers import send, when_read

Rows = slice | list[int] | NDArray[np.int64]
"""Some examples of a batch."""
PAIRS = "sublace.pairs"
"""The one key of a mapping that marks the inputs under it as (example, 2, ...) pairs."""


class Known(NamedTuple):
    """What is known of each example besides its target, as `Observed` describes it.

    Each field is None, or a float64 tensor with a row for each example.
    """

    weight: Tensor | None = None
    noise: Tensor | None = None
    exposure: Tensor | None = None

    @classmethod
    def join(cls, parts: Iterable["Known"]) -> "Known":
        """Concatenate the fields of several batches, which all have the same ones."""
        columns = zip(*parts, strict=True)
        return cls(*(None if each[0] is None else torch.cat(each) for each in columns))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the fields that are there."""
        return tuple(name for name, t in zip(self._fields, self, strict=True) if t is not None)

    def apply(self, function: Callable[[Tensor], Tensor]) -> "Known":
        """Return the result of `function` on each field that is there."""
        return Known(*(None if each is None else function(each) for each in self))


@dataclass(frozen=True)
class Batch:
    """Some examples: their inputs, their targets if any, and where they came from.

    The inputs may be nested. A leaf is one of the values at the ends of that nesting.
    """

    inputs: Any
    """A tensor, or tuples, lists and mappings of tensors and other values."""
    targets: Tensor | None
    origins: Tensor
    """The number of the user's batch that each example came from, for error messages."""
    source: str = "the data"
    """What error messages call the data."""
    known: Known = Known()  # noqa: RUF009 (a tuple cannot change)

    def __len__(self) -> int:
        return self.origins.shape[0]

    def __getitem__(self, rows: Rows) -> Self:
        return self.rows(rows)

    def rows(self, rows: Rows | Tensor, shared: object = None) -> Self:
        """Return the examples at `rows` as a batch.

        An input without a row for each example is left whole, and so is the input `shared`.
        """
        index = rows if isinstance(rows, slice | Tensor) else torch.from_numpy(np.array(rows, int))

        def pick(tensor: Tensor) -> Tensor:
            return tensor[index if isinstance(index, slice) else send(index, tensor.device)]

        def cut(leaf: Any) -> Any:
            if leaf is shared or not self.has_rows(leaf):
                return leaf
            if isinstance(leaf, Tensor):
                return pick(leaf)
            return leaf[index] if isinstance(index, slice) else [leaf[r] for r in index.tolist()]

        targets = None if self.targets is None else pick(self.targets)
        inputs, known = map_leaves(cut, self.inputs), self.known.apply(pick)
        return type(self)(inputs, targets, pick(self.origins), self.source, known)

    def copy(self) -> Self:
        """Return the batch with its input and target tensors cloned."""
        inputs, targets = clone_leaves((self.inputs, self.targets))
        return replace(self, inputs=inputs, targets=targets, known=self.known.apply(Tensor.clone))

    def detached(self, device: str | None = None) -> Self:
        """Return a copy without any graph, which is small to pickle, on a `device` if given."""

        def move(leaf: Any) -> Any:
            return leaf.detach().to(device, copy=True) if isinstance(leaf, Tensor) else leaf

        inputs, targets = map_leaves(move, (self.inputs, self.targets))
        return replace(self, inputs=inputs, targets=targets, known=self.known.apply(move))

    def has_rows(self, leaf: object) -> bool:
        """Say whether an input looks as if it held one row for each example."""
        if isinstance(leaf, Tensor):
            return leaf.layout == torch.strided and leaf.shape[:1] == self.origins.shape
        return isinstance(leaf, list) and len(leaf) == len(self)

    def signature(self, sizes: bool = True) -> Hashable:
        """Return a key that is equal for batches whose inputs and targets can be concatenated.

        With `sizes` false it ignores the lengths of the axes, so that batches of one kind match
        even if, say, their sequences differ in length.
        """

        def describe(leaf: Any) -> Hashable:
            if isinstance(leaf, list):
                return "list", self.has_rows(leaf)
            if self.has_rows(leaf):
                return leaf.dtype, leaf.shape[1:] if sizes else leaf.dim()
            if _is_constant(leaf):
                return repr(leaf)
            return type(leaf).__name__, getattr(leaf, "shape", None) if sizes else None

        names = tuple(self.inputs) if isinstance(self.inputs, Mapping) else None
        known = (each for each in self.known if each is not None)
        return names, *map(describe, leaves((self.inputs, self.targets, *known)))

    @property
    def positional(self) -> tuple[Any, ...]:
        """The inputs as a tuple: a tuple's or a list's items, or else the one input."""
        return tuple(self.inputs) if type(self.inputs) in (tuple, list) else (self.inputs,)

    @property
    def arity(self) -> int:
        """The number of positional inputs. A mapping counts as one."""
        paired = isinstance(self.inputs, dict) and PAIRS in self.inputs
        return len((replace(self, inputs=self.inputs[PAIRS]) if paired else self).positional)

    @property
    def attention_mask(self) -> Tensor | None:
        """The input of that name, which marks the positions that are not padding, if any."""
        mask = self.inputs.get("attention_mask") if isinstance(self.inputs, Mapping) else None
        return mask if isinstance(mask, Tensor) else None

    @property
    def padding_mask(self) -> Tensor | None:
        """The `attention_mask`, or else a later input that looks like one under any name."""
        tables = (t for t in tensor_leaves(self.inputs)[1:] if self.has_rows(t) and t.dim() == 2)
        masks = (t for t in tables if ((t == 0) | (t == 1)).all() and t.any(1).all())
        return next(masks, None) if self.attention_mask is None else self.attention_mask

    @property
    def joinable(self) -> bool:
        """Whether each input is a constant or a tensor of rows, as `join_batches` needs."""
        return all(
            (isinstance(leaf, Tensor) and self.has_rows(leaf)) or _is_constant(leaf)
            for leaf in leaves(self.inputs)
        )

    def inputs_for(self, device: torch.device, dtype: torch.dtype | None) -> Any:
        """Return a copy of the inputs on `device`, the floating-point ones in `dtype` if given."""

        def move(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf.to(device) if hasattr(leaf, "to") else leaf
            # A copy, since a model may write to its inputs and cannot save an inference tensor.
            return send(leaf, device, dtype if leaf.is_floating_point() else None, copy=True)

        return map_leaves(move, self.inputs)

    def refuse(self, faulty: Tensor, problem: str | Callable[[], str]) -> None:
        """Raise `problem`, naming the user's batch, if the mask `faulty` is true anywhere.

        A function may word the problem. In a `one_read` block, a GPU's mask is read at its end.
        """

        def judge(found: Tensor) -> None:
            if found:
                example = int(faulty.nonzero()[0, 0]) if self.has_rows(faulty) else 0
                raise self.error(problem if isinstance(problem, str) else problem(), example)

        when_read(faulty.any(), judge)

    def error(self, problem: str, example: int = 0) -> SublaceError:
        """Return an error that states a `problem` and names the user's batch with `example`."""
        return SublaceError(f"In batch {int(self.origins[example])} of {self.source}, {problem}")


def join_batches(batches: Sequence[Batch]) -> Batch:
    """Concatenate joinable batches that have the same signature."""
    first = batches[0]
    if len(batches) == 1:
        return first
    columns = zip(*(leaves((batch.inputs, batch.targets)) for batch in batches), strict=True)
    joined = (torch.cat(column) if first.has_rows(column[0]) else column[0] for column in columns)
    inputs, targets = map_leaves(lambda _: next(joined), (first.inputs, first.targets))
    origins = torch.cat([batch.origins for batch in batches])
    return Batch(inputs, targets, origins, first.source, Known.join(b.known for b in batches))


def leaves(tree: Any) -> Iterator[Any]:
    """Yield the values at the ends of nested tuples, lists and mappings, in order."""
    if isinstance(tree, Mapping):
        tree = tuple(tree.values())
    if _has_branches(tree):
        for branch in tree:
            yield from leaves(branch)
    else:
        yield tree


def tensor_leaves(tree: Any) -> list[Tensor]:
    """Return the tensors inside nested tuples, lists and mappings, in order."""
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild nested tuples, lists and mappings with `function` applied to each leaf value."""
    if _has_branches(tree):
        return type(tree)(map_leaves(function, branch) for branch in tree)
    if not isinstance(tree, Mapping):
        return function(tree)
    mapped = copy.copy(tree) if isinstance(tree, dict) else {}  # of the same subclass
    mapped.update({key: map_leaves(function, branch) for key, branch in tree.items()})
    return mapped


def clone_leaves(tree: Any) -> Any:
    """Rebuild nested tuples, lists and mappings with each tensor in them cloned."""
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, tree)


def as_tensor(leaf: Any) -> Any:
    """Turn a numeric array or data frame into a tensor, and leave anything else as it is."""
    array = leaf.to_numpy() if hasattr(leaf, "to_numpy") else leaf
    if isinstance(array, np.ndarray) and array.dtype.kind in "biufc":
        return torch.from_numpy(np.require(array, requirements=["C", "W"]))
    return leaf


def _has_branches(tree: Any) -> bool:
    """Say whether a value is a tuple or a list to look inside, and not a leaf.

    A named tuple, such as a PackedSequence, is a leaf, and so is a list of numbers or text.
    """
    if type(tree) is list:
        return not all(isinstance(item, int | float | str) for item in tree)
    return type(tree) is tuple


def _is_constant(leaf: object) -> bool:
    """Say whether an input is None or a plain number, and so the same for every example."""
    return leaf is None or isinstance(leaf, bool | int | float)
