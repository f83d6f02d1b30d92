"""Reads batches from one batch, a dataset or a loader."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from sublace.base.errors import SublaceError
from sublace.base.randomness import iterate_with_own_draws
from sublace.base.ranks import Ranks
from sublace.base.transfers import read_together
from sublace.data.batch import Batch, as_tensor, leaves, map_leaves, tensor_leaves
from sublace.data.digest import Digest, hash_bits
from sublace.data.observed import Observed, split_observed
from sublace.data.overlap import Overlap
from sublace.data.pairs import mark_pairs
from sublace.model.columns import ColumnBatches, is_hugging_face
from sublace.model.groups import WithoutGroups, check_groups
from sublace.model.labels import has_sequence_labels, is_encoder_decoder
from sublace.model.runner import Runner

_DATASET_BATCH = 64


class Reader:
    """The user's data as a stream of `Batch`es that can be read many times.

    Its first batch is read at once, and kept as `first`.

    Args:
        data: One batch, a `Dataset`, or a re-iterable of batches.
        runner: The model. It settles whether a dataset without a length yields examples or
            batches, and how it would read its own labels.
        arity: Left out for labelled data. For inputs alone, the number of positional arguments
            of the model, which tells a pair of inputs from an input and its target.
        name: What errors call the data.
        digested: Whether to keep a `digest`, which shows when two passes gave different inputs.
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
        self.digest = Digest()
        """A summary of the inputs in the latest complete pass, if they are `digested`."""
        self._name = name
        self._runner = runner
        self._arity = arity
        self._single = False
        self._items = self._as_items(as_tensor(data))
        self.examples: int | None = None
        """The number of examples, known once the data have been read through."""
        self.overlap: Overlap | None = None
        """Validation examples to look for in the next complete pass."""
        self._stream: Iterator[Batch] | None = None
        self.first = self._read_first()

    def _read_first(self) -> Batch:
        """Start the first pass and return its first batch, which that pass will still yield."""
        stream = self._read()
        if (first := next(stream, None)) is None:
            raise self._empty_error()
        self._stream = itertools.chain([first], stream)
        return first

    def _empty_error(self) -> SublaceError:
        """Return the error for data that hold no examples."""
        return SublaceError(f"{self._name.capitalize()} are empty. Pass at least one example.")

    def __iter__(self) -> Iterator[Batch]:
        # The first pass continues the stream that `first` came from.
        stream, self._stream = self._stream, None
        stream = self._read() if stream is None else stream
        return stream if self.overlap is None else self._look_for(self.overlap, stream)

    def _look_for(self, overlap: Overlap, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yield the batches, and warn at their end if they held the validation examples."""
        for batch in batches:
            overlap.see(batch)
            yield batch
        self.overlap = None
        overlap.warn()

    @property
    def expected_examples(self) -> int | None:
        """The number of examples, an estimate of it or else None, for a progress bar."""
        if self.examples is None and isinstance(self._items, Sized):
            try:
                return len(self._items) * len(self.first)
            except TypeError:  # a loader has __len__ even where its dataset has none
                return None
        return self.examples

    def _read(self) -> Iterator[Batch]:
        """Yield the non-empty batches of one pass, and refuse data whose length has changed."""
        examples, hashes, fields = 0, list[list[Tensor]](), set[tuple[str, ...]]()
        for number, item in enumerate(iterate_with_own_draws(self._items)):
            batch = self._parse(item, number)
            examples += len(batch)
            if len(fields := fields | {batch.known.names}) > 1:
                raise batch.error("the fields of Observed change. Give every batch the same ones.")
            if self._digested:
                hashes.append(list(map(hash_bits, tensor_leaves(batch.inputs))))
            if len(batch):
                yield batch
        if self.examples not in (None, examples):
            raise SublaceError(
                f"{self._name.capitalize()} gave {self.examples} examples on one pass and "
                f"{examples} on the next. Pass data that can be read again, not a wrapper around a "
                "one-shot generator."
            )
        self.examples, self.digest = examples, _digest_batches(hashes)

    def _as_items(self, data: Any) -> Iterable[Any]:
        """Return the user's data, whatever its form, as a re-iterable of unparsed batches."""
        if is_hugging_face(data):
            return ColumnBatches(data, self._runner.network, labelled=self._arity is None)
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
        if isinstance(data, Dataset):
            if isinstance(data, IterableDataset) or not isinstance(data, Sized):
                return _Collated(data, self._holds_batch)
            return DataLoader(data, batch_size=_DATASET_BATCH)
        if isinstance(data, Iterable) and not isinstance(data, str):
            return data
        raise SublaceError(
            f"{self._name.capitalize()} are a {type(data).__name__}. Pass one batch (inputs, "
            "targets), a Dataset, or a list or loader of batches."
        )

    def _holds_batch(self, item: Any) -> bool:
        """Say whether a dataset's item is a batch of independent examples, not a single one."""
        try:
            batch = self._parse(item, 0)
            return batch.joinable and self._runner.probe(batch).divisible
        except SublaceError:
            return False

    def _parse(self, item: Any, number: int) -> Batch:
        """Turn the user's `item`, which is batch `number` of the data, into a `Batch`."""
        if isinstance(item, Batch):  # which was read before
            return item
        item = map_leaves(as_tensor, item)
        if self._arity is None:
            inputs, given = _split_targets(item, place := f"batch {number} of {self._name}")
            targets = _as_targets(given.values if isinstance(given, Observed) else given, place)
        else:
            inputs, given, targets = self._drop_targets(item), None, None
        sizes = (
            len(leaf)
            for leaf in leaves((targets, inputs))
            if isinstance(leaf, list) or (isinstance(leaf, Tensor) and leaf.dim())
        )
        batch = Batch(inputs, targets, torch.full((next(sizes, 1),), number), self._name)
        if isinstance(given, Observed):
            batch = replace(batch, known=split_observed(given, batch))
        if targets is not None and "pairs" in self._runner.network.results.forms:
            return mark_pairs(batch)
        if isinstance(self._runner.network.forward, WithoutGroups):
            return check_groups(batch)
        return (
            self._follow_labels(batch, item.get("labels")) if isinstance(item, Mapping) else batch
        )

    def _follow_labels(self, batch: Batch, labels: Any) -> Batch:
        """Do with a mapping's `labels` what the model itself would, since it never gets them."""
        network, scored = self._runner.network, batch.targets is not None
        labels = batch.targets if scored else labels
        usable = isinstance(labels, Tensor) and has_sequence_labels(labels)
        if (
            not usable
            or network.forward is not None
            or not (scored or is_encoder_decoder(network.running))
        ):
            return batch
        alignment = self._runner.alignment(replace(batch, targets=labels))
        inputs = alignment.add_decoder_inputs(network, batch.inputs, labels)
        return replace(
            batch, inputs=inputs, targets=alignment.align(inputs, labels) if scored else None
        )

    def _drop_targets(self, item: Any) -> Any:
        """Return the inputs of an item, without any targets that came with them."""
        if isinstance(item, Mapping):
            return {key: value for key, value in item.items() if key != "labels"}
        if self._single or type(item) not in (tuple, list):
            return item
        nested = type(item[0]) in (tuple, list, dict)
        if self._arity != 1 and not nested:
            return item[: self._arity]
        return self._drop_targets(item[0]) if isinstance(item[0], Mapping) else item[0]


class Shard(Reader):
    """A reader of one rank's share of the data, which may be empty.

    `first` is the same few examples on all ranks, so that all make the same choices from it.
    """

    def __init__(
        self, data: Any, runner: Runner, arity: int | None, name: str, ranks: Ranks
    ) -> None:
        self._ranks = ranks
        super().__init__(data, runner, arity, name)

    def _read_first(self) -> Batch:
        """Start the first pass, and return a few examples from the first rank that has any."""
        stream, few = self._read(), None
        if (own := next(stream, None)) is not None:
            self._stream = itertools.chain([own], stream)
            few = self._runner.sample(own).detached("cpu")
        firsts = [first for first in self._ranks.gather(few, "starting") if first is not None]
        if not firsts:
            raise self._empty_error()
        return firsts[0]

    @property
    def expected_examples(self) -> int | None:
        """The number of this rank's examples, once they have been read through."""
        return self.examples


def _digest_batches(hashes: list[list[Tensor]]) -> Digest:
    """Return the digest of a pass, given the hash of each tensor of each batch."""
    digest, found = Digest(), map(int, read_together([each for own in hashes for each in own]))
    for own in hashes:
        digest.add(torch.tensor([hash(tuple(itertools.islice(found, len(own)))) % 2**32]))
    return digest


def _split_targets(item: Any, place: str) -> tuple[Any, Any]:
    """Split a labelled item into its inputs and its targets. Errors name its `place`."""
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
    return inputs, targets


def _as_targets(given: Any, place: str) -> Tensor:
    """Return a batch's targets as a tensor. Errors name its `place`."""
    try:
        targets = torch.as_tensor(given).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        message = f"In {place} the targets are not an array of numbers ({error})."
        raise SublaceError(message) from error
    if targets.dim() == 0:
        raise SublaceError(
            f"In {place} the target is a single number, so this is an example "
            "and not a batch. Wrap a list of examples in a DataLoader."
        )
    return targets


class _Collated:
    """The batches of a dataset without a length: its items, or else collations of them.

    `holds_batch` says, from the first item, whether the items are batches already.
    """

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
