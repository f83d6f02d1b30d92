"""Nodes that are not linear and Gaussian, against the distributions that made their data."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.datasets import load_digits

from sublace import SublaceError
from sublace.graphical import Autoencoder, BayesianNetwork, PoissonProcess

ROWS = 600


def simulate(case, seed):
    """A table with the column y and its parents, and the true log density of each y."""
    random = np.random.default_rng(seed)
    x, noise = random.normal(size=(2, ROWS))
    normal, parents = stats.norm.logpdf, {"x": x}
    if case == "bend":
        y, truth = x**2 + 0.3 * noise, normal(noise) - np.log(0.3)
    elif case == "varying noise":
        y, truth = x + np.exp(x / 2) * noise, normal(noise) - x / 2
    elif case == "skewed":
        y = np.exp(x + noise / 2)
        truth = normal(noise) - np.log(y / 2)
    elif case == "counts":
        y = random.poisson(rate := np.exp(1 + x / 2))
        truth = stats.poisson.logpmf(y, rate)
    elif case == "either":
        parents = {"left": x > 0, "right": noise > 0}
        chance = np.where((x > 0) ^ (noise > 0), 0.9, 0.1)
        y = np.where(random.random(ROWS) < chance, "yes", "no")
        truth = np.log(np.where(y == "yes", chance, 1 - chance))
    elif case == "two modes":
        parents, y = {}, 3 * np.sign(x) + noise
        truth = np.logaddexp(normal(y - 3), normal(y + 3)) - np.log(2)
    elif case == "heap":
        parents, y = {}, np.where(x > 0, 10 + noise, 0)
        truth = np.where(x > 0, normal(noise), 0) - np.log(2)
    elif case == "rounded":
        parents, y = {}, np.round(2 * x - 40).astype(int)
        truth = np.log(stats.norm.cdf(y + 0.5, -40, 2) - stats.norm.cdf(y - 0.5, -40, 2))
    return pd.DataFrame(parents | {"y": y}), truth


@pytest.mark.parametrize(
    "case",
    ["bend", "varying noise", "skewed", "counts", "either", "two modes", "heap", "rounded"],
)
def test_the_plain_call_nears_the_true_distribution(case):
    (frame, _), (held_out, truth) = simulate(case, 0), simulate(case, 1)
    network = BayesianNetwork({"y": list(frame)[:-1]}).fit(frame)
    gaps = truth - network.log_prob(held_out, by_column=True)["y"]
    # A fit of k weights loses about k / 2n nats a row, and the networks have up to 70.
    assert -4 * gaps.sem() < gaps.mean() < 70 / (2 * ROWS)
    drawn = network.sample(ROWS)["y"]
    assert drawn.dtype == frame["y"].dtype
    if case != "either":
        assert stats.ks_2samp(drawn, frame["y"]).pvalue > 1e-3
    if case in ("skewed", "counts", "heap"):
        assert drawn.min() >= 0


def test_a_gross_outlier_neither_spoils_the_fit_nor_hides_in_it():
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    frame = pd.DataFrame({"x": x, "y": np.append(1e4, (x + noise / 10)[1:])})
    terms = BayesianNetwork({"y": ["x"]}).fit(frame).log_prob(frame, by_column=True)["y"]
    assert terms.idxmin() == 0
    assert abs((terms - stats.norm.logpdf(noise / 10, scale=0.1))[1:].mean()) < 0.05


def test_labels_explain_each_other_away_as_the_counts_do():
    random = np.random.default_rng(0)
    rain, hose = random.random((2, 2000)) < [[0.2], [0.4]]
    wet = random.random(2000) < 1 - 0.95 * 0.2**rain * 0.1**hose
    frame = pd.DataFrame({"rain": rain, "hose": hose.astype(int), "wet": np.where(wet, "y", "n")})
    network = BayesianNetwork({"wet": ["rain", "hose"]}).fit(frame)
    for given, alike in [({"wet": "y"}, wet), ({"wet": "y", "hose": 1}, wet & hose)]:
        share = rain[alike].mean()
        error = np.sqrt(share * (1 - share) * (1 / alike.sum() + 1 / 4000))
        assert abs(network.sample(4000, given=given)["rain"].mean() - share) < 3 * error


def test_a_poisson_process_has_the_density_and_the_posterior_of_its_rates():
    random, rates = np.random.default_rng(0), {"calm": [0.5, 1.0], "busy": [2.0, 1.5]}

    def events(day):
        counts = random.poisson(2 * np.array(rates[day]))
        return np.repeat([10, 12], counts) + 2 * random.random(counts.sum())

    days = np.array(["calm", "busy"] * 300)
    frame = pd.DataFrame({"day": days, "calls": [events(day) for day in days]})
    kinds = {"calls": PoissonProcess(10, 14, bins=2)}
    network = BayesianNetwork({"calls": ["day"]}, kinds=kinds).fit(frame)

    # Under a flat prior on its logarithm, a rate has a gamma posterior.
    def log_density(times, day):
        totals = np.histogram(np.concatenate([*frame.calls[days == day]]), [10, 12, 14])[0]
        counts = np.histogram(times, [10, 12, 14])[0]
        orders = np.log([np.prod(np.arange(1.0, each + 1)) for each in counts])
        return (stats.nbinom.logpmf(counts, totals, 300 / 301) + orders - counts * np.log(2)).sum()

    expected = [log_density(row.calls, row.day) for row in frame[:20].itertuples()]
    found = network.log_prob(frame[:20], by_column=True)["calls"]
    np.testing.assert_allclose(found, expected, atol=0.02)  # a normal stands in for the gamma

    seen = [10.5, 11.0, 12.5, 13.0, 13.5]
    busy = 1 / (1 + np.exp(log_density(seen, "calm") - log_density(seen, "busy")))
    rows = network.sample(4000, given={"calls": seen})
    assert abs((rows["day"] == "busy").mean() - busy) < 4 * 0.5 / np.sqrt(4000)
    assert rows["calls"][0].tolist() == seen

    drawn = network.sample(2000, do={"day": "busy"})["calls"]
    quarters = np.histogram(np.concatenate([*drawn]), [10, 11, 12, 13, 14])[0] / 2000
    assert abs(quarters - np.repeat(rates["busy"], 2)).max() < 4 * np.sqrt(2 / 2000 + 1 / 300)
    with pytest.raises(SublaceError, match="times from 10 to 14"):
        network.sample(1, given={"calls": [15.0]})


@pytest.mark.parametrize("kind", ["variational", "denoising"])
def test_a_corrupted_image_widens_the_answer_downstream(kind):
    digits = load_digits()
    images = digits.images[np.isin(digits.target, [0, 1])]
    value = digits.target[np.isin(digits.target, [0, 1])]
    noise = np.random.default_rng(0).normal(size=len(value))
    frame = pd.DataFrame({"image": list(images), "value": value + noise / 10})
    kinds = {"image": Autoencoder(2, kind, hidden=32, steps=200)}
    network = BayesianNetwork({"value": ["image"]}, kinds=kinds).fit(frame[10:])

    def answers(images):
        rows = [network.sample(200, given={"image": image})["value"] for image in images]
        return np.mean(rows, 1), np.std(rows, 1)

    means, clean = answers(images[:10])
    assert (means.round() == value[:10]).all()
    first_row = np.where(np.arange(8)[:, None] < 1, images[:10], np.nan)
    assert np.median(answers(first_row)[1]) > 2 * np.median(clean)

    ones = np.mean([*network.sample(200, given={"value": 1.0})["image"]], 0)
    gaps = [np.linalg.norm(ones - images[value == each].mean(0)) for each in (0, 1)]
    assert gaps[1] < gaps[0] / 2
    turned = frame[:10].assign(image=[image.T for image in images[:10]])
    assert (network.log_prob(turned) < network.log_prob(frame[:10])).all()


def test_a_label_is_inferred_from_the_image_that_it_causes():
    images, labels = load_digits(n_class=3, return_X_y=True)
    frame = pd.DataFrame({"image": list(images), "label": labels})
    kinds = {"image": Autoencoder(3, hidden=32, steps=150)}
    network = BayesianNetwork({"image": ["label"]}, kinds=kinds).fit(frame[6:])
    found = [network.sample(100, given={"image": each})["label"].mode()[0] for each in images[:2]]
    assert found == labels[:2].tolist()
    blank = network.sample(600, given={"image": np.append(0, np.full(63, np.nan))})["label"]
    assert blank.value_counts(normalize=True).max() < 0.6  # a corner that is always white
