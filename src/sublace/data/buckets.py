"""Regroups padded sequences by length, so that no time is spent on their padding."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from sublace.data.batch import Batch, join_batches, map_leaves

_LENGTH_STEP = 4
_TOKENS_PER_BATCH = 1024


def strip_padding(
    batches: Iterable[Batch], same_output: Callable[[Batch, Batch], bool]
) -> Iterator[Batch]:
    """Yield the same examples regrouped by length, and cut short where `attention_mask` ends.

    That is done only if `same_output` finds that a padded example and its cut form give the
    same output. Otherwise the batches pass unchanged, as do those without a mask.
    """
    buckets: dict[Hashable, list[Batch]] = {}
    harmless: bool | None = None
    for batch in batches:
        lengths = _measure_lengths(batch)
        if lengths is not None and harmless is None:
            shortest = batch[[int(lengths.argmin())]]
            if lengths.min() < batch.inputs["attention_mask"].shape[1]:
                harmless = same_output(shortest, _truncate(shortest, int(lengths.min())))
        if lengths is None or harmless is False:
            yield batch
            continue
        for length in lengths.unique().tolist():
            group = _truncate(batch[(lengths == length).nonzero()[:, 0].tolist()], length)
            bucket = buckets.setdefault(group.signature(), [])
            bucket.append(group)
            if length * sum(map(len, bucket)) >= _TOKENS_PER_BATCH:
                yield join_batches(buckets.pop(group.signature()))
    yield from map(join_batches, buckets.values())


def _measure_lengths(batch: Batch) -> Tensor | None:
    """Return where each sequence's trailing padding starts, rounded up, with shape (example,).

    The result is None if the batch has no 2-D `attention_mask`, or cannot be joined to others.
    """
    mask = batch.attention_mask
    if mask is None or mask.dim() != 2 or not batch.joinable:
        return None
    ends = ((mask != 0).cpu() * torch.arange(1, mask.shape[1] + 1)).amax(1).clamp(min=1)
    return (-(-ends // _LENGTH_STEP) * _LENGTH_STEP).clamp(max=mask.shape[1])


def _truncate(batch: Batch, length: int) -> Batch:
    """Return the batch with each input that is shaped like its mask cut to `length` positions."""
    padded = batch.inputs["attention_mask"].shape

    def cut(leaf: object) -> object:
        return leaf[:, :length] if isinstance(leaf, Tensor) and leaf.shape[:2] == padded else leaf

    return replace(batch, inputs=map_leaves(cut, batch.inputs))
