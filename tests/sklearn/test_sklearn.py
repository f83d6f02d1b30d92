"""The scikit-learn estimators."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from sublace import SublaceError
from sublace.base import files
from sublace.data.scaling import Scaling
from sublace.sklearn import SubnetworkClassifier, SubnetworkRegressor, base, state
from sublace.sklearn.folds import Folds, Rows
from sublace.sklearn.recipes import plan_steps

NOISE = np.array([0.2, 300.0])


def inputs(rows, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, 3))


def two_targets(rows, seed=0):
    X, noise = inputs(rows, seed), np.random.default_rng(seed + 100).normal(size=(rows, 2))
    return X, np.stack([np.sin(X[:, 0]), 1000 * X[:, 1] + 5e4], 1) + NOISE * noise


def frame(rows, seed=0):
    X = pd.DataFrame(inputs(rows, seed), columns=["a", "b", "c"])
    return X, np.array(["low", "middle", "high"])[np.digitize(X["a"], [-0.5, 0.5])]


def everything(estimator, X):
    """Each number that an estimator predicts, as (row, number)."""
    parts = [estimator.predict_epistemic(X), estimator.predict_novelty(X)]
    if isinstance(estimator, SubnetworkClassifier):
        return np.column_stack([*parts, estimator.predict_proba(X)])
    return np.column_stack([*parts, estimator.predict(X), *estimator.predict_interval(X)])


@pytest.fixture(scope="module")
def regressor():
    return SubnetworkRegressor(16, max_epochs=120).fit(*two_targets(1000))


@pytest.fixture(scope="module")
def classifier():
    """With more weights than `size`, so that it has a core and a remainder."""
    return SubnetworkClassifier((8, 8), max_epochs=50, size=40).fit(*frame(400))


@pytest.fixture(params=["regressor", "classifier"])
def fitted(request):
    X = inputs(50, seed=1) if request.param == "regressor" else frame(50, seed=1)[0]
    return request.getfixturevalue(request.param), X


@parametrize_with_checks([SubnetworkRegressor(), SubnetworkClassifier()])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_the_core_does_not_import_scikit_learn():
    code = "import sys, sublace; sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_intervals_cover_each_target_in_its_own_units(regressor):
    X, y = two_targets(2000, seed=1)
    lower, upper = regressor.predict_interval(X)
    np.testing.assert_allclose(((lower < y) & (y < upper)).mean(0), 0.9, atol=0.05)
    mean, deviation = regressor.predict(X, return_std=True)
    epistemic, aleatoric = regressor.predict_uncertainty(X)
    np.testing.assert_allclose(np.median(aleatoric, 0), NOISE, rtol=0.2)
    np.testing.assert_allclose(np.hypot(epistemic, aleatoric), deviation)
    np.testing.assert_allclose(mean, regressor.predict(X))
    upper = regressor.predict_interval(X, 0.95)[1]
    np.testing.assert_allclose((upper - mean) / deviation, 1.96, rtol=0.05)


def test_probabilities_follow_the_classes(classifier):
    X, y = frame(500, seed=1)
    probs = classifier.predict_proba(X)
    assert classifier.score(X, y) > 0.9
    assert (classifier.classes_[probs.argmax(1)] == classifier.predict(X)).all()
    information = classifier.predict_epistemic(X)
    assert (information >= 0).all()
    assert (information <= -(probs * classifier.predict_log_proba(X)).sum(1) + 1e-12).all()


def test_far_rows_are_uncertain_and_novel(fitted):
    estimator, X = fitted
    far = X * np.array([1, 30, 30])
    assert estimator.predict_epistemic(far).mean() > 2 * estimator.predict_epistemic(X).mean()
    assert np.median(estimator.predict_novelty(far)) > np.quantile(
        estimator.predict_novelty(X), 0.9
    )


def test_the_posterior_predicts_as_its_estimator_does(fitted):
    estimator, X = fitted
    standardised = estimator.input_scaling_.standardised(np.asarray(X))
    prediction = estimator.posterior_.predict(torch.from_numpy(standardised))
    if isinstance(estimator, SubnetworkClassifier):
        np.testing.assert_allclose(estimator.predict_proba(X), prediction.probs, rtol=1e-9)
        np.testing.assert_allclose(estimator.predict_epistemic(X), prediction.epistemic, atol=1e-12)
    else:
        ends = [estimator.target_scaling_.restored(end.numpy()) for end in prediction.interval(0.9)]
        np.testing.assert_allclose(estimator.predict_interval(X), ends, rtol=1e-9)


def test_a_row_does_not_depend_on_its_batch(fitted, monkeypatch):
    estimator, X = fitted
    together = everything(estimator, X)
    np.testing.assert_allclose(everything(estimator, X[7:8]), together[7:8], 1e-9, 1e-12)
    monkeypatch.setattr(base, "_ROWS_AT_ONCE", 32)
    np.testing.assert_allclose(everything(estimator, X), together, 1e-9, 1e-12)


def test_pickles_and_files_predict_bit_for_bit(fitted, tmp_path):
    estimator, X = fitted
    files.write(tmp_path / "model", *state.encode_estimator(estimator))
    with files.open_checked(tmp_path / "model") as contents:
        loaded = state.decode_estimator(*contents)
    for copy in (loaded, pickle.loads(pickle.dumps(estimator))):
        assert copy.get_params() == estimator.get_params()
        np.testing.assert_array_equal(everything(copy, X), everything(estimator, X))
        np.testing.assert_array_equal(copy.predict(X), estimator.predict(X), strict=True)


@pytest.mark.parametrize(
    "classes",
    [
        np.array([False, True]),
        np.array(["no", "sí"], dtype=object),
        np.array(["2020-01-01", "2021-01-01"], dtype="datetime64[ns]"),
    ],
    ids=lambda classes: classes.dtype.name,
)
def test_labels_keep_their_type(classes):
    X = inputs(20)
    estimator = SubnetworkClassifier(np.array([4]), max_epochs=1).fit(X, np.tile(classes, 10))
    header, tensors = state.encode_estimator(estimator)
    loaded = state.decode_estimator(json.loads(json.dumps(header)), tensors)
    np.testing.assert_array_equal(loaded.classes_, classes, strict=True)


def test_grid_search_over_a_pipeline():
    X, y = frame(60)
    X.iloc[::7, 1] = np.nan
    pipeline = make_pipeline(SimpleImputer(), SubnetworkClassifier(8))
    grid = {"subnetworkclassifier__max_epochs": [1, 40]}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss", error_score="raise")
    assert search.fit(X, y).best_params_ == {"subnetworkclassifier__max_epochs": 40}


def test_global_random_state_is_left_alone():
    before = pickle.dumps(np.random.get_state()), torch.get_rng_state()
    X, y = two_targets(20)
    first, second = (SubnetworkRegressor(max_epochs=1, random_state=None).fit(X, y) for _ in "ab")
    assert (
        first.predict(X) != state.decode_estimator(*state.encode_estimator(second)).predict(X)
    ).all()
    assert pickle.dumps(np.random.get_state()) == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])


def test_units_and_offsets_change_nothing():
    X, y = two_targets(60)
    X[:, 2] = 0.1
    moved = X * [1, 1e200, 1] + [1e9, 0, 1e15]
    plain = SubnetworkRegressor(max_epochs=10).fit(X, y)
    mean, deviation = clone(plain).fit(moved, y + 1e10).predict(moved, return_std=True)
    expected = plain.predict(X, return_std=True)
    np.testing.assert_allclose((mean - 1e10 - expected[0]) / deviation, 0, atol=1e-3)
    np.testing.assert_allclose(deviation, expected[1], rtol=1e-2)


def test_a_constant_column_standardises_to_zero():
    values = np.full((7, 3), [0.1, 0, -1e300])
    assert not Scaling.of(values).standardised(values).any()


@pytest.mark.parametrize(
    ("kind", "y"),
    [
        (SubnetworkRegressor, [1.0, 2.0]),
        (SubnetworkRegressor, [5.0] * 10),
        (SubnetworkClassifier, [0, 1]),
        (SubnetworkClassifier, [0] * 9 + [1]),
    ],
)
def test_very_few_rows(kind, y):
    X = inputs(len(y))
    assert np.isfinite(everything(kind().fit(X, y), X)).all()


@pytest.mark.parametrize("seed", range(3))
def test_held_out_rows_are_stratified_and_leave_every_class(seed):
    counts = np.array([700, 1, 200, 2, 97])
    labels = np.random.default_rng(seed).permutation(np.repeat(range(5), counts))
    rows = Rows.of(inputs(1000), labels, None, None, None, None)
    for training in Folds.of(rows, True, 0.1, seed).training:
        held = np.bincount(rows.targets[training == 0, 0].astype(int), minlength=5)
        assert abs(held - counts / 10).max() <= 1
        assert (held < counts).all()


def test_automatic_sizes_bound_the_work():
    for rows in (10**5, 10**6, 10**7):
        size, steps = plan_steps(rows, "auto")
        assert size <= 512 and steps <= 10_000


@pytest.mark.parametrize(
    "mistake",
    [
        {"hidden_layer_sizes": "wide"},
        {"hidden_layer_sizes": (8, 0)},
        {"max_epochs": 0},
        {"learning_rate": -1},
        {"validation_fraction": 1},
        {"size": 0.5},
    ],
    ids=str,
)
def test_a_bad_parameter_is_named_and_leaves_no_fit(mistake):
    X, y = two_targets(20)
    estimator = SubnetworkRegressor(**mistake)
    with pytest.raises(SublaceError, match=next(iter(mistake))):
        estimator.fit(X, y)
    with pytest.raises(NotFittedError):
        estimator.predict(X)


def test_one_class_and_a_bad_level_are_refused(regressor):
    with pytest.raises(SublaceError, match="only one class, 'a'"):
        SubnetworkClassifier().fit(inputs(4), ["a"] * 4)
    with pytest.raises(SublaceError, match="level"):
        regressor.predict_interval(inputs(4), 90)
