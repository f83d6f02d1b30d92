"""Counts and outliers, against statsmodels and SciPy on linear models."""

import warnings

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy import integrate, stats
from statsmodels.miscmodels.tmodel import TLinearModel
from torch import nn

import sublace
from sublace import Observed

FLAT = 1e-9
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(300, 2))
DESIGN = np.c_[X, np.ones(300)]
LINEAR = DESIGN @ [0.6, -0.3, 1.0]
EXPOSURE, WEIGHT = RANDOM.uniform(0.2, 5, 300), RANDOM.integers(1, 4, 300)
COUNTS = RANDOM.poisson(EXPOSURE * np.exp(LINEAR))
SCATTERED = RANDOM.negative_binomial(2, 2 / (2 + EXPOSURE * np.exp(LINEAR)))
HEAVY = LINEAR + 0.3 * RANDOM.standard_t(4, 300)


def line(coefficients):
    model = nn.Linear(2, 1).double()
    values = torch.tensor(coefficients[:3])
    model.load_state_dict({"weight": values[None, :2], "bias": values[2:]})
    return model


def fit(coefficients, targets, likelihood, prior=FLAT, **options):
    data = X, targets
    return sublace.laplace(line(coefficients), data, likelihood, prior_precision=prior, **options)


def assert_covariance(posterior, expected, tolerance=1e-6):
    found = np.linalg.inv(posterior.precision().numpy())
    assert np.abs(found - expected).max() < tolerance * np.abs(expected).max()


def log_likelihood(posterior, coefficients):
    """The evidence less the terms of the prior and of the volume."""
    prior = 3 * np.log(FLAT) - FLAT * np.square(coefficients[:3]).sum()
    return posterior.log_evidence() - (prior - float(posterior.precision().logdet())) / 2


@pytest.mark.parametrize(
    ("likelihood", "family", "counts"),
    [
        ("poisson", sm.families.Poisson(), COUNTS),
        (nn.PoissonNLLLoss(), sm.families.Poisson(), COUNTS),
        (sublace.NegativeBinomial(0.5), sm.families.NegativeBinomial(alpha=0.5), SCATTERED),
    ],
)
def test_counts_with_exposures_and_weights_are_a_glm(likelihood, family, counts):
    glm = sm.GLM(counts, DESIGN, family, exposure=EXPOSURE, freq_weights=WEIGHT).fit(tol=1e-13)
    posterior = fit(glm.params, Observed(counts, WEIGHT, exposure=EXPOSURE), likelihood)
    assert_covariance(posterior, glm.cov_params())
    assert log_likelihood(posterior, glm.params) == pytest.approx(glm.llf, rel=1e-9)


def test_training_finds_the_poisson_glm():
    glm = sm.GLM(COUNTS, DESIGN, sm.families.Poisson(), exposure=EXPOSURE).fit()
    data = X, Observed(COUNTS, exposure=EXPOSURE)
    options = {"epochs": 300, "batch_size": 300, "learning_rate": 0.05, "weight_decay": 0}
    model = sublace.train(line(np.zeros(3)), data, "poisson", **options)
    found = torch.cat([model.weight[0], model.bias]).detach()
    assert found.numpy() == pytest.approx(glm.params, abs=2e-3)


def test_the_dispersion_is_the_maximum_likelihood_one():
    model = sm.NegativeBinomial(SCATTERED, DESIGN, exposure=EXPOSURE)
    best = model.fit(method="newton", start_params=[0.6, -0.3, 1, 0.5], disp=0).params
    posterior = fit(best, Observed(SCATTERED, exposure=EXPOSURE), "negative_binomial")
    assert float(posterior.likelihood.dispersion) == pytest.approx(best[3], rel=1e-4)
    family = sm.families.NegativeBinomial(alpha=best[3])
    glm = sm.GLM(SCATTERED, DESIGN, family, exposure=EXPOSURE).fit()
    assert_covariance(posterior, glm.cov_params(), 1e-4)


def test_student_t_has_the_scale_and_the_hessian_of_statsmodels():
    model = TLinearModel(HEAVY, DESIGN, fix_df=4)
    best = model.fit(method="newton", disp=0).params
    posterior = fit(best, HEAVY, "student_t", curvature="hessian")
    assert float(posterior.likelihood.scale) == pytest.approx(best[3], rel=2e-4)
    assert log_likelihood(posterior, best) == pytest.approx(model.loglike(best), abs=1e-4)
    assert_covariance(posterior, np.linalg.inv(-model.hessian(best)[:3, :3]), 1e-3)


def test_student_t_has_the_fisher_information_by_default():
    def square_score(y):
        slope = (stats.t.logpdf(y + 1e-5, 4, 0, 0.3) - stats.t.logpdf(y - 1e-5, 4, 0, 0.3)) / 2e-5
        return slope**2 * stats.t.pdf(y, 4, 0, 0.3)

    information = integrate.quad(square_score, -np.inf, np.inf)[0]
    posterior = fit(np.ones(3), HEAVY, sublace.StudentT(scale=0.3))
    assert_covariance(posterior, np.linalg.inv(information * DESIGN.T @ DESIGN))


def test_error_bars_give_weighted_least_squares():
    bars = EXPOSURE / 10
    y = LINEAR + bars * np.random.default_rng(1).normal(size=300)
    wls = sm.WLS(y, DESIGN, bars**-2).fit(cov_type="fixed scale")
    posterior = fit(wls.params, Observed(y, noise=bars), "gaussian")
    assert_covariance(posterior, wls.cov_params())
    assert float(posterior.likelihood.noise) == pytest.approx(np.sqrt(np.mean(bars**2)))
    variance = np.einsum("ni,ij,nj->n", DESIGN, wls.cov_params(), DESIGN) + bars**2
    expected = stats.norm.logpdf(y, wls.fittedvalues, np.sqrt(variance))
    assert posterior.predict(X).log_prob(Observed(y, noise=bars)).numpy() == pytest.approx(expected)
    with pytest.warns(UserWarning, match="times their error bars"):
        fit(wls.params, Observed(y, noise=bars / 5), "gaussian")


FAMILIES = {
    "poisson": (sublace.Poisson(), COUNTS, lambda f: stats.poisson(np.exp(f))),
    "negative binomial": (
        sublace.NegativeBinomial(0.5),
        SCATTERED,
        lambda f: stats.nbinom(2, 2 / (2 + np.exp(f))),
    ),
    "student": (sublace.StudentT(4, 0.3), HEAVY, lambda f: stats.t(4, f, 0.3)),
}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("point", [(0.5, 0.5), (20.0, 25.0)], ids=["near", "far"])
def test_the_predictive_is_the_integral_over_the_output(name, point):
    likelihood, targets, family = FAMILIES[name]
    prediction = fit([0.6, -0.3, 1.0], targets, likelihood).predict(np.array([point]))
    centre, spread = float(prediction.output_mean), float(prediction.output_var) ** 0.5
    outputs = centre + spread * np.linspace(-10, 10, 20_001)
    given, weights = family(outputs), stats.norm.pdf(outputs, centre, spread)
    weights /= weights.sum()

    mean = weights @ given.mean()
    assert float(prediction.mean) == pytest.approx(mean)
    assert float(prediction.epistemic) == pytest.approx(weights @ (given.mean() - mean) ** 2)
    assert float(prediction.aleatoric) == pytest.approx(weights @ given.var())
    target = round(mean) + 1.0
    density = weights @ (given.pdf(target) if name == "student" else given.pmf(target))
    assert float(prediction.log_prob([target])) == pytest.approx(np.log(density), abs=1e-5)
    for end, share in zip(map(float, prediction.interval(0.9)), (0.05, 0.95), strict=True):
        if name == "student":
            assert weights @ given.cdf(end) == pytest.approx(share, abs=1e-5)
        else:
            assert end == round(end)
            assert weights @ given.cdf(end - 1) < share <= weights @ given.cdf(end)
    draws = prediction.sample(4000)
    assert float(draws.mean()) == pytest.approx(mean, abs=4 * float(prediction.total / 4000) ** 0.5)


@pytest.mark.parametrize("name", FAMILIES)
def test_simulated_targets_give_the_fisher_information(name):
    likelihood, targets, _ = FAMILIES[name]
    exact = fit([0.6, -0.3, 1.0], targets, likelihood)
    drawn = fit([0.6, -0.3, 1.0], targets, likelihood, curvature="mc_fisher", fisher_samples=60)
    assert_covariance(drawn, np.linalg.inv(exact.precision().numpy()), 0.08)


def test_an_exposure_scales_the_prediction():
    prediction = fit([0.6, -0.3, 1.0], Observed(COUNTS, exposure=EXPOSURE), "poisson").predict(X)
    exposed = prediction.given(exposure=EXPOSURE)
    assert exposed.mean[:, 0].numpy() == pytest.approx(prediction.mean[:, 0].numpy() * EXPOSURE)
    lower, upper = (end[:, 0].numpy() for end in exposed.interval(0.9))
    assert 0.88 < np.mean((lower <= COUNTS) & (upper >= COUNTS)) < 0.99


@pytest.mark.parametrize(
    ("targets", "likelihood", "message"),
    [
        (-COUNTS, "poisson", "negative or not a whole number"),
        (COUNTS / EXPOSURE, "negative_binomial", r"Observed\(counts, exposure"),
        (Observed(COUNTS, exposure=0 * EXPOSURE), "poisson", "exposure must be finite and pos"),
        (Observed(COUNTS, noise=EXPOSURE), "negative_binomial", "takes no noise"),
        (Observed(HEAVY, exposure=EXPOSURE), "gaussian", "takes no exposure"),
        (Observed(HEAVY, noise=abs(X)), "gaussian", "noise levels|for each target"),
        (COUNTS, nn.PoissonNLLLoss(log_input=False), "log_input=False"),
        (HEAVY, nn.L1Loss(), "cannot be a L1Loss"),
    ],
)
def test_targets_that_do_not_suit_the_likelihood_are_refused(targets, likelihood, message):
    with pytest.raises(sublace.SublaceError, match=message):
        fit(np.ones(3), targets, likelihood)


@pytest.mark.parametrize(
    ("name", "level", "spread", "distance"),
    [("poisson", 1e8, 1.0, 2.1), ("poisson", 1e6, 0.05, 14.0), ("student_t", 1.0, 1e5, 0.5)],
    ids=["large count", "far in the tail", "far from the data"],
)
def test_a_likelihood_that_is_narrow_leaves_the_output_s_own_density(name, level, spread, distance):
    model, counts, origin = nn.Linear(1, 1).double(), name == "poisson", torch.zeros(5, 1).double()
    nn.init.zeros_(model.weight), nn.init.constant_(model.bias, np.log(level))
    likelihood, targets = (name, origin + level) if counts else (sublace.StudentT(4, 1.0), origin)
    posterior = sublace.laplace(model, (origin, targets), likelihood, prior_precision=1.0)
    prediction, output = posterior.predict(origin[:1] + spread), np.log(level) + distance * spread
    expected = stats.norm.logpdf(output, np.log(level), spread)
    if counts:
        target = round(7 * np.exp(output))
        found = prediction.log_prob(Observed([target], exposure=7)) + np.log(target)
    else:
        found = prediction.log_prob([output])
    assert float(found) == pytest.approx(expected, abs=0.1)


def test_training_judges_counts_by_their_rate():
    counts = np.round(1e4 * np.exp(0.1 * np.asarray(X)[:, 0]))
    with pytest.warns(UserWarning, match=r"log-rate near 9\.2"):
        sublace.train(line([0.0, 0.0, 0.0]), (X, counts), "poisson", epochs=1)
    with warnings.catch_warnings(action="error"):
        data = X, Observed(counts, exposure=1e4)
        sublace.train(line([0.0, 0.0, 0.0]), data, "poisson", epochs=1)
