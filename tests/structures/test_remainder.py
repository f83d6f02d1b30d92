"""A core and its remainder, against the dense Gaussian that they stand for."""

from dataclasses import replace

import dense
import oracle
import pytest
import torch
import zoo
from structures.test_structures import uneven_prior
from subsets.test_subspaces import choose, directions
from torch import nn

import sublace
from sublace import SublaceError

SIZE, COUPLED = 6, 12


def subnetwork(case, data=None, **options):
    return choose(sublace.subnetwork, case, data, **{"size": SIZE} | options)


@pytest.fixture(params=["predictive", "obd", "eigendamage"])
def rule(request):
    return request.param


@pytest.fixture(params=[None, COUPLED], ids=["all coupled", "some coupled"])
def coupled(request, monkeypatch):
    if request.param:
        monkeypatch.setattr("sublace.selection.core.COUPLED", COUPLED)
        monkeypatch.setattr("sublace.selection.core._FITTING_WORK", 0)
        monkeypatch.setattr("sublace.selection.predictive.COUPLED", SIZE + COUPLED)
        monkeypatch.setattr("sublace.selection.predictive._CONTENDERS", 1)
    return request.param


def precision_by_hand(posterior, case, prior=zoo.PRIOR, coupled=None):
    """Among the weights. Only the frame, the core and which are `coupled` are the posterior's."""
    frame = directions(posterior.subset, case)
    oracle.assert_exact(frame @ frame.T, torch.eye(case.size))
    exact = frame.T @ case.precision(prior=prior) @ frame
    core = (frame.T @ directions(posterior.core, case)).abs().amax(1) > 0.5
    cross = exact[core][:, ~core]
    if coupled:
        linked = (frame.T @ posterior.precision() @ frame)[core][:, ~core].abs().amax(0) > 1e-9
        assert 0 < linked.sum() <= coupled
        cross = cross * linked
    factor = torch.linalg.cholesky(exact[core][:, core])
    coupling = torch.linalg.solve(factor, cross)
    schur = exact.diagonal()[~core] - coupling.square().sum(0)
    root = factor.T @ frame[:, core].T + coupling @ frame[:, ~core].T
    return root.T @ root + frame[:, ~core] * schur @ frame[:, ~core].T


def assert_is(posterior, case, precision, prior=zoo.PRIOR):
    oracle.assert_exact(posterior.precision(), precision)
    dense.assert_predicts(posterior, case, precision.inverse())
    fitted = oracle.log_likelihood(case.train, case.targets, case.density)
    evidence = oracle.log_evidence(fitted, case.train.weights, precision, prior)
    oracle.assert_exact(posterior.log_evidence(), evidence)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", zoo.ZOO)
def test_every_model(name, unchanged):
    case = zoo.build(name)
    with unchanged(case.model):
        posterior = subnetwork(case, reference=None)
        assert_is(posterior, case, precision_by_hand(posterior, case))


@pytest.mark.parametrize("name", ["conv_grouped", "tied_embedding_and_head"])
def test_it_is_its_dense_form_under_any_prior(name, rule, coupled):
    case, other = zoo.build(name), zoo.randomise(zoo.build(name).model)
    by_name, prior = uneven_prior(case)
    posterior = subnetwork(case, rule=rule, prior_precision=by_name)
    precision = precision_by_hand(posterior, case, prior, coupled)
    assert len(posterior.core) == SIZE
    assert_is(posterior, case, precision, prior)
    between = posterior.predict(case.test_inputs, covariance="outputs").output_cov
    oracle.assert_exact(between, oracle.output_covariance(case.test, precision))

    change = nn.utils.parameters_to_vector(other.parameters()).detach() - case.train.weights
    penalty = posterior.penalty(other)
    gradients = torch.autograd.grad(penalty, list(other.parameters()))
    oracle.assert_exact(penalty.detach(), change @ precision @ change / 2)
    oracle.assert_exact(torch.cat([each.flatten() for each in gradients]), precision @ change)

    weak = posterior.with_prior(0.01)
    assert_is(weak, case, precision_by_hand(posterior, case, 0.01, coupled), 0.01)


@pytest.mark.parametrize("rule", ["predictive", "obd"])
def test_draws_and_the_predictives_that_use_them(rule, coupled):
    case = zoo.build("regressor")
    posterior = subnetwork(case, rule=rule)
    precision = precision_by_hand(posterior, case, coupled=coupled)
    dense.assert_drawn_from(dense.changes(posterior, case.model, 1000), precision)
    exact = oracle.output_variance(case.test, precision)
    sampled = posterior.predict(case.test_inputs, method="mc_glm", samples=400).output_var
    assert (sampled / exact - 1).abs().max() < 6 / 200**0.5
    dense.assert_predicts(posterior, case, precision.inverse(), method="lr_glm", rank=exact.numel())
    bound = posterior.predict(case.test_inputs, method="lr_glm", rank=2).output_var
    assert (bound < exact).all()


def test_an_update_adds_the_new_curvature_around_the_same_core(rule, coupled):
    case = zoo.build("classifier")
    first = subnetwork(case, case.data[:1], rule=rule)
    before = first.precision()
    updated = first.update(case.data[1:])
    assert torch.equal(directions(updated.core, case), directions(first.core, case))
    assert_is(updated, case, precision_by_hand(updated, case, coupled=coupled))
    assert torch.equal(first.precision(), before)


@pytest.mark.parametrize("name", ["scalar_regressor", "regressor"])
def test_an_estimated_noise_scales_all_of_it(name, rule):
    case = zoo.build(name)
    options = {"size": SIZE, "rule": rule, "prior_precision": zoo.PRIOR, "reference": case.inputs}
    posterior = sublace.subnetwork(case.model, case.data, "gaussian", **options)
    density = oracle.gaussian(posterior.likelihood.noise)
    ggn = oracle.ggn(case.train, case.targets, density)
    case = replace(case, density=density, ggn=ggn)
    assert_is(posterior, case, precision_by_hand(posterior, case))


@pytest.mark.parametrize("size", [0, SIZE])
@pytest.mark.parametrize("name", ["classifier", "scalar_regressor"])
def test_the_tuned_prior_maximises_its_evidence(name, size, rule, coupled):
    case = zoo.build(name)
    if name == "scalar_regressor":  # whose estimated noise scales the curvature
        case = replace(case, likelihood="gaussian")
    posterior = subnetwork(case, size=size, rule=rule, prior_precision="evidence")
    best = posterior.prior_precision
    below, above = (posterior.with_prior(best * f).log_evidence() for f in (1 / 1.001, 1.001))
    assert max(below, above) < posterior.log_evidence()


@pytest.mark.parametrize(("rule", "dtype"), [("predictive", torch.float32), ("obd", torch.float64)])
def test_a_loaded_posterior_is_the_saved_one(rule, dtype, coupled, tmp_path):
    case = zoo.build("conv2d")
    case.model.to(dtype)
    saved = subnetwork(case, rule=rule)
    saved.save(tmp_path / "file")
    loaded = sublace.load(tmp_path / "file", zoo.build("conv2d").model.to(dtype))

    def answers(posterior):
        found = [posterior.log_evidence(), posterior.update(case.data[0]).precision()]
        for method in ("glm", "mc_glm", "lr_glm"):
            found.append(posterior.predict(case.test_inputs, method=method, samples=2).output_var)
        return [*found, *posterior.sample(2), directions(posterior.core, case)]

    torch.testing.assert_close(answers(loaded), answers(saved), rtol=0, atol=0)
    assert loaded.summary() == saved.summary()


def test_little_memory_couples_fewer(rule):
    case = zoo.build("conv2d")
    posterior = subnetwork(case, rule=rule, memory=8000)
    assert_is(posterior, case, precision_by_hand(posterior, case, coupled=case.size // 2))


@pytest.mark.parametrize("name", ["conv_grouped", "layer_norm"])
def test_an_empty_core_leaves_the_diagonal_of_the_frame(name):
    case = zoo.build(name)
    for rule, structure in [("predictive", "ekfac"), ("eigendamage", "ekfac"), ("obd", "diag")]:
        empty = subnetwork(case, size=0, rule=rule)
        assert_is(empty, case, case.fit(structure=structure).precision())


@pytest.mark.parametrize("left_out", [1, 0])
def test_a_core_of_all_or_all_but_one_is_the_full_posterior(left_out, rule):
    case = zoo.build("classifier")
    assert_is(subnetwork(case, size=case.size - left_out, rule=rule), case, case.precision())


@pytest.mark.parametrize("rule", ["predictive", "obd"])
@pytest.mark.parametrize("noise", [0.1, 1e-3])
def test_float32_survives_a_tiny_noise(noise, rule):
    case = zoo.build("regressor")
    ggn = oracle.ggn(case.train, case.targets, oracle.gaussian(noise))
    case = replace(case, likelihood=sublace.Gaussian(noise=noise), ggn=ggn)
    case.model.float()
    # The data pin down 18 directions, so nearly all of the remainder's curvature cancels.
    posterior = subnetwork(case, size=case.size - 1, rule=rule)
    for inputs, linear in [(case.test_inputs, case.test), (case.inputs, case.train)]:
        exact = oracle.output_variance(linear, case.precision())
        assert (posterior.predict(inputs).output_var / exact - 1).abs().max() < 1e-3


def test_a_long_shortlist_keeps_its_heavy_coordinates_in_float64(monkeypatch):
    monkeypatch.setattr("sublace.selection.predictive._MUCH_WORK", 0)
    dtypes, add = set(), sublace.curvature.dense.add_lower_gram

    def noting(total, rows):
        dtypes.add(rows.dtype)
        add(total, rows)

    monkeypatch.setattr("sublace.curvature.dense.add_lower_gram", noting)
    # Two inputs far larger than the rest give a few coordinates nearly all of the curvature.
    model = nn.Sequential(nn.Linear(30, 3), nn.Softplus(), nn.Linear(3, 1))
    inputs = torch.randn(1100, 30) * 0.01
    inputs[:, :2] = torch.randn(1100, 2) * 3
    data, noise = (inputs, torch.randn(1100, 1)), 0.01
    posterior = sublace.subnetwork(
        model, data, sublace.Gaussian(noise), size=96, rule="predictive", prior_precision=1.0
    )

    linear = oracle.linearise(model, inputs)
    precision = oracle.precision(oracle.ggn(linear, data[1], oracle.gaussian(noise)), 1.0)
    exact = oracle.output_variance(linear, precision)
    assert torch.float32 in dtypes
    assert (posterior.predict(inputs).output_var / exact - 1).abs().max() < 1e-3


def test_what_has_no_remainder_is_a_clear_error():
    case = zoo.build("classifier")
    with pytest.raises(SublaceError, match="remainder=False"):
        subnetwork(case, curvature="hessian")
    for options in ({"size": 0, "remainder": False}, {"size": -1}, {"size": 2.5}):
        with pytest.raises(SublaceError, match="size"):
            subnetwork(case, **options)
