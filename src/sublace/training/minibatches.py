"""The training data in minibatches."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sublace.data.batch import Batch, join, leaves
from sublace.errors import positive_integer
from sublace.problem import Problem
from sublace.runner import Runner


class Minibatches:
    """Data that fit half the budget are held, and shuffled. Others come in their loader's order.

    So does a loader that augments its examples, which shows as two passes that differ.
    """

    def __init__(self, problem: Problem, size: int) -> None:
        self._problem, self._size = problem, positive_integer("batch_size", size)
        self._held = self._all_at_once()
        if self._held is None:
            sizes = list(map(len, self.each_once()))
            self.examples, self._count = sum(sizes), len(sizes)
        else:
            self.examples = len(self._held)
            most = max(1, self.examples // min(2, self._size))  # that leaves none alone
            self._count = min(math.ceil(self.examples / self._size), most)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Batch]:
        """One epoch, to train on."""
        runner = self._problem.runner
        return (not_alone(runner, b) if self._size > 1 else b for b in self.each_once())

    def each_once(self) -> Iterator[Batch]:
        if self._held is None:
            return self._problem.runner.chunks(self._problem.data, lambda _: self._size)
        # Of nearly equal sizes, so that no step rests on a few examples.
        return map(self._held.rows, torch.randperm(self.examples).tensor_split(self._count))

    def forever(self) -> Iterator[Batch]:
        while True:
            yield from self

    def _all_at_once(self) -> Batch | None:
        problem, first = self._problem, self._problem.data.first
        if not (first.joinable and problem.runner.divisible(first)):
            return None
        batches, room = [], problem.budget // 2
        for batch in problem.data:
            room -= sum(tensor.nbytes for tensor in _tensors(batch))
            if room < 0 or batch.signature() != first.signature():
                return None
            batches.append(batch.copy())
        again = sum(map(_total, problem.data))
        same = math.isclose(sum(map(_total, batches)), again, rel_tol=1e-11)
        return join(batches) if same else None


def not_alone(runner: Runner, batch: Batch) -> Batch:
    """A lone example twice: BatchNorm cannot train on one, and `squeeze()` would drop its axis."""
    return batch[[0, 0]] if len(batch) == 1 and runner.divisible(batch) else batch


def _tensors(batch: Batch) -> list[Tensor]:
    return [leaf for leaf in leaves((batch.inputs, batch.targets)) if isinstance(leaf, Tensor)]


def _total(batch: Batch) -> float:
    """A sum that the examples' order leaves alone, and that a flip or a crop changes."""
    rows = (tensor.reshape(len(batch), -1).double() for tensor in _tensors(batch))
    return sum(float(row.abs().sum(0) @ torch.arange(1, row.shape[1] + 1).to(row)) for row in rows)
