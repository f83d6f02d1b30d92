"""The automatic core, its size, and the exact posterior that few data get in its place."""

import dense
import numpy as np
import oracle
import pytest
import torch
import zoo
from selection.test_rules import Counted, kfac_precision, largest, projector
from structures.test_remainder import assert_is, precision_by_hand
from structures.test_structures import uneven_prior
from subsets.test_subspaces import choose, directions
from torch import nn

import sublace
from sublace.selection.sketch import SketchedGgn

SIZE = 6


def automatic(case, data=None, **options):
    return choose(sublace.subnetwork, case, data, reference=None, **options)


def regression(rows, inputs=2, dtype=torch.float64):
    """A network of over 1,000 weights, with targets of its own making."""
    model = nn.Sequential(nn.Linear(inputs, 36), nn.Tanh(), nn.Linear(36, 30), nn.Tanh())
    model, x = model.append(nn.Linear(30, 1)).to(dtype), torch.randn(rows, inputs, dtype=dtype)
    return model, (x, model(x).detach()), sublace.Gaussian(0.05)


def errors(posterior, exact, inputs):
    return (posterior.predict(inputs).output_var / exact.predict(inputs).output_var - 1).abs()


def test_the_core_is_what_kfac_determines_most():
    case = zoo.build("multilabel")  # whose eigenvalues are distinct, so the vectors are unique
    values, vectors = torch.linalg.eigh(kfac_precision(case))
    best = vectors[:, largest(values, SIZE)]
    oracle.assert_exact(projector(automatic(case, size=SIZE).core, case), best @ best.T)


@pytest.mark.parametrize("options", [{"remainder": False, "reference": None}, {}])
def test_a_reference_or_no_remainder_means_the_predictive_rule(options):
    posterior = choose(sublace.subnetwork, zoo.build("classifier"), size=SIZE, **options)
    assert 'chosen by "predictive"' in posterior.summary()


def test_a_size_that_is_other_text_is_refused():
    with pytest.raises(sublace.SublaceError, match="size"):
        automatic(zoo.build("classifier"), size="large")


def test_a_spared_core_is_nearly_exact_and_grows_for_more_data(tmp_path):
    model, (x, y), likelihood = regression(1200)
    near = x[:, 0].abs() < 0.5
    data, more = (x[near], y[near]), (x[~near], y[~near])
    sublace.subnetwork(model, data, likelihood, prior_precision=1.0).save(tmp_path / "file")
    posterior = sublace.load(tmp_path / "file", model)
    exact = sublace.laplace(model, data, likelihood, prior_precision=1.0)
    assert len(posterior.core) < 300
    assert errors(posterior, exact, x).median() < 0.01

    updated = posterior.update(more)
    assert len(updated.core) == 1000
    assert errors(updated, exact.update(more), 2 * x).median() < 0.01
    assert torch.isfinite(torch.tensor(updated.with_prior(1e-8).log_evidence()))


def test_a_size_that_is_given_is_kept():
    posterior = sublace.subnetwork(*regression(20), size=300, prior_precision=1.0)
    assert len(posterior.core) == 300 and "remainder" in posterior.summary()


def test_data_that_determine_nothing_leave_the_prior():
    model, x = nn.Linear(1001, 1, bias=False), torch.zeros(5, 1001)
    posterior = sublace.subnetwork(model, (x, x[:, :1]), sublace.Gaussian(1.0), prior_precision=2.0)
    assert posterior.predict(x + 1).output_var == pytest.approx(1001 / 2)
    assert len(posterior.update((x + 1, x[:, :1])).core) == 1000


@pytest.mark.parametrize(("weight", "coupled"), [(0.0, True), (1.0, False)])
def test_a_classifier_is_coupled_only_if_that_leaves_little_out(weight, coupled, monkeypatch):
    monkeypatch.setattr("sublace.methods.subnetwork._USUAL_SIZE", 4)
    monkeypatch.setattr("sublace.selection.leading.COUPLED", 20)
    monkeypatch.setattr("sublace.selection.core._FITTING_WORK", 0)
    x = torch.randn(100, 30)
    x[:, 5:] *= weight
    data = x, torch.randint(3, (100,))
    posterior = sublace.subnetwork(nn.Linear(30, 3), data, "categorical", prior_precision=1.0)
    assert ("of which 0 are coupled" not in posterior.summary()) == coupled


@pytest.fixture
def few_data(monkeypatch):
    """Makes a model of the zoo large enough to choose from, and its exact curvature cheaper."""
    monkeypatch.setattr("sublace.methods.subnetwork._USUAL_SIZE", SIZE)
    monkeypatch.setattr("sublace.selection.request.Request.training_rows", 0.1)


@pytest.mark.parametrize("name", ["regressor", "conv_grouped", "layer_norm"])
def test_few_data_get_the_exact_posterior_under_any_prior(name, few_data):
    case = zoo.build(name)
    by_name, prior = uneven_prior(case)
    posterior = automatic(case, prior_precision=by_name)
    assert "the exact curvature" in posterior.summary()
    assert_is(posterior, case, case.precision(prior=prior), prior)
    assert_is(posterior.with_prior(0.01), case, case.precision(prior=0.01), 0.01)
    dense.assert_drawn_from(dense.changes(posterior, case.model, 1000), case.precision(prior=prior))


def test_the_exact_posterior_is_updated_as_a_remainder_around_its_core(few_data):
    case = zoo.build("classifier")
    first = automatic(case, case.data[:1])
    updated = first.update(case.data[1:])
    assert torch.equal(directions(updated.core, case), directions(first.core, case))
    assert_is(updated, case, precision_by_hand(updated, case))


def test_the_exact_posterior_has_the_novelty_of_a_remainder(few_data):
    case = zoo.build("classifier")
    options = {"prior_precision": zoo.PRIOR, "calibration": "scale"}
    fits = automatic(case, **options), automatic(case, size=SIZE, **options)
    oracle.assert_exact(*(each.predict(case.test_inputs).novelty for each in fits))


def test_few_data_in_float32_are_exact_and_can_be_saved(tmp_path):
    model, data, likelihood = regression(20, inputs=8, dtype=torch.float32)
    posterior = sublace.subnetwork(model, data, likelihood, calibration="scale")
    exact = sublace.laplace(model, data, likelihood)
    assert "the exact curvature" in posterior.summary()
    assert errors(posterior, exact, torch.cat([data[0], 2 * data[0]])).max() < 1e-3
    posterior.save(tmp_path / "file")
    loaded = sublace.load(tmp_path / "file", model)

    def answers(each):
        found = [each.predict(data[0], method=m, samples=2) for m in ("glm", "mc_glm", "lr_glm")]
        found.append(each.update(data).predict(data[0]))
        return [each.penalty(model), found[0].novelty, *(p.output_var for p in found)]

    torch.testing.assert_close(answers(loaded), answers(posterior), rtol=0, atol=0)


@pytest.mark.parametrize("size", [40, 96])
def test_a_large_core_keeps_its_heavy_coordinates_in_float64(size, monkeypatch):
    dtypes, add = set(), sublace.structures.core_rows.add_lower_gram

    def noting(total, rows):
        dtypes.add(rows.dtype)
        add(total, rows)

    # Two inputs far larger than the rest give a few coordinates nearly all of the curvature.
    model = nn.Sequential(nn.Linear(30, 3), nn.Softplus(), nn.Linear(3, 1))
    x = torch.randn(1100, 30) * 0.01
    x[:, :2] = torch.randn(1100, 2) * 3
    problem = model, (x, torch.randn(1100, 1)), sublace.Gaussian(0.01)
    precise = sublace.subnetwork(*problem, size=size, prior_precision=1.0)
    monkeypatch.setattr("sublace.structures.core_rows._MANY_ENTRIES", 0)
    monkeypatch.setattr("sublace.structures.core_rows.add_lower_gram", noting)
    posterior = sublace.subnetwork(*problem, size=size, prior_precision=1.0)
    assert torch.float32 in dtypes
    assert errors(posterior, precise, x).max() < 1e-3


@pytest.mark.parametrize("passes", [1, 16])
def test_a_sketch_of_the_ggn_is_unbiased(passes):
    output, target = torch.randn(1, 4).double().expand(20_000, 4), torch.zeros(20_000).long()
    likelihood, probs = sublace.Categorical(dim=1), output[0].softmax(0)
    random = np.random.default_rng(0)
    blocks = SketchedGgn("ggn", 2).cotangents(likelihood, output, target, passes, random)
    rows = torch.cat(list(blocks)).flatten(0, 1)
    assert (rows.T @ rows / 20_000 - probs.diag() + probs.outer(probs)).abs().max() < 0.005


def test_a_sketched_basis_holds_the_exact_curvature_after_two_passes(monkeypatch):
    monkeypatch.setattr("sublace.selection.leading._BASIS_ROWS", 1)
    monkeypatch.setattr("sublace.selection.leading._ROWS_PER_UNIT", 0)
    monkeypatch.setattr(Counted, "__len__", lambda self: len(self.batches), raising=False)
    case = zoo.build("classifier")
    posterior = automatic(case, data := Counted(case.data), size=SIZE)
    assert data.passes == 2
    exact = choose(sublace.subnetwork, case, size=SIZE)
    assert not torch.allclose(directions(posterior.subset, case), directions(exact.subset, case))
    assert_is(posterior, case, precision_by_hand(posterior, case))
