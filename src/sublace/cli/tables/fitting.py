"""`sublace fit`: from a table to a saved model, its held-out scores and their report."""

import sys
from collections.abc import Sequence
from pathlib import Path
from textwrap import indent

import numpy as np

from sublace.cli.tables import scoring
from sublace.cli.tables.features import encode_rows, fit_features
from sublace.cli.tables.folds import choose_folds
from sublace.cli.tables.model import Source, TableModel
from sublace.cli.tables.options import ReadOptions
from sublace.cli.tables.planning import Choices, Plan, plan_fit
from sublace.cli.tables.predictor import Predictor
from sublace.cli.tables.reading import read_table
from sublace.cli.tables.wording import pluralise, print_notes, quote, quote_list


def fit(
    path: Path,
    options: ReadOptions,
    choices: Sequence[Choices],
    out: Path,
    plot: Path | None,
    report: Path | None,
    seed: int,
) -> None:
    """Print held-out scores for the table at `path`, then fit every row and save that to `out`.

    `options` say how to read the table, and the `choices` of each target how to use its columns. A
    calibration `plot` and an HTML `report` are written if their paths are given. The `seed` fixes
    the splits and the training.
    """
    table = read_table(path, options)
    plans = [plan_fit(table, each) for each in choices]
    folds = [choose_folds(plan, seed) for plan in plans]
    inputs = [_describe_inputs(plan) for plan in plans]
    repeats = [note for plan in plans for note in _describe_repeats(plan)]
    notes = list(dict.fromkeys(table.notes + repeats))
    print(f"Read {pluralise(len(table), 'row')} of {path}.", flush=True)
    print_notes(notes)

    verbose = sys.stderr.isatty()  # a log gets no bars, so that an error stays one line there
    predictors, outcomes = [], {}
    for plan, its_folds, used in zip(plans, folds, inputs, strict=True):
        _print_plan(plan, used)
        print(f"Held-out scores on {its_folds.description}:", flush=True)
        scored = outcomes[plan.target.name] = scoring.score(plan, its_folds, seed, verbose)
        print(indent(scoring.tabulate_scores(scored).to_string(col_space=9), "  "))
        print(f"Training on all {len(plan.values):,} rows.", flush=True)
        predictors.append(Predictor.fit(plan, seed, verbose))
    TableModel(Source(path.suffix.lower(), options, table.names), predictors).save(out)
    print(f"Wrote {out}.")

    # These modules import matplotlib, which is slow.
    if plot is not None:
        from sublace.cli.tables.figures import save_calibration

        save_calibration(outcomes, plot)
        print(f"Wrote {plot}.")
    if report is not None:
        from sublace.cli.tables.report import Section, write_report

        sections = []
        for plan, its_folds, used in zip(plans, folds, inputs, strict=True):
            name, dropped = plan.target.name, [(n, f"dropped: {why}") for n, why in plan.dropped]
            columns = [(name, "the target"), *plan.reserved, *used, *dropped]
            task = _describe_task(plan)
            sections.append(Section(name, task, its_folds.description, outcomes[name], columns))
        write_report(report, path.name, sections, notes)
        print(f"Wrote {report}.")


def _describe_task(plan: Plan) -> str:
    """Return the task in words, with any classes."""
    classes = plan.target.classes
    return f"classification into {quote_list(classes, 12)}" if classes else "regression"


def _describe_inputs(plan: Plan) -> list[tuple[str, str]]:
    """Return the name of each input column, with how the saved model encodes it."""
    pairs = zip(fit_features(plan), plan.inputs, strict=True)
    return [(column.name, feature.describe(column)) for feature, column in pairs]


def _describe_repeats(plan: Plan) -> list[str]:
    """Return a note if one row in twenty is a copy, which random folds would part from its twin."""
    if plan.design.groups is not None or plan.design.time is not None:
        return []
    rows = np.c_[encode_rows(fit_features(plan), plan.inputs), plan.values]
    copies = len(rows) - len(np.unique(rows, axis=0))
    if 20 * copies < len(rows):
        return []
    return [
        f"{pluralise(copies, 'row')} repeat another in the target and every input. The held-out "
        "scores assume that new rows will too, so remove the copies if they are accidents."
    ]


def _print_plan(plan: Plan, used: list[tuple[str, str]]) -> None:
    """Print the task, and which columns are `used` as inputs, have other jobs or are dropped."""
    print(f"Target {quote(plan.target.name)}: {_describe_task(plan)}.")
    dropped = pluralise(len(plan.dropped), "column")
    lists = {
        f"Using {pluralise(len(used), 'column')}:": used,
        "With a job from a flag:": plan.reserved,
        f"Dropped {dropped} (--numeric or --categorical keeps one):": plan.dropped,
    }
    for heading, columns in lists.items():
        if columns:
            print(heading, *(f"  {name}: {words}" for name, words in columns), sep="\n")
