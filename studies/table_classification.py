"""Fits and scores one classifier on one fold of a table with categories and missing cells."""

import time
from functools import partial

import numpy as np
import pandas as pd
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from studies import data
from sublace.sklearn import SubnetworkClassifier

# The separator and the target of each file.
TABLES = {"penguins": (",", "species"), "bank": (";", "y"), "winequality-white": (";", "quality")}
FOLDS = 5


def _inner_folds(seed: int) -> StratifiedKFold:
    """Four, since the rarest quality of wine has four training rows."""
    return StratifiedKFold(4, shuffle=True, random_state=seed)


def trees(calibration: str, seed: int) -> CalibratedClassifierCV:
    # Without the penalty, the leaves of a rare class take huge steps.
    boosted = HistGradientBoostingClassifier(l2_regularization=1.0, random_state=seed)
    return CalibratedClassifierCV(boosted, method=calibration, cv=_inner_folds(seed))


def logistic(seed: int) -> GridSearchCV:
    return GridSearchCV(
        make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
        {"logisticregression__C": np.logspace(-2, 3, 6)},
        scoring="neg_log_loss",
        cv=_inner_folds(seed),
    )


METHODS = {
    "sublace": lambda seed: SubnetworkClassifier(random_state=seed),
    "trees-sigmoid": partial(trees, "sigmoid"),
    "trees-temperature": partial(trees, "temperature"),
    "logistic": logistic,
}


def encoded_fold(
    frame: pd.DataFrame, target: str, fold: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training and the test rows, with medians and categories from the training rows."""
    features, labels = frame.drop(columns=target), pd.factorize(frame[target], sort=True)[0]
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(features, labels)
    train, test = list(folds)[fold]
    encoder = make_column_transformer(
        (SimpleImputer(strategy="median"), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    ).fit(features.iloc[train])
    return [(encoder.transform(features.iloc[part]), labels[part]) for part in (train, test)]


def on_fold(method: str, name: str, fold: int) -> dict[str, float]:
    separator, target = TABLES[name]
    frame = pd.read_csv(data.find(f"messy/{name}.csv"), sep=separator)
    train, (inputs, labels) = encoded_fold(frame, target, fold)
    start = time.process_time()
    classifier = METHODS[method](fold).fit(*train)
    seconds = time.process_time() - start
    probs = classifier.predict_proba(inputs)
    unseen = data.lack_copies(inputs, train[0])
    return {
        "nll": float(log_loss(labels, probs, labels=classifier.classes_)),
        "unseen": float(log_loss(labels[unseen], probs[unseen], labels=classifier.classes_)),
        "accuracy": float(np.mean(classifier.classes_[probs.argmax(1)] == labels)),
        "seconds": seconds,
    }
