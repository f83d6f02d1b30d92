"""A calibrated regression, near the data, in a gap and far away."""

import math

import numpy as np
import pytest
import torch
from calibration.problems import default_regression, nll, regressor, wave
from scipy.stats import norm
from torch import nn

import sublace

GAP = torch.linspace(-0.8, 1.8, 100)[:, None]


def test_in_a_gap_it_is_little_worse_than_the_marginal_and_elsewhere_loses_nothing():
    posterior, test, gap = default_regression(), wave(2000, 2), (GAP, (2 * GAP).sin())
    targets = wave(300, 0)[1]
    marginal = -norm.logpdf(gap[1], targets.mean(), targets.std()).mean()
    assert nll(posterior, gap) < marginal + 0.5
    assert nll(posterior, test) < nll(posterior, test, link="mc") + 0.03


def test_far_away_an_interval_neither_explodes_nor_misses_the_targets():
    inputs = torch.tensor([[-30.0], [40.0]])
    posterior = default_regression()
    prediction, plain = posterior.predict(inputs), posterior.predict(inputs, link="mc")
    low, high = prediction.interval(0.8)
    assert torch.equal(prediction.mean, plain.mean)
    assert (low < -0.5).all() and (high > 0.5).all()
    assert (high - low < 3 + 2 * prediction.mean.abs()).all()
    assert (prediction.total < 2 * (2 + prediction.mean.square())).all()


def test_a_linear_model_extrapolates():
    x, model = torch.randn(400, 2), nn.Linear(2, 1)
    y = 3 * x[:, :1] + 0.3 * torch.randn(400, 1)
    weights = torch.linalg.lstsq(nn.functional.pad(x[:200], (0, 1), value=1), y[:200]).solution
    model.load_state_dict({"weight": weights[:2].T, "bias": weights[2]})
    posterior = sublace.laplace(
        model, (x[:200], y[:200]), "gaussian", validation=(x[200:], y[200:])
    )
    far = 50 * x[:20]
    found, plain = (torch.stack(posterior.predict(far, link=k).interval()) for k in ("auto", "mc"))
    assert torch.allclose(found, plain, atol=0.01)


def test_its_fields_are_those_of_a_mixture_of_two_normals():
    prediction = default_regression().predict(GAP[::10])
    mixture = prediction._predictive
    weight = mixture.weight.double().numpy()[:, None]
    near, far = (
        norm(p.mean.double(), p.total.double().sqrt()) for p in (mixture.near, mixture.far)
    )
    assert 0.3 < weight.max() < 1
    targets = np.full((10, 1), 0.3)
    density = (1 - weight) * near.pdf(targets) + weight * far.pdf(targets)
    assert np.allclose(prediction.log_prob(targets), np.log(density[:, 0]), atol=1e-4)
    for end, share in zip(prediction.interval(0.9), (0.05, 0.95), strict=True):
        assert np.allclose((1 - weight) * near.cdf(end) + weight * far.cdf(end), share, atol=1e-4)
    errors = (prediction.sample(40_000) - prediction.mean).square().mean(0)
    assert torch.allclose(errors, prediction.total, rtol=0.08)


def test_a_wrong_noise_is_repaired_and_a_bare_model_gets_one():
    narrow = sublace.laplace(regressor(), wave(300, 0), sublace.Gaussian(0.01), structure="diag")
    for subject in (narrow, regressor()):
        posterior = sublace.calibrate(subject, wave(600, 1), "gaussian", data=wave(300, 0))
        assert sublace.evaluate(posterior, wave(2000, 2))["coverage"] == pytest.approx(
            0.9, abs=0.04
        )


class Counts(sublace.Likelihood):
    def distribution(self, output):
        return torch.distributions.Poisson(output.exp())


class OnlyDensity(sublace.Likelihood):
    def log_prob(self, output, target):
        return -(output - target).square().sum(1) / 2


def test_counts_stay_a_distribution_over_counts():
    x = torch.randn(200, 1)
    data = x, torch.poisson(x.sin().exp())
    model = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
    prediction = sublace.laplace(model, data, Counts(), validation=data).predict(
        torch.tensor([[9.0]])
    )
    masses = [prediction.log_prob(torch.full((1, 1), float(k))).exp() for k in range(200)]
    assert float(sum(masses)) == pytest.approx(1, abs=0.01)


def test_a_likelihood_without_moments_still_gets_its_familiarity():
    posterior = sublace.laplace(regressor(), wave(50, 0), OnlyDensity(), validation=wave(40, 1))
    prediction = posterior.predict(torch.tensor([[-2.0], [50.0]]))
    assert prediction.familiarity[1] == pytest.approx(1 / 21) and prediction.familiarity[0] > 0.1
    assert math.isfinite(prediction.log_prob(torch.zeros(2, 1))[0])


def test_outputs_that_must_be_positive_are_not_hedged():
    class Counts(sublace.Likelihood):
        def distribution(self, output):
            return torch.distributions.Poisson(output)

    model, x = nn.Sequential(nn.Linear(2, 1), nn.Softplus()), 3 * torch.randn(60, 2)
    posterior = sublace.calibrate(model, (x, torch.poisson(model(x).detach())), Counts())
    assert posterior.predict(50 * x[:5].abs()).familiarity.shape == (5,)
    assert "marginal" not in posterior.summary()


class Summed(nn.Module):
    def __init__(self):
        super().__init__()
        self.line, self.curve = nn.Linear(1, 1), regressor()

    def forward(self, straight, bent):
        return self.line(straight) + self.curve(bent)


def test_a_bend_in_any_input_opens_the_gate():
    model, (x, y) = Summed(), wave(100, 1)
    straight = torch.randn(100, 1)
    data = (straight, x), y + model.line(straight).detach()
    assert "up to 90%" in sublace.calibrate(model, data, "gaussian").summary()


def test_a_linear_model_of_integers_extrapolates():
    model, x = nn.Linear(1, 1), torch.randint(10, (100, 1))
    data = x, model(x.float()).detach() + 0.1 * torch.randn(100, 1)
    options = {"validation": data, "forward": lambda m, x: m(x.float())}
    low, high = sublace.laplace(model, data, "gaussian", **options).predict(30 + x[:1]).interval()
    assert high - low < 1


def test_a_predicted_noise_does_not_explode():
    model = nn.Sequential(nn.Linear(1, 24), nn.ReLU(), nn.Linear(24, 2))
    model = sublace.train(model, wave(300, 0), "heteroscedastic", learning_rate=0.02)
    posterior = sublace.laplace(model, wave(300, 0), "heteroscedastic", validation=wave(200, 1))
    prediction = posterior.predict(torch.tensor([[-100.0], [100.0]]))
    low, high = prediction.interval(0.5)
    assert (prediction.aleatoric < 10).all() and (high - low < 10).all()


def test_joint_draws_stay_joint_far_from_the_data():
    prediction = default_regression().predict(torch.full((2, 1), 9.0), covariance="joint")
    draws = prediction.sample(2000)[..., 0]
    assert torch.corrcoef(draws.T)[0, 1] > 0.9
    low, high = prediction.interval(0.5)
    assert ((low[0] < draws) & (draws < high[0])).double().mean() == pytest.approx(0.5, abs=0.04)
