"""The sums over the data from which a likelihood's unknown noise is estimated."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from sublace.base.ranks import Ranks
from sublace.base.transfers import when_read
from sublace.likelihoods.shapes import for_each_output

if TYPE_CHECKING:
    from sublace.likelihoods.levels import NoiseLevels
    from sublace.likelihoods.term import Term

_CANDIDATES = 85


class NoiseSums(ABC):
    """Running (..., column) sums over the targets, whose weights add up to `count`."""

    def __init__(self, likelihood: NoiseLevels) -> None:
        self._likelihood = likelihood
        self._sums = torch.zeros(0, dtype=torch.float64)
        self._resolution = 0.0
        self.count = 0.0

    @abstractmethod
    def _summarise(self, output: Tensor, term: Term) -> Tensor:
        """Return a chunk's (..., column) sums."""

    @abstractmethod
    def noise(self) -> Tensor:
        """Return the (column,) levels under which the targets are likeliest."""

    def add(self, output: Tensor, term: Term) -> None:
        """Add a chunk's outputs and targets."""
        sums, target = self._summarise(output, term), term.target
        examples = sums.new_full((), len(target)) if term.weight is None else term.weight.sum()

        def add_sums(read: Tensor) -> None:
            resolution = torch.finfo(output.dtype).eps * (float(read[-1]) or 1.0)
            self._add(read[:-2].view(sums.shape), float(read[-2]) * target[0].numel(), resolution)

        when_read(torch.cat([sums.flatten(), examples[None], target.abs().max()[None]]), add_sums)

    def sum_over_ranks(self, ranks: Ranks) -> None:
        """Replace this process's sums with those over all the processes of a distributed fit."""
        shards = ranks.gather((self._sums, self.count, self._resolution), "summing residuals")
        self.count = 0.0
        for sums, count, resolution in shards:
            if count:
                self._add(sums, count, resolution)

    def estimate(self) -> NoiseLevels:
        """Return the likelihood with `noise()` as its noise."""
        return self._likelihood.with_settings(noise=self.noise())

    def _add(self, sums: Tensor, count: float, resolution: float) -> None:
        """Add the `sums` of `count` targets whose rounding error is `resolution`."""
        if self.count and sums.shape != self._sums.shape:
            # Columns that differ between batches are positions in a sequence, and share one level.
            self._sums, sums = self._sums.sum(-1, True), sums.sum(-1, True)
        self._sums = self._sums + sums if self.count else sums
        self.count += count
        self._resolution = max(self._resolution, resolution)

    def _sum_columns(self, values: Tensor, term: Term) -> Tensor:
        """Return the weighted (column,) sums of values in the shape of the targets."""
        if term.weight is not None:
            values = values * for_each_output(term.weight, values)
        return self._likelihood.by_column(values).sum(0)


class Residuals(NoiseSums):
    """A Gaussian's sum of squared residuals for each column."""

    def _summarise(self, output: Tensor, term: Term) -> Tensor:
        return self._sum_columns((term.target.double() - output).square(), term)

    def noise(self) -> Tensor:
        """Return each column's root mean square residual, or the targets' rounding if larger."""
        return (self._sums / self._per_column).sqrt().clamp(min=self._resolution)

    def misfit(self, likelihood: Any) -> float:
        """Return the sum of the squared residuals, each in units of the `likelihood`'s noise."""
        return float((self._sums / likelihood.noise**2).sum())

    def log_likelihood(self, likelihood: Any) -> float:
        """Return the log-density of all the targets under a Gaussian `likelihood`'s noise."""
        log_normaliser = float((likelihood.noise * math.sqrt(2 * math.pi)).log().sum())
        return -self.misfit(likelihood) / 2 - self._per_column * log_normaliser

    @property
    def _per_column(self) -> float:
        """The number of residuals in each column."""
        return self.count / len(self._sums)


class Profile(NoiseSums):
    """Each column's log-likelihood at a grid of levels, for a noise with no closed form.

    A spline through the grid finds the maximum, so that one pass over the data is enough.
    """

    def __init__(self, likelihood: NoiseLevels, least: float, most: float) -> None:
        super().__init__(likelihood)
        self._logs = np.linspace(math.log(least), math.log(most), _CANDIDATES)

    def _summarise(self, output: Tensor, term: Term) -> Tensor:
        given: Any = term.likelihood
        levels = torch.from_numpy(self._logs).exp()[:, None]
        candidates = (given.with_settings(noise=level, bars=None) for level in levels)
        densities = (each.log_densities(output, term.target) for each in candidates)
        return torch.stack([self._sum_columns(each, term) for each in densities])

    def noise(self) -> Tensor:
        from scipy.interpolate import make_interp_spline  # slow to import

        found = []
        for column in self._sums.T.numpy():
            best = int(column.argmax())
            near = slice(start := int(np.clip(best - 4, 0, _CANDIDATES - 9)), start + 9)
            ends = self._logs[np.clip([best - 1, best + 1], 0, _CANDIDATES - 1)]
            fine = np.linspace(ends[0], ends[1], 20_001)
            curve = make_interp_spline(self._logs[near], column[near], k=7)(fine)
            found.append(fine[curve.argmax()])
        return torch.tensor(found, dtype=torch.float64).exp()
