"""The training data in minibatches."""

import math
from collections.abc import Iterable, Iterator

import torch

from sublace.base import randomness
from sublace.base.errors import positive_integer
from sublace.data.batch import Batch, join_batches, tensor_leaves
from sublace.data.digest import Digest
from sublace.model.runner import Runner
from sublace.problem import Problem


class Minibatches:
    """The training data in batches of about `size` examples. Its length is that of an epoch.

    Data that fit half the memory budget are held, and shuffled for each epoch. Others come in
    their loader's order. So do those of a loader that augments its examples, which shows as two
    passes that differ.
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
        """Yield one epoch to train on, with a lone example doubled unless the batch size is 1."""
        runner = self._problem.runner
        return (double_if_single(runner, b) if self._size > 1 else b for b in self.each_once())

    def each_once(self) -> Iterator[Batch]:
        """Yield one epoch, in which every example comes exactly once."""
        if self._held is None:
            return self._problem.runner.chunks(self._problem.data, lambda _: self._size)
        # Of nearly equal sizes, so that no step rests on a few examples.
        return map(self._held.rows, randomness.permutation(self.examples).tensor_split(self._count))

    def forever(self) -> Iterator[Batch]:
        """Yield the batches of one epoch after another, without end."""
        while True:
            yield from self

    def _all_at_once(self) -> Batch | None:
        """Return all the data as one batch, or None if they are too large, ragged or augmented."""
        problem, first = self._problem, self._problem.data.first
        if not (first.joinable and problem.runner.divisible(first)):
            return None
        batches, room = [], problem.budget // 2
        for batch in problem.data:
            room -= sum(tensor.nbytes for tensor in tensor_leaves((batch.inputs, batch.targets)))
            if room < 0 or batch.signature() != first.signature():
                return None
            batches.append(batch.copy())
        same = _digest(batches).matches(_digest(problem.data), ordered=False, tolerance=1e-11)
        return join_batches(batches) if same and batches else None


def own_batch_size(problem: Problem, size: int) -> int:
    """Return this rank's part, rounded up, of a minibatch of `size` examples from all the ranks."""
    if problem.ranks.size == 1:
        return size
    steps = math.ceil(problem.count(problem.data) / positive_integer("batch_size", size))
    return math.ceil((problem.data.examples or 1) / steps)


def double_if_single(runner: Runner, batch: Batch) -> Batch:
    """Return a batch of one example with that example twice, and any other batch unchanged.

    BatchNorm cannot train on one example, and `squeeze()` would drop its axis.
    """
    return batch[[0, 0]] if len(batch) == 1 and runner.divisible(batch) else batch


def _digest(batches: Iterable[Batch]) -> Digest:
    """Digest a weighted sum of each example's entries, which a flip or a crop changes."""
    digest = Digest()
    for batch in batches:
        for tensor in tensor_leaves((batch.inputs, batch.targets)):
            rows = tensor.reshape(len(batch), -1).double()
            digest.add(rows.abs() @ torch.arange(1, rows.shape[1] + 1).to(rows))
    return digest
