"""Deals a table's rows into folds, each of which trains on some rows and is scored on others."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils.validation import _check_sample_weight

from sublace.base.errors import SublaceError, positive_number
from sublace.data.scaling import Floats

FOLDS = 5
# A fold's rows are scored many times during training, and more would tell nothing new.
_MOST_HELD = 4000
# In time order, these shares of the rows train a fold that is scored on the rest.
_PASTS = 0.5, 0.65, 0.8
_FEW_VALUES = 10


@dataclass(frozen=True, eq=False)
class Rows:
    """A table's distinct rows in a sorted order, so that a weight of 2 is a repeated row."""

    inputs: Floats
    targets: Floats
    """The (row, target) values, or one column of the classes' numbers."""
    weight: Floats
    copies: Floats
    """How many of the given rows each stands for, whatever their weights."""
    noise: Floats | None
    """The (row, target) error bars."""
    groups: Floats | None
    time: Floats | None

    @classmethod
    def of(
        cls, X: Floats, y: NDArray[Any], sample_weight: Any, noise: Any, groups: Any, time: Any
    ) -> Self:
        """Check the arguments of `fit`, merge equal rows, and drop those of weight zero."""
        weight = _check_sample_weight(sample_weight, X, dtype=np.float64)
        if (weight < 0).any() or not weight.any():
            raise SublaceError("sample_weight must not be negative, and not all zero.")
        targets = y.reshape(len(y), -1).astype(np.float64)
        parts = {
            "inputs": X,
            "targets": targets,
            "noise": None if noise is None else check_noise(noise, targets.shape),
            "groups": None if groups is None else _rank("groups", groups, len(X)),
            "time": None if time is None else _rank("time", time, len(X), ordered=True),
        }
        given = {name: part for name, part in parts.items() if part is not None}
        table = np.hstack(list(given.values()))[weight > 0]
        table, merged = np.unique(table, axis=0, return_inverse=True)
        ends = np.cumsum([part.shape[1] for part in given.values()])[:-1]
        found: Any = parts | dict(zip(given, np.split(table, ends, axis=1), strict=True))
        found["weight"] = np.bincount(merged.ravel(), weight[weight > 0])
        return cls(copies=np.bincount(merged.ravel()).astype(float), **found)

    def __len__(self) -> int:
        return len(self.weight)


@dataclass(frozen=True, eq=False)
class Folds:
    """The weight that each row has in each fold's training, and the rows that score each fold."""

    training: Floats
    """The (fold, row) weights, whose mean over the rows that count is about one."""
    held: NDArray[np.intp]
    """The (fold, place) numbers of the rows that score each fold."""
    held_weight: Floats
    """The (fold, place) weights of those. They are zero where a fold has fewer rows."""
    final: slice
    """The folds whose members predict."""

    @classmethod
    def of(cls, rows: Rows, classes: bool, fraction: float | str, seed: int) -> Self:
        """Hold out about `fraction` of the rows for each fold, in whole groups or in time order.

        If the targets are `classes`, each fold holds out a like share of each.
        """
        random, final = np.random.default_rng(seed), slice(None)
        parts = _count_parts(fraction, len(rows))
        if rows.time is not None:
            training, held = _split_in_time(rows, random)
            final = slice(len(_PASTS), None)
        elif rows.groups is not None:
            held = rows.weight * _hold_groups(rows.groups[:, 0], parts, FOLDS, random)
            training = rows.weight - held
        else:
            held = _hold_rows(rows, rows.targets[:, 0] * classes, parts, random)
            training = rows.weight - held
        if classes:  # a fold cannot be blamed for a class that it never saw
            held = held * np.array(
                [np.isin(rows.targets[:, 0], rows.targets[w > 0]) for w in training]
            )
        places = int(np.clip((held > 0).sum(1).max(), 1, _MOST_HELD))
        order = np.argsort((held == 0) + random.random(len(rows)), axis=1)[:, :places]
        held_weight = np.take_along_axis(held, order, axis=1)
        scale = rows.weight.mean()
        return cls(training / scale, order, held_weight / scale, final)


def check_noise(noise: Any, shape: tuple[int, ...]) -> Floats:
    """Return error bars in the (row, target) `shape`, from one for all, each row or each target."""
    try:
        bars = np.asarray(noise, dtype=np.float64)
        bars = np.broadcast_to(bars[:, None] if bars.ndim == 1 else bars, shape)
    except (TypeError, ValueError) as error:
        raise SublaceError(f"noise must hold a number for each of the {shape[0]} rows.") from error
    if not (np.isfinite(bars) & (bars >= 0)).all():
        raise SublaceError("noise holds standard deviations, so must be finite and not negative.")
    return bars


def _rank(name: str, given: Any, rows: int, ordered: bool = False) -> Floats:
    """Return a (row, 1) column of the place that each row's label has among the sorted labels."""
    if np.ndim(given) != 1 or len(given) != rows:
        raise SublaceError(f"{name} has shape {np.shape(given)}. Give one for each of {rows} rows.")
    if ordered and pd.api.types.infer_dtype(given) in ("string", "mixed", "mixed-integer"):
        raise SublaceError(f"{name} holds text, which has no sure order. Use pandas.to_datetime.")
    codes, labels = pd.factorize(pd.Series(given), sort=True)
    if (codes < 0).any() or len(labels) < 2:
        raise SublaceError(f"{name} must have at least two values, and none missing.")
    return np.array(codes, dtype=np.float64)[:, None]


def _count_parts(fraction: float | str, rows: int) -> int:
    """Return the number of equal parts of the rows, of which each fold holds out one."""
    if fraction == "auto":
        return max(FOLDS, rows // (_MOST_HELD // 2))
    if isinstance(fraction, str) or positive_number("validation_fraction", fraction) >= 1:
        raise SublaceError(
            f'validation_fraction must be "auto" or lie between 0 and 1, not {fraction!r}.'
        )
    return max(2, round(1 / fraction))


def _hold_rows(rows: Rows, strata: Floats, parts: int, random: np.random.Generator) -> Floats:
    """Return the (fold, row) weights that are held out, when rows are dealt out in turn.

    A row stays in one part, or the fold would be scored on what it was trained on. The exception is
    a table of counts over a few cells, whose repeats are independent observations.
    """
    units = _count_observations(rows)
    order, starts = np.lexsort((random.random(len(rows)), strata)), np.empty(len(rows))
    starts[order] = units[order].cumsum() - units[order]
    parts = int(min(parts, units.sum()))
    part = np.arange(FOLDS)[:, None] % parts
    dealt = np.ceil((starts + units - part) / parts) - np.ceil((starts - part) / parts)
    stratum = np.unique(strata, return_inverse=True)[1]
    spare = np.bincount(stratum, units)[stratum] > 1  # a class's only row must train every fold
    held: Floats = rows.weight * dealt / units * spare
    return held


def _count_observations(rows: Rows) -> Floats:
    """Return how many independent observations each row stands for.

    That is one, unless every column has few values and the rows crowd their cells, by filling the
    whole grid or by often sharing their inputs. Then it is a row's copies or, if no row has any, a
    weight that is a whole number.
    """
    levels = [len(np.unique(column)) for column in (*rows.targets.T, *rows.inputs.T)]
    counts = rows.copies if rows.copies.max() > 1 else rows.weight
    if max(levels) <= _FEW_VALUES and (counts % 1 == 0).all():
        cells = len(np.unique(rows.inputs, axis=0))
        if cells == math.prod(levels[rows.targets.shape[1] :]) or len(rows) >= 1.5 * cells:
            return counts
    return np.ones(len(rows))


def _hold_groups(
    groups: Floats, parts: int, folds: int, random: np.random.Generator
) -> NDArray[np.bool_]:
    """Return a (fold, row) mask of the rows that are held out, when groups are dealt in turn."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise SublaceError("groups has only one value among the rows that have a weight.")
    parts = min(parts, len(sizes))
    part = np.lexsort((random.random(len(sizes)), sizes)).argsort() % parts
    held: NDArray[np.bool_] = part[group] == np.arange(folds)[:, None] % parts
    return held


def _split_in_time(rows: Rows, random: np.random.Generator) -> tuple[Floats, Floats]:
    """Return the (fold, row) weights of training and of scoring, for rows in time order.

    The first folds train on the past and are scored on all that follows. The rest train on it all.
    """
    assert rows.time is not None
    time = rows.time[:, 0]
    ends = np.quantile(time, _PASTS, method="lower").clip(max=np.unique(time)[-2:][0])
    later = time > ends[:, None]
    past = ~later
    if rows.groups is not None:
        apart = _hold_groups(rows.groups[:, 0], len(_PASTS), len(_PASTS), random)
        past, later = past & ~apart, later & apart
        later &= past.any(1, keepdims=True)
    if not later.any():
        raise SublaceError(
            "No later rows are left to validate on. Pass rows of more times, or of more groups."
        )
    every = np.ones_like(past)
    return rows.weight * np.vstack([past, every]), rows.weight * np.vstack([later, ~every])
