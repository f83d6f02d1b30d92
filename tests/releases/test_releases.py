"""What a release saved still opens and predicts as it did, and its calls are still accepted."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from releases import pinning

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))


def saved(pattern):
    paths = [path for folder in RELEASES for path in sorted(folder.glob(pattern))]
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}-{p.stem}")


def assert_as_pinned(path, answers):
    expected = json.loads((path.parent / "predictions.json").read_text())[path.stem]
    for field, values in expected.items():
        assert answers[field] == pytest.approx(values, rel=1e-8, abs=1e-12), field


def test_the_first_release_is_pinned_whole():
    names = {path.stem for path in (Path(__file__).parent / "ef1ec51").iterdir()}
    assert names >= {*pinning.POSTERIORS, *pinning.ESTIMATORS, "table_price", "table_grade"}


@saved("[!t]*.safetensors")
def test_a_posterior_predicts_as_it_did_and_again_once_saved_anew(path, tmp_path):
    posterior = pinning.load(path.parent, path.stem)
    assert_as_pinned(path, pinning.answers(path.stem, posterior))
    posterior.save(tmp_path / path.name)
    assert_as_pinned(path, pinning.answers(path.stem, pinning.load(tmp_path, path.stem)))


@saved("*.pickle")
def test_an_estimator_predicts_as_it_did_and_again_once_pickled_anew(path):
    estimator = pickle.loads(path.read_bytes())
    assert_as_pinned(path, pinning.estimator_answers(estimator))
    assert_as_pinned(path, pinning.estimator_answers(pickle.loads(pickle.dumps(estimator))))


@saved("*.pickle")
def test_the_posterior_of_a_pickled_estimator_is_whole(path, tmp_path):
    estimator = pickle.loads(path.read_bytes())
    posterior, rows = estimator.posterior_, pinning.NEW
    posterior.save(tmp_path / "posterior.safetensors")
    loaded = pinning.sublace.load(tmp_path / "posterior.safetensors", estimator.network_)
    assert loaded.summary() == posterior.summary()
    # The pickle holds a factorisation from another processor, which rounds differently.
    assert loaded.log_evidence() == pytest.approx(posterior.log_evidence(), rel=1e-12)
    assert loaded.predict(rows).total.allclose(posterior.predict(rows).total, rtol=1e-12)
    narrower = posterior.with_prior(1e6).predict(rows).output_var
    assert (narrower < posterior.predict(rows).output_var).all()


@saved("classifier_remainder.pickle")
def test_a_pickle_opens_in_a_process_that_has_not_imported_sublace(path):
    script = "import pickle, sys; print(*pickle.load(open(sys.argv[1], 'rb')).classes_)"
    printed = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert printed.split() == ["high", "low", "middle"]


@saved("table_*.safetensors")
def test_a_table_model_predicts_as_it_did(path, tmp_path):
    pinning.predict_table(path.parent, path.stem.removeprefix("table_"), tmp_path / "out.csv")
    expected = pd.read_csv(path.with_suffix(".csv"))
    found = pd.read_csv(tmp_path / "out.csv")[expected.columns]
    pd.testing.assert_frame_equal(found, expected, rtol=1e-6)


@saved("interface.json")
def test_every_public_name_takes_the_arguments_that_it_did(path):
    """Names, keywords and options may be added, and a default may change but not disappear."""
    now = pinning.interface()
    for name, before in json.loads(path.read_text()).items():
        assert name in now, name
        if before is None:
            assert now[name] is None, name
            continue
        arguments = {argument: (kind, default) for argument, kind, default in now[name]}
        for argument, kind, default in before:
            assert argument in arguments, (name, argument)
            assert arguments[argument][0] == kind, (name, argument)
            assert arguments[argument][1] or not default, (name, argument)
        positional = [argument for argument, kind, _ in before if kind.startswith("POSITIONAL")]
        assert list(arguments)[: len(positional)] == positional, name
        added = arguments.keys() - {argument for argument, *_ in before}
        assert all(arguments[argument][1] for argument in added), name


def test_a_former_module_is_still_an_attribute_of_the_package():
    assert pinning.sublace.errors.SublaceError is pinning.sublace.SublaceError


def test_a_users_likelihood_may_keep_attributes_of_its_own():
    likelihood, data = pinning.Poisson(), (pinning.X, pinning.TARGETS["Poisson"])
    expected = pinning.sublace.laplace(pinning.network(), data, likelihood, validation=data)
    likelihood.tunable, likelihood.conjugate, likelihood.confidence = True, False, 0.9
    found = pinning.sublace.laplace(pinning.network(), data, likelihood, validation=data)
    assert found.predict(pinning.NEW).novelty.equal(expected.predict(pinning.NEW).novelty)
