"""Chooses the rows that score a table model, and the rows that each scoring model is fitted to."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from sublace.base.errors import SublaceError
from sublace.cli.tables.column import Floats, Mask
from sublace.cli.tables.planning import Plan

# Up to here one held-out part is too few rows to measure a coverage, and more fits are cheap.
_SMALL = 2000
_FOLDS, _PERIODS = 5, 3
_MOST_HELD_OUT = 20_000
_FEWEST_TRAINING = 8


@dataclass(frozen=True)
class Folds:
    """The masks of the training and the held-out rows of each fit, and their choice in words."""

    splits: list[tuple[Mask, Mask]]
    description: str


def choose_folds(plan: Plan, seed: int) -> Folds:
    """Cross-fit a small table, and hold out one part of a large one.

    No group is on both sides of a split, and every held-out row is later than the training rows. A
    table that leaves no split with enough to train on is refused.
    """
    groups, time, rows = plan.design.groups, plan.design.time, len(plan.values)
    small, random = rows <= _SMALL, np.random.default_rng(seed)
    count = _PERIODS if time is not None else max(_FOLDS, -(-rows // _MOST_HELD_OUT))
    if groups is not None:
        fold, how = _deal_groups(groups, count, random), "whole groups"
    else:
        strata = plan.values if plan.target.classes else np.zeros(rows)
        fold, how = np.lexsort((random.random(rows), strata)).argsort() % count, "random rows"
    splits = [(fold != each, fold == each) for each in range(count)]
    if time is not None and groups is not None:
        [(before, after)] = _split_in_time(time, [0.7])
        splits = [(training & before, held & after) for training, held in splits]
        how = "the latest rows of whole groups"
    elif time is not None:
        starts = [1 / 2, 2 / 3, 5 / 6] if small else [1 - min(0.2, _MOST_HELD_OUT / rows)]
        splits, how = _split_in_time(time, starts), "the latest rows"
    usable = [split for split in splits if _is_usable(plan, *split)][: None if small else 1]
    if not usable:
        raise SublaceError(
            f"Holding out {how} leaves too few rows or values of the target to train on. Add "
            "rows, or fit without --group and --time."
        )
    held = sum(int(held.sum()) for _, held in usable)
    share = f"all {rows:,}" if held == rows else f"{held:,} of {rows:,}"
    fits = "one fit" if len(usable) == 1 else f"each of {len(usable)} fits"
    return Folds(usable, f"{share} rows, holding out {how} from {fits}")


def _deal_groups(
    groups: NDArray[np.intp], count: int, random: np.random.Generator
) -> NDArray[np.intp]:
    """Return each row's fold, dealing out the largest groups first to keep the folds even."""
    sizes = np.bincount(groups)
    turns = np.lexsort((random.random(len(sizes)), -sizes)).argsort()
    return np.asarray(random.permutation(count)[turns % count][groups])


def _split_in_time(time: Floats, starts: list[float]) -> list[tuple[Mask, Mask]]:
    """Hold out the period from each of the `starts`, a share of the rows, and train on the past.

    Rows of the same time stay together, and at least two times come before the first period.
    """
    cuts = np.quantile(time, starts, method="higher").clip(min=np.unique(time)[2])
    periods = pairwise([*np.unique(cuts), np.inf])
    return [(time < start, (time >= start) & (time < stop)) for start, stop in periods]


def _is_usable(plan: Plan, training: Mask, held: Mask) -> bool:
    """Return whether a split has rows to score, and enough to train and validate on."""
    design = plan.design.select_rows(training)
    varied = [
        each for each in (plan.values[training], design.groups, design.time) if each is not None
    ]
    enough = held.any() and training.sum() >= _FEWEST_TRAINING
    return bool(enough and all(len(np.unique(each)) > 1 for each in varied))
