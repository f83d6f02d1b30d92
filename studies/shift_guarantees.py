"""Whether the guarantees hold when the rows that set them are drawn again and again.

The correction is fitted once. Each resample draws the held-out rows from the test set, with
replacement, so the whole test set is the population on which a promise is checked exactly.
"""

import warnings
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin

import sublace
from studies import data, models, uci
from studies.shift_tasks import Task
from sublace.calibration import Conformal

RESAMPLES, ROWS = 200, 1000
LEVEL, P_VALUE = 0.9, 0.05


class Lookup(ClassifierMixin, BaseEstimator):
    """Gives MAPIE our probabilities, by the number of the row."""

    def __init__(self, probs: np.ndarray) -> None:
        self.probs, self.classes_, self.n_features_in_ = probs, np.arange(probs.shape[1]), 1

    def fit(self, X: np.ndarray, y: np.ndarray) -> "Lookup":
        return self

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return self.probs[np.asarray(X)[:, 0].astype(int)]

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.predict_proba(X).argmax(1)


def mapie_size(probs: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> float:
    from mapie.classification import SplitConformalClassifier

    peer = SplitConformalClassifier(Lookup(probs), confidence_level=LEVEL, prefit=True)
    peer.conformalize(rows[:, None], labels[rows])
    return float(peer.predict_set(np.arange(len(probs))[:, None])[1].sum(1).mean())


def resample(posterior: sublace.Posterior, test: data.Labelled):
    """Yield the rows that were drawn, and the test set's prediction with their thresholds."""
    population, random = posterior.predict(test[0]), np.random.default_rng(0)
    for rows in random.integers(len(test[1]), size=(RESAMPLES, ROWS)):
        drawn = posterior.predict(test[0][rows]), test[1][rows]
        yield (
            rows,
            replace(population, _guarantees=Conformal.fit([drawn], 2, True, torch.Generator())),
        )


def labels(task: Task, risk: float) -> dict[str, list[float]]:
    (train, validation), (inputs, truth) = task.split(), task.test()
    posterior = sublace.calibrate(task.network(0), validation, "categorical", data=train)
    found: dict[str, list[float]] = {}
    for rows, prediction in resample(posterior, (inputs, truth)):
        with warnings.catch_warnings(action="ignore"):  # where nothing is accepted
            sets, accepted = prediction.sets(LEVEL), prediction.accept(risk)
        wrong = prediction.probs.argmax(1) != truth
        values = {
            "coverage": sets.gather(1, truth[:, None]).double().mean(),
            "size": sets.sum(1).double().mean(),
            "unfamiliar": (prediction.familiarity <= P_VALUE).double().mean(),
            "accepted": accepted.double().mean(),
            "kept": wrong[accepted].sum() <= risk * accepted.sum(),
        }
        if find_spec("mapie"):
            probs = prediction.probs.double().numpy()
            values["mapie"] = mapie_size(probs / probs.sum(1, keepdims=True), truth.numpy(), rows)
        for name, value in values.items():
            found.setdefault(name, []).append(float(value))
    return found


def values(name: str) -> dict[str, list[float]]:
    split = data.split(uci.table(name), data.standard_test_rows(name)[0])
    train, validation = data.with_validation(split.train, 0.15, 0, 4000)
    model = models.mlp(train[0].shape[1], 50, 0)
    model = sublace.train(model, train, "gaussian", validation=validation, learning_rate=0.01)
    posterior = sublace.laplace(model, train, "gaussian", structure="kfac", validation=validation)
    found: dict[str, list[float]] = {"coverage": [], "unfamiliar": []}
    for _, prediction in resample(posterior, split.test):
        low, high = prediction.interval(LEVEL, conformal=True)
        covered = torch.logical_and(low <= split.test[1], split.test[1] <= high)
        found["coverage"].append(float(covered.double().mean()))
        found["unfamiliar"].append(float((prediction.familiarity <= P_VALUE).double().mean()))
    return found
