"""The BoTorch model, against Bayesian linear regression in closed form."""

import pytest
import torch
from torch import nn
from torch.distributions import Normal

import sublace
from sublace import SublaceError

pytest.importorskip("botorch")

from botorch import acquisition
from botorch.acquisition.objective import LinearMCObjective, ScalarizedPosteriorTransform
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler

from sublace.integrations.botorch import as_model

NOISE, PRIOR = torch.tensor([0.3, 0.6], dtype=torch.float64), 2.0
BOX = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)


class Waves(nn.Module):
    def forward(self, x):
        return torch.cat([(3 * x).sin(), (3 * x).cos(), (2 * x.prod(-1, True)).sin()], -1)


def points(*shape):
    return torch.rand(*shape, 2, dtype=torch.float64)


def regression(outputs):
    """A posterior, and a function from points to the closed form's mean and covariance."""
    x, noise, waves = points(9), NOISE[:outputs], Waves()
    y, features = torch.randn(9, outputs, dtype=torch.float64), waves(x)
    covariances = (
        features.T @ features / noise[:, None, None] ** 2 + PRIOR * torch.eye(5)
    ).inverse()
    weights = torch.einsum("mij,nj,nm->mi", covariances, features, y / noise**2)
    network = nn.Sequential(waves, nn.Linear(5, outputs, bias=False)).double()
    network[1].weight.data.copy_(weights)

    def closed_form(at):
        between = torch.einsum("...pi,mij,...qj->...pqm", waves(at), covariances, waves(at))
        covariance = between.diag_embed(dim1=-3, dim2=-1).flatten(-2).flatten(-3, -2)
        return waves(at) @ weights.T, covariance

    likelihood = sublace.Gaussian(noise)
    return sublace.laplace(network, (x, y), likelihood, prior_precision=PRIOR), closed_form


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("shape", [(3,), (2, 1, 3), (100, 3)])
def test_moments_and_their_gradients_are_the_closed_form(outputs, shape, unchanged):
    posterior, closed_form = regression(outputs)
    model, at = as_model(posterior), points(*shape).requires_grad_()
    assert model.num_outputs == outputs and not list(model.parameters())
    with unchanged(posterior._backend.fitted.network.model):
        found = model.posterior(at)
        found = found.mean, found.distribution.covariance_matrix
        torch.testing.assert_close(found, closed_form(at))
        slopes = [torch.randn_like(each) for each in found]
        gradients = (torch.autograd.grad(each, at, slopes) for each in (found, closed_form(at)))
        torch.testing.assert_close(*gradients)


def test_noise_a_choice_of_outputs_and_a_transform():
    posterior, closed_form = regression(2)
    model, at = as_model(posterior), points(4, 3)
    mean, covariance = closed_form(at)
    variance = covariance.diagonal(dim1=1, dim2=2).view_as(mean)
    torch.testing.assert_close(model.posterior(at, None, True).variance, variance + NOISE**2)
    given = torch.rand(3, 2, dtype=torch.float64)
    torch.testing.assert_close(model.posterior(at, None, given).variance, variance + given)
    second = model.posterior(at, [1], True)
    torch.testing.assert_close(second.mean, mean[..., 1:])
    expected = covariance[:, 1::2, 1::2] + NOISE[1] ** 2 * torch.eye(3, dtype=torch.float64)
    torch.testing.assert_close(second.distribution.covariance_matrix, expected)
    summed = model.posterior(at, posterior_transform=ScalarizedPosteriorTransform(NOISE))
    torch.testing.assert_close(summed.variance[..., 0], variance @ NOISE**2)


def test_expected_improvement_is_the_closed_form_and_is_maximised():
    posterior, closed_form = regression(1)

    def improvement(at):
        mean, deviation = closed_form(at)[0].flatten(), closed_form(at)[1].flatten().sqrt()
        gap, normal = (mean - 0.2) / deviation, Normal(0.0, 1.0)
        return deviation * (gap * normal.cdf(gap) + normal.log_prob(gap).exp())

    gain, at = acquisition.LogExpectedImprovement(as_model(posterior), 0.2), points(2000, 1)
    torch.testing.assert_close(gain(at[:9]).exp(), improvement(at[:9]), rtol=1e-5, atol=1e-9)
    best, _ = optimize_acqf(gain, BOX, q=1, num_restarts=4, raw_samples=64)
    assert improvement(best[None]) >= improvement(at).max()


def test_monte_carlo_improvement_of_a_batch_with_two_outputs():
    posterior, closed_form = regression(2)
    sampler, at = SobolQMCNormalSampler(torch.Size([4096]), seed=0), points(2, 3)
    gain = acquisition.qSimpleRegret(as_model(posterior), sampler, LinearMCObjective(NOISE))
    mean, covariance = closed_form(at)
    draws = torch.distributions.MultivariateNormal(mean.flatten(1), covariance).sample((100_000,))
    expected = (draws.view(-1, *mean.shape) @ NOISE).amax(-1).mean(0)
    torch.testing.assert_close(gain(at), expected, rtol=0, atol=3e-3)


@pytest.mark.filterwarnings("ignore")  # of jitter, and of a search that is cut short
def test_a_calibrated_float32_network_is_optimised_as_it_predicts(tmp_path):
    x, network = torch.rand(60, 2), nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 4))
    y = (4 * x).sin() + 0.1 * torch.randn(60, 2)
    options = {"validation": (x[30:], y[30:]), "structure": "kfac"}
    sublace.laplace(network, (x[:30], y[:30]), "heteroscedastic", **options).save(tmp_path / "file")
    posterior = sublace.load(tmp_path / "file", network)
    model, at = as_model(posterior), 3 * points(5)
    prediction = posterior.predict(at)
    assert not torch.allclose(prediction.epistemic, prediction.output_var[:, :2])
    for noisy, variance in (False, prediction.epistemic), (True, prediction.total):
        found = model.posterior(at, observation_noise=noisy)
        torch.testing.assert_close(found.variance.float(), variance, rtol=1e-4, atol=0)
    sampler = SobolQMCNormalSampler(torch.Size([16]))
    gain = acquisition.qLogNoisyExpectedImprovement(
        model, x[:6].double(), sampler, LinearMCObjective(NOISE)
    )
    start = points(2, 2)
    options = {"batch_initial_conditions": start, "options": {"maxiter": 3}}
    best, value = optimize_acqf(gain, BOX, 2, 2, **options)
    assert best.shape == (2, 2) and value > gain(start).max()


@pytest.mark.parametrize("kind", ["prior", "ensemble", "gaussian_process"])
def test_posteriors_without_gradients_are_optimised_without_them(kind):
    networks, noise = [nn.Linear(2, 1).double() for _ in range(4)], sublace.Gaussian(0.1)
    posterior = {
        "prior": lambda: sublace.prior(networks[0], noise, prior_precision=1.0),
        "ensemble": lambda: sublace.ensemble(networks, noise),
        "gaussian_process": lambda: sublace.gaussian_process((points(9), points(9)[:, 0]), steps=2),
    }[kind]()
    samples = 16 if kind == "prior" else None
    model, at = as_model(posterior, samples=samples), points(3)
    expected = posterior.predict(at, samples=samples, covariance="joint").output_cov
    torch.testing.assert_close(model.posterior(at).distribution.covariance_matrix, expected)
    bound, start = acquisition.UpperConfidenceBound(model, 1.0), points(1, 1)
    with pytest.raises(SublaceError, match="with_grad"):
        optimize_acqf(bound, BOX, 1, 1, batch_initial_conditions=start)
    options = {"batch_initial_conditions": start, "options": {"with_grad": False, "maxiter": 2}}
    assert optimize_acqf(bound, BOX, 1, 1, **options)[1] > bound(start)


def test_mistakes_are_refused():
    x, labels, posterior = torch.rand(9, 2), torch.arange(9) % 3, regression(1)[0]
    classifier = sublace.laplace(nn.Linear(2, 3), (x, labels), "categorical")
    lookup = sublace.laplace(nn.Embedding(3, 2), (labels, x), "gaussian")
    pair = sublace.ensemble([nn.Linear(2, 2), nn.Linear(2, 2)], sublace.Gaussian(1.0))
    mistakes = {
        "Pass a Posterior": lambda: as_model(nn.Linear(2, 1)),
        "Fit a regression": lambda: as_model(classifier),
        "not real numbers": lambda: as_model(lookup),
        "as many features": lambda: as_model(posterior).posterior(torch.rand(3, 4)),
        "outputs=2": lambda: as_model(pair).posterior(x),
    }
    for message, call in mistakes.items():
        with pytest.raises(SublaceError, match=message):
            call()
    assert as_model(pair, outputs=2).posterior(x).mean.shape == (9, 2)
    assert as_model(posterior).posterior(points(0)).mean.shape == (0, 1)
