"""Evidences, covariances, temperatures and reward models agree with those of laplace-torch."""

import pytest
import torch
from oracle import assert_exact
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sublace

theirs = pytest.importorskip("laplace")


@pytest.mark.parametrize("count", [1, 4, 26])
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_they_agree(task, count, structure):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    x, mean = torch.randn(20, 3).double(), torch.randn(26).double()
    y = torch.randn(20, 2).double() if task == "regression" else torch.arange(20) % 2
    prior = (0.5 + torch.rand(count)).double().requires_grad_()
    noise = torch.tensor(0.7).double().requires_grad_() if task == "regression" else None
    other = theirs.Laplace(model, task, "all", structure, prior_mean=mean)
    other.fit(DataLoader(TensorDataset(x, y), 10))

    def fit(level, **options):
        likelihood = "categorical" if noise is None else sublace.Gaussian(level)
        options |= {"structure": structure, "prior_mean": mean}
        return sublace.laplace(model, (x, y), likelihood, **options)

    found = fit(1.0, prior_precision=1.0).log_evidence(prior_precision=prior, noise=noise)
    expected = other.log_marginal_likelihood(prior, noise)
    leaves = [prior] if noise is None else [prior, noise]
    slopes = (torch.autograd.grad(each, leaves) for each in (found, expected))
    posterior, point = fit(noise, prior_precision=prior), torch.randn(26).double()
    full = structure == "full"
    covariance = other.posterior_covariance if full else other.posterior_variance.diag()
    for ours, reference in [
        (found, expected),
        *zip(*slopes, strict=True),
        (posterior.covariance(), covariance),
        (posterior.log_prob(point), other.log_prob(point)),
    ]:
        assert_exact(ours.detach(), reference.detach(), 1e-6)  # their full GGN has 8 digits


def test_kronecker_blocks_agree_once_the_biases_have_their_own():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    x, y = torch.randn(20, 3).double(), torch.randn(20, 2).double()
    leaves = [(0.5 + torch.rand(shape)).double().requires_grad_() for shape in (4, ())]
    other = theirs.Laplace(model, "regression", "all", "kron")
    other.fit(DataLoader(TensorDataset(x, y), 10))
    options = {"structure": "kfac", "prior_precision": torch.arange(1.0, 5)}
    posterior = sublace.laplace(model, (x, y), sublace.Gaussian(1.0), **options)
    found = posterior.log_evidence(prior_precision=leaves[0], noise=leaves[1])
    expected = other.log_marginal_likelihood(*leaves)
    slopes = (torch.autograd.grad(each, leaves) for each in (found, expected))
    for ours, reference in [(found, expected), *zip(*slopes, strict=True)]:
        assert_exact(ours.detach(), reference.detach(), 1e-6)


@pytest.mark.parametrize("structure", ["full", "diag", "kron"])
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_a_temperature_agrees(task, structure):
    """There are no biases, which their Kronecker structure gives blocks of their own."""
    model = nn.Sequential(nn.Linear(3, 4, False), nn.Tanh(), nn.Linear(4, 2, False)).double()
    x, classifies = torch.randn(20, 3).double(), task == "classification"
    y = torch.arange(20) % 2 if classifies else torch.randn(20, 2).double()
    noise, likelihood = (1.0, sublace.Categorical()) if classifies else (0.5, sublace.Gaussian(0.5))
    other = theirs.Laplace(model, task, "all", structure, sigma_noise=noise, temperature=4.0)
    other.fit(DataLoader(TensorDataset(x, y), 10))
    options = {"structure": structure.replace("kron", "kfac"), "prior_precision": 1.0}
    posterior = sublace.laplace(model, (x, y), likelihood.tempered(4.0), **options)
    if classifies:
        assert_exact(posterior.predict(x, link="probit").probs, other(x), 1e-6)
    else:
        assert_exact(posterior.predict(x, covariance="outputs").output_cov, other(x)[1], 1e-6)
    assert_exact(posterior.log_evidence(), other.log_marginal_likelihood(), 1e-6)


class Rewards(nn.Sequential):
    """Their reward model must tell pairs from single inputs itself."""

    def forward(self, x):
        return super().forward(x).flatten(1)


def test_a_reward_model_agrees(structure):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    data, x = (torch.randn(20, 2, 3).double(), torch.arange(20) % 2), torch.randn(5, 3).double()
    backend = theirs.curvature.GGNInterface
    other = theirs.Laplace(Rewards(*model), "reward_modeling", "all", structure, backend=backend)
    other.fit(DataLoader(TensorDataset(*data), 10))
    posterior = sublace.laplace(model, data, "preference", structure=structure, prior_precision=1.0)
    rewards, (mean, covariance) = posterior.predict(x), other(x)
    assert_exact(rewards.mean, mean, 1e-6)
    assert_exact(rewards.epistemic, covariance[:, 0], 1e-6)
    assert_exact(posterior.log_evidence(), other.log_marginal_likelihood(), 1e-6)
