"""On a torch that lacks one of autograd's private names, a fit warns and is still right.

The Jacobians are the same. A Kronecker structure has no factors for a parameter on the generic
path, so there it keeps a small parameter's exact block, which is another approximation.
"""

import fnmatch
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import dense
import oracle
import pytest
import torch
import zoo

import sublace
from sublace.base import torch_internals

# For each model, one name that the rule of its characteristic layer reads.
MODELS = {
    "classifier": "_saved_mat1",
    "conv2d": "_saved_stride",
    "batch_norm": "_saved_running_var",
    "layer_norm": "_saved_result1",
    "embedding": "_saved_indices",
}
EVERY_MODEL = pytest.mark.parametrize("name", MODELS)
WHOLLY_MISSING = ["_saved_*", "_input_metadata", "_sequence_nr"]


@contextmanager
def hidden(pattern):
    """Hide the names that match from the one file that reads them, and collect the warnings."""

    def read(owner, name):
        if fnmatch.fnmatchcase(name, pattern):
            raise AttributeError(name)
        return getattr(owner, name)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(torch_internals, "getattr", read, raising=False)
        yield caught


def assert_warned(caught, pattern, consequence="generic path"):
    """There were warnings, and each names what is missing and what follows from that."""
    assert caught
    for warning in caught:
        expected = f"torch * has no *.{pattern}, so *{consequence}*"
        assert fnmatch.fnmatchcase(str(warning.message), expected)


def generic_parameters(posterior):
    rows = posterior.summary().splitlines()
    return {row.split()[0] for row in rows if "generic: this torch lacks" in row}


def fit_subnetwork(case):
    options = {"size": 8, "prior_precision": zoo.PRIOR}
    return sublace.subnetwork(case.model, case.data, case.likelihood, **options)


@pytest.fixture(params=["one saved name", *WHOLLY_MISSING])
def pattern(request, name):
    return MODELS[name] if request.param == "one saved name" else request.param


@EVERY_MODEL
def test_a_full_posterior_is_the_same(name, pattern, unchanged):
    case = zoo.build(name)
    with unchanged(case.model), hidden(pattern) as caught:
        posterior = case.fit()
        zoo.assert_matches(posterior, case)
    assert_warned(caught, pattern)
    assert generic_parameters(posterior)


@EVERY_MODEL
def test_kfac_keeps_the_exact_block_of_each_generic_parameter(name, pattern):
    case = zoo.build(name)
    usual = case.fit(structure="kfac").precision()
    with hidden(pattern) as caught:
        posterior = case.fit(structure="kfac")
        dense.assert_approximates(posterior, case)
    assert_warned(caught, pattern)
    generic = generic_parameters(posterior)
    assert generic
    # A bias that loses its weight's block gets one of its own, and other layers are as they were.
    layers = {parameter.rpartition(".")[0] for parameter in generic}
    expected = usual.clone()
    for parameter in set(case.train.owners):
        if parameter.rpartition(".")[0] in layers:
            own = case.train.indices(parameter)
            expected[own], expected[:, own] = 0, 0
            expected[own[:, None], own] = case.precision(indices=own)
    oracle.assert_exact(posterior.precision(), expected)


@EVERY_MODEL
def test_the_default_subnetwork_has_the_exact_precision_in_its_core(name, pattern):
    case = zoo.build(name)
    with hidden(pattern) as caught:
        posterior = fit_subnetwork(case)
        dense.assert_approximates(posterior, case)
    assert_warned(caught, pattern)
    assert generic_parameters(posterior)
    core = posterior.core
    axes = torch.zeros(8, case.size, dtype=torch.float64)
    axes[:, core.support.indices] = core.lift(torch.eye(8, dtype=torch.float64))
    oracle.assert_exact(axes @ posterior.precision() @ axes.T, axes @ case.precision() @ axes.T)


@pytest.mark.parametrize("method", ["full", "kfac", "subnetwork"])
def test_a_fit_warns_once_and_its_predictions_no_more(method):
    case = zoo.build("conv2d")
    for _ in range(2):  # a second fit warns again
        with hidden("_saved_*") as caught:
            posterior = (
                fit_subnetwork(case) if method == "subnetwork" else case.fit(structure=method)
            )
            posterior.predict(case.test_inputs)
        assert len(caught) == 1


def test_one_missing_name_slows_only_the_layers_that_need_it():
    with hidden("_saved_stride"):
        generic = generic_parameters(zoo.build("conv2d").fit())
    assert {parameter.rpartition(".")[0] for parameter in generic} == {"0", "3"}


def test_a_name_that_is_never_read_costs_nothing():
    with hidden("_saved_stride") as caught:
        assert not generic_parameters(zoo.build("classifier").fit())
    assert not caught


@pytest.mark.parametrize("missing", WHOLLY_MISSING)
@EVERY_MODEL
def test_the_last_layer_is_still_found(name, missing):
    case = zoo.build(name)
    last = len(case.model) - 1
    with hidden(missing) as caught:
        posterior = case.fit(subset="last_layer")
        indices = case.train.indices(f"{last}.weight", f"{last}.bias")
        zoo.assert_matches(posterior, case, indices=indices)
    assert_warned(caught, missing, consequence="")
    guessed = [warning for warning in caught if "nearest the output" in str(warning.message)]
    assert len(guessed) == (missing == "_sequence_nr")


@pytest.mark.parametrize("missing", WHOLLY_MISSING)
@pytest.mark.parametrize("structure", ["full", "kfac"])
@pytest.mark.parametrize("name", ["classifier", "conv2d"])
def test_a_file_from_a_torch_with_every_name_predicts_the_same(name, structure, missing, tmp_path):
    case = zoo.build(name)
    (posterior := case.fit(structure=structure)).save(tmp_path / "file")
    with hidden(missing) as caught:
        loaded = sublace.load(tmp_path / "file", case.model)
        dense.assert_predicts(loaded, case, posterior.precision().inverse())
    assert_warned(caught, missing)


def test_a_name_that_torch_itself_lacks():
    """It is taken out of torch's own class, which cannot be undone, so in a process of its own."""
    script = """
import gc, torch, zoo
node = torch._C._functions.ConvolutionBackward0
del gc.get_referents(vars(node))[0]["_saved_stride"]
assert not hasattr(node, "_saved_stride")
case = zoo.build("conv2d")
zoo.assert_matches(case.fit(), case)
"""
    command = [sys.executable, "-W", "always", "-c", script]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("has no ConvolutionBackward0._saved_stride, so") == 1


@EVERY_MODEL
def test_parameters_are_found_without_the_name_that_leads_to_them(name, unchanged):
    case = zoo.build(name)
    expected = sublace.laplace(case.model, case.data, case.likelihood, prior_precision=1.0)
    with hidden("variable"), unchanged(case.model):
        found = sublace.laplace(case.model, case.data, case.likelihood, prior_precision=1.0)
    assert torch.equal(found.precision(), expected.precision())
