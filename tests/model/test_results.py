"""What a model may return, and what it may be given to predict."""

import pytest
import torch
from calibration.problems import blobs, classifier
from torch import nn

import sublace
from sublace import SublaceError

DATA, VALIDATION = blobs(60, 0), blobs(60, 1)


def assert_same(first, second, inputs):
    found, expected = first.predict(inputs), second.predict(inputs)
    for field in "output_mean", "output_var", "total":
        assert torch.allclose(getattr(found, field), getattr(expected, field), atol=1e-5)


@pytest.mark.parametrize("method", [sublace.subnetwork, sublace.swag])
def test_a_last_softmax_is_as_if_it_were_not_there(method, tmp_path):
    model = nn.Sequential(*classifier(), nn.Softmax(1))
    options = {"epochs": 3} if method is sublace.swag else {"size": 20, "validation": VALIDATION}
    method(model, DATA, "categorical", **options).save(tmp_path / "file")
    plain = method(classifier(), DATA, "categorical", **options)
    assert_same(sublace.load(tmp_path / "file", model), plain, 30 * DATA[0])


@pytest.mark.parametrize("likelihood", ["bernoulli", "categorical"])
def test_a_last_sigmoid_is_as_if_it_were_not_there(likelihood):
    model, data = nn.Linear(6, 1), (DATA[0], DATA[1] == 0)
    squashed, plain = (
        sublace.laplace(model, data, likelihood, forward=forward)
        for forward in (lambda m, x: m(x).sigmoid().squeeze(1), lambda m, x: m(x).squeeze(1))
    )
    assert_same(squashed, plain, 100 * DATA[0])


@pytest.mark.parametrize(
    ("forward", "likelihood"),
    [
        (lambda m, x: (m(x).softmax(1) + m(2 * x).softmax(1)) / 2, "categorical"),
        (lambda m, x: m(x).softmax(1)[:, 1], "bernoulli"),
        (lambda m, x: m(x).softmax(1), "bernoulli"),
        (lambda m, x: m(x).softmax(1).clamp(min=2e-6), "categorical"),
        (lambda m, x: torch.cat([m(x).sigmoid(), m(-x).sigmoid()], 1), "bernoulli"),
        (lambda m, x: m(x).sigmoid().clamp(1e-3, 0.999).double().float(), "bernoulli"),
        (lambda m, x: (m(x).sigmoid() + m(2 * x).sigmoid()) / 2, "bernoulli"),
        (lambda m, x: (m(x).sigmoid(), m(-x).softmax(1))[0], "bernoulli"),
    ],
)
def test_other_probabilities_are_read_as_probabilities(forward, likelihood):
    posterior = sublace.ensemble([classifier()], likelihood, forward=forward)
    assert torch.allclose(
        posterior.predict(DATA[0]).probs, forward(classifier(), DATA[0]), atol=1e-5
    )


def test_a_last_log_sigmoid_is_as_if_it_were_not_there():
    model = nn.Sequential(*classifier(), nn.LogSigmoid())
    probs = sublace.ensemble([model], "bernoulli").predict(DATA[0]).probs
    assert torch.allclose(probs, model(DATA[0]).exp(), atol=1e-6)


def test_a_sigmoid_that_is_written_out_brings_a_warning():
    data = DATA[0], nn.functional.one_hot(DATA[1])
    with pytest.warns(UserWarning, match="like probabilities"):
        sublace.laplace(
            classifier(), data, "bernoulli", forward=lambda m, x: 1 / (1 + (-m(x)).exp())
        )


def test_a_regression_keeps_its_sigmoid():
    model = nn.Sequential(nn.Linear(6, 1), nn.Sigmoid())
    posterior = sublace.laplace(model, (DATA[0], torch.rand(60, 1)), "gaussian")
    assert torch.equal(posterior.predict(DATA[0]).mean, model(DATA[0]))


def test_a_mean_and_a_variance_are_a_heteroscedastic_output():
    model, data = nn.Linear(6, 2), (DATA[0], torch.randn(60))

    def pair(model, inputs):
        mean, log_variance = model(inputs).unbind(1)
        return mean, log_variance.exp()

    paired = sublace.laplace(model, data, "heteroscedastic", forward=pair)
    assert_same(paired, sublace.laplace(model, data, "heteroscedastic"), DATA[0])
    with pytest.raises(SublaceError, match="is no variance"):
        sublace.laplace(model, data, "heteroscedastic", forward=lambda m, x: m(x).unbind(1))
    with pytest.raises(SublaceError, match='use the likelihood "heteroscedastic"'):
        sublace.laplace(model, data, "gaussian", forward=pair)


@pytest.mark.parametrize(
    ("inputs", "came"),
    [
        (torch.ones(4, 5), r"shape \(4, 5\)"),
        (torch.ones(4, 6, dtype=torch.long), "torch.int64"),
        ([[0.0] * 6] * 4, "a list"),
        (torch.ones(6), r"shape \(6,\)"),
    ],
)
@pytest.mark.parametrize("method", [sublace.laplace, sublace.snapshots])
def test_wrong_inputs_are_set_beside_those_of_the_fit(method, inputs, came, tmp_path):
    options = {} if method is sublace.laplace else {"cycles": 2, "epochs": 1}
    method(classifier(), DATA, "categorical", **options).save(tmp_path / "file")
    with pytest.raises(SublaceError, match=rf"{came}.*real numbers with shape \(example, 6\)"):
        sublace.load(tmp_path / "file", classifier()).predict(inputs)
