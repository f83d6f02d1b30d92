"""The running moments of SGD's iterates."""

from collections import deque

import torch
from torch import Tensor

from sublace.base.errors import SublaceError


class Moments:
    """The running mean and variance of SGD's iterates, and the `last` `rank` of the iterates.

    They are updated as in Welford (1962), since the mean square less the squared mean would cancel.
    """

    def __init__(self, rank: int) -> None:
        self.count = 0
        self.last: deque[Tensor] = deque(maxlen=rank)
        self.mean = self._squares = torch.zeros((), dtype=torch.float64, device="cpu")

    def add(self, iterate: Tensor) -> None:
        """Update the moments with one more iterate."""
        self.count += 1
        gap = iterate.double() - self.mean
        self.mean = self.mean + gap / self.count
        self._squares = self._squares + gap * (iterate - self.mean)
        self.last.append(iterate)

    @property
    def variance(self) -> Tensor:
        """The variance of each entry over the iterates so far, of which it needs at least two."""
        if self.count < 2:
            raise SublaceError(f"A variance needs 2 iterates, not {self.count}. Collect more.")
        return self._squares / self.count
