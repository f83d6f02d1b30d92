"""`sublace fit`: from a table to a saved model and its held-out scores."""

import sys
from pathlib import Path

import numpy as np

from sublace.errors import SublaceError
from sublace.sklearn import SubnetworkClassifier, SubnetworkRegressor
from sublace.sklearn.holdout import held_out
from sublace.tables import scoring
from sublace.tables.column import Column, Mask, key
from sublace.tables.features import MAX_CATEGORIES, Category, Feature, Number, inputs
from sublace.tables.model import Source, TableModel
from sublace.tables.options import ReadOptions
from sublace.tables.planning import Choices, Plan, planned
from sublace.tables.reading import MAX_CELLS, read
from sublace.tables.wording import counted, listed, quoted, tell

_HELD_OUT = 0.15


def fit(
    path: Path, options: ReadOptions, choices: Choices, out: Path, plot: Path | None, seed: int
) -> None:
    table = read(path, options)
    plan = planned(table, choices)
    classes = plan.target.classes
    strata = plan.values if classes else np.zeros(len(plan.values), dtype=np.intp)
    held = held_out(strata, _HELD_OUT, seed)
    features, columns = _features(plan, ~held)
    print(f"Read {counted(len(table), 'row')} of {path}.")
    print(*_description(plan, features, columns), sep="\n", flush=True)
    tell(table.notes)

    rows = inputs(features, columns)
    print(f"Training on {(~held).sum():,} rows, with {held.sum():,} held out.", flush=True)
    kind = SubnetworkClassifier if classes else SubnetworkRegressor
    # A log gets no bars, so that an error stays one line there.
    estimator = kind(random_state=seed, verbose=sys.stderr.isatty())
    estimator.fit(rows[~held], plan.values[~held])
    estimator.set_params(verbose=False)

    print("Held-out scores:")
    scores = scoring.scores(estimator, rows[held], plan.values[held], plan.values[~held])
    print(*(f"  {name:<24}{value}" for name, value in scores.items()), sep="\n")
    source = Source(path.suffix.lower(), options, table.names)
    TableModel(source, plan.target, features, estimator).save(out)
    print(f"Wrote {out}.")
    if plot is not None:
        scoring.draw(estimator, rows[held], plan.values[held], plot)
        print(f"Wrote {plot}.")


def _features(plan: Plan, training: Mask) -> tuple[list[Feature], list[Column]]:
    """In order of name, so that the order of the columns does not change the fit."""
    columns = sorted(plan.numbers + plan.categories, key=lambda c: (key(c.name), c.name))
    features: list[Feature] = [
        (Number if column in plan.numbers else Category).fitted(column.rows(training))
        for column in columns
    ]
    width = sum(feature.width for feature in features)
    if len(training) * width > MAX_CELLS:
        raise SublaceError(
            f"{len(training):,} rows of {width:,} inputs (one for each category) are past the "
            f"limit of {MAX_CELLS:,} cells. Fit on a sample, or --drop some columns."
        )
    return features, columns


def _description(plan: Plan, features: list[Feature], columns: list[Column]) -> list[str]:
    name, classes = quoted(plan.target.name), plan.target.classes
    task = f"classification into {listed(classes, 12)}" if classes else "regression"
    lines = [f"Target {name}: {task}.", f"Using {counted(len(features), 'column')}:"]
    for feature, column in zip(features, columns, strict=True):
        if isinstance(feature, Number):
            kind, missing = "numbers", column.absent.sum()
        else:
            kind, missing = f"{column.words.nunique():,} categories", column.blank.sum()
            kind += f", pooled past the commonest {MAX_CATEGORIES}" if feature.rare else ""
        lines.append(f"  {column.name}: {kind}" + (f", {missing:,} missing" if missing else ""))
    if plan.dropped:
        count = counted(len(plan.dropped), "column")
        lines.append(f"Dropped {count} (--numeric or --categorical keeps one):")
    return lines + [f"  {name}: {reason}" for name, reason in plan.dropped]
