"""Fills the gaps in a row from each of the training rows that are most like it.

This is multiple imputation by a nearest-neighbour hot deck. Mixing the
predictions of the filled rows widens the interval by as much as the missing value matters.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from sklearn.metrics.pairwise import nan_euclidean_distances

from sublace.cli.tables.column import Floats

_MOST_DONORS = 1000
_IMPUTATIONS = 20


def choose_donors(rows: Floats, seed: int) -> Floats:
    """Return a sample of the (row, input) training rows, in random order so that ties are fair."""
    return rows[np.random.default_rng(seed).permutation(len(rows))[:_MOST_DONORS]]


def impute(rows: Floats, donors: Floats, widths: Sequence[int]) -> Iterator[Floats]:
    """Yield copies of the (row, input) `rows`, the n-th with its NaN filled from the n-th donor.

    The inputs come in blocks of `widths`, one for each column of the table. A block is filled from
    the nearest of the `donors` that have it, by the inputs that both rows have.
    """
    known = np.ma.masked_invalid(donors)
    centre, scale = known.mean(0).filled(0), known.std(0).filled(0)
    # A constant says nothing, and a huge value would drown all the others.
    scaled = (((each - centre) / np.where(scale > 0, scale, np.inf)) for each in (rows, donors))
    distances = nan_euclidean_distances(*(each.clip(-10, 10) for each in scaled))
    order = np.nan_to_num(distances, nan=np.inf).round(5).argsort(1, kind="stable")
    choices = []
    for start, width in zip(np.cumsum(widths) - widths, widths, strict=True):
        if (gaps := np.isnan(rows[:, start])).any():
            ranked = order[gaps]
            nearest = ranked[~np.isnan(donors[:, start])[ranked]].reshape(len(ranked), -1)
            choices.append((gaps, slice(start, start + width), nearest[:, :_IMPUTATIONS].copy()))
    for rank in range(_IMPUTATIONS):
        filled = rows.copy()
        for gaps, block, nearest in choices:
            count = nearest.shape[1]
            filled[gaps, block] = donors[nearest[:, rank % count], block] if count else 0
        yield filled
