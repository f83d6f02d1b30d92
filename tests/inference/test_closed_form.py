"""With default settings, each method recovers a last layer whose posterior is known exactly."""

import functools

import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal

import sublace

NOISE, PRIOR = 0.2, 1.5


@functools.cache
def problem():
    """The network is untrained, so its own weights lie far outside the posterior."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 12), nn.Tanh(), nn.Linear(12, 1))
    x, test = 2 * torch.randn(300, 2), 4 * torch.randn(20, 2)
    y = x[:, :1].tanh() - 0.3 * x[:, 1:] + NOISE * torch.randn(300, 1)
    with torch.no_grad():
        seen, unseen = (
            nn.functional.pad(model[:2](t), (0, 1), value=1).double() for t in (x, test)
        )
    covariance = (seen.T @ seen / NOISE**2 + PRIOR * torch.eye(13)).inverse()
    mean = unseen @ covariance @ seen.T @ y.double() / NOISE**2
    deviation = (unseen @ covariance * unseen).sum(1, True).sqrt()
    marginal = seen @ seen.T / PRIOR + NOISE**2 * torch.eye(300, dtype=torch.float64)
    evidence = MultivariateNormal(0 * marginal[0], marginal).log_prob(y[:, 0].double())
    return model, (x, y), test, mean, deviation, float(evidence), covariance


def run(method, **options):
    model, data, *_ = problem()
    likelihood = sublace.Gaussian(NOISE)
    return method(model, data, likelihood, subset="last_layer", prior_precision=PRIOR, **options)


def assert_recovered(posterior, tolerance):
    _, _, test, mean, deviation, *_ = problem()
    prediction = posterior.predict(test)
    assert (prediction.epistemic.sqrt() / deviation - 1).abs().max() < tolerance
    assert ((prediction.mean - mean) / deviation).abs().max() < 2 * tolerance


@pytest.mark.parametrize(
    ("sampler", "tolerance"),
    [("nuts", 0.2), ("hmc", 0.2), ("metropolis", 0.2), ("sgld", 0.35), ("sghmc", 0.35)],
)
def test_a_sampler_recovers_it(sampler, tolerance):
    # Pyro's chains run one after another, and two are enough.
    posterior = run(sublace.mcmc, sampler=sampler, chains=2 if sampler in ("nuts", "hmc") else 4)
    assert_recovered(posterior, tolerance)
    assert posterior.diagnostics["r_hat"] < 1.05 and posterior.diagnostics["ess"] > 80


def test_the_full_variational_family_recovers_it_and_the_evidence():
    posterior = run(sublace.variational, family="full")
    assert_recovered(posterior, 0.2)
    assert posterior.diagnostics["elbo"] == pytest.approx(problem()[5], abs=2)


def test_mean_field_finds_the_conditional_variances_and_low_rank_a_better_bound():
    posterior = run(sublace.variational)
    draws = torch.stack([posterior.subset.gather(each) for each in posterior.sample(4000)])
    expected = problem()[6].inverse().diagonal().rsqrt().float()
    torch.testing.assert_close(draws.std(0), expected, rtol=0.15, atol=0)
    wider = run(sublace.variational, family="low_rank").diagnostics["elbo"]
    assert posterior.diagnostics["elbo"] + 5 < wider < problem()[5] + 2


@pytest.mark.parametrize("seed", range(3))
def test_smc_recovers_it_and_the_evidence_within_its_own_error(seed):
    posterior = run(sublace.smc, seed=seed)
    assert_recovered(posterior, 0.25)
    error = posterior.diagnostics["log_evidence_error"]
    assert error < 0.3 and posterior.log_evidence() == pytest.approx(problem()[5], abs=3 * error)


def test_smc_raises_the_evidence_by_learning_the_other_weights():
    model, (x, y), *_ = problem()
    posterior = run(sublace.smc, particles=200, learn_others=True, learning_rate=0.02)
    weights = posterior.mean()
    features = nn.functional.linear(x, weights["0.weight"], weights["0.bias"]).tanh()
    features = nn.functional.pad(features, (0, 1), value=1).double()
    marginal = features @ features.T / PRIOR + NOISE**2 * torch.eye(300, dtype=torch.float64)
    exact = float(MultivariateNormal(0 * marginal[0], marginal).log_prob(y[:, 0].double()))
    assert exact > problem()[5] + 3 and not torch.equal(weights["0.weight"], model[0].weight)
    assert posterior.log_evidence() == pytest.approx(exact, abs=1.2)
