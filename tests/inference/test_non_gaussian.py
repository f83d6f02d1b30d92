"""Samplers recover posteriors of one weight that are far from their Laplace approximation.

On a Gaussian target a whitened proposal is always right, so a broken acceptance step goes unseen.
"""

import functools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch import nn

import sublace
from sublace.inference.mcmc.diagnostics import import_arviz

# The chains are short, so each test measures their effective size itself.
pytestmark = pytest.mark.filterwarnings("ignore:The chains have not mixed")

GRID = np.linspace(-20, 20, 40_001)
SHARES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])


class Square(nn.Module):
    """The output is w^2 x, which two weights of opposite sign explain equally well."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, dtype=torch.float64))

    def forward(self, x):
        return self.weight.square() * x


@dataclass(frozen=True)
class Target:
    arguments: tuple
    prior: dict
    log_joint: np.ndarray  # on the grid

    @property
    def evidence(self):
        return integrate.trapezoid(np.exp(self.log_joint), GRID)

    @property
    def quantiles(self):
        below = integrate.cumulative_trapezoid(np.exp(self.log_joint), GRID, initial=0)
        return np.interp(SHARES, below / below[-1], GRID)


@functools.cache
def skewed():
    """Separable labels bound a logistic slope from below, and only the prior does from above."""
    x = torch.tensor([[-2.0], [-1.0], [1.0], [3.0]], dtype=torch.float64)
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.constant_(model.weight, 2.4)  # near the mode
    fit = -np.logaddexp(0, -abs(x.numpy()) * GRID).sum(0)
    arguments = model, (x, (x > 0).double()), "bernoulli"
    return Target(arguments, {"prior_precision": 1 / 25}, fit + stats.norm.logpdf(GRID, 0, 5))


@functools.cache
def two_modes(noise):
    """The modes are near 1 and -1, and the prior's mean makes the first the heavier."""
    x = torch.ones(2, 1, dtype=torch.float64)
    fit = 2 * stats.norm.logpdf(1, GRID**2, noise)
    prior = {"prior_precision": 1.0, "prior_mean": 0.3}
    arguments = Square(), (x, x), sublace.Gaussian(noise)
    return Target(arguments, prior, fit + stats.norm.logpdf(GRID, 0.3, 1))


def assert_chains_follow(target, **options):
    """The share of the draws below each true quantile is right, to four Monte Carlo errors."""
    posterior = sublace.mcmc(*target.arguments, **target.prior, **options)
    weights = posterior.to_arviz().posterior["weights"].values[..., 0]
    for share, quantile in zip(SHARES, target.quantiles, strict=True):
        below = (weights < quantile).astype(float)
        size = min(below.size, import_arviz().ess(below, method="mean"))
        assert size > 40  # or else a chain that hardly moves would pass
        assert below.mean() == pytest.approx(share, abs=4 * (share * (1 - share) / size) ** 0.5)
    return posterior


# Pyro runs its chains one after another, and the other samplers run theirs all at once.
SAMPLERS = {
    "nuts": {"chains": 1, "draws": 300, "warmup": 30, "tree_depth": 3},
    "hmc": {"chains": 1, "draws": 300, "warmup": 30, "tree_depth": 3},
    "metropolis": {"chains": 40, "draws": 60, "warmup": 30},
    "sgld": {"chains": 60, "draws": 60, "warmup": 300},
    "sghmc": {"chains": 60, "draws": 60, "warmup": 300},
}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_sampler_recovers_a_skewed_posterior(sampler):
    posterior = assert_chains_follow(skewed(), sampler=sampler, **SAMPLERS[sampler])
    if sampler == "metropolis":
        assert posterior.diagnostics["acceptance"] < 0.9


@pytest.mark.parametrize("sampler", ["metropolis", "sgld", "sghmc"])
def test_a_sampler_weighs_two_modes_that_it_can_cross_between(sampler):
    # A whitened Metropolis proposal is no wider than one mode, and would never reach the other.
    whiten = sampler != "metropolis"
    assert_chains_follow(two_modes(0.8), sampler=sampler, whiten=whiten, **SAMPLERS[sampler])


@pytest.mark.parametrize("target", [skewed(), two_modes(0.2)], ids=["skewed", "two far modes"])
def test_smc_recovers_the_posterior_and_the_evidence(target):
    count = 4000
    posterior = sublace.smc(*target.arguments, subset="all", particles=count, **target.prior)
    error = posterior.diagnostics["log_evidence_error"]
    assert error < 0.05
    assert posterior.log_evidence() == pytest.approx(np.log(target.evidence), abs=4 * error)
    # Each stage keeps an effective sample size of at least a half, and their errors add up.
    variance = SHARES * (1 - SHARES) * posterior.diagnostics["stages"] / (count / 2)
    weights = np.array([[draw["weight"].item()] for draw in posterior.sample(count)])
    assert (abs((weights < target.quantiles).mean(0) - SHARES) < 4 * variance**0.5).all()
