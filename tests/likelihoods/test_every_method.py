"""Counts and outliers go through every method, a calibration, a file and a module."""

import functools

import pytest
import torch
from torch import nn

import sublace

TRUTHS = {
    "poisson": lambda f: torch.distributions.Poisson((3 + f).exp()),
    "negative_binomial": lambda f: torch.distributions.NegativeBinomial(5, logits=1.4 + f),
    "student_t": lambda f: torch.distributions.StudentT(4, f, 0.2),
}
LAST = {"subset": "last_layer"}
METHODS = {
    "subnetwork": functools.partial(sublace.subnetwork, size=10),
    "implicit": functools.partial(sublace.laplace, structure="implicit", prior_precision=1.0),
    "swag": sublace.swag,
    "variational": functools.partial(sublace.variational, steps=40, **LAST),
    "smc": functools.partial(sublace.smc, particles=64, **LAST),
    "ensemble": lambda model, data, name: sublace.ensemble([model, model], name, validation=data),
    "process": lambda _, data, name: sublace.gaussian_process(
        data, likelihood=name, inducing=8, steps=30
    ),
}


@functools.cache
def simulate(name):
    """A trained network, its training, validation and test data, and the truth's score."""
    torch.manual_seed(0)
    x = 4 * torch.rand(500, 1) - 2
    y = (truth := TRUTHS[name](x.sin())).sample()
    parts = [(x[rows], y[rows]) for rows in (slice(200), slice(200, 300), slice(300, None))]
    model = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 1))
    model = sublace.train(model, parts[0], name, learning_rate=0.1, epochs=300, batch_size=200)
    return model, *parts, float(truth.log_prob(y)[300:].mean())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", TRUTHS)
def test_it_predicts_nearly_as_well_as_the_truth(name, method, tmp_path):
    model, train, _, test, best = simulate(name)
    posterior = METHODS[method](model, train, name)
    assert float(posterior.predict(test[0]).log_prob(test[1]).mean()) > best - 0.15
    posterior.save(tmp_path / "file")
    loaded = sublace.load(tmp_path / "file", None if method == "process" else model)
    assert repr(loaded.likelihood) == repr(posterior.likelihood)
    torch.testing.assert_close(*(each.predict(test[0][:5]).total for each in (loaded, posterior)))


@pytest.mark.parametrize("name", TRUTHS)
def test_a_calibrated_module_exports(name):
    model, train, held_out, test, best = simulate(name)
    posterior = sublace.laplace(model, train, name, validation=held_out, **LAST)
    scores = sublace.evaluate(posterior, test)
    assert scores["log_likelihood"] > best - 0.1 and 0.8 < scores["coverage"] < 0.98
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(
        posterior.to_module(train[0]), (test[0],), dynamic_shapes=(batch,)
    )
    served, prediction = program.module()(test[0][:7]), posterior.predict(test[0][:7])
    torch.testing.assert_close(served["total"], prediction.total, rtol=1e-3, atol=0)
    torch.testing.assert_close(served["upper"], prediction.interval(0.9, conformal=True)[1])
