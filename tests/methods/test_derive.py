"""Derived quantities, against brute-force Jacobians and the closed forms of linear models."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, jacrev, vmap
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

import sublace
from sublace import SublaceError

NOISE = sublace.Gaussian(noise=0.5)


def network(*more):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2), *more).double()


@pytest.fixture
def data():
    return torch.randn(30, 3).double(), torch.randn(30, 2).double()


def run(model, weights, x):
    """Return the outputs and their derivatives in the inputs, under some named weights."""

    def one(row):
        return functional_call(model, weights, (row[None],))[0]

    return vmap(one)(x), vmap(jacrev(one))(x)


def brute_force(posterior, model, x, function):
    """Return a quantity's value, and its covariance to first order in the weights."""
    weights = {name: each.detach() for name, each in model.named_parameters()}
    value = function(*run(model, weights, x))
    pieces = jacrev(lambda w: function(*run(model, w, x)).flatten())(weights)
    rows = torch.cat([piece.flatten(1) for piece in pieces.values()], 1)
    rows = rows[:, posterior.subset.support.indices]
    return value, rows @ torch.linalg.solve(posterior.precision(), rows.T)


@pytest.mark.parametrize("structure", ["full", "diag", "kfac", "low_rank", "last", "subnetwork"])
def test_linear_functions_and_derivatives_are_exact(structure, data, unchanged):
    model, x = network(), torch.randn(5, 3).double()
    if structure == "subnetwork":
        posterior = sublace.subnetwork(model, data, NOISE, size=6, prior_precision=1.0)
    else:
        choice = {"subset": "last_layer"} if structure == "last" else {"structure": structure}
        posterior = sublace.laplace(model, data, NOISE, prior_precision=1.0, **choice)

    def contrasts(f, _=None):
        return torch.stack([f[0] - f[3], f.sum(0) + 2])

    def tangent(f, slopes):
        return f + slopes.sum(2)

    with unchanged(model):
        cases = [
            (contrasts, sublace.derive(posterior, x, contrasts, memory=1e4)),
            (lambda _, slopes: slopes, sublace.derive(posterior, x, gradient=True)),
            (tangent, sublace.derive(posterior, x, tangent, gradient=True)),
        ]
    for function, found in cases:
        mean, covariance = brute_force(posterior, model, x, function)
        assert found.exact and found.draws.shape == (1000, *mean.shape)
        assert torch.allclose(found.mean, mean)
        assert torch.allclose(found.cov, covariance, atol=1e-10)
        assert torch.allclose(found.var.flatten(), covariance.diag())
        assert torch.allclose(found.draws.var(0), found.var, rtol=0.2)


def test_a_linear_model_has_its_closed_forms(data):
    model, (x, y) = nn.Linear(3, 1, bias=False).double(), data
    posterior = sublace.laplace(model, (x, y[:, :1]), NOISE, prior_precision=2.0)
    covariance = (4 * x.T @ x + 2 * torch.eye(3)).inverse()
    slope = sublace.derive(posterior, x[:1], gradient=True)
    assert torch.allclose(slope.mean[0], model.weight) and torch.allclose(slope.cov, covariance)
    low, high = slope.interval(0.95)
    assert torch.allclose((high - low).flatten(), 2 * 1.959964 * covariance.diag().sqrt())

    many = torch.randn(20_000, 3).double() + 1  # whose joint covariance would take gigabytes
    total = sublace.derive(posterior, many, torch.sum)
    assert total.exact and torch.allclose(total.var, many.sum(0) @ covariance @ many.sum(0))

    rate = sublace.derive(posterior, 2 * x[:2], torch.exp, samples=8000)  # which is log-normal
    mean, var = model(2 * x[:2]), 4 * (x[:2] @ covariance * x[:2]).sum(1, True)
    assert not rate.exact
    assert torch.allclose(rate.mean, (mean + var / 2).exp(), rtol=0.02)
    assert torch.allclose(rate.var, var.expm1() * (2 * mean + var).exp(), rtol=0.12)
    assert torch.allclose(rate.interval(0.9)[1], (mean + 1.645 * var.sqrt()).exp(), rtol=0.04)


def test_derivatives_from_draws_agree_with_the_closed_form(data):
    posterior = sublace.laplace(network(), data, NOISE, prior_precision=1.0)
    exact = sublace.derive(posterior, data[0][:2], gradient=True)
    drawn = sublace.derive(posterior, data[0][:2], lambda _, s: s.detach(), gradient=True)
    assert exact.exact and not drawn.exact
    assert torch.allclose(drawn.var, exact.var, rtol=0.2)


@pytest.mark.parametrize(
    "function",
    [
        lambda f: f[0, 0] > f[1, 0],
        lambda f: (f[0, 0] - f[1, 0]).sign() / 2 + 0.5,
        lambda f: torch.tensor(f.numpy()[0, 0] > f.numpy()[1, 0]),
    ],
)
def test_a_step_is_not_taken_for_a_constant(function, data):
    posterior = sublace.laplace(network(), data, NOISE, prior_precision=1.0)
    gap = sublace.derive(posterior, data[0][:2], lambda f: f[0, 0] - f[1, 0])
    chance = sublace.derive(posterior, data[0][:2], function)
    assert not chance.exact
    assert abs(chance.mean - torch.special.ndtr(gap.mean / gap.var.sqrt())) < 0.05


@pytest.mark.parametrize("samples", [4, 12])  # which run one by one, and side by side
def test_sampled_weights_are_shared_by_the_examples(samples, data):
    model, x = network(), data[0][:4]
    posterior = sublace.prior(model, NOISE, prior_precision=1.0)
    runs = [run(model, draw, x) for draw in posterior.sample(samples, seed=3)]
    found = sublace.derive(posterior, x, torch.sum, samples=samples, seed=3, memory=1e4)
    assert torch.allclose(found.draws, torch.stack([outputs.sum() for outputs, _ in runs]))
    found = sublace.derive(posterior, x, gradient=True, samples=samples, seed=3)
    expected = torch.stack([slopes for _, slopes in runs])
    assert torch.allclose(found.draws, expected)
    assert torch.allclose(found.cov, expected.flatten(1).T.cov(correction=0))


def test_an_ensemble_is_an_equal_mixture(data):
    models, x = [network(), network()], data[0][:4]
    member = sublace.laplace(models[0], data, NOISE, prior_precision=1.0)
    posterior = sublace.ensemble([member, models[1]], NOISE)
    shuffled = DataLoader(x, batch_size=3, shuffle=True)
    found = sublace.derive(posterior, shuffled, lambda _, s: s.mean(0)[0], gradient=True)
    mean, within = brute_force(member, models[0], x, lambda _, s: s.mean(0)[0])
    other = run(models[1], {}, x)[1].mean(0)[0]
    assert torch.allclose(found.mean, (mean + other) / 2)
    assert torch.allclose(found.cov, within / 2 + torch.outer(mean - other, mean - other) / 4)
    assert torch.allclose(found.var, found.cov.diag())
    assert torch.isclose(found.draws, other).all(1).double().mean() == 0.5
    with pytest.warns(UserWarning, match="2 draws are too few"):
        sublace.derive(sublace.ensemble(models, NOISE), x).interval(0.9)


def test_a_gaussian_process_gives_its_joint_covariance(data):
    pytest.importorskip("gpytorch")
    posterior, x = sublace.gaussian_process(data, likelihood="gaussian", steps=3), data[0][:4]
    found = sublace.derive(posterior, x, torch.sum)
    assert torch.allclose(found.var, posterior.predict(x, covariance="joint").output_cov.sum())


def test_calibration_leaves_the_logits_alone(data):
    model, x, labels = network(nn.Softmax(1)).float(), data[0].float(), data[1].argmax(1)
    before = parameters_to_vector(model.parameters()).clone()
    plain = sublace.laplace(model, (x, labels), "categorical", prior_precision=1.0)
    calibrated = sublace.calibrate(plain, (x + 1, labels))
    found = sublace.derive(calibrated, x[:3])
    assert found.exact and torch.equal(found.var, sublace.derive(plain, x[:3]).var)
    assert torch.allclose(found.var, calibrated.predict(x[:3]).output_var, rtol=1e-4)
    with torch.inference_mode():
        slopes = sublace.derive(calibrated, x[:3], gradient=True)
    assert torch.allclose(slopes.mean, run(model[:-1], {}, x[:3])[1], atol=1e-6)
    assert torch.equal(before, parameters_to_vector(model.parameters()))


def test_mistakes_are_refused(data):
    model, x = network(), data[0][:3]
    posterior = sublace.laplace(model, data, NOISE, prior_precision=1.0)
    tokens = torch.randint(5, (30,))
    lookup = sublace.laplace(nn.Embedding(5, 2), (tokens, data[1]), NOISE, prior_precision=1.0)
    for call, message in [
        (lambda: sublace.derive(model, x), "takes a Posterior"),
        (lambda: sublace.derive(posterior, x, "sum"), "cannot be called"),
        (lambda: sublace.derive(posterior, x, samples=1), "no variance"),
        (lambda: sublace.derive(posterior, x, lambda f: (f, f)), "returned a tuple"),
        (lambda: sublace.derive(posterior, x, torch.log), "NaN or infinite"),
        (lambda: sublace.derive(posterior, x, lambda f: f[f > 0]), "changes shape"),
        (lambda: sublace.derive(lookup, tokens, gradient=True), "floating-point input"),
        (lambda: sublace.derive(sublace.calibrate(model, data, NOISE), x), "no uncertainty"),
        (lambda: sublace.derive(sublace.dropout(network(nn.Dropout()), NOISE), x), "a mask for"),
    ]:
        with pytest.raises(SublaceError, match=message):
            call()
