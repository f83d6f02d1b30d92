"""The running moments of SGD's iterates."""

from collections import deque

import torch
from torch import Tensor

from sublace.errors import SublaceError


class Moments:
    """Updated as in Welford (1962), since the mean square less the squared mean would cancel."""

    def __init__(self, rank: int) -> None:
        self.count = 0
        self.last: deque[Tensor] = deque(maxlen=rank)
        self._mean = self._squares = torch.zeros((), dtype=torch.float64)

    def add(self, iterate: Tensor) -> None:
        self.count += 1
        gap = iterate.double() - self._mean
        self._mean = self._mean + gap / self.count
        self._squares = self._squares + gap * (iterate - self._mean)
        self.last.append(iterate)

    @property
    def mean(self) -> Tensor:
        self._require(1)
        return self._mean

    @property
    def variance(self) -> Tensor:
        self._require(2)
        return self._squares / self.count

    def _require(self, count: int) -> None:
        if self.count < count:
            raise SublaceError(f"This needs {count} iterates, and has {self.count}. Collect more.")
