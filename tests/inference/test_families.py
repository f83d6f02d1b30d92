"""The flow follows a curved posterior, and rank-1 factors are the subspace that they should be."""

import copy
import sys

import numpy as np
import pytest
import torch
from oracle import assert_exact
from scipy import stats
from torch import nn

import sublace

NOISE = 0.3


class Banana(nn.Module):
    """The data fix only b - a^2, so the posterior lies along a parabola."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2, dtype=torch.float64))

    def forward(self, x):
        return (self.weight[1] - self.weight[0] ** 2) * x


def assert_reloads(posterior, model, x, path):
    posterior.save(path)
    loaded = sublace.load(path, model)
    assert loaded.summary() == posterior.summary()
    assert torch.equal(loaded.predict(x, samples=9).total, posterior.predict(x, samples=9).total)


def test_on_a_curved_posterior_the_flow_beats_the_full_gaussian(tmp_path, unchanged, monkeypatch):
    model, x = Banana(), torch.ones(2, 1, dtype=torch.float64)
    problem, prior = (model, (x, 0 * x), sublace.Gaussian(NOISE)), {"prior_precision": 0.25}
    a, b = np.meshgrid(*[np.linspace(-10, 10, 801)] * 2)
    joint = stats.norm.pdf(b - a**2, 0, NOISE) ** 2 * stats.norm.pdf([a, b], 0, 2).prod(0)
    evidence = np.log(joint.sum() * 0.025**2)
    random = torch.get_rng_state()
    with unchanged(model):
        flow = sublace.variational(*problem, family="flow", steps=700, **prior)
        full = sublace.variational(*problem, family="full", steps=150, learning_rate=0.1, **prior)
    assert torch.equal(torch.get_rng_state(), random)
    # The best Gaussian's bound follows from its moments, up to the prior's slight pull on b.
    mean, sd = np.meshgrid(np.linspace(0, 2, 201), np.linspace(0.05, 2, 201))
    across = 1 / (2 / NOISE**2 + 0.25)  # the variance of b given a, whose mean follows the tangent
    misfit = (2 * sd**4 + across) / NOISE**2 + np.log(2 * np.pi * NOISE**2)
    squares = mean**2 + sd**2 + (mean**2 + sd**2) ** 2 + (2 * mean * sd) ** 2 + across
    best = (np.log(sd * across**0.5 / 4) + 1 - misfit - squares / 8).max()
    assert max(best, full.diagnostics["elbo"]) + 0.3 < flow.diagnostics["elbo"] < evidence + 0.2

    nuts = sublace.mcmc(*problem, chains=1, draws=100, warmup=20, tree_depth=4, **prior)
    reference = torch.stack([draw["weight"] for draw in nuts.sample(100)])

    def energy_distance(posterior):
        own = torch.stack([draw["weight"] for draw in posterior.sample(1000)])
        pairs = (own, reference), (own, own), (reference, reference)
        between, first, second = (torch.cdist(*pair).mean() for pair in pairs)
        return 2 * between - first - second

    assert energy_distance(flow) < energy_distance(full) / 2
    monkeypatch.setitem(sys.modules, "pyro", None)  # the file holds draws, and needs no extra
    assert_reloads(flow, model, x, tmp_path / "flow")
    with pytest.raises(sublace.SublaceError, match=r'pip install ".\[mcmc\]"'):
        sublace.variational(*problem, family="flow")


def factor_directions(model):
    """Return the (factor, weight) derivatives of each `W * (r s^T)` in r and s at one."""
    blocks = []
    for weight in (p.detach() for p in model.parameters() if p.dim() > 1):
        rows, columns = weight.shape[:2]

        def scaled(r, s, weight=weight):
            return torch.einsum("ij...,i,j->ij...", weight, r, s).flatten()

        ones = weight.new_ones(rows), weight.new_ones(columns)
        blocks.append(torch.cat(torch.autograd.functional.jacobian(scaled, ones), 1).T)
    return torch.block_diag(*blocks)


def awkward():
    """It has a convolution, a tall, a wide and a one-row matrix, a dead row and a dead column."""
    layers = nn.Conv1d(2, 3, 2), nn.Flatten(), nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 3)
    model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(3, 1)).double()
    model[2].weight.data[1], model[2].weight.data[:, 2] = 0, 0
    x = torch.randn(12, 2, 3).double()
    return model, (x, model(x).detach()), sublace.Gaussian(NOISE)


def test_the_rank_one_subset_spans_the_factors_and_has_their_curvature(tmp_path):
    problem = model, (x, _), _ = awkward()
    posterior = sublace.laplace(*problem, subset="rank_one", prior_precision=2.0)
    subset, directions = posterior.subset, factor_directions(model)
    identity = torch.eye(len(subset)).double()
    basis = subset.lift(identity)
    assert len(subset) == torch.linalg.matrix_rank(directions) == 4 + 10 + 9 + 3
    assert_exact(basis @ basis.T, identity)
    assert_exact(directions @ basis.T @ basis, directions)
    assert_exact(subset.project(directions), directions @ basis.T)
    weights = [p for p in model.parameters() if p.dim() > 1]
    slopes = (torch.autograd.grad(model(each[None]).sum(), weights) for each in x)
    rows = torch.stack([torch.cat([g.flatten() for g in slope]) for slope in slopes]) @ basis.T
    assert_exact(posterior.precision(), rows.T @ rows / NOISE**2 + 2 * identity)
    assert_reloads(posterior, model, x, tmp_path / "laplace")
    few = subset.take(torch.tensor([1, 5, 13]), "a few")
    found = sublace.laplace(*problem, subset=few, prior_precision=2.0).precision()
    assert_exact(found, posterior.precision()[[1, 5, 13]][:, [1, 5, 13]])


def test_the_rank_one_family_finds_a_linear_models_posterior(tmp_path):
    """With white inputs the posterior is isotropic, so that a mean field can be exact."""
    model, x = nn.Linear(4, 3, bias=False).double(), 5 * torch.eye(4).double().repeat(4, 1)
    y = (model(x) * torch.tensor([0.5, 1, 2])).detach()
    problem = model, (x, y), sublace.Gaussian(NOISE)
    posterior = sublace.variational(
        *problem, family="rank_one", prior_precision=1.0, steps=250, learning_rate=0.05
    )
    directions = factor_directions(model)
    onto = directions.pinverse() @ directions
    precision, trained = 100 / NOISE**2 + 1, model.weight.detach().flatten()
    mean = trained + onto @ ((y.T @ x).flatten() / NOISE**2 / precision - trained)
    assert (posterior.mean()["weight"].flatten() - mean).abs().max() < 0.05 / precision**0.5
    basis = posterior.subset.lift(torch.eye(6).double())
    # The last hundred steps average about 200 draws, so a variance has an error of a tenth.
    assert (basis.T @ posterior.covariance() @ basis * precision - onto).abs().max() < 0.3
    assert_reloads(posterior, model, x, tmp_path / "rank_one")


@pytest.mark.parametrize(
    "method",
    [
        lambda *a, **k: sublace.mcmc(*a, sampler="metropolis", draws=8, warmup=1, thinning=1, **k),
        lambda *a, **k: sublace.swag(*a, epochs=2, learning_rate=0.01, **k),
        lambda *a, **k: sublace.variational(*a, family="flow", steps=2, draws=4, **k),
    ],
    ids=["mcmc", "swag", "flow"],
)
@pytest.mark.filterwarnings("ignore:The chains have not mixed")
def test_other_methods_take_the_rank_one_subset(method):
    model, (x, y), likelihood = awkward()
    single = copy.deepcopy(model).float(), (x.float(), y.float()), likelihood
    draw = next(iter(method(*single, subset="rank_one").sample(1)))
    assert not draw["2.weight"][1].any() and not torch.equal(draw["2.weight"], single[0][2].weight)


@pytest.mark.parametrize(("axis", "size"), [(0, 1e-20), (1, 1e-40)])
def test_rank_one_factors_leave_out_weights_that_have_decayed_to_nothing(axis, size):
    model, x = nn.Linear(3, 3), torch.randn(9, 3)
    model.weight.data.select(axis, 1).mul_(size)
    problem = model, (x, model(x).detach()), sublace.Gaussian(NOISE)
    basis = sublace.laplace(*problem, subset="rank_one").subset.lift(torch.eye(4))
    torch.testing.assert_close(basis @ basis.T, torch.eye(4))


@pytest.mark.parametrize(
    ("subset", "cause"), [([0, 1], "whole parameters"), ("*.bias", "has none")]
)
def test_rank_one_factors_need_whole_matrices(subset, cause):
    with pytest.raises(sublace.SublaceError, match=cause):
        sublace.variational(*awkward(), family="rank_one", subset=subset)


def test_a_fit_that_underfits_names_a_setting_that_does_not():
    x = torch.linspace(-2, 2, 40)[:, None]
    data, likelihood = (x, (3 * x).sin() + 0.3 * torch.randn(40, 1)), sublace.Gaussian(0.3)
    model = nn.Sequential(nn.Linear(1, 14), nn.Tanh(), nn.Linear(14, 14), nn.Tanh())
    model = nn.Sequential(*model, nn.Linear(14, 1))
    model = sublace.train(model, data, likelihood, epochs=150, learning_rate=0.03)
    problem, options = (model, data, likelihood), {"steps": 100, "learning_rate": 0.2}
    with pytest.warns(UserWarning, match=r'underfits.*family="full" and subset=.*size=50'):
        assert "underfits" in sublace.variational(*problem, **options).summary()
    with pytest.warns(UserWarning) as caught:  # few factors, but too many weights for "full"
        sublace.variational(*problem, family="rank_one", steps=1, learning_rate=30)
    assert "size=50" in str(caught[0].message)
    options = {"subset": sublace.select(*problem, size=50)}
    assert "underfits" not in sublace.variational(*problem, family="full", **options).summary()
