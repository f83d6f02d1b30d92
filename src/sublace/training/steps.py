"""The examples of each step of SGD, to which all the ranks of a process group contribute."""

import math
from collections.abc import Iterator
from itertools import chain, islice, pairwise

from sublace.data.batch import Batch
from sublace.problem import Problem
from sublace.training.minibatches import Minibatches, double_if_single, own_batch_size

Share = list[tuple[Batch, float]]
"""One rank's batches in a step, each with the weight of its mean loss. It may be empty."""


class Steps:
    """The training data in steps of about `size` examples. Its length is that of an epoch.

    Every rank takes the same number of steps, and spreads its own shard evenly over them. Each
    example has the same weight, whichever rank holds it. If the steps are `pooled`, the first rank
    gets all their examples and the others none, so that BatchNorm sees the shards side by side.
    """

    def __init__(self, problem: Problem, size: int, pooled: bool) -> None:
        self._problem, self._pooled = problem, pooled
        self._own = Minibatches(problem, own_batch_size(problem, size))
        counts = problem.ranks.gather((len(self._own), self._own.examples), "planning steps")
        self._count = max(batches for batches, _ in counts)
        self._weight = self._count / sum(examples for _, examples in counts)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Share]:
        """Yield this rank's share of each step of one epoch."""
        if self._problem.ranks.size == 1:
            yield from ([(batch, 1.0)] for batch in self._own)
            return
        runner, stream = self._problem.runner, self._own.each_once()
        starts = [math.ceil(step * len(self._own) / len(self)) for step in range(len(self))]
        # The last step takes all that is left, as a loader's number of batches may vary.
        for count in [*(end - start for start, end in pairwise(starts)), None]:
            own = [batch.copy() for batch in islice(stream, count)]
            batches = self._pool(own) if self._pooled else own
            yield [(double_if_single(runner, each), len(each) * self._weight) for each in batches]

    def forever(self) -> Iterator[Share]:
        """Yield the shares of one epoch after another, without end."""
        while True:
            yield from self

    def _pool(self, own: list[Batch]) -> list[Batch]:
        """Return all the ranks' batches on the first rank, joined where they can be."""
        ranks, runner = self._problem.ranks, self._problem.runner
        every = list(
            chain(*ranks.gather([batch.detached("cpu") for batch in own], "pooling a step"))
        )
        return [] if ranks.rank else list(runner.chunks(every, lambda _: sum(map(len, every))))
