"""A precision for each weight, and a flat vector as the prior's mean."""

import dense
import oracle
import pytest
import torch
import zoo
from torch import nn

import sublace
from sublace import SublaceError
from sublace.structures import STRUCTURES, Structure


def draw(size):
    return torch.randn(size, dtype=torch.float64).exp()


def evidence(case, precision, prior, mean, indices=slice(None)):
    fit = oracle.log_likelihood(case.train, case.targets, case.density)
    weights = case.train.weights[indices]
    return float(oracle.log_evidence(fit, weights, precision, prior[indices], mean[indices]))


@pytest.mark.parametrize("form", ["flat", "of the subset", "mapping"])
def test_every_form_gives_the_exact_posterior(form, structure):
    case = zoo.build("classifier")
    prior, mean, indices = draw(case.size), draw(case.size), zoo.scattered(case.size)
    given = (prior[indices], mean[indices]) if form == "of the subset" else (prior, mean)
    if form == "mapping":
        shapes = {name: each.shape for name, each in case.model.named_parameters()}
        parts = zip(shapes, prior.split([each.numel() for each in shapes.values()]), strict=True)
        given = {name: values.view(shapes[name]) for name, values in parts}, mean
    options = {"prior_precision": given[0], "prior_mean": given[1]}
    posterior = case.fit(structure=structure, subset=indices, **options)
    precision = case.precision(structure, indices, prior[indices])
    oracle.assert_exact(posterior.precision(), precision)
    dense.assert_predicts(posterior, case, precision.inverse(), indices)
    assert posterior.log_evidence() == pytest.approx(
        evidence(case, precision, prior, mean, indices)
    )
    assert posterior.prior_precision.equal(prior[indices])
    assert f"{prior[indices].min():.4g} to {prior[indices].max():.4g}" in posterior.summary()


@pytest.mark.parametrize("structure", ["full", "diag", "inf", "low_rank"])
def test_a_structure_takes_it_at_any_time(structure, tmp_path):
    case = zoo.build("classifier")
    prior, mean = draw(case.size), draw(case.size)
    plain = case.fit(**dense.options(structure), prior_mean=mean)
    precision = plain.precision() + (prior - zoo.PRIOR).diag()
    plain.save(tmp_path / "plain")
    sublace.load(tmp_path / "plain", case.model).with_prior(prior).save(tmp_path / "file")
    posterior = sublace.load(tmp_path / "file", case.model)
    oracle.assert_exact(posterior.precision(), precision)
    dense.assert_predicts(posterior, case, precision.inverse())
    assert posterior.log_evidence() == pytest.approx(evidence(case, precision, prior, mean))
    oracle.assert_exact(posterior.with_prior(zoo.PRIOR).precision(), plain.precision())
    tuned = posterior.with_prior("evidence").prior_precision
    assert tuned == pytest.approx(plain.with_prior("evidence").prior_precision)
    fitted = case.fit(**dense.options(structure), prior_precision=prior)
    dense.assert_approximates(fitted.update(case.data[:1]), case)


def test_implicit_draws_follow_it():
    case = zoo.build("classifier")
    posterior = case.fit(**dense.options("implicit"), prior_precision=draw(case.size))
    dense.assert_approximates(posterior, case)


@pytest.mark.parametrize("remainder", [False, True])
def test_a_subnetwork_of_single_weights_takes_it(remainder):
    case = zoo.build("classifier")
    prior, problem = draw(case.size), (case.model, case.data, case.likelihood)
    options = {"size": 4, "rule": "variance", "remainder": remainder}
    posterior = sublace.subnetwork(*problem, prior_precision=prior, **options)
    core = (case.ggn.diagonal() + prior).topk(4, largest=False).indices.sort().values
    assert posterior.core.indices.equal(core)
    found = posterior.precision()[core][:, core] if remainder else posterior.precision()
    oracle.assert_exact(found, case.precision("full", core, prior[core]))
    # Four values are one for each parameter, although the subset has four weights too.
    posterior = sublace.subnetwork(*problem, prior_precision=prior[:4], **options)
    sizes = torch.tensor([each.numel() for each in case.model.parameters()])
    own = posterior.subset.indices
    expected = case.ggn.diagonal() + prior[:4].repeat_interleave(sizes)
    oracle.assert_exact(posterior.precision().diagonal(), expected[own])


def test_validation_leaves_it_as_given_and_so_does_the_caller():
    model, x, prior = nn.Linear(3, 1), torch.randn(80, 3), draw(4)
    y, kept = model(x).detach() + torch.randn(80, 1), prior.clone()
    posterior = sublace.laplace(
        model, (x[:40], y[:40]), "gaussian", prior_precision=prior, validation=(x[40:], y[40:])
    )
    prior.zero_()
    posterior.prior_precision.zero_()
    rows = torch.cat([x[:40], torch.ones(40, 1)], 1).double() / posterior.likelihood.noise
    oracle.assert_exact(posterior.precision(), rows.T @ rows + kept.diag(), 1e-5)
    assert posterior.predict(x).interval(0.9, conformal=True)


@pytest.mark.filterwarnings("ignore:The chains have not mixed")
@pytest.mark.parametrize(
    ("method", "options"),
    [
        (sublace.mcmc, {"sampler": "metropolis", "draws": 300, "warmup": 50, "thinning": 1}),
        (sublace.variational, {"family": "full", "steps": 200}),
        (sublace.smc, {"particles": 200}),
        (sublace.swag, {"epochs": 60, "batch_size": 12, "learning_rate": 0.1}),
    ],
)
def test_other_methods_find_a_linear_models_mean(method, options, tmp_path):
    model, x = nn.Linear(3, 1, bias=False).double(), torch.randn(12, 3, dtype=torch.float64)
    prior, mean = torch.tensor([100.0, 0.5, 20.0]).double(), torch.tensor([-1.0, 0, 2]).double()
    precision, y = x.T @ x + prior.diag(), x.sum(1)
    model.weight.data = torch.ones(1, 3).double()
    options = options | {"prior_precision": prior, "prior_mean": mean}
    method(model, (x, y), sublace.Gaussian(1.0), **options).save(tmp_path / "file")
    posterior = sublace.load(tmp_path / "file", model)
    error = posterior.mean()["weight"][0] - torch.linalg.solve(precision, x.T @ y + prior * mean)
    assert error @ precision @ error < 0.5
    assert posterior.prior_precision.equal(prior)


def test_the_prior_alone(tmp_path):
    model, prior, mean = nn.Linear(2, 2).double(), draw(6), draw(6)
    sublace.prior(model, "gaussian", prior_precision=prior, prior_mean=mean).save(tmp_path / "file")
    posterior = sublace.load(tmp_path / "file", model)
    oracle.assert_exact(posterior.subset.gather(posterior.mean()), mean)
    oracle.assert_exact(posterior.covariance(), (1 / prior).diag())


def test_a_flat_mean_is_projected_onto_directions():
    case = zoo.build("classifier")
    directions = torch.randn(3, case.size, dtype=torch.float64)
    flat = case.fit(subset=directions, prior_mean=torch.full([case.size], 0.5))
    number = case.fit(subset=directions, prior_mean=0.5)
    assert flat.log_evidence() == pytest.approx(number.log_evidence())


def test_auto_falls_back_on_the_diagonal(monkeypatch):
    monkeypatch.setattr("sublace.fitting.full_fits", lambda *_: False)
    case = zoo.build("classifier")
    prior = draw(case.size)
    posterior = case.fit(structure="auto", prior_precision=prior)
    oracle.assert_exact(posterior.precision(), case.precision("diag", prior=prior))


def test_refusals():
    case = zoo.build("classifier")
    prior = draw(case.size)
    assert not Structure.takes_prior_per_weight
    for name, kind in STRUCTURES.items():
        if kind.selectable and not kind.takes_prior_per_weight:
            with pytest.raises(SublaceError, match=f'each weight.*"{name}".*"full"'):
                case.fit(structure=name, prior_precision=prior)
            with pytest.raises(SublaceError, match=f'each weight.*"{name}"'):
                case.fit(structure=name).with_prior(prior)
    with pytest.raises(SublaceError, match='"variance"'):
        sublace.subnetwork(case.model, case.data, "categorical", size=3, prior_precision=prior)
    for options, message in [
        ({"prior_precision": prior, "subset": torch.randn(3, case.size)}, "mix the weights"),
        ({"prior_precision": prior[1:]}, f"{case.size} weights"),
        ({"prior_precision": prior[None]}, "Flatten"),
        ({"prior_precision": prior.index_fill(0, torch.tensor(3), torch.nan)}, "positive"),
        ({"prior_precision": {"*": 1.0, "0.weight": prior}}, "broadcasts"),
        ({"prior_mean": prior[1:]}, f"prior_mean.*{case.size} weights"),
        ({"prior_mean": prior[None]}, "Flatten"),
        ({"prior_mean": prior / 0}, "finite"),
    ]:
        with pytest.raises(SublaceError, match=message):
            case.fit(**options)
