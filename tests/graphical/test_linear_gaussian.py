"""A Bayesian network against the closed form of a linear Gaussian graph."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sublace.graphical import BayesianNetwork

# A collider at c, a path from a to d beside it, and units that differ by twelve powers of ten.
PARENTS = {"c": ["a", "b"], "d": ["c", "a"]}
NAMES = ["a", "b", "c", "d"]
UNITS, OFFSETS = np.array([1, 1e-6, 1e6, 3]), np.array([0, 0, 1e9, -40])
ROWS, DRAWS = 1000, 10_000


@pytest.fixture(scope="module")
def plain():
    a, b, c, d = np.random.default_rng(0).normal(size=(4, ROWS))
    c = 1.5 * a - b + 0.5 * c
    return pd.DataFrame({"a": a, "b": b, "c": c, "d": 0.8 * c + 0.6 * a + 0.7 * d})


@pytest.fixture(scope="module")
def network(plain):
    return BayesianNetwork(PARENTS).fit(plain * UNITS + OFFSETS)


def regression(plain, name):
    """Least squares of a column on its parents, with the intercept last."""
    design = np.column_stack([plain[PARENTS.get(name, [])], np.ones(len(plain))])
    weights, squares, *_ = np.linalg.lstsq(design, plain[name], rcond=None)
    return design, weights, squares[0] / (len(plain) - len(weights))


def closed_form(plain, given=None, do=None):
    """The mean and the covariance of x = W x + b + noise, after cutting and conditioning."""
    slopes, shifts, noise = np.zeros((4, 4)), np.zeros(4), np.zeros(4)
    for row, name in enumerate(NAMES):
        if name in (do or {}):
            shifts[row] = do[name]
            continue
        _, weights, noise[row] = regression(plain, name)
        slopes[row, [NAMES.index(each) for each in PARENTS.get(name, [])]] = weights[:-1]
        shifts[row] = weights[-1]
    solve = np.linalg.inv(np.eye(4) - slopes)
    mean, covariance = solve @ shifts, solve * noise @ solve.T
    if seen := [NAMES.index(name) for name in given or {}]:
        gain = covariance[:, seen] @ np.linalg.inv(covariance[np.ix_(seen, seen)])
        mean = mean + gain @ (list(given.values()) - mean[seen])
        covariance = covariance - gain @ covariance[seen]
    return mean, covariance


def in_units(values):
    return {k: v * UNITS[NAMES.index(k)] + OFFSETS[NAMES.index(k)] for k, v in values.items()}


def test_linear_data_get_linear_gaussian_nodes(network):
    assert network.summary().splitlines() == [
        "a: root, gaussian, 1000 rows",
        "b: root, gaussian, 1000 rows",
        "c | a, b: linear, gaussian, 1000 rows",
        "d | c, a: linear, gaussian, 1000 rows",
    ]


@pytest.mark.parametrize(
    ("given", "do"),
    [
        ({}, {}),
        ({"a": 1.0}, {}),
        ({"d": 2.0}, {}),
        ({"c": 2.0}, {}),
        ({"c": 2.0, "b": -1.5}, {}),
        ({}, {"c": 2.0}),
        ({"d": 0.5}, {"c": 2.0}),
    ],
    ids=["joint", "downstream", "upstream", "collider", "explained", "set", "set and given"],
)
def test_samples_have_the_moments_of_the_closed_form(network, plain, given, do):
    rows = network.sample(DRAWS, given=in_units(given), do=in_units(do))
    size = rows.attrs["effective_sample_size"]
    assert list(rows) == NAMES and len(rows) == DRAWS and DRAWS / 2 < size <= DRAWS
    assert all((rows[name] == value).all() for name, value in in_units(given | do).items())
    rows = ((rows - OFFSETS) / UNITS).to_numpy()
    mean, covariance = closed_form(plain, given, do)
    variances = covariance.diagonal().clip(0)
    assert (abs(rows.mean(0) - mean) <= 4 * np.sqrt(variances / size) + 1e-9).all()
    errors = np.sqrt((np.outer(variances, variances) + covariance**2) / size)
    assert (abs(np.cov(rows.T) - covariance) <= 4 * errors + 1e-9).all()


def test_log_prob_is_the_predictive_of_bayesian_linear_regression(network, plain):
    far = pd.concat([plain[:20], 5 * plain[20:25]])
    terms = network.log_prob(far * UNITS + OFFSETS, by_column=True)
    for name, unit in zip(NAMES, UNITS, strict=True):
        design, weights, noise = regression(plain, name)
        new = np.column_stack([far[PARENTS.get(name, [])], np.ones(len(far))])
        leverage = (new @ np.linalg.inv(design.T @ design) * new).sum(1)
        expected = stats.norm.logpdf(far[name], new @ weights, np.sqrt(noise * (1 + leverage)))
        # The oracle's prior is flat, and the node's moves a weight by about 1e-4 of itself.
        np.testing.assert_allclose(terms[name] + np.log(unit), expected, rtol=1e-3, atol=1e-3)
    total = network.log_prob(far * UNITS + OFFSETS)
    assert total.index.equals(far.index)
    np.testing.assert_allclose(total, terms.sum(axis=1))


@pytest.mark.parametrize("missing", [["d"], ["c"], ["a"], ["b", "c"]])
def test_missing_cells_are_integrated_out(network, plain, missing):
    rows = (plain[:30] * UNITS + OFFSETS).assign(**dict.fromkeys(missing, np.nan))
    kept = [place for place, name in enumerate(NAMES) if name not in missing]
    mean, covariance = closed_form(plain)
    marginal = stats.multivariate_normal(mean[kept], covariance[np.ix_(kept, kept)])
    errors = (
        network.log_prob(rows)
        + np.log(UNITS[kept]).sum()
        - marginal.logpdf(plain.values[:30, kept])
    )
    # A typical row keeps over 100 of its particles, for an error of a tenth or less.
    assert np.median(abs(errors)) < 0.1 and abs(errors.mean()) < 4 * 0.1 / np.sqrt(30)
    assert network.log_prob(rows, by_column=True)[missing].isna().all(axis=None)


def test_the_changed_column_of_an_anomalous_row_is_blamed(network, plain):
    rows = plain.copy()
    rows.loc[7, "d"] += 5  # ordinary for the column alone
    terms = network.log_prob(rows * UNITS + OFFSETS, by_column=True)
    assert terms.sum(axis=1).idxmin() == 7 and (terms - terms.median()).loc[7].idxmin() == "d"


def test_unlikely_evidence_has_a_low_effective_size_and_warns(network):
    with pytest.warns(UserWarning, match="effective sample size is only"):
        rows = network.sample(500, given=in_units({"c": 15.0}))
    copies = rows["a"].value_counts()
    assert rows.attrs["effective_sample_size"] == pytest.approx(500**2 / (copies**2).sum())
    assert rows.attrs["effective_sample_size"] < 20
