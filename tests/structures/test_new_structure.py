"""A structure written as one class is fitted, used, updated, saved and loaded under its name."""

from dataclasses import dataclass, replace

import dense
import oracle
import pytest
import torch
import zoo

import sublace
from sublace.curvature.sums import DiagonalSum
from sublace.structures import STRUCTURES, Structure


@pytest.fixture(autouse=True)
def _registered():
    @dataclass(frozen=True, eq=False)
    class Isotropic(Structure):
        """The curvature is its mean eigenvalue times the identity."""

        name = "isotropic"
        reads_dense_rows = True

        level: torch.Tensor

        @classmethod
        def fit(cls, passes, prior):
            passes.run(diagonal := DiagonalSum(passes))
            return cls(passes.subset, prior, diagonal.values.mean())

        def update(self, passes):
            return replace(self, level=self.level + self.fit(passes, self.prior).level)

        def with_prior(self, prior, scale=1.0):
            return replace(self, prior=prior, level=scale * self.level)

        def variances(self):
            return 1 / (self.level + self.prior.diagonal(self.level))

        def apply_covariance_root(self, noise):
            return noise * self.variances().sqrt()

        def whiten_jacobian(self, jacobian, entries):
            for span, slab in jacobian.slabs(entries):
                yield slab * self.variances()[span].sqrt()

        def precision_matvec(self, vectors):
            return vectors / self.variances()

        def log_det(self):
            return -float(self.variances().log().sum())

    yield
    del STRUCTURES["isotropic"]


def exact_precision(case, prior=zoo.PRIOR, scale=1):
    identity = torch.eye(case.size, dtype=torch.float64)
    return (scale * case.ggn.trace() / case.size + prior) * identity


def exact_evidence(case, prior):
    fit = oracle.log_likelihood(case.train, case.targets, case.density)
    return float(oracle.log_evidence(fit, case.train.weights, exact_precision(case, prior), prior))


@pytest.mark.parametrize("name", ["classifier", "regressor", "conv2d"])
def test_it_predicts_and_draws_as_its_dense_form_says(name):
    case = zoo.build(name)
    posterior, precision = case.fit(structure="isotropic"), exact_precision(case)
    oracle.assert_exact(posterior.precision(), precision)
    dense.assert_predicts(posterior, case, precision.inverse())
    dense.assert_drawn_from(dense.changes(posterior, case.model, dense.DRAWS), precision)
    assert posterior.log_evidence() == pytest.approx(exact_evidence(case, zoo.PRIOR))
    assert "isotropic" in repr(posterior) and "isotropic" in posterior.summary()


def test_the_evidence_tunes_its_prior():
    case = zoo.build("classifier")
    prior = case.fit(structure="isotropic", prior_precision="evidence").prior_precision
    beside = max(exact_evidence(case, prior * factor) for factor in (0.99, 1.01))
    assert exact_evidence(case, prior) > beside


def test_an_estimated_noise_scales_its_curvature():
    case = zoo.build("scalar_regressor")
    posterior = case.fit(likelihood="gaussian", structure="isotropic")
    variance = (case.targets - case.train.outputs).square().mean()
    oracle.assert_exact(posterior.precision(), exact_precision(case, scale=zoo.NOISE**2 / variance))


def test_an_update_equals_a_fit_to_all_the_data():
    case = zoo.build("classifier")
    posterior = case.fit(case.data[:1], structure="isotropic").update(case.data[1:])
    dense.assert_predicts(posterior, case, exact_precision(case).inverse())


def test_it_is_saved_and_loaded(tmp_path):
    case = zoo.build("classifier")
    case.fit(structure="isotropic").save(tmp_path / "file")
    loaded = sublace.load(tmp_path / "file", case.model)
    dense.assert_predicts(loaded, case, exact_precision(case).inverse())
    oracle.assert_exact(loaded.with_prior(3.0).precision(), exact_precision(case, prior=3.0))


def test_a_file_of_an_unknown_structure_is_a_clear_error(tmp_path, monkeypatch):
    case = zoo.build("classifier")
    case.fit(structure="isotropic").save(tmp_path / "file")
    with monkeypatch.context() as patch:
        patch.delitem(STRUCTURES, "isotropic")
        with pytest.raises(sublace.SublaceError, match="isotropic"):
            sublace.load(tmp_path / "file", case.model)


def test_refusals_follow_what_it_declares():
    case = zoo.build("classifier")
    with pytest.raises(sublace.SublaceError, match='"isotropic" has no rank'):
        case.fit(structure="isotropic", rank=3)
    with pytest.raises(sublace.SublaceError, match='does not go with structure="isotropic"'):
        case.fit(structure="isotropic", curvature="hessian")
    with pytest.raises(sublace.SublaceError, match="isotropic"):
        case.fit(structure="no such")
