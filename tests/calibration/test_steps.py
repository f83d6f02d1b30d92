"""A step written as one class corrects any posterior's predictions, and is saved with it."""

import functools
import math
from dataclasses import dataclass, replace

import pytest
import torch
from oracle import assert_exact
from torch import nn

import sublace
from sublace.calibration import Scale, Step
from sublace.calibration.step import STEPS
from sublace.likelihoods.links import ClassPredictive

KINDS = ["laplace", "subnetwork", "swag", "dropout", "ensemble", "gaussian_process"]
SAMPLED = ["swag", "dropout"]
FEW = {"samples": 8}
ODDS = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)
X = torch.randn(30, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long() + (X[:, 1] > 0.5).long()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Reweighted(ClassPredictive):
    inner: ClassPredictive
    shift: torch.Tensor

    @property
    def log_probs(self):
        return (self.inner.log_probs + self.shift).log_softmax(-1)

    def scaled(self, factor):
        return replace(self, inner=self.inner.scaled(factor))


@pytest.fixture(autouse=True)
def reweight():
    """Return a kind of step that is known by name for the length of one test."""

    @dataclass(frozen=True, eq=False)
    class Reweight(Step):
        """Raises the probabilities to a `power`, and multiplies them by each class's `odds`."""

        name = "reweight"

        odds: torch.Tensor
        power: float = 1.0

        def __call__(self, prediction):
            old = prediction._predictive
            shift = (self.power - 1) * old.log_probs + self.odds.log()
            shared = old.likelihood, old.outputs, old.link, old.samples, old.seed
            return replace(prediction, _predictive=Reweighted(*shared, inner=old, shift=shift))

    yield Reweight
    STEPS.pop("reweight", None)


def expected_probs(probs, odds, power=1.0):
    weights = probs**power * odds
    return weights / weights.sum(-1, keepdim=True)


def network(seed=0, outputs=3):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(2, 5), nn.Tanh(), nn.Dropout(0.3), nn.Linear(5, outputs)
    ).double()


@functools.cache
def fitted(kind):
    """Return a posterior without steps, and the model that `load` needs."""
    model, given = network(), {"prior_precision": 1.0}
    if kind == "ensemble":
        models = [model, network(1)]
        return sublace.ensemble(models, "categorical"), models
    if kind == "gaussian_process":
        return sublace.gaussian_process((X, Y), likelihood="categorical", inducing=8, steps=5), None
    if kind == "dropout":
        return sublace.dropout(model, "categorical"), model
    given |= {"laplace": {}, "subnetwork": {"size": 6}, "swag": {"epochs": 4, "rank": 3}}[kind]
    return getattr(sublace, kind)(model, (X, Y), "categorical", **given), model


def with_steps(posterior, *steps):
    return sublace.Posterior(replace(posterior._backend, steps=steps))


def assert_gives(posterior, probs, raw):
    """Both `predict` and `evaluate` use these probabilities, and the raw outputs are untouched."""
    prediction = posterior.predict(X, **FEW)
    assert_exact(prediction.probs, probs)
    assert_exact(prediction.total, -(probs * probs.log()).sum(1))
    assert (prediction.probs - raw.probs).abs().max() > 0.01
    assert torch.equal(prediction.output_mean, raw.output_mean)
    assert torch.equal(prediction.output_var, raw.output_var)
    scores = sublace.evaluate(posterior, (X, Y), **FEW)
    assert scores["log_likelihood"] == pytest.approx(float(probs[range(30), Y].log().mean()))
    assert scores["accuracy"] == pytest.approx(float((probs.argmax(1) == Y).double().mean()))


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_step_corrects_any_posterior(kind, reweight):
    posterior = fitted(kind)[0]
    raw = posterior.predict(X, **FEW)
    assert_gives(
        with_steps(posterior, reweight(ODDS, 2.0)), expected_probs(raw.probs, ODDS, 2.0), raw
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_scale_multiplies_the_mean_of_any_posteriors_logits(kind):
    posterior, model = fitted(kind)
    raw = posterior.predict(X, **FEW)
    if kind == "ensemble":
        probs = sum((3 * each.eval()(X)).softmax(1).detach() for each in model) / 2
    elif kind in SAMPLED:
        probs = (raw.output_draws + 2 * raw.output_mean).softmax(2).mean(0)
    else:
        # The shared probit divides the logits by a number for each example that is free of them.
        probs = expected_probs(raw.probs, 1, power=3)
    assert_gives(with_steps(posterior, Scale(3.0)), probs, raw)


def test_a_scale_multiplies_a_predicted_noise():
    model = network(outputs=2)
    posterior = sublace.laplace(model, (X, X[:, :1]), "heteroscedastic", prior_precision=1.0)
    raw, scaled = posterior.predict(X, **FEW), with_steps(posterior, Scale(3.0)).predict(X, **FEW)
    log_variance = model.eval()(X)[:, 1:].detach() + 2 * math.log(3)
    assert_exact(scaled.aleatoric, (log_variance + raw.output_var[:, 1:] / 2).exp())
    for field in ("mean", "epistemic", "output_mean", "output_var"):
        assert torch.equal(getattr(scaled, field), getattr(raw, field))


@pytest.mark.parametrize("kind", KINDS)
def test_steps_apply_in_order(kind, reweight):
    posterior, square, tilt = fitted(kind)[0], reweight(ODDS**0, 2.0), reweight(ODDS)
    raw = posterior.predict(X, **FEW)
    assert_gives(with_steps(posterior, square, tilt), expected_probs(raw.probs, ODDS, 2), raw)
    assert_gives(with_steps(posterior, tilt, square), expected_probs(raw.probs, ODDS**2, 2), raw)


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_the_network_alone_skips_the_steps(kind, reweight):
    posterior, model = fitted(kind)
    models = model if kind == "ensemble" else [model]
    probs = sum(each.eval()(X).softmax(1).detach() for each in models) / len(models)
    posterior = with_steps(posterior, Scale(3.0), reweight(ODDS))
    assert_exact(posterior.predict(X, method="map").probs, probs)
    found = sublace.evaluate(posterior, (X, Y), method="map")["log_likelihood"]
    assert found == pytest.approx(float(probs[range(30), Y].log().mean()))


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_holds_the_steps_in_order_with_their_tensors(kind, reweight, tmp_path):
    posterior, model = fitted(kind)
    chain = Scale(3.0), reweight(ODDS, 2.0), reweight(ODDS.flip(0), 0.25)
    with_steps(posterior, *chain).save(tmp_path / "file")
    scaled = with_steps(posterior, Scale(3.0)).predict(X, **FEW).probs
    probs = expected_probs(expected_probs(scaled, ODDS, 2.0), ODDS.flip(0), 0.25)
    assert_gives(sublace.load(tmp_path / "file", model), probs, posterior.predict(X, **FEW))


def test_an_ensemble_and_its_members_each_keep_their_own_steps(reweight, tmp_path):
    posterior, model = fitted("laplace")
    members = [with_steps(posterior, reweight(ODDS)), posterior]
    whole = with_steps(sublace.ensemble(members, "categorical"), reweight(ODDS.flip(0), 2.0))
    whole.save(tmp_path / "file")
    raw = posterior.predict(X, **FEW).probs
    probs = expected_probs((expected_probs(raw, ODDS) + raw) / 2, ODDS.flip(0), 2.0)
    for each in (whole, sublace.load(tmp_path / "file", model)):
        assert_exact(each.predict(X, **FEW).probs, probs)


@pytest.mark.parametrize("kind", ["laplace", "subnetwork"])
def test_an_update_keeps_the_steps(kind, reweight):
    posterior, more = fitted(kind)[0], (2 * X, Y)
    raw = posterior.update(more).predict(X, **FEW)
    updated = with_steps(posterior, Scale(3.0), reweight(ODDS)).update(more)
    assert_gives(updated, expected_probs(raw.probs, ODDS, 3), raw)


def test_an_unknown_step_in_a_file_is_a_clear_error(reweight, tmp_path):
    posterior, model = fitted("laplace")
    with_steps(posterior, reweight(ODDS)).save(tmp_path / "file")
    del STEPS["reweight"]
    with pytest.raises(sublace.SublaceError, match=r"step 'reweight' is not known.*Upgrade"):
        sublace.load(tmp_path / "file", model)
