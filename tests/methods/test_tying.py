"""Weight tying: the sampler against enumeration, and planted groups through the public call."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal
from torch import nn

import sublace
from sublace.priors.partitions import TiedChain

NOISE = sublace.Gaussian(0.1)


def test_the_partitions_have_their_enumerated_posterior():
    random, concentration, precision = np.random.default_rng(0), 1.5, 2.0
    x = random.standard_normal((6, 3))
    y = x @ [0.8, 0.5, -0.3] + random.standard_normal(6)
    exact = {}
    for partition in ["012", "01 2", "02 1", "0 12", "0 1 2"]:
        groups = [list(map(int, group)) for group in partition.split()]
        summed = np.stack([x[:, group].sum(1) for group in groups], 1)
        prior = math.prod(concentration * math.factorial(len(group) - 1) for group in groups)
        marginal = multivariate_normal(cov=summed @ summed.T / precision + np.eye(6))
        exact[partition] = prior * marginal.pdf(y)

    def log_likelihood(points):
        return -((points @ x.T - y) ** 2).sum(1) / 2

    chain, seen = (
        TiedChain(np.zeros(3), [3], [precision], concentration, log_likelihood, random),
        [],
    )
    for _ in range(sweeps := 4000):
        chain.move_values()
        for index in range(3):
            chain.reassign(index)
        seen.append(" ".join("".join(map(str, group)) for group in chain.groups()))
    for partition, weight in exact.items():
        share = weight / sum(exact.values())
        error = math.sqrt(share * (1 - share) / (sweeps / 3))  # if a third are independent
        assert Counter(seen)[partition] / sweeps == pytest.approx(share, abs=3 * error)


def test_the_values_have_their_posterior_given_the_groups():
    def log_likelihood(points):
        return -((points[:, 0] - 1) ** 2) / 2

    chain, seen = (
        TiedChain(np.zeros(1), [1], [3.0], 1, log_likelihood, np.random.default_rng(0)),
        [],
    )
    for _ in range(10_000):
        chain.move_values()
        seen.append(chain.weights[0])
    assert (np.mean(seen), np.std(seen)) == pytest.approx((0.25, 0.5), abs=0.06)


def planted():
    values = torch.tensor([-1.0, 0.3, 0.8]).double()[torch.arange(12) % 3]
    x, model = torch.randn(200, 12).double(), nn.Linear(12, 1, bias=False).double()
    y = (x @ values)[:, None] + 0.1 * torch.randn(200, 1)
    model.weight.data = torch.linalg.lstsq(x, y).solution.T + 0.1 * torch.randn(12)
    return model, (x, y)


def test_planted_groups_are_recovered_and_their_posterior_is_saved(unchanged, tmp_path):
    (model, (x, y)), state = planted(), torch.get_rng_state()
    with unchanged(model):
        tied, groups = sublace.tie_weights(model, (x, y), NOISE, prior_precision=1.0)
    assert torch.equal(state, torch.get_rng_state())
    members = torch.eye(3).double().repeat(1, 4)
    torch.testing.assert_close(groups.lift(torch.eye(3).double()), members / 2)
    summed = x @ members.T
    covariance = torch.linalg.inv(summed.T @ summed / 0.01 + torch.eye(3))
    mode = members.T @ covariance @ summed.T @ y / 0.01
    torch.testing.assert_close(tied.weight.detach(), mode.T, rtol=0, atol=1e-6)

    # A coordinate is twice a value, so this prior is the same.
    posterior = sublace.laplace(tied, (x, y), NOISE, subset=groups, prior_precision=0.25)
    posterior.save(tmp_path / "file")
    loaded = sublace.load(tmp_path / "file", tied)
    torch.testing.assert_close(loaded.covariance(), 4 * covariance)
    assert len(next(loaded.sample(1))["weight"].unique()) == 3


def test_a_hidden_layer_is_tied_through_the_real_network():
    model, x = nn.Sequential(nn.Linear(4, 2), nn.Tanh(), nn.Linear(2, 1)), torch.randn(200, 4)
    truth = torch.tensor([[1.0, -1, 1, -1], [1, 1, -1, -1]]) / 2
    model[0].weight.data, model[2].weight.data = truth, torch.tensor([[2.0, -1.5]])
    y = model(x).detach() + 0.1 * torch.randn(200, 1)
    model[0].weight.data = truth + 0.05 * torch.randn(2, 4)
    tied, groups = sublace.tie_weights(model, (x, y), NOISE, within="0.weight", sweeps=10)
    assert len(groups) == len(tied[0].weight.unique()) == 2
    torch.testing.assert_close(tied[0].weight.detach(), truth, rtol=0, atol=0.02)
    assert torch.equal(tied[2].weight, model[2].weight)


def test_it_warns_if_tying_spoils_the_fit():
    x, model = torch.randn(100, 40), nn.Linear(40, 1, bias=False)
    data, exact = (x, model(x).detach()), sublace.Gaussian(1e-3)
    with pytest.warns(UserWarning, match="Tying lowered"):
        sublace.tie_weights(model, data, exact, sweeps=1, prior_precision=1.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"within": torch.ones(1, 12)}, "single weights"),
        ({"prior_precision": torch.arange(1.0, 13)}, "share their prior"),
        ({"concentration": 0}, "positive"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(sublace.SublaceError, match=message):
        sublace.tie_weights(*planted(), NOISE, **options)
