"""Draws the rows that a calibration works on, and deals them into parts that share none."""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from sublace.data.batch import Batch, join_batches, tensor_leaves
from sublace.model.runner import Runner
from sublace.problem import Problem


def deal_rows(batches: Sequence[Batch], runner: Runner, parts: int, seed: int) -> list[list[Batch]]:
    """Deal examples at random into equal `parts`, whatever their order and their batches were.

    A batch that the model cannot take in pieces goes to one part whole.
    """
    groups: dict[str, list[Batch]] = {}
    for number, batch in enumerate(batches):
        alike = batch.joinable and runner.divisible(batch)
        groups.setdefault(repr(batch.signature() if alike else number), []).append(batch)
    random, dealt = np.random.default_rng(seed), 0
    hands: list[list[Batch]] = [[] for _ in range(parts)]
    for key in sorted(groups):
        joined = join_batches(groups[key])
        if not runner.divisible(joined):
            hands[dealt % parts].append(joined)
            dealt += 1
            continue
        order = np.argsort(_hash_rows(joined), kind="stable")[random.permutation(len(joined))]
        for offset in range(min(parts, len(joined))):
            hands[(dealt + offset) % parts].append(joined[order[offset::parts].tolist()])
        dealt += len(joined)
    return hands


def deal_thinly(batches: Sequence[Batch], problem: Problem, most: float) -> list[list[Batch]]:
    """Deal examples into as few parts as leave about `most` of them in each."""
    parts = max(1, round(count_rows(batches) / max(1, most)))
    return list(filter(None, deal_rows(batches, problem.runner, parts, problem.seed)))


def thin_rows(batches: Sequence[Batch], problem: Problem, most: float) -> list[Batch]:
    """Return about `most` random examples of some batches, or all if they are fewer."""
    return deal_thinly(batches, problem, most)[0]


def count_rows(batches: Iterable[Batch]) -> int:
    """Count the examples in some batches."""
    return sum(map(len, batches))


def _hash_rows(batch: Batch) -> list[int]:
    """Return a hash of each example's bytes, by which examples have an order of their own."""
    hashes = [0] * len(batch)
    for tensor in filter(batch.has_rows, tensor_leaves((batch.inputs, batch.targets))):
        rows = tensor.reshape(-1).clone().view(torch.uint8).view(len(batch), -1).numpy()
        hashes = [zlib.crc32(row, before) for row, before in zip(rows, hashes, strict=True)]
    return hashes
