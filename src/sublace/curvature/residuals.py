"""The residuals of a Gaussian likelihood, from which its noise is estimated."""

import math

import torch
from torch import Tensor

from sublace.likelihoods import Gaussian
from sublace.ranks import Ranks


class Residuals:
    def __init__(self, likelihood: Gaussian) -> None:
        self._likelihood = likelihood
        self._squares = torch.zeros(0, dtype=torch.float64)  # (column,)
        self._resolution = 0.0
        self.count = 0

    def add(self, output: Tensor, target: Tensor) -> None:
        squares = self._likelihood.by_column(target.double() - output).square().sum(0).cpu()
        largest = float(target.abs().max()) or 1.0
        self._add(squares, target.numel(), torch.finfo(output.dtype).eps * largest)

    def add_up(self, ranks: Ranks) -> None:
        shards = ranks.gather((self._squares, self.count, self._resolution), "summing residuals")
        self.count = 0
        for squares, count, resolution in shards:
            if count:
                self._add(squares, count, resolution)

    def _add(self, squares: Tensor, count: int, resolution: float) -> None:
        if self.count and squares.shape != self._squares.shape:
            # Columns that differ between batches are positions in a sequence, and share one level.
            self._squares, squares = self._squares.sum(0, True), squares.sum(0, True)
        self._squares = self._squares + squares if self.count else squares
        self.count += count
        self._resolution = max(self._resolution, resolution)

    def noise(self) -> Tensor:
        """(column,): the root mean square, and no less than the targets' own rounding."""
        return (self._squares / self._per_column).sqrt().clamp(min=self._resolution)

    def misfit(self, noise: Tensor) -> float:
        """The sum of the squared, standardised residuals."""
        return float((self._squares / noise**2).sum())

    def log_likelihood(self, noise: Tensor) -> float:
        normaliser = self._per_column * float((noise * math.sqrt(2 * math.pi)).log().sum())
        return -self.misfit(noise) / 2 - normaliser

    @property
    def _per_column(self) -> float:
        return self.count / len(self._squares)
