"""The default estimators beside their rivals on tables. It writes docs/table-study.md."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from scipy.stats import rankdata
from threadpoolctl import threadpool_limits

from studies import data, pages
from studies import table_classification as classification
from studies import table_regression as regression
from studies.results import remembered
from studies.settings import QUICK, SIDE

PAGE = "table-study.md"
OURS = "sublace"
TITLES = {
    OURS: "sublace",
    "process": "Gaussian process",
    "ngboost": "NGBoost",
    "ensemble": "Ensemble",
    "trees-sigmoid": "Trees, sigmoid",
    "trees-temperature": "Trees, temperature",
    "logistic": "Logistic regression",
}

# The number of splits of each data set, or the seeds of its samples.
SPLITS = dict.fromkeys(data.UCI, 10) | {"kin8nm": 5, "power-plant": 5, "protein": 2}
FOLDS = dict.fromkeys(classification.TABLES, classification.FOLDS)
SAMPLES = {name: range(index, 20, len(data.UCI)) for index, name in enumerate(data.UCI)}
TIMED, REPEATS = data.UCI[2:], 2  # the sets that have 1,000 rows
REPEATING = "yacht" if QUICK else "wine-quality-red"  # whose test rows often copy a training row
if QUICK:
    SPLITS, FOLDS, SAMPLES = {"yacht": 2}, {"penguins": 2}, {"yacht": [0], "energy": [1]}
    TIMED, REPEATS = TIMED[:1], 1

Scores = dict[str, dict[str, list[dict[str, float]]]]
"""The scores of each split, by data set and then by method."""


def collect(
    part: str, measure: Callable, methods: Iterable[str], splits: dict[str, int | Iterable[int]]
) -> Scores:
    """Measure what is missing. A method's pieces share a folder, so that it can be run afresh."""
    if SIDE:
        methods = [each for each in methods if (each == OURS) == (SIDE == "ours")]
    return {
        name: {
            method: [
                remembered(f"tables/{method}/{part}-{name}-{n}", measure, method, name, n)
                for n in (range(numbers) if isinstance(numbers, int) else numbers)
            ]
            for method in methods
        }
        for name, numbers in splits.items()
    }


def values(splits: list[dict[str, float]], key: str) -> np.ndarray:
    return np.array([split[key] for split in splits])


def rows(scores: Scores, key: str, style: str) -> list[dict[str, str]]:
    return [
        {"Data": name}
        | {TITLES[method]: pages.estimate(values(each, key), style) for method, each in by.items()}
        for name, by in scores.items()
    ]


def gap(by_method: dict[str, list[dict[str, float]]]) -> str:
    """Our NLL less that of the rival with the lowest mean, paired by split."""
    nll = {method: values(splits, "nll") for method, splits in by_method.items()}
    ours = nll.pop(OURS)
    return pages.estimate(ours - min(nll.values(), key=np.mean), "+.3f")


def nll_rows(scores: Scores) -> list[dict[str, str]]:
    """With our gap on each data set, and a last row of the mean ranks."""
    title, methods = "sublace less the best rival", next(iter(scores.values()))
    means = [[values(each, "nll").mean() for each in by.values()] for by in scores.values()]
    ranks = zip(methods, rankdata(means, axis=1).mean(0), strict=True)
    last = {"Data": "Mean rank"} | {TITLES[method]: f"{rank:.2f}" for method, rank in ranks}
    body = [row | {title: gap(scores[row["Data"]])} for row in rows(scores, "nll", ".3f")]
    return [*body, last | {title: ""}]


def with_pooled(scores: Scores) -> Scores:
    methods = next(iter(scores.values()))
    pooled = {method: [each for by in scores.values() for each in by[method]] for method in methods}
    return scores | {"All samples": pooled}


def time_row(name: str) -> dict[str, str]:
    runs = [
        remembered(f"tables/{OURS}/time-{name}-{seed}", regression.fit_times, name, seed)
        for seed in range(REPEATS)
    ]
    ours, ensemble = (values(runs, method).mean() for method in (OURS, "ensemble"))
    return {
        "Data": name,
        TITLES[OURS]: f"{ours:.1f}",
        TITLES["ensemble"]: f"{ensemble:.1f}",
        "Ratio": f"{ours / ensemble:.2f}",
    }


def report() -> None:
    torch.set_num_threads(1)
    with threadpool_limits(1):
        small = collect("sample", regression.on_sample, regression.METHODS, SAMPLES)
        classes = collect("fold", classification.on_fold, classification.METHODS, FOLDS)
        uci = collect("split", regression.on_split, regression.METHODS, SPLITS)
        times = [] if SIDE == "rivals" else list(map(time_row, TIMED))
    if SIDE:
        return
    tables = {
        "nll": nll_rows(uci),
        "unseen": rows({REPEATING: uci[REPEATING]}, "unseen", ".3f"),
        "rmse": rows(uci, "rmse", ".3f"),
        "coverage": rows(uci, "coverage", ".1%"),
        "seconds": rows(uci, "seconds", ".1f"),
        "small-coverage": rows(with_pooled(small), "coverage", ".1%"),
        "small-nll": nll_rows(small),
        "thousand-rows": times,
        "classes-nll": nll_rows(classes),
        "classes-unseen": rows(classes, "unseen", ".3f"),
        "classes-accuracy": rows(classes, "accuracy", ".1%"),
        "classes-seconds": rows(classes, "seconds", ".1f"),
    }
    for name, table in tables.items():
        pages.table(name, table, PAGE)
