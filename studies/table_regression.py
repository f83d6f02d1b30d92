"""Fits and scores one regressor on one split or one small sample of a UCI table."""

import math
import time
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from studies import data, table_rivals
from studies.data import Labelled
from studies.settings import QUICK
from sublace.data.scaling import Scaling
from sublace.sklearn import SubnetworkRegressor

Scorer = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
"""From test inputs and targets to each row's mean, its log density, and whether the central 90%
interval holds its target. Everything is in the table's own units."""


def ours(rows: Labelled, seed: int) -> Scorer:
    regressor = SubnetworkRegressor(random_state=seed).fit(*(each.numpy() for each in rows))

    def score(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        X, y, scaling = inputs.numpy(), targets.numpy(), regressor.target_scaling_
        lower, upper = regressor.predict_interval(X, 0.9)
        prediction = regressor.posterior_.predict(
            torch.from_numpy(regressor.input_scaling_.standardised(X)), progress=False
        )
        density = prediction.log_prob(torch.from_numpy(scaling.standardised(y))[:, None])
        mean, covered = map(torch.from_numpy, (regressor.predict(X), (lower <= y) & (y <= upper)))
        return mean, density - math.log(scaling.scale), covered

    return score


def rival(fit: Callable[..., table_rivals.Predictor], rows: Labelled, seed: int) -> Scorer:
    features, target = map(Scaling.of, rows)
    predict = fit((features.standardised(rows[0]), target.standardised(rows[1])), seed)

    def score(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        means, deviations = predict(features.standardised(inputs))
        parts = torch.distributions.Normal(target.restored(means), target.scale * deviations)
        density = parts.log_prob(targets).logsumexp(0) - math.log(len(means))
        return parts.mean.mean(0), density, (parts.cdf(targets).mean(0) - 0.5).abs() <= 0.45

    return score


METHODS = {
    "sublace": ours,
    "process": partial(rival, table_rivals.gaussian_process),
    "ngboost": partial(rival, table_rivals.natural_boosting),
    "ensemble": partial(rival, table_rivals.ensemble),
}


def on_split(method: str, name: str, split: int) -> dict[str, float]:
    rows, held = data.table(name).double(), data.standard_test_rows(name)[split]
    train = rows[np.delete(np.arange(len(rows)), held)]
    return measure(method, train, rows[held], seed=split)


def on_sample(method: str, name: str, seed: int) -> dict[str, float]:
    rows = _shuffled(name, seed)
    return measure(method, rows[:80], rows[80:580], seed)


def fit_times(name: str, seed: int) -> dict[str, float]:
    """The seconds of our fit and then of the ensemble's, on the same 1,000 rows."""
    rows = _shuffled(name, seed)[: 100 if QUICK else 1000]
    return {method: _timed_fit(method, rows, seed)[1] for method in ("sublace", "ensemble")}


def measure(method: str, train: Tensor, test: Tensor, seed: int) -> dict[str, float]:
    """Both tables have the target last."""
    score, seconds = _timed_fit(method, train, seed)
    mean, density, covered = score(test[:, :-1], test[:, -1])
    return {
        "nll": -density.mean().item(),
        "unseen": -density[data.lack_copies(test.numpy(), train.numpy())].mean().item(),
        "rmse": (mean - test[:, -1]).square().mean().sqrt().item(),
        "coverage": covered.double().mean().item(),
        "seconds": seconds,
    }


def _timed_fit(method: str, rows: Tensor, seed: int) -> tuple[Scorer, float]:
    _warm_up(method)
    start = time.process_time()
    score = METHODS[method]((rows[:, :-1], rows[:, -1]), seed)
    return score, time.process_time() - start


@cache
def _warm_up(method: str) -> None:
    """Keep the imports that a first fit sets off out of the times."""
    rows = torch.randn(40, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    METHODS[method]((rows[:, :-1], rows[:, -1]), 0)


def _shuffled(name: str, seed: int) -> Tensor:
    rows = data.table(name).double()
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]
