"""Chains adapt to a curved posterior, run on until they mix, and measure that as ArviZ does."""

import re
import sys

import numpy as np
import pytest
import torch
from inference.test_families import Banana
from scipy import signal, stats

import sublace
from sublace.inference.mcmc import SAMPLERS
from sublace.inference.mcmc.diagnostics import find_worst_mixing, import_arviz

X = torch.ones(2, 1, dtype=torch.float64)


def on_a_banana(noise, **options):
    return sublace.mcmc(Banana(), (X, 0 * X), sublace.Gaussian(noise), prior_precision=1, **options)


@pytest.mark.parametrize(
    ("chains", "draws", "memory"), [(4, 500, 0), (4, 501, 0.9), (2, 400, 0.99)]
)
def test_r_hat_and_the_effective_size_are_arvizs(chains, draws, memory):
    noise = np.random.default_rng(0).normal(size=(chains, draws))
    series = np.exp(signal.lfilter([1], [1, -memory], noise)).round(2)  # skewed, and with ties
    r_hat, ess = find_worst_mixing(torch.from_numpy(series).view(-1, 1), chains)
    assert r_hat == pytest.approx(import_arviz().rhat(series), rel=1e-9)
    # ArviZ ends its sum of correlations half a pair later.
    assert ess == pytest.approx(import_arviz().ess(series), rel=0.03)


@pytest.mark.filterwarnings("ignore:The chains have not mixed", "ignore:More chains")
def test_sghmc_adapts_to_a_thin_curved_posterior():
    posterior = on_a_banana(0.1, sampler="sghmc", chains=200, draws=20, warmup=40, thinning=25)
    assert posterior.diagnostics["friction"] < 1
    a, b = np.moveaxis(posterior.to_arviz().posterior["weights"].values, -1, 0)
    across, grid = 0.1**2 / 2, np.linspace(-5, 5, 1001)
    marginal = stats.norm.pdf(grid) * stats.norm.pdf(grid**2, 0, (1 + across) ** 0.5)
    along, fourth = (np.average(grid**power, weights=marginal) for power in (2, 4))
    share = across / (1 + across)
    for found, exact in ((a**2, along), ((b - a**2) ** 2, share + share**2 * fourth)):
        error = stats.sem(found.mean(1))  # the chains are independent
        assert error < exact / 10 and found.mean() == pytest.approx(exact, abs=4 * error)


@pytest.mark.filterwarnings("ignore:The chains have not mixed")
def test_longer_chains_keep_evenly_spaced_draws(monkeypatch):
    """These chains climb for a while, and then stand in the same few places."""

    def counting(density, starts, schedule):
        for number in range(99):
            steps = torch.arange(1, 251) + 250 * number
            places = (steps / 250).where(steps <= 120, (steps * steps / 7).sin())
            counting.seen = torch.cat([counting.seen, places])
            yield places[:, None, None].expand(-1, *starts.shape).to(starts), {"thinning": 3}

    counting.seen = torch.zeros(0)
    monkeypatch.setitem(SAMPLERS, "metropolis", counting)
    posterior = on_a_banana(1.0, sampler="metropolis", whiten=False, chains=8)
    factor = len(counting.seen) // 250
    assert factor > 1 and posterior.diagnostics["thinning"] == 3 * factor
    kept = torch.tensor(posterior.to_arviz().posterior["weights"].values[0, :, 0])
    torch.testing.assert_close(kept.float(), counting.seen[factor - 1 :: factor])


def test_given_lengths_are_kept_and_the_thinning_that_a_warning_names_mixes(monkeypatch):
    for extra in ("arviz", "pyro"):
        monkeypatch.setitem(sys.modules, extra, None)
    options = {"sampler": "metropolis", "draws": 100, "warmup": 20}
    with pytest.warns(UserWarning, match="have not mixed") as caught:
        short = on_a_banana(0.3, thinning=1, **options)
    assert short.diagnostics["thinning"] == 1
    named = int(re.search(r"Pass thinning=(\d+)", str(caught.pop(UserWarning).message))[1])
    assert on_a_banana(0.3, thinning=named, **options).diagnostics["r_hat"] < 1.05


def test_a_fixed_step_that_is_unstable_is_an_error_even_if_the_chains_stay_finite():
    problem = torch.nn.Linear(1, 1).double(), (X, X), sublace.Gaussian(0.1)
    with pytest.raises(sublace.SublaceError, match="smaller step_size"):
        sublace.mcmc(*problem, sampler="sghmc", step_size=2.2, prior_precision=1)
