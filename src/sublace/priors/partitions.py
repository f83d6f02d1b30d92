"""A Dirichlet-process prior that ties weights, and a Gibbs sampler of its posterior."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

_FIRST_GROUPS = 16
_NEW_VALUES = 4
# A value moves along a grid of this many points. Their spacing is drawn from this range of powers
# of ten of the prior's width, since the likelihood's own width is not known.
_GRID = 12
_SPACINGS = -4.0, -0.5


class TiedChain:
    """A Markov chain over weights that each part draws from its own `G ~ DP(a, N(0, 1 / d))`.

    The weights that are equal within a part form a group. The chain starts from the given ones,
    rounded to a few values in each part.

    Args:
        weights: The (weight,) values of all the parts, one after another.
        sizes: The number of weights in each part.
        precisions: The d of each part.
        concentration: The a of all of them.
        log_likelihood: A function from (point, weight) values to (point,) log-likelihoods.
        random: The source of all that is random.
    """

    def __init__(
        self,
        weights: Vector,
        sizes: Sequence[int],
        precisions: Sequence[float],
        concentration: float,
        log_likelihood: Callable[[Vector], Vector],
        random: np.random.Generator,
    ) -> None:
        self._log_likelihood, self._random, self._new = log_likelihood, random, concentration
        self._parts = np.repeat(np.arange(len(sizes)), sizes)
        self._widths = np.repeat(precisions, sizes) ** -0.5
        parts = np.split(weights, np.cumsum(sizes)[:-1])
        self.weights = np.concatenate([_round_to_few(part) for part in parts])

    def groups(self) -> list[NDArray[np.intp]]:
        """Return the indices of each group's weights, in the order of their first ones."""
        found: dict[tuple[int, float], list[int]] = {}
        for index, key in enumerate(zip(self._parts.tolist(), self.weights.tolist(), strict=True)):
            found.setdefault(key, []).append(index)
        return [np.array(indices) for indices in found.values()]

    def reassign(self, index: int) -> None:
        """Draw one weight's group given all else, by algorithm 8 of Neal (2000)."""
        others = self._parts == self._parts[index]
        others[index] = False
        values, counts = np.unique(self.weights[others], return_counts=True)
        fresh = self._widths[index] * self._random.standard_normal(_NEW_VALUES)
        if self.weights[index] not in values:  # it is alone, and may stay so
            fresh[0] = self.weights[index]
        priors = np.concatenate([counts, np.full(_NEW_VALUES, self._new / _NEW_VALUES)])
        self._choose(np.array([index]), np.concatenate([values, fresh]), np.log(priors))

    def move_values(self) -> None:
        """Draw each group's value given all else, from a random grid through its present one."""
        for group in self.groups():
            width = self._widths[group[0]]
            steps = np.arange(_GRID) - self._random.integers(_GRID)
            values = self.weights[group[0]] + steps * width * 10 ** self._random.uniform(*_SPACINGS)
            self._choose(group, values, -((values / width) ** 2) / 2)

    def _choose(self, indices: NDArray[np.intp], values: Vector, log_priors: Vector) -> None:
        """Give the weights at `indices` one of the `values`, drawn by its posterior probability."""
        points = np.repeat(self.weights[None], len(values), 0)
        points[:, indices] = values[:, None]
        scores = self._log_likelihood(points) + log_priors + self._random.gumbel(size=len(values))
        self.weights = points[scores.argmax()]


def _round_to_few(weights: Vector) -> Vector:
    """Replace each weight by the mean of those in its bin, of which there are a few equal ones."""
    edges = np.linspace(weights.min(), weights.max(), _FIRST_GROUPS + 1)[1:-1]
    bins = np.digitize(weights, edges)
    means: Vector = np.bincount(bins, weights) / np.bincount(bins).clip(1)
    return means[bins]
