"""Every method takes the same arguments, and gives the same kind of posterior."""

import math
from functools import cache, partial

import numpy as np
import pytest
import torch
import zoo
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sublace
from sublace.data.reservoir import Reservoir

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not mixed")

CHAINS = {"chains": 2, "draws": 8, "warmup": 3, "thinning": 1, "tree_depth": 1, "step_size": 0.1}


def prior(model, data, likelihood, **options):
    known = sublace.Gaussian(0.5) if likelihood == "gaussian" else likelihood
    return sublace.prior(model, known, **options)


def dropout(model, data, likelihood):
    known = sublace.Gaussian(0.5) if likelihood == "gaussian" else likelihood
    return sublace.dropout(model, known, validation=data)


def networks(model, data, likelihood):
    return sublace.ensemble([model, model], likelihood, validation=data)


def posteriors(model, data, likelihood):
    members = [METHODS[name](model, data, likelihood) for name in ("laplace", "swag")]
    return sublace.ensemble(members, likelihood)


METHODS = {
    "laplace": sublace.laplace,
    "swag": partial(sublace.swag, epochs=3, draws=4, batch_size=8, learning_rate=0.01),
    "snapshots": partial(sublace.snapshots, cycles=3, epochs=1, batch_size=8, learning_rate=0.01),
    **{
        family: partial(sublace.variational, family=family, steps=5)
        for family in ("mean_field", "low_rank", "full")
    },
    **{
        sampler: partial(sublace.mcmc, sampler=sampler, **CHAINS)
        for sampler in ("nuts", "hmc", "metropolis", "sgld", "sghmc")
    },
    "smc": partial(sublace.smc, particles=12, moves=1),
    "prior": prior,
}
WITHOUT_SUBSET = {"networks": networks, "posteriors": posteriors, "dropout": dropout}
EVERY = METHODS | WITHOUT_SUBSET
SUBSETS = {
    "named": lambda *_: ["4"],
    "selected": partial(sublace.select, size=5, rule="obd"),
    "eigenbasis": partial(sublace.select, size=5, rule="kfe"),
    "subspace": partial(sublace.trajectory_subspace, size=2, epochs=2, learning_rate=0.01),
}
# One for each piece of code that reads data or runs the model.
DISTINCT = ["swag", "sgld", "prior", "networks", "dropout"]


def problem(likelihood="categorical"):
    """In float32 and in train mode."""
    torch.manual_seed(0)
    layers = nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 2)
    x = torch.randn(17, 2)
    return nn.Sequential(*layers), x, x.sin() if likelihood == "gaussian" else (x[:, 0] > 0).long()


@cache
def chosen(subset, likelihood):
    model, x, y = problem(likelihood)
    return SUBSETS[subset](model, (x, y), likelihood)


def answers(posterior, x, y):
    prediction = posterior.predict(x, samples=8)
    fields = "output_mean", "output_var", "epistemic", "aleatoric", "novelty"
    found = [getattr(prediction, field) for field in fields]
    found += prediction.log_prob(y), prediction.sample(2)
    return torch.cat([each.flatten() for each in found])


@pytest.mark.parametrize("likelihood", ["gaussian", "categorical"])
@pytest.mark.parametrize(
    ("method", "subset"),
    [(method, subset) for method in METHODS for subset in ("named", "selected", "subspace")]
    + [(method, "eigenbasis") for method in ("swag", "low_rank", "sgld", "smc", "prior")]
    + [(method, None) for method in WITHOUT_SUBSET],
)
def test_every_method_over_every_subset(method, subset, likelihood, tmp_path, unchanged):
    options = {"subset": chosen(subset, likelihood)} if subset else {}
    model, x, y = problem(likelihood)
    random = torch.get_rng_state()
    with unchanged(model):
        posterior = EVERY[method](model, (x, y), likelihood, **options)
        found, scores = answers(posterior, x, y), sublace.evaluate(posterior, (x, y), samples=8)
        posterior.save(tmp_path / "file")
        loaded = sublace.load(tmp_path / "file", model)
        assert torch.equal(answers(loaded, x, y), found) and loaded.summary() == posterior.summary()
    assert torch.equal(torch.get_rng_state(), random)
    assert found.isfinite().all() and found.dtype == torch.float32 and not found.requires_grad
    assert all(map(math.isfinite, scores.values()))
    log_prob = posterior.predict(x, samples=8).log_prob(y)
    assert scores["log_likelihood"] == pytest.approx(float(log_prob.mean()), rel=1e-4)
    if subset:
        over, own = posterior.subset, dict(model.named_parameters())
        draws = [over.support.gather(own | draw) for draw in posterior.sample(3)]
        changes = torch.stack(draws) - over.support.gather(own)
        assert changes.std(0).any()
        torch.testing.assert_close(over.lift(over.project(changes)), changes, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("method", ["swag", "low_rank", "nuts", "metropolis", "sghmc", "smc"])
def test_the_seed_alone_decides_the_result(method):
    model, x, y = problem()

    def run(seed):
        posterior = METHODS[method](model, (x, y), "categorical", subset="4", seed=seed)
        return answers(posterior, x, y)

    first = run(1)
    torch.manual_seed(5)
    with torch.inference_mode():
        assert torch.equal(run(1), first)
    assert not torch.equal(run(2), first)


@pytest.mark.parametrize("method", ["laplace", "swag", "prior"])
def test_loading_a_draw_into_the_model_does_not_move_the_next(method):
    model, x, y = problem()
    posterior = METHODS[method](model, (x, y), "categorical")
    for expected, draw in zip(list(posterior.sample(3)), posterior.sample(3), strict=True):
        torch.testing.assert_close(draw, expected, rtol=0, atol=0)
        model.load_state_dict(draw, strict=False)


@pytest.mark.parametrize("method", ["laplace", "prior"])
def test_a_numpy_integer_seeds_the_draws(method):
    model, x, y = problem()
    posterior = METHODS[method](model, (x, y), "categorical")

    def results(seed):
        options = {"method": "mc", "samples": 2, "seed": seed}
        scores = sublace.evaluate(posterior, (x, y), **options)
        return next(posterior.sample(1, seed)), posterior.predict(x, **options).probs, scores

    torch.testing.assert_close(results(np.int64(3)), results(3), rtol=0, atol=0)
    with pytest.raises(sublace.SublaceError, match="seed must be"):
        posterior.predict(x).sample(2, seed=-1)


def test_a_numpy_integer_seeds_a_fit():
    model, x, y = problem()
    fit = partial(sublace.laplace, model, (x, y), "categorical", structure="implicit", rank=4)
    assert torch.equal(fit(seed=np.int64(3)).predict(x).probs, fit(seed=3).predict(x).probs)


@pytest.mark.parametrize("method", DISTINCT)
@pytest.mark.parametrize("form", ["loader", "tuple", "mapping"])
def test_every_form_of_data_gives_the_same_result(method, form):
    inner, x, y = problem()
    first, second = x.split(1, 1)
    model = zoo.Net(
        lambda m, a, b=None: m.inner(a if b is None else torch.cat([a, b], 1)), inner=inner
    )
    data, inputs = {
        "loader": 2 * [DataLoader(TensorDataset(x.double(), y), batch_size=8)],
        "tuple": (zoo.batches((first, second), y, 8), (first, second)),
        "mapping": ({"a": first, "b": second, "labels": y}, {"a": first, "b": second}),
    }[form]
    plain, other = (EVERY[method](model, each, "categorical") for each in ((x, y), data))
    if form != "loader" or method == "prior":  # a loader takes numbers from the seeded generator
        torch.testing.assert_close(answers(other, inputs, y), answers(plain, x, y))
    accuracy = (other.predict(inputs, method="map").probs.argmax(1) == y).float().mean()
    assert sublace.evaluate(other, data, method="map")["accuracy"] == pytest.approx(accuracy)


@pytest.mark.parametrize("method", ["swag", "mean_field", "nuts", "smc", "dropout", "networks"])
def test_ctrl_c_leaves_everything_as_it_was(method, monkeypatch, unchanged):
    model, x, y = problem()
    calls, stop, linear = 0, math.inf, nn.functional.linear

    def interrupted(*arguments):
        nonlocal calls
        if (calls := calls + 1) == stop:
            raise KeyboardInterrupt
        return linear(*arguments)

    def state():
        flags = torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()
        return torch.get_rng_state().tolist(), flags, torch.distributions.Normal._validate_args

    before = state()
    monkeypatch.setattr(nn.functional, "linear", interrupted)
    EVERY[method](model, (x, y), "categorical")
    for stop in (calls // 2, calls - 3):  # noqa: B007
        calls = 0
        with unchanged(model), pytest.raises(KeyboardInterrupt):
            EVERY[method](model, (x, y), "categorical")
        assert state() == before


@pytest.mark.parametrize("method", ["swag", "mean_field", "prior", *WITHOUT_SUBSET])
def test_what_a_posterior_does_not_offer_is_an_error(method):
    model, x, y = problem()
    posterior = EVERY[method](model, (x, y), "categorical")
    calls = [
        posterior.log_evidence,
        posterior.precision,
        lambda: posterior.core,
        lambda: posterior.update((x, y)),
        lambda: posterior.with_prior(1.0),
        lambda: posterior.penalty(model),
        lambda: posterior.predict(x, method="glm"),
        lambda: posterior.predict(x.clone().requires_grad_()),
    ]
    calls += [posterior.to_arviz] * (method != "swag")
    if method in WITHOUT_SUBSET:
        calls += [posterior.mean, lambda: posterior.sample(1), lambda: posterior.subset]
    for call in calls:
        with pytest.raises(sublace.SublaceError, match="posterior has no"):
            call()
    with torch.no_grad():
        model[4].bias += 1
    with pytest.raises(sublace.SublaceError, match="model has changed"):
        posterior.predict(x)


@pytest.mark.parametrize(
    ("method", "argument", "value"),
    [
        ("swag", "rank", -1),
        ("swag", "rank", None),
        ("swag", "epochs", 1),
        ("swag", "learning_rate", 0),
        ("swag", "prior_precision", "evidence"),
        ("snapshots", "batch_size", 0.5),
        ("full", "family", "diag"),
        ("full", "steps", 0),
        ("nuts", "sampler", "gibbs"),
        ("nuts", "warmup", None),
        ("nuts", "step_size", -1),
        ("smc", "particles", 0),
        ("prior", "prior_precision", "auto"),
    ],
)
def test_a_bad_argument_is_named(method, argument, value):
    model, x, y = problem()
    with pytest.raises(sublace.SublaceError, match=argument):
        METHODS[method](model, (x, y), "categorical", **{argument: value})


@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_the_tuning_and_the_last_check_share_one_sample(likelihood, monkeypatch):
    (model, x, _), taps, tap = problem(likelihood), [], Reservoir.tap
    y = model(x).detach() if likelihood == "gaussian" else model(x).softmax(1).detach()
    monkeypatch.setattr(Reservoir, "tap", lambda *given: taps.append(given) or tap(*given))
    sublace.laplace(model, (x, y), likelihood, calibration="scale")
    assert len(taps) == 1
