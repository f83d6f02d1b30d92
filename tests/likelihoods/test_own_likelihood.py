"""A likelihood written as one class gets its own intervals, tuning, scores and entry in a file."""

import functools

import numpy as np
import pytest
import torch
from oracle import assert_exact
from scipy import stats
from torch import distributions, nn

import sublace

DEGREES, NOISE, PRIOR = 4, 0.3, 0.5
DRAWS = 2000


class StudentT(sublace.Likelihood):
    """Targets are the outputs plus heavy-tailed noise."""

    tunable = "noise"

    def __init__(self, degrees=DEGREES, noise=1.0):
        self.degrees, self.noise_scale = degrees, noise

    def distribution(self, output):
        return distributions.StudentT(self.degrees, output, self.noise_scale)

    def cdf(self, output, value):
        return torch.from_numpy(stats.t.cdf((value - output) / self.noise_scale, self.degrees))

    def hessian_root(self, output, target, passes):
        # The observed Hessian is negative for an outlier, so this is the root of its expectation.
        root = ((self.degrees + 1) / (self.degrees + 3)) ** 0.5 / self.noise_scale
        columns = torch.eye(output.shape[1], dtype=output.dtype)
        yield from (root * columns[:, None].expand(-1, *output.shape)).split(passes)


class HeavyGaussian(sublace.Gaussian):
    """It inherits all that a Gaussian has, and replaces only the distribution."""

    def distribution(self, output):
        return distributions.StudentT(DEGREES, output, self.noise.to(output))


def line():
    model = nn.Linear(2, 1).double()
    model.load_state_dict({"weight": torch.tensor([[1.0, -0.5]]), "bias": torch.tensor([0.25])})
    return model


def observe(count, seed):
    random = np.random.default_rng(seed)
    x = torch.from_numpy(random.standard_normal((count, 2)))
    noise = torch.from_numpy(random.standard_t(DEGREES, (count, 1)))
    return x, line()(x).detach() + NOISE * noise


TRAIN, TEST = observe(30, 0), observe(6, 1)


def design(x):
    return np.column_stack([x.numpy(), np.ones(len(x))])


def exact_precision(noise, degrees=DEGREES, prior=PRIOR):
    fisher = (degrees + 1) / (degrees + 3) / noise**2
    return fisher * design(TRAIN[0]).T @ design(TRAIN[0]) + prior * np.eye(3)


def exact_outputs(x, precision):
    """Return the (example, 1) mean and standard deviation of the outputs."""
    variance = (design(x) @ np.linalg.inv(precision) * design(x)).sum(1, keepdims=True)
    return line()(x).detach().numpy(), variance**0.5


def integrate(function, value, outputs, degrees=DEGREES, noise=NOISE):
    """Average a t's `function` over Gaussian outputs, by Gauss-Hermite quadrature.

    Returns:
        The mean, and a bound on the standard error of its estimate from DRAWS paired draws.
    """
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    weights, (mean, deviation) = weights / weights.sum(), outputs
    values = function(np.asarray(value), degrees, mean + deviation * nodes, noise)
    pairs = (values + values[:, ::-1]) / 2
    average = pairs @ weights
    return average, np.sqrt((pairs - average[:, None]) ** 2 @ weights / (DRAWS / 2))


def fit(likelihood, **options):
    return sublace.laplace(line(), TRAIN, likelihood, **{"prior_precision": PRIOR} | options)


@functools.cache
def tuned():
    return fit(StudentT(), validation=observe(1500, 2), calibration="scale")


def test_the_curvature_and_the_moments_are_its_own():
    posterior = fit(StudentT(noise=NOISE))
    assert_exact(posterior.precision(), exact_precision(NOISE))
    mean, deviation = exact_outputs(TEST[0], exact_precision(NOISE))
    prediction = posterior.predict(TEST[0], samples=DRAWS)
    assert_exact(prediction.mean, mean)
    assert_exact(prediction.aleatoric, np.full((6, 1), stats.t.var(DEGREES, scale=NOISE)))
    np.testing.assert_allclose(prediction.epistemic, deviation**2, rtol=4 * (4 / DRAWS) ** 0.5)


def test_the_density_is_that_of_quadrature():
    found = fit(StudentT(noise=NOISE)).predict(TEST[0], samples=DRAWS).log_prob(TEST[1]).exp()
    outputs = exact_outputs(TEST[0], exact_precision(NOISE))
    density, error = integrate(stats.t.pdf, TEST[1], outputs)
    assert (abs(found.numpy() - density) < 4 * error).all()


@pytest.mark.parametrize("level", [0.5, 0.8, 0.99])
def test_the_intervals_are_those_of_quadrature_and_not_normal_ones(level):
    prediction = fit(StudentT(noise=NOISE)).predict(TEST[0], samples=DRAWS)
    mean, deviation = outputs = exact_outputs(TEST[0], exact_precision(NOISE))
    spread = np.sqrt(deviation**2 + stats.t.var(DEGREES, scale=NOISE))
    shares = (1 - level) / 2, (1 + level) / 2
    for end, share in zip(prediction.interval(level), shares, strict=True):
        below, error = integrate(stats.t.cdf, end, outputs)
        assert (abs(below - share) < 4 * error).all()
        normal = integrate(stats.t.cdf, stats.norm.ppf(share, mean, spread), outputs)[0]
        assert (abs(normal - share) > 20 * error).all()


def assert_drawn_intervals(prediction, outputs, level, degrees=DEGREES):
    """Check ends that are quantiles of 8 x DRAWS simulated targets, and return their error."""
    error = ((1 - level**2) / 4 / (8 * DRAWS)) ** 0.5
    shares = (1 - level) / 2, (1 + level) / 2
    for end, share in zip(prediction.interval(level), shares, strict=True):
        assert end.isfinite().all()
        assert (abs(integrate(stats.t.cdf, end, outputs, degrees)[0] - share) < 4 * error).all()
    return error


@pytest.mark.parametrize("degrees", [2, 1])
def test_an_infinite_variance_still_has_finite_intervals(degrees):
    prediction = fit(StudentT(degrees, NOISE)).predict(TEST[0], samples=DRAWS)
    assert not prediction.total.isfinite().any()
    outputs = exact_outputs(TEST[0], exact_precision(NOISE, degrees))
    assert_drawn_intervals(prediction, outputs, 0.9, degrees)


def test_a_subclass_of_gaussian_gets_the_intervals_of_its_own_distribution():
    prediction = fit(HeavyGaussian(NOISE)).predict(TEST[0], samples=DRAWS)
    curvature = design(TRAIN[0]).T @ design(TRAIN[0]) / NOISE**2  # which it inherits
    mean, deviation = outputs = exact_outputs(TEST[0], curvature + PRIOR * np.eye(3))
    error = assert_drawn_intervals(prediction, outputs, 0.99)
    for noise_variance in (NOISE**2, stats.t.var(DEGREES, scale=NOISE)):
        normal = stats.norm.ppf(0.995, mean, np.sqrt(deviation**2 + noise_variance))
        assert (abs(integrate(stats.t.cdf, normal, outputs)[0] - 0.995) > 6 * error).all()


def test_validation_data_tune_the_noise_and_the_curvature_follows():
    noise = tuned().likelihood.noise_scale
    assert type(tuned().likelihood) is StudentT and tuned().likelihood.degrees == DEGREES
    # The scale of a t has a relative standard error of sqrt((degrees + 3) / (2 degrees n)).
    assert noise == pytest.approx(NOISE, rel=4 * ((DEGREES + 3) / (2 * DEGREES * 1500)) ** 0.5)
    assert_exact(tuned().precision(), exact_precision(noise))


def test_tuning_leaves_the_given_likelihood_as_it_was():
    given = StudentT()
    assert fit(given, validation=observe(200, 3)).likelihood.noise_scale < 0.5
    assert given.noise_scale == 1


def test_the_evidence_is_that_of_the_tuned_noise():
    noise, weights = tuned().likelihood.noise_scale, np.array([1, -0.5, 0.25])
    misfit = stats.t.logpdf(TRAIN[1][:, 0], DEGREES, design(TRAIN[0]) @ weights, noise).sum()
    volume = 3 * np.log(PRIOR) - np.linalg.slogdet(exact_precision(noise))[1]
    expected = misfit + (volume - PRIOR * weights @ weights) / 2
    assert tuned().log_evidence() == pytest.approx(expected, rel=1e-8)


def test_evaluate_gives_the_scores_of_quadrature():
    (x, y), noise = observe(200, 4), tuned().likelihood.noise_scale
    scores = sublace.evaluate(tuned(), (x, y), level=0.8, samples=DRAWS)
    outputs = exact_outputs(x, exact_precision(noise))
    density, error = integrate(stats.t.pdf, y, outputs, noise=noise)
    assert scores["log_likelihood"] == pytest.approx(
        np.log(density).mean(), abs=4 * (error / density).mean()
    )
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean((y.numpy() - outputs[0]) ** 2)))

    least_level = abs(2 * integrate(stats.t.cdf, y, outputs, noise=noise)[0] - 1)
    gaps = [abs((least_level <= level).mean() - level) for level in np.arange(1, 20) / 20]
    # The draws may move one target across an interval's end.
    assert scores["coverage"] == pytest.approx((least_level <= 0.8).mean(), abs=1.1 / 200)
    assert scores["calibration_error"] == pytest.approx(np.mean(gaps), abs=1.1 / 200)


def test_a_file_holds_the_tuned_noise(tmp_path):
    tuned().save(tmp_path / "file")
    loaded = sublace.load(tmp_path / "file", line(), likelihood=StudentT())
    assert loaded.likelihood.noise_scale == tuned().likelihood.noise_scale != 1
    assert loaded.log_evidence() == tuned().log_evidence()
    before, after = (each.predict(TEST[0]) for each in (tuned(), loaded))
    assert torch.equal(torch.cat(before.interval()), torch.cat(after.interval()))
    with pytest.raises(sublace.SublaceError, match=r"Pass likelihood=StudentT\("):
        sublace.load(tmp_path / "file", line())
