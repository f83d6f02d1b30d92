"""Training under a given prior, and under one that the evidence learns."""

import pytest
import torch
from oracle import assert_exact
from sklearn.linear_model import BayesianRidge
from torch import nn

import sublace
from sublace import SublaceError

OPTIONS = {"epochs": 400, "learning_rate": 0.05, "prior_precision": "evidence"}


def line():
    x = torch.randn(30, 8, dtype=torch.float64)
    y = x @ (0.5 * torch.randn(8).double()) + 0.6 * torch.randn(30)
    return nn.Linear(8, 1, bias=False).double(), x, y


def test_a_linear_model_reaches_the_type_two_maximum_likelihood():
    model, x, y = line()
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    ridge = BayesianRidge(fit_intercept=False, tol=1e-12, compute_score=True, **flat).fit(x, y)
    trained = sublace.train(model, (x, y), "gaussian", **OPTIONS)
    posterior = sublace.laplace(trained, (x, y), **trained.learned)
    assert posterior.prior_precision == pytest.approx(ridge.lambda_, rel=1e-3)
    assert float(posterior.likelihood.noise) == pytest.approx(ridge.alpha_**-0.5, rel=1e-3)
    assert posterior.log_evidence() == pytest.approx(ridge.scores_[-1], rel=1e-6)
    assert_exact(trained.weight[0].detach(), torch.tensor(ridge.coef_), 1e-3)


class TwoLines(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 1, bias=False), nn.Linear(4, 1, bias=False)

    def forward(self, x):
        return self.first(x[:, :4]) + self.second(x[:, 4:])


def test_each_layer_gets_the_prior_of_the_most_exact_evidence_and_a_given_noise_stays():
    x = torch.randn(30, 8, dtype=torch.float64)
    y = x @ torch.tensor([2, -2, 1, 3, 0.3, -0.4, 0.3, 0.2]).double() + 0.5 * torch.randn(30)
    options = OPTIONS | {"learning_rate": 0.1}
    learned = sublace.train(TwoLines().double(), (x, y), sublace.Gaussian(0.5), **options).learned
    logs = torch.tensor(list(learned["prior_precision"].values())).double().log().requires_grad_()
    covariance = x / logs.exp().repeat_interleave(4) @ x.T + 0.25 * torch.eye(30)
    torch.distributions.MultivariateNormal(0 * y, covariance).log_prob(y).backward()
    assert logs.grad.abs().max() < 0.01 and logs[1] > logs[0] + 2
    assert learned["likelihood"].noise.tolist() == [0.5]


def test_a_given_prior_for_each_weight_gives_the_ridge_solution():
    model, x, y = line()
    prior = 10 * torch.rand(8).double()
    options = OPTIONS | {"prior_precision": prior}
    trained = sublace.train(model, (x, y), sublace.Gaussian(2.0), **options)
    assert_exact(trained.weight[0], torch.linalg.solve(x.T @ x + 4 * prior.diag(), x.T @ y), 1e-5)
    assert not hasattr(trained, "learned")


@pytest.mark.parametrize("full_up_to", [0, 1000])
@pytest.mark.parametrize("likelihood", ["categorical", "gaussian", "heteroscedastic"])
def test_a_network_with_modes_and_frozen_layers(likelihood, full_up_to, unchanged, monkeypatch):
    monkeypatch.setattr("sublace.methods.learning._FULL_UP_TO", full_up_to)
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh(), nn.Linear(4, 2)
    model, x = nn.Sequential(*layers), torch.randn(40, 3)
    y = {"categorical": (x[:, 0] > 0).long(), "gaussian": x[:, :2]}.get(likelihood, x[:, :1])
    model[0].requires_grad_(False)
    data, random = (x[:30], y[:30]), torch.get_rng_state()
    options = OPTIONS | {"epochs": 5, "evidence_every": 2, "validation": (x[30:], y[30:])}
    with unchanged(model), torch.inference_mode():
        trained = sublace.train(model, data, likelihood, **options)
    assert torch.equal(torch.get_rng_state(), random) and not trained.training
    assert trained[0].weight.equal(model[0].weight) and trained[1].num_batches_tracked <= 5
    assert all(each.grad is None for each in trained.parameters())
    structure = "full" if full_up_to else "kfac"
    given = likelihood if full_up_to else trained.learned["likelihood"]
    if likelihood == "gaussian" and not full_up_to:
        assert_exact(given.noise, (trained(data[0]) - data[1]).square().mean(0).sqrt(), 1e-6)
    tuned = sublace.laplace(
        trained, data, given, structure=structure, prior_precision="evidence_per_layer"
    )
    assert trained.learned["prior_precision"] == pytest.approx(tuned.prior_precision, rel=1e-3)
    assert not hasattr(sublace.train(trained, data, likelihood, epochs=1), "learned")


def test_the_updates_leave_a_sparse_embedding_and_batch_norm_training():
    layers = nn.Embedding(5, 3, sparse=True), nn.BatchNorm1d(3), nn.Linear(3, 2)
    x, options = torch.arange(20) % 5, OPTIONS | {"epochs": 4, "evidence_every": 1}
    trained = sublace.train(nn.Sequential(*layers), (x, x % 2), "categorical", **options)
    assert trained[1].num_batches_tracked == 4


def test_refusals():
    model, x, y = line()
    for options, message in [
        ({"prior_precision": "auto"}, "'evidence'"),
        ({"prior_precision": 1.0, "weight_decay": 0.1}, "only one"),
        ({"prior_precision": "evidence", "weight_decay": 0}, "weight_decay must be a positive"),
        ({"prior_precision": "evidence", "evidence_every": 0}, "evidence_every"),
    ]:
        with pytest.raises(SublaceError, match=message):
            sublace.train(model, (x, y), "gaussian", **options)
    model.learned = True
    with pytest.raises(SublaceError, match='"learned"'):
        sublace.train(model, (x, y), "gaussian", prior_precision="evidence")
    assert sublace.train(model, (x, y), "gaussian", epochs=1).learned is True
