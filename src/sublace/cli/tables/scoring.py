"""Scores a table model on rows that it never saw, beside a linear and a constant baseline."""

import warnings
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import stats
from sklearn.dummy import DummyClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import BayesianRidge, LogisticRegression
from sklearn.metrics import r2_score

from sublace.cli.tables.column import Floats
from sublace.cli.tables.features import encode_rows
from sublace.cli.tables.folds import Folds
from sublace.cli.tables.planning import Plan
from sublace.cli.tables.predictor import Predictor
from sublace.data.scaling import Scaling
from sublace.likelihoods.values import ValuePredictive

LEVELS = [step / 20 for step in range(1, 20)]
_LEVEL = 0.9
_BINS = 15


@dataclass(frozen=True)
class Outcomes:
    """How one model did on each held-out row."""

    rows: pd.DataFrame
    """Each row's `weight`, `truth`, `prediction` and `log_likelihood`.

    A classifier adds its `confidence`. A regression adds the `width` of its 90% interval, and under
    each of the `LEVELS` whether the interval of that level held the truth.
    """

    @property
    def is_regression(self) -> bool:
        """Whether the target is a number, and not a class."""
        return "width" in self.rows

    def trace_calibration(self) -> pd.DataFrame:
        """Return the probability `claimed`, the frequency `found` and the `share` of each point."""
        rows = self.rows
        if self.is_regression:
            found = [self._average(rows[level]) for level in LEVELS]
            return pd.DataFrame({"claimed": LEVELS, "found": found, "share": 1 / len(LEVELS)})
        terms = {"claimed": rows.confidence, "found": rows.prediction == rows.truth, "share": 1}
        bins = np.minimum(rows.confidence * _BINS, _BINS - 1).astype(int)
        sums = pd.DataFrame(terms).mul(rows.weight, axis=0).astype(float).groupby(bins).sum()
        return sums.div(sums.share, axis=0).assign(share=sums.share / sums.share.sum())

    def format_scores(self) -> dict[str, str]:
        """Return each score as text, by name. The rows count by their weights."""
        rows, curve = self.rows, self.trace_calibration()
        if self.is_regression:
            scores = {
                "RMSE": f"{self._average((rows.prediction - rows.truth) ** 2) ** 0.5:.4g}",
                "R2": f"{r2_score(rows.truth, rows.prediction, sample_weight=rows.weight):.3f}",
                "90% interval coverage": f"{self._average(rows[_LEVEL]):.1%}",
                "90% interval width": f"{self._average(rows.width):.4g}",
            }
        else:
            scores = {"accuracy": f"{self._average(rows.prediction == rows.truth):.1%}"}
        return scores | {
            "log-likelihood": f"{self._average(rows.log_likelihood):.3f}",
            "calibration error": f"{(curve.claimed - curve.found).abs() @ curve.share:.3f}",
        }

    def _average(self, values: pd.Series) -> float:
        """Return the weighted mean of a value of each row."""
        return float(np.average(values, weights=self.rows.weight))


def score(plan: Plan, folds: Folds, seed: int, verbose: bool) -> dict[str, Outcomes]:
    """Fit the model and the baselines to each fold, and pool their held-out outcomes by name."""
    frames: dict[str, list[pd.DataFrame]] = {"sublace": [], "linear": [], "constant": []}
    for training_rows, held_rows in folds.splits:
        training, held = plan.select_rows(training_rows), plan.select_rows(held_rows)
        predictor = Predictor.fit(training, seed, verbose)
        inputs = [encode_rows(predictor.features, each.inputs) for each in (training, held)]
        known, new = map(Scaling.of(inputs[0]).standardised, inputs)
        judge = _judge_classifiers if plan.target.classes else _judge_regressions
        weight = 1.0 if held.design.sample_weight is None else held.design.sample_weight
        judged = judge(predictor, training, held, known, new)
        for pooled, frame in zip(frames.values(), judged, strict=True):
            pooled.append(frame.assign(truth=held.values, weight=weight))
    return {name: Outcomes(pd.concat(each, ignore_index=True)) for name, each in frames.items()}


def tabulate_scores(outcomes: dict[str, Outcomes]) -> pd.DataFrame:
    """Return the scores as text, with a row for each score and a column for each model."""
    return pd.DataFrame({name: each.format_scores() for name, each in outcomes.items()})


def _judge_regressions(
    predictor: Predictor, training: Plan, held: Plan, known: Floats, new: Floats
) -> list[pd.DataFrame]:
    """Return the outcomes of the predictor, Bayesian ridge regression and the training mean.

    `known` and `new` are the standardised inputs of the `training` and the `held` rows.
    """
    scaling, parts = predictor.estimator.target_scaling_, []
    for rows, result in predictor.predict_parts(held.inputs, held.design.noise):
        truth = torch.from_numpy(scaling.standardised(held.values[rows])[:, None])
        table = predictor.tabulate(result, _LEVEL)
        predictive = cast(ValuePredictive, result._predictive)
        covers = (each.numpy().ravel() for each in predictive.covers(truth, LEVELS))
        part = pd.DataFrame(dict(zip(LEVELS, covers, strict=True))).assign(
            prediction=table.prediction,
            width=table.upper - table.lower,
            log_likelihood=predictive.log_prob(truth).numpy() - np.log(scaling.scale),
        )
        parts.append(part.set_axis(rows))

    units, weights = Scaling.of(training.values), _normalise_weights(training)
    values = units.standardised(training.values)
    mean = np.average(values, weights=weights)
    deviation = np.sqrt(np.average((values - mean) ** 2, weights=weights))
    linear = BayesianRidge().fit(known, values, weights).predict(new, return_std=True)
    baselines = (
        _judge_gaussian(units.restored(np.asarray(centre)), units.scale * spread, held.values)
        for centre, spread in (linear, (mean, deviation))
    )
    return [pd.concat(parts).sort_index(), *baselines]


def _judge_gaussian(mean: Any, deviation: Any, truth: Floats) -> pd.DataFrame:
    """Return the outcomes of Gaussian predictions with this mean and standard deviation."""
    least = np.abs(2 * stats.norm.cdf(truth, mean, deviation) - 1)
    return pd.DataFrame({level: least <= level for level in LEVELS}).assign(
        prediction=mean,
        width=2 * stats.norm.ppf((1 + _LEVEL) / 2) * deviation,
        log_likelihood=stats.norm.logpdf(truth, mean, deviation),
    )


def _judge_classifiers(
    predictor: Predictor, training: Plan, held: Plan, known: Floats, new: Floats
) -> list[pd.DataFrame]:
    """Return the outcomes of the predictor, logistic regression and the classes' frequencies.

    `known` and `new` are the standardised inputs of the `training` and the `held` rows.
    """
    own = np.empty((len(new), len(predictor.estimator.classes_)))
    for rows, result in predictor.predict_parts(held.inputs, None):
        own[rows] = result.probs.numpy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # which the user could not act on
        baselines = [
            each.fit(known, training.values, _normalise_weights(training)).predict_proba(new)
            for each in (LogisticRegression(max_iter=300), DummyClassifier())
        ]
    return [_judge_probabilities(probs, training, held.values) for probs in (own, *baselines)]


def _judge_probabilities(probs: Floats, training: Plan, truth: NDArray[Any]) -> pd.DataFrame:
    """Return the outcomes of (row, class) probabilities of the classes that `training` has.

    A class that it lacks counts as half a training row, so that one rare label cannot swamp a mean.
    """
    every = np.full((len(probs), len(training.target.classes or ())), 0.5 / len(training.values))
    every[:, np.unique(training.values)] = probs
    every /= every.sum(1, keepdims=True)
    found = np.log(every[np.arange(len(truth)), truth].clip(min=np.finfo(float).tiny))
    return pd.DataFrame(
        {"prediction": every.argmax(1), "confidence": every.max(1), "log_likelihood": found}
    )


def _normalise_weights(plan: Plan) -> Floats | None:
    """Return the rows' weights with a mean of one, so that their unit does not move a baseline."""
    weights = plan.design.sample_weight
    return None if weights is None else weights / weights.mean()
