"""A uniform sample of the examples that stream past."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from sublace.data.batch import Batch

_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Reservoir:
    """Each example draws a key, and those of the smallest keys stay, whatever the batch size."""

    def __init__(self, capacity: int, seed: int) -> None:
        self._capacity, self._seed = capacity, seed
        self._held: list[tuple[Batch, NDArray[np.float64]]] = []
        self.complete = False

    @classmethod
    def pooled(cls, reservoirs: Sequence["Reservoir"]) -> "Reservoir":
        """Of all their streams together."""
        pool = cls(reservoirs[0]._capacity, 0)
        pool._held = [each for reservoir in reservoirs for each in reservoir._held]
        return pool

    def tap(self, batches: Iterable[Batch], divisible: bool) -> Iterator[Batch]:
        """Pass the batches on. Those that are not `divisible` stay or go whole."""
        random, threshold, count = np.random.default_rng(self._seed), 1.0, 0
        self._held = []
        for batch in batches:
            keys = random.random(len(batch)) if divisible else np.full(len(batch), random.random())
            for kept, own in self._below(
                [(batch, keys)], min(threshold, self._last(keys, self._capacity))
            ):
                self._held.append((kept.on_cpu(), own))  # a loader may reuse its memory
                count += len(own)
            if count > 2 * self._capacity:
                threshold = self._last(self._keys(), self._capacity)
                self._held, count = self._below(self._held, threshold), self._capacity
            yield batch
        self.complete = True

    def sample(self, count: int) -> list[Batch]:
        """About `count` examples in their own order, and at most the capacity."""
        return [batch for batch, _ in self._below(self._held, self._last(self._keys(), count))]

    def _keys(self) -> NDArray[np.float64]:
        return np.concatenate([keys for _, keys in self._held])

    def _last(self, keys: NDArray[np.float64], count: int) -> float:
        """The largest key that stays."""
        return float(np.sort(keys)[: min(max(1, count), self._capacity)][-1])

    @staticmethod
    def _below(
        held: list[tuple[Batch, NDArray[np.float64]]], threshold: float
    ) -> list[tuple[Batch, NDArray[np.float64]]]:
        found = ((batch, keys, np.flatnonzero(keys <= threshold)) for batch, keys in held)
        return [
            (batch if len(rows) == len(batch) else batch[rows.tolist()], keys[rows])
            for batch, keys, rows in found
            if len(rows)
        ]


def thinned(batches: Iterable[Batch], share: float, divisible: bool) -> Iterator[Batch]:
    """That share of the examples, evenly spread and in step with no period of the data."""
    seen = 0
    for batch in batches:
        places = seen + np.arange(len(batch) if divisible else 1)
        seen += len(places)
        if len(rows := np.flatnonzero(places * _GOLDEN_RATIO % 1 < share)):
            yield batch[rows.tolist()] if divisible else batch
