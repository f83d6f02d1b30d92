"""The estimators on simulated tables, whose true distribution is known."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, stats

import sublace
from sublace import SublaceError
from sublace.sklearn import SubnetworkClassifier, SubnetworkRegressor, state
from sublace.sklearn.folds import Folds, Rows

RANDOM = np.random.default_rng(0)
X, NEW = RANDOM.uniform(-2, 2, (600, 2)), RANDOM.uniform(-2, 2, (2000, 2))
TRUTHS = {
    "noise that grows": lambda x: stats.norm(np.sin(x[:, 0]), 0.2 * np.exp(x[:, 1])),
    "outliers": lambda x: stats.t(3, np.sin(2 * x[:, 0]), 0.1),
    "skewed": lambda x: stats.lognorm(0.6, scale=np.exp(x[:, 0])),
    "a step": lambda x: stats.norm(3.0 * (x[:, 0] > 0.3) + x[:, 1], 0.5),
}


def predict(estimator, x):
    return estimator.posterior_.predict(torch.from_numpy(estimator.input_scaling_.standardised(x)))


def log_density(estimator, x, y):
    scaling = estimator.target_scaling_
    return predict(estimator, x).log_prob(scaling.standardised(y)).numpy() - np.log(scaling.scale)


def covered(estimator, x, y, **options):
    lower, upper = estimator.predict_interval(x, **options)
    return (lower <= y) & (y <= upper)


@pytest.mark.parametrize("name", TRUTHS)
def test_it_comes_near_the_true_distribution(name):
    y, new = (TRUTHS[name](x).rvs(random_state=len(x)) for x in (X, NEW))
    estimator = SubnetworkRegressor().fit(X, y)
    assert log_density(estimator, NEW, new).mean() > TRUTHS[name](NEW).logpdf(new).mean() - 0.1
    inside = covered(estimator, NEW, new)
    for half in (NEW[:, 0] > 0, NEW[:, 0] < 0, NEW[:, 1] > 0, NEW[:, 1] < 0):
        assert 0.85 < inside[half].mean() < 0.95
    if name == "skewed":
        assert estimator.predict_interval(NEW, 0.9999)[0].min() >= 0
        assert estimator.predict(NEW).mean() == pytest.approx(new.mean(), rel=0.1)


def test_the_density_the_interval_and_the_draws_are_one_distribution():
    y = TRUTHS["skewed"](X).rvs(random_state=0)
    estimator = SubnetworkRegressor(8, max_epochs=10).fit(X, y)
    lower, upper = (float(end[0]) for end in estimator.predict_interval(NEW[:1], 0.8))
    grid = np.linspace(lower, upper, 501)
    density = np.exp(log_density(estimator, NEW[:1].repeat(501, 0), grid))
    assert integrate.simpson(density, x=grid) == pytest.approx(0.8, abs=1e-6)
    draws = estimator.target_scaling_.restored(predict(estimator, NEW[:1]).sample(5000).numpy())
    assert np.mean((lower < draws) & (draws < upper)) == pytest.approx(0.8, abs=0.02)


def test_counts_with_many_zeros_are_covered_from_zero_up():
    y, new = (stats.poisson(np.exp(x[:, 0] - 0.5)).rvs(random_state=len(x)) for x in (X, NEW))
    estimator = SubnetworkRegressor().fit(X, y)
    assert estimator.predict_interval(NEW)[0].min() == 0 <= estimator.predict(5 * NEW).min()
    assert 0.86 < covered(estimator, NEW, new).mean() < 0.96


def test_small_tables_are_covered_on_average():
    truth, shares = TRUTHS["a step"], []
    for seed, x in enumerate(np.split(X[:480], 8)):
        estimator = SubnetworkRegressor().fit(x, truth(x).rvs(random_state=seed))
        shares.append(covered(estimator, NEW, truth(NEW).rvs(random_state=99)).mean())
    assert 0.86 < np.mean(shares) < 0.95


def test_error_bars_weigh_the_rows_and_set_the_intervals():
    bars = np.where(np.arange(600) % 2, 3.0, 0.05)
    y = stats.norm(X[:, 0], bars).rvs(random_state=0)
    told, untold = SubnetworkRegressor().fit(X, y, noise=bars), SubnetworkRegressor().fit(X, y)
    errors = [np.abs(each.predict(NEW) - NEW[:, 0]).mean() for each in (told, untold)]
    assert errors[0] < errors[1] / 3
    for bar in (0.05, 3.0):
        new = stats.norm(NEW[:, 0], bar).rvs(random_state=1)
        assert 0.85 < covered(told, NEW, new, noise=bar).mean() < 0.96


def test_groups_give_the_coverage_of_a_new_group():
    groups = np.arange(600) % 40
    x = np.c_[X[groups], RANDOM.normal(size=600)]
    y = x[:, 0] + RANDOM.normal(size=40)[groups] + 0.05 * RANDOM.normal(size=600)
    new_x, new = np.c_[NEW, RANDOM.normal(size=2000)], NEW[:, 0] + RANDOM.normal(size=2000)
    told = SubnetworkRegressor().fit(x, y, groups=[f"site {each}" for each in groups])
    untold = SubnetworkRegressor().fit(x, y)
    assert covered(untold, new_x, new).mean() < 0.7 and covered(told, new_x, new).mean() > 0.8


def folds(y=None, classes=False, weight=None, x=X, **arguments):
    y = x[:, 0] if y is None else y
    rows = Rows.of(x, y, weight, None, arguments.get("groups"), arguments.get("time"))
    return rows, Folds.of(rows, classes, "auto", 0)


def held(dealt, fold):
    return dealt.held[fold][dealt.held_weight[fold] > 0]


def test_every_row_trains_and_is_held_out_once():
    labels = np.r_[np.arange(599) % 3, 3]
    rows, dealt = folds(labels, classes=True)
    times = np.bincount(np.concatenate([held(dealt, fold) for fold in range(5)]), minlength=600)
    assert (times == (rows.targets[:, 0] < 3)).all() and ((dealt.training > 0).sum(0) >= 4).all()
    for fold in range(5):
        assert not dealt.training[fold, held(dealt, fold)].any()
        assert np.ptp(np.bincount(rows.targets[held(dealt, fold), 0].astype(int))) <= 1


@pytest.mark.parametrize("grouped", [False, True])
def test_time_holds_out_only_the_future(grouped):
    time = pd.date_range("2020", periods=100, tz="UTC").repeat(6)[::-1]
    rows, dealt = folds(time=time, groups=np.arange(600) % 7 if grouped else None)
    for fold in range(3):
        past, future = dealt.training[fold] > 0, held(dealt, fold)
        assert rows.time[past].max() < rows.time[future].min()
        assert not grouped or not set(rows.groups[past, 0]) & set(rows.groups[future, 0])
    assert dealt.training[dealt.final].all()


def test_time_widens_the_intervals_of_a_drifting_target():
    time = np.arange(600.0)
    x, y = np.c_[time, X[:, 0]], X[:, 0] + np.sin(time / 25) + 0.05 * RANDOM.normal(size=600)
    told = SubnetworkRegressor().fit(x[:450], y[:450], time=time[:450])
    untold = SubnetworkRegressor().fit(x[:450], y[:450])
    assert log_density(told, x[450:], y[450:]).mean() > log_density(untold, x[450:], y[450:]).mean()


def test_a_few_cells_that_repeat_are_learnt():
    x = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    y = x[:, 0] ^ x[:, 1]
    estimator = SubnetworkClassifier().fit(x.repeat(50, 0), y.repeat(50))
    assert estimator.predict_proba(x)[np.arange(4), y].min() > 0.9


def test_the_posterior_is_still_a_laplace_posterior_of_the_network(tmp_path):
    estimator = SubnetworkRegressor(8, max_epochs=5).fit(X, X[:, 0])
    inputs, posterior = (
        torch.from_numpy(estimator.input_scaling_.standardised(NEW)),
        estimator.posterior_,
    )
    outputs = estimator.network_(inputs).detach().numpy()
    assert estimator.target_scaling_.restored(outputs[:, 0]) == pytest.approx(
        estimator.predict(NEW)
    )
    assert np.isfinite(posterior.log_evidence()) and next(posterior.sample(1))
    posterior.save(tmp_path / "file")
    loaded = sublace.load(tmp_path / "file", estimator.network_)
    torch.testing.assert_close(loaded.predict(inputs).total, posterior.predict(inputs).total)
    assert posterior.with_prior(1.0).predict(inputs.float()).total.isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sample_weight": -np.ones(600)}, "not be negative"),
        ({"noise": np.ones(5)}, "a number for each of the 600 rows"),
        ({"noise": -1}, "not negative"),
        ({"groups": np.zeros(600)}, "at least two values"),
        ({"groups": [1, 2]}, "one for each of 600 rows"),
        ({"time": np.r_[np.nan, np.arange(599)]}, "none missing"),
        ({"time": ["1/2/2020", "2/1/2020"] * 300}, "holds text"),
    ],
)
def test_bad_arguments_of_the_fit_are_refused(arguments, message):
    with pytest.raises(SublaceError, match=message):
        SubnetworkRegressor().fit(X, X[:, 0], **arguments)


def noisy_labels(rows, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 3))
    return x, (x[:, 0] + 2 * random.normal(size=rows) > 0).astype(int)


def test_rows_that_recur_with_their_labels_are_remembered_and_new_rows_are_not_affected():
    (x, y), (new, _) = noisy_labels(300, 0), noisy_labels(500, 1)
    twice = np.r_[:300, :100]
    copied = SubnetworkClassifier([8], max_epochs=20).fit(x[twice], y[twice])
    weighted = SubnetworkClassifier([8], max_epochs=20).fit(x, y, np.bincount(twice))
    np.testing.assert_allclose(copied.predict_proba(new), weighted.predict_proba(new))
    assert copied.predict_proba(x)[range(300), y].min() > 0.98
    assert (copied.predict(x) == y).all()
    assert weighted.score(x, y) < 0.8  # a weight is no evidence that labels recur
    loaded = state.decode_estimator(*state.encode_estimator(copied))
    np.testing.assert_array_equal(loaded.predict_proba(x), copied.predict_proba(x))


def test_inputs_that_recur_with_independent_labels_are_not_remembered():
    x = np.tile(noisy_labels(200, 0)[0], (2, 1))
    y = x[:, 0] + 2 * np.random.default_rng(1).normal(size=400) > 0
    classifier = SubnetworkClassifier([8], max_epochs=20).fit(x, y)
    near = classifier.predict_proba(x + 1e-5)
    np.testing.assert_allclose(classifier.predict_proba(x), near, atol=1e-3)


@pytest.mark.parametrize("copied", [False, True], ids=["weights", "copies"])
def test_sparse_cells_of_few_values_are_not_scored_on_themselves(copied):
    random = np.random.default_rng(2)
    x = random.integers(10, size=(2120, 6))
    y = x[:, 0] // 3 + random.integers(4, size=2120)
    rows, weight = (np.r_[:120, :120], None) if copied else (np.r_[:120], np.full(120, 2))
    lower, upper = SubnetworkRegressor().fit(x[rows], y[rows], weight).predict_interval(x[120:])
    assert np.mean((lower <= y[120:]) & (y[120:] <= upper)) > 0.85


def test_a_table_of_counts_gives_its_frequencies():
    x, y = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], 2, 0), np.tile([0, 1], 4)
    classifier = SubnetworkClassifier().fit(x, y, [90, 10, 30, 70, 20, 80, 60, 40])
    assert classifier.predict_proba(x[::2])[:, 1] == pytest.approx([0.1, 0.7, 0.8, 0.4], abs=0.08)


@pytest.mark.parametrize("seed", range(3))
def test_a_target_that_is_mostly_zero_keeps_its_mean_and_its_deviation(seed):
    random = np.random.default_rng(seed)
    y = (random.random(600) < 0.15) * random.gamma(4, 25, 600)
    mean, deviation = SubnetworkRegressor().fit(X, y).predict(NEW, return_std=True)
    assert mean.mean() == pytest.approx(y.mean(), rel=0.25)
    assert np.median(deviation) == pytest.approx(y.std(), rel=0.25)


def test_a_class_that_comes_late_spoils_no_probability():
    x = np.random.default_rng(0).normal(size=(240, 2))
    y = (x[:, 0] > 0).astype(int)
    y[200::2], x[200::2, 1] = 2, x[200::2, 1] + 8
    probs = SubnetworkClassifier().fit(x, y, time=np.arange(240)).predict_proba(x)
    assert min(probs[y == each, each].mean() for each in range(3)) > 0.9


def test_an_error_bar_wider_than_a_skewed_target_stays_of_its_own_size():
    y = np.exp(X[:150, 0] * 2 + 0.3 * np.random.default_rng(0).normal(size=150))
    regressor = SubnetworkRegressor().fit(X[:150], y)
    assert regressor.network_.bend > 0.1
    assert regressor.predict_interval([[-1.5, 0]], noise=1)[1] < 5


def test_a_line_is_covered_beyond_the_data():
    y = X[:200, 0] + 0.1 * np.random.default_rng(0).normal(size=200)
    far = np.array([[-5.0, 0], [4, 0], [100, 0]])
    lower, upper = SubnetworkRegressor().fit(X[:200], y).predict_interval(far)
    assert ((lower < far[:, 0]) & (far[:, 0] < upper)).all()
    assert (upper - lower < 6 * abs(far[:, 0])).all()


def test_beyond_a_wave_the_doubt_follows_its_height_and_leaves_the_mean_alone():
    noise = 0.1 * np.random.default_rng(0).normal(size=len(X))
    regressor = SubnetworkRegressor().fit(X[:, :1], np.exp(np.sin(6 * X[:, 0]) + noise))
    network, far = regressor.network_, torch.tensor([[4.0]], dtype=torch.float64)
    assert network.bend > 0.1
    # The warped wave has a variance of about one, where its derivative's mean square is about 48.
    assert 0.5 < network.slopes.item() < 2
    mean = network(far)
    network.slopes.zero_()
    torch.testing.assert_close(network(far), mean)


def test_rows_of_almost_no_weight_change_almost_nothing():
    y = X[:200, 0] + 0.3 * np.random.default_rng(0).normal(size=200)
    y[:5], weight = 1e4, np.where(np.arange(200) < 5, 1e-9, 1)
    lower, upper = SubnetworkRegressor().fit(X[:200], y, weight).predict_interval(NEW)
    assert np.median(upper - lower) == pytest.approx(2 * 1.645 * 0.3, rel=0.3)


@pytest.mark.parametrize("noise", [None, 1e-9])
def test_a_constant_target_is_predicted_as_itself(noise):
    regressor = SubnetworkRegressor(max_epochs=20).fit(X[:50], np.full(50, 5e-9), noise=noise)
    assert regressor.predict(NEW) == pytest.approx(5e-9, rel=1e-3)
