"""Each form of the novelty score, from dense Jacobians and a Kronecker eigenbasis built by hand."""

import functools

import oracle
import pytest
import torch
import zoo
from torch import nn

import sublace


@functools.cache
def problem(likelihood):
    """Return a model, its training and validation data, test inputs, and the dense curvature."""
    torch.manual_seed(0)
    model = zoo.randomise(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)))
    x = torch.randn(70, 3, dtype=torch.float64) * torch.tensor([2, 1, 0.2])
    with torch.no_grad():
        noisy = model(x) + zoo.NOISE * torch.randn(70, 3)
    y, density = noisy, oracle.gaussian(zoo.NOISE)
    if likelihood == "categorical":
        y, density = noisy.argmax(1), oracle.categorical()
    test = torch.cat([x[:4] / 2, 10 * torch.randn(4, 3, dtype=torch.float64)])
    ggn = oracle.ggn(oracle.linearise(model, x[:40]), y[:40], density)
    return model, (x[:40], y[:40]), (x[40:], y[40:]), test, ggn


def in_eigenbasis(model, x, ggn):
    """Keep the curvature's diagonal in each layer's Kronecker eigenbasis (George et al. 2018)."""
    linear, kept = oracle.linearise(model, x[:1]), torch.zeros_like(ggn)
    for layer in (0, 2):
        inputs = nn.functional.pad(model[:layer](x).detach(), (0, 1), value=1)
        bias = linear.indices(f"{layer}.bias")
        weight = linear.indices(f"{layer}.weight").view(len(bias), -1)
        # The bias's own block is the factor on the side of the outputs.
        factors = ggn[bias][:, bias], inputs.T @ inputs
        basis = torch.kron(*(torch.linalg.eigh(each)[1].contiguous() for each in factors))
        rows = torch.cat([weight, bias[:, None]], 1).flatten()
        values = (basis.T @ ggn[rows][:, rows] @ basis).diagonal()
        kept[rows[:, None], rows] = basis * values @ basis.T
    return kept


def mean_variance(model, x, curvature, prior, centred):
    jacobians = oracle.linearise(model, x).jacobians
    jacobians = jacobians - centred * jacobians.mean(1, keepdim=True)
    covariance = oracle.precision(curvature, prior).inverse()
    return (jacobians @ covariance * jacobians).sum(2).mean(1)


@pytest.mark.parametrize("validated", [False, True], ids=["on its own", "validated"])
@pytest.mark.parametrize("size", [6, 1000], ids=["remainder", "full"])
def test_a_classifiers_default_novelty(size, validated):
    model, data, validation, test, ggn = problem("categorical")
    fit = functools.partial(
        sublace.subnetwork, model, data, "categorical", size=size, calibration="scale"
    )
    posterior = fit(validation=validation if validated else None)
    prior = fit(prior_precision="evidence").prior_precision
    if validated:  # they move the prior, and the score must stay with the evidence's
        assert posterior.prior_precision != pytest.approx(prior, rel=0.1)

    curvature = in_eigenbasis(model, data[0], ggn) if size == 6 else ggn
    own, weaker = (mean_variance(model, test, curvature, p, True) for p in (prior, prior / 100))
    familiar = (validation if validated else data)[0]
    usual = mean_variance(model, familiar, curvature, prior, True).quantile(0.99)
    assert (own > usual).any() and (own < usual).any()
    logits = model(test).detach()
    confidence = (logits.amax(1) - logits.mean(1)).log1p()
    score = (weaker / own).log() - confidence / 2 if size == 6 else weaker.log() - 2 * confidence
    expected = score + 3 * (own / usual).log().clamp(min=0)
    oracle.assert_exact(posterior.predict(test).novelty, expected)


@pytest.mark.parametrize("size", [6, 1000], ids=["remainder", "full"])
def test_a_regressions_default_novelty(size):
    model, data, _, test, ggn = problem("gaussian")
    posterior = sublace.subnetwork(
        model, data, sublace.Gaussian(zoo.NOISE), size=size, calibration="scale"
    )
    prior = posterior.prior_precision
    curvature = in_eigenbasis(model, data[0], ggn) if size == 6 else ggn
    own, weaker = (mean_variance(model, test, curvature, p, False) for p in (prior, prior / 100))
    expected = own.log() + (3 * (weaker / own).log() if size == 6 else 0)
    oracle.assert_exact(posterior.predict(test).novelty, expected)
