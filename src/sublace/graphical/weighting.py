"""Answers queries by likelihood weighting: draw what is unknown, and weigh it by what is seen."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.graphical.graph import Graph, with_ancestors
from sublace.graphical.nodes import Node, join_features

Values = dict[str, Tensor]
"""Each node's (row, particle, width) values. One particle stands for all."""

# The most particles, of all rows together, in one pass through the graph.
_AT_ONCE = 2**16
# A query draws until its effective size is twice its rows, or it has spent its particles.
_FEWEST_WANTED, _FEWEST_SPENT, _SPENT_PER_ROW = 1000, 2**19, 50
# The particles for scoring a row with a missing cell, and one with only codes to integrate out.
_FOR_MISSING, _FOR_CODES = 1024, 64


@dataclass(frozen=True)
class Draws:
    """Equally weighted draws of every node."""

    values: Values
    effective_size: float
    """The number of independent draws that they are worth, given those that are repeated."""
    pool_size: float
    """The effective size of the weighted particles from which they were chosen."""


@dataclass(frozen=True)
class Sampler:
    """A fitted graph, with the random numbers for one query."""

    graph: Graph
    nodes: Mapping[str, Node]
    random: np.random.Generator

    def sample(self, count: int, given: Mapping[str, Tensor], do: Mapping[str, Tensor]) -> Draws:
        """Draw from the graph, given and after setting some (1, width) cells that were read."""
        exact = {name for name in (*given, *do) if not self.nodes[name].column.uncertain}
        # A value whose parents are all known weighs every particle alike.
        seen = {
            name: read
            for name, read in given.items()
            if self.graph[name] and not exact >= {name, *self.graph[name]}
        }
        fixed = {name: read for name, read in {**given, **do}.items() if name not in seen}
        draws = self._resample(count, seen, fixed) if seen else Draws({}, count, math.inf)
        rest = [name for name in self.graph if name not in draws.values]
        self._walk(rest, draws.values, {}, fixed, 1, count)
        return draws

    def score(self, read: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the (row, column) terms of the log density, and each row's effective size.

        A term is the cell's log density given the present cells of the columns before it, and NaN
        if the cell is missing. The size is infinite where no missing cell was integrated out.
        """
        present = torch.stack([~read[name].isnan().all(1) for name in self.graph], 1)
        terms = torch.full(present.shape, math.nan, dtype=torch.float64)
        sizes = torch.full((len(present),), math.inf, dtype=torch.float64)
        patterns, which = np.unique(present.numpy(), axis=0, return_inverse=True)
        for number, pattern in enumerate(patterns):
            names = [name for name, has in zip(self.graph, pattern, strict=True) if has]
            needed = with_ancestors(self.graph, names)
            coded = any(self.nodes[name].column.uncertain for name in names)
            count = _FOR_MISSING if needed != names else _FOR_CODES if coded else 1
            for rows in torch.from_numpy(np.flatnonzero(which == number)).split(_AT_ONCE // count):
                seen = {name: read[name][rows] for name in names}
                weights = torch.zeros(len(rows), count, dtype=torch.float64).log_softmax(1)
                for name, logs in self._walk(needed, {}, seen, {}, len(rows), count).items():
                    term = (weights + logs).logsumexp(1, keepdim=True)
                    terms[rows, list(self.graph).index(name)] = term[:, 0]
                    # An impossible cell must not hide what the later ones score.
                    weights = (weights + logs - term).where(term.isfinite(), weights)
                if needed != names:
                    sizes[rows] = _effective_size(weights)
        return terms, sizes

    def _resample(
        self, count: int, seen: Mapping[str, Tensor], fixed: Mapping[str, Tensor]
    ) -> Draws:
        """Return draws of the `seen` nodes and their ancestors, from enough weighted particles."""
        names = with_ancestors(self.graph, seen, cut=fixed)
        wanted, most = max(2 * count, _FEWEST_WANTED), max(_SPENT_PER_ROW * count, _FEWEST_SPENT)
        pool, weights, size = list[Values](), torch.zeros(0, dtype=torch.float64), 0.0
        while size < wanted and len(weights) < most:
            batch = min(max(2 * wanted, len(weights)), _AT_ONCE)
            values: Values = {}
            logs = self._walk(names, values, seen, fixed, 1, batch)
            pool.append({name: each.expand(-1, batch, -1) for name, each in values.items()})
            total = torch.stack([each.expand(1, batch)[0] for each in logs.values()]).sum(0)
            weights = torch.cat([weights, total.nan_to_num(-math.inf, neginf=-math.inf)])
            if not weights.isfinite().any():
                blamed = [name for name, each in logs.items() if not each.isfinite().any()]
                raise SublaceError(
                    f"The value given for {', '.join(map(repr, blamed or logs))} has no "
                    "probability under the fit: it is a fraction among whole numbers, below "
                    "their lower bound, or none of a column's few values. Give another, or name "
                    'the column as "continuous" in kinds.'
                )
            size = float(_effective_size(weights))
        # Systematic resampling repeats as few particles as their weights allow.
        points = torch.from_numpy((self.random.permutation(count) + self.random.random()) / count)
        chosen = torch.searchsorted(weights.softmax(0).cumsum(0)[:-1], points, right=True)
        values = {name: torch.cat([each[name] for each in pool], 1)[:, chosen] for name in names}
        return Draws(values, count**2 / float(chosen.bincount().square().sum()), size)

    def _walk(
        self,
        names: Iterable[str],
        values: Values,
        seen: Mapping[str, Tensor],
        fixed: Mapping[str, Tensor],
        rows: int,
        count: int,
    ) -> dict[str, Tensor]:
        """Add some nodes to the `values`, and return each seen one's (row, particle) log weight."""
        logs = {}
        for name in names:
            node, column = self.nodes[name], self.nodes[name].column
            if name in fixed:
                values[name] = column.propose(fixed[name], count, self.random)
                continue
            parents = [self.nodes[parent].column for parent in self.graph[name]]
            features = join_features(parents, values, rows)
            if name in seen:
                values[name] = own = column.propose(seen[name], count, self.random)
                logs[name] = node.log_prob(features, own) + column.log_factor(seen[name], own)
            else:
                values[name] = node.draw(features, count, self.random)
                if not values[name].isfinite().all():
                    raise SublaceError(
                        f"Draws of {name!r} overflow, because its parents lie far outside the "
                        "data of the fit. Use values nearer to those."
                    )
        return logs


def _effective_size(log_weights: Tensor) -> Tensor:
    """Return `(sum w)^2 / sum w^2` for the weights w along the last axis."""
    return log_weights.softmax(-1).square().sum(-1).reciprocal()
