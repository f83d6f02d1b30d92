"""Reads batches from one batch, a dataset or a loader."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from sublace.data.batch import Batch, as_tensor, leaves, map_leaves
from sublace.data.huggingface import as_model_reads
from sublace.errors import SublaceError
from sublace.fingerprint import checksum
from sublace.ranks import Ranks
from sublace.runner import Runner

_DATASET_BATCH = 64


class Reader:
    """The user's data as a stream of `Batch`es that can be read many times.

    Args:
        data: One batch, a `Dataset`, or a re-iterable of batches.
        runner: The model. It settles whether a dataset without a length yields examples or
            batches, and how it would read its own labels.
        arity: Left out for labelled data. For inputs alone, the number of positional arguments
            of the model, which tells a pair of inputs from an input and its target.
        name: What errors call the data.
    """

    def __init__(
        self,
        data: Any,
        runner: Runner,
        arity: int | None = None,
        name: str = "the data",
        digested: bool = False,
    ) -> None:
        self._digested = digested
        self.digest = 0
        """Of the inputs of the latest complete pass, if they are `digested`."""
        self._name = name
        self._runner = runner
        self._arity = arity
        self._single = False
        self._items = self._as_items(as_tensor(data))
        self.examples: int | None = None
        """Known once the data have been read through."""
        self._stream: Iterator[Batch] | None = None
        self.first = self._begin()

    def _begin(self) -> Batch:
        stream = self._read()
        if (first := next(stream, None)) is None:
            raise self._empty()
        self._stream = itertools.chain([first], stream)
        return first

    def _empty(self) -> SublaceError:
        return SublaceError(f"{self._name.capitalize()} are empty. Pass at least one example.")

    def __iter__(self) -> Iterator[Batch]:
        # The first pass continues the stream that `first` came from.
        stream, self._stream = self._stream, None
        return self._read() if stream is None else stream

    @property
    def expected_examples(self) -> int | None:
        """For a progress bar."""
        if self.examples is None and isinstance(self._items, Sized):
            try:
                return len(self._items) * len(self.first)
            except TypeError:  # a loader has __len__ even where its dataset has none
                return None
        return self.examples

    def _read(self) -> Iterator[Batch]:
        examples = digest = 0
        for number, item in enumerate(self._items):
            batch = self._parse(item, number)
            examples += len(batch)
            if self._digested:
                tensors = (leaf for leaf in leaves(batch.inputs) if isinstance(leaf, Tensor))
                digest = hash((digest, *map(checksum, tensors)))
            if len(batch):
                yield batch
        if self.examples not in (None, examples):
            raise SublaceError(
                f"{self._name.capitalize()} gave {self.examples} examples on one pass and "
                f"{examples} on the next. Pass data that can be read again, not a wrapper around a "
                "one-shot generator."
            )
        self.examples, self.digest = examples, digest

    def _as_items(self, data: Any) -> Iterable[Any]:
        positional = (
            isinstance(data, list)
            and len(data) == self._arity != 1
            and all(isinstance(as_tensor(item), Tensor) for item in data)
        )
        if positional or isinstance(data, tuple | Mapping | Tensor):
            self._single = True
            return [data]
        if isinstance(data, Iterator) and not isinstance(data, Dataset):
            raise SublaceError(
                f"{self._name.capitalize()} are a one-shot iterator, such as a generator, and may "
                "be needed more than once. Pass list(data), a Dataset or a DataLoader."
            )
        if type(data) is TensorDataset:
            return [list(data.tensors)]
        if isinstance(data, IterableDataset) or (
            isinstance(data, Dataset) and not isinstance(data, Sized)
        ):
            return _Collated(data, self._holds_batch)
        if isinstance(data, Dataset):
            return DataLoader(data, batch_size=_DATASET_BATCH)
        if isinstance(data, Iterable) and not isinstance(data, str):
            return data
        raise SublaceError(
            f"{self._name.capitalize()} are a {type(data).__name__}. Pass one batch (inputs, "
            "targets), a Dataset, or a list or loader of batches."
        )

    def _holds_batch(self, item: Any) -> bool:
        try:
            batch = self._parse(item, 0)
        except SublaceError:
            return False
        return batch.joinable and self._runner.is_batch(batch)

    def _parse(self, item: Any, number: int) -> Batch:
        item = map_leaves(as_tensor, item)
        targets = None
        if self._arity is None:
            inputs, targets = _split(item, f"batch {number} of {self._name}")
            if isinstance(item, Mapping) and self._runner.network.forward is None:
                inputs, targets = as_model_reads(self._runner.network.model, inputs, targets)
        else:
            inputs = self._without_targets(item)
        sizes = (
            len(leaf)
            for leaf in leaves((targets, inputs))
            if isinstance(leaf, list) or (isinstance(leaf, Tensor) and leaf.dim())
        )
        size = next(sizes, 1)
        return Batch(inputs, targets, torch.full((size,), number), self._name)

    def _without_targets(self, item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: value for key, value in item.items() if key != "labels"}
        if self._single or type(item) not in (tuple, list):
            return item
        nested = type(item[0]) in (tuple, list, dict)
        if self._arity != 1 and not nested:
            return item[: self._arity]
        return self._without_targets(item[0]) if isinstance(item[0], Mapping) else item[0]


class Shard(Reader):
    """One rank's data, which may be empty. `first` is the same on all ranks, as are its choices."""

    def __init__(
        self, data: Any, runner: Runner, arity: int | None, name: str, ranks: Ranks
    ) -> None:
        self._ranks = ranks
        super().__init__(data, runner, arity, name)

    def _begin(self) -> Batch:
        stream, few = self._read(), None
        if (own := next(stream, None)) is not None:
            self._stream, few = itertools.chain([own], stream), self._runner.sample(own).on_cpu()
        firsts = [first for first in self._ranks.gather(few, "starting") if first is not None]
        if not firsts:
            raise self._empty()
        return firsts[0]

    @property
    def expected_examples(self) -> int | None:
        return self.examples


def _split(item: Any, place: str) -> tuple[Any, Tensor]:
    if isinstance(item, Mapping) and "labels" in item:
        inputs = dict(item)
        targets = inputs.pop("labels")
    elif type(item) in (tuple, list) or (isinstance(item, tuple) and len(item) == 2):
        if len(item) != 2:
            raise SublaceError(
                f"In {place} there are {len(item)} items, not the two of "
                "(inputs, targets). Group several inputs as ((first, second), targets)."
            )
        inputs, targets = (map_leaves(as_tensor, part) for part in item)
    else:
        raise SublaceError(
            f"In {place} there are no targets. A batch is a tuple (inputs, "
            'targets) or a mapping with "labels", and a list at the top level holds batches.'
        )
    try:
        targets = torch.as_tensor(targets).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise SublaceError(
            f"In {place} the targets are not an array of numbers ({error})."
        ) from error
    if targets.dim() == 0:
        raise SublaceError(
            f"In {place} the target is a single number, so this is an example "
            "and not a batch. Wrap a list of examples in a DataLoader."
        )
    return inputs, targets


class _Collated:
    """A dataset without a length, in batches: its own, or else made from its examples."""

    def __init__(self, dataset: Any, holds_batch: Callable[[Any], bool]) -> None:
        self._dataset = dataset
        self._holds_batch = holds_batch

    def __iter__(self) -> Iterator[Any]:
        items = iter(self._dataset)
        head = list(itertools.islice(items, 1))
        items = itertools.chain(head, items)
        if head and self._holds_batch(head[0]):
            yield from items
        while examples := list(itertools.islice(items, _DATASET_BATCH)):
            yield default_collate(examples)
