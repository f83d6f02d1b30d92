"""A uniform sample of the examples that stream past."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from sublace.data.batch import Batch, join_batches
from sublace.data.digest import GOLDEN_RATIO

_Keyed = tuple[Batch, NDArray[np.float64]]
"""Some examples, and the random key of each."""


class Reservoir:
    """A uniform random sample of up to `capacity` examples from a stream of batches.

    Each example draws a random key and those with the smallest keys stay, so the sample does not
    depend on the batch size. `complete` says whether `tap` has seen a whole stream.
    """

    def __init__(self, capacity: int, seed: int) -> None:
        self._capacity, self._seed = capacity, seed
        self._held: list[_Keyed] = []
        self._threshold, self._count, self.complete = 1.0, 0, False

    @classmethod
    def pooled(cls, reservoirs: Sequence["Reservoir"]) -> "Reservoir":
        """Return one reservoir that samples the streams of all the `reservoirs` together."""
        pool = cls(reservoirs[0]._capacity, 0)
        pool._held = [each for reservoir in reservoirs for each in reservoir._held]
        return pool

    def tap(self, batches: Iterable[Batch], divisible: bool) -> Iterator[Batch]:
        """Yield the batches unchanged, and draw a fresh sample from them as they pass.

        Unless they are `divisible` into examples, each batch is kept or dropped whole.
        """
        random = np.random.default_rng(self._seed)
        self._held, self._threshold, self._count = [], 1.0, 0
        for batch in batches:
            keys = random.random(len(batch)) if divisible else np.full(len(batch), random.random())
            self.add(batch, keys)
            yield batch
        self._move_to_cpu()
        self.complete = True

    def add(self, batch: Batch, keys: NDArray[np.float64]) -> None:
        """Offer some examples, each with a key drawn uniformly between 0 and 1."""
        threshold = min(self._threshold, self._cutoff(keys, self._capacity))
        for kept, kept_keys in _keep_up_to([(batch, keys)], threshold):
            self._held.append((kept.detached(), kept_keys))  # a loader may reuse its memory
            self._count += len(kept_keys)
        if self._count > 2 * self._capacity:
            self._threshold = self._cutoff(self._keys(), self._capacity)
            self._held, self._count = _keep_up_to(self._held, self._threshold), self._capacity

    def shuffled(self) -> Batch:
        """Return the whole sample as one batch, in the random order of its keys."""
        self._move_to_cpu()
        joined = join_batches([batch for batch, _ in self._held])
        return joined[self._keys().argsort()[: self._capacity]]

    def sample(self, count: int) -> list[Batch]:
        """Return about `count` examples, and at most the capacity, in the order of the stream."""
        return [batch for batch, _ in _keep_up_to(self._held, self._cutoff(self._keys(), count))]

    def _move_to_cpu(self) -> None:
        """Move the sample off any device. Doing so for each batch would make the host wait."""
        for number, (batch, keys) in enumerate(self._held):
            self._held[number] = batch.detached("cpu"), keys

    def _keys(self) -> NDArray[np.float64]:
        """Return the keys of all the examples that are held."""
        return np.concatenate([keys for _, keys in self._held])

    def _cutoff(self, keys: NDArray[np.float64], count: int) -> float:
        """Return the largest key that stays if `count` are kept, up to the capacity."""
        last = min(max(1, count), self._capacity, len(keys)) - 1
        return float(np.partition(keys, last)[last])


def _keep_up_to(held: list[_Keyed], threshold: float) -> list[_Keyed]:
    """Return the examples whose keys are at most `threshold`, together with those keys."""
    found = ((batch, keys, np.flatnonzero(keys <= threshold)) for batch, keys in held)
    return [
        (batch if len(rows) == len(batch) else batch[rows], keys[rows])
        for batch, keys, rows in found
        if len(rows)
    ]


def thin_batches(batches: Iterable[Batch], share: float, divisible: bool) -> Iterator[Batch]:
    """Yield a `share` of the examples, evenly spread but in step with no period of the data.

    Unless they are `divisible` into examples, each batch is kept or dropped whole.
    """
    seen = 0
    for batch in batches:
        places = seen + np.arange(len(batch) if divisible else 1)
        seen += len(places)
        if len(rows := np.flatnonzero(places * GOLDEN_RATIO % 1 < share)):
            yield batch[rows] if divisible else batch
