"""Tells a column that only counts the rows from a real feature whose values run from 1 to n."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats
from sklearn.linear_model import Ridge

from sublace.cli.tables.column import Column, Floats

_CHANCE = 1e-3
_STRETCHES = 6


def counts_rows(column: Column) -> bool:
    """Return whether a column counts up from 0 or 1, with gaps only where rows were left out."""
    values, steps = column.numbers, np.diff(column.numbers)
    in_step = (steps >= 1) & (steps <= np.diff(column.cells.index))
    return bool(values[0] in (0, 1) and not (values % 1).any() and in_step.all())


def order_predicts(values: NDArray[Any], classes: bool, others: Sequence[Column]) -> bool:
    """Return whether the target's `values` change along the table by more than chance.

    A number may drift or differ between stretches of rows, by itself or once a linear fit to the
    `others` is taken out. Classes that come in one block each show only that the table is sorted.
    """
    position = np.arange(len(values))
    stretch = position * _STRETCHES // len(values)
    if classes:
        if np.count_nonzero(np.diff(values)) < len(np.unique(values)):
            return False
        return bool(stats.chi2_contingency(pd.crosstab(stretch, values)).pvalue < _CHANCE)
    series: list[Floats] = [values]
    if others:
        inputs = pd.DataFrame(np.column_stack([column.numbers for column in others]))
        inputs = ((inputs - inputs.mean()) / inputs.std()).fillna(0).to_numpy()
        series.append(values - Ridge(1e-6).fit(inputs, values).predict(inputs))
    return any(
        stats.spearmanr(position, each).pvalue < _CHANCE
        or stats.kruskal(*(each[stretch == n] for n in range(_STRETCHES))).pvalue < _CHANCE
        for each in series
    )
