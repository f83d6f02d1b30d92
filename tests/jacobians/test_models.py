"""Every model of the zoo gets the posterior that brute force gives."""

import oracle
import pytest
import torch
import zoo
from torch import nn

import sublace

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("name", zoo.ZOO)
def test_all_weights_are_exact(name, structure, unchanged):
    case = zoo.build(name)
    with unchanged(case.model):
        zoo.assert_matches(case.fit(structure=structure), case, structure)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_scattered_weights_are_exact(name, structure, unchanged):
    case = zoo.build(name)
    indices = zoo.scattered(case.size)
    with unchanged(case.model):
        zoo.assert_matches(case.fit(structure=structure, subset=indices), case, structure, indices)


@pytest.mark.parametrize("name", [name for name, entry in zoo.ZOO.items() if entry.fast])
def test_ordinary_layers_avoid_the_generic_path(name):
    assert "generic" not in zoo.build(name).fit().summary()


def test_summary_names_each_parameter_and_any_fallback():
    case = zoo.build("parametrised")
    lines = case.fit().summary().splitlines()
    by_name = {name: [line for line in lines if name in line] for name in case.train.owners}
    assert all(by_name.values())
    assert any("generic" in line for line in by_name["0.parametrizations.weight.original"])
    assert not any("generic" in line for line in by_name["2.weight"])


@pytest.mark.parametrize(
    "name", ["batch_norm", "transformer_time_major", "tied_embedding_and_head", "lstm"]
)
def test_each_parameter_alone_is_exact(name):
    case = zoo.build(name)
    for parameter in dict.fromkeys(case.train.owners):
        indices = case.train.indices(parameter)
        oracle.assert_exact(
            case.fit(subset=[parameter]).precision(), case.precision(indices=indices)
        )


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("classifier", ["2.weight", "2.bias"]),
        ("regressor", ["2.weight", "2.bias"]),
        ("head_per_token", ["2.weight", "2.bias"]),
        ("head_convolutional", ["2.weight", "2.bias"]),
        ("head_scaled", ["head.weight", "head.bias"]),
        ("head_normalised", ["2.weight", "2.bias"]),
        ("frozen_first_layer", ["4.weight"]),
        ("all_frozen", ["2.weight", "2.bias"]),
        ("sorts_the_batch", ["head.weight", "head.bias"]),
        ("tied_embedding_and_head", ["embed.weight", "head.bias"]),
        ("distilbert", ["classifier.weight", "classifier.bias"]),
    ],
)
def test_last_layer_is_exact(name, parameters, structure):
    case = zoo.build(name)
    posterior = case.fit(structure=structure, subset="last_layer")
    zoo.assert_matches(posterior, case, structure, case.train.indices(*parameters))


@pytest.mark.parametrize(
    "name", ["weight_used_functionally", "weight_used_in_matmul", "module_under_two_names"]
)
def test_the_way_a_function_is_written_does_not_matter(name, structure):
    posterior = zoo.build(name).fit(structure=structure)
    zoo.assert_matches(posterior, zoo.build("module_called_twice"), structure)


def test_a_frozen_layer_does_not_shift_the_named_one(structure):
    case = zoo.build("frozen_first_layer")
    posterior = case.fit(structure=structure, subset=["2.weight"])
    assert list(posterior.subset.names) == ["2.weight"]
    zoo.assert_matches(posterior, case, structure, torch.arange(16))


def test_unused_parameters_keep_their_prior(structure):
    case = zoo.build("unused_parameters")
    posterior = case.fit(structure=structure, subset=["spare", "discarded"])
    oracle.assert_exact(posterior.precision(), zoo.PRIOR * torch.eye(12, dtype=torch.float64))
    assert not posterior.predict(case.test_inputs).output_var.any()


def test_each_module_keeps_its_own_mode(structure, unchanged):
    case = zoo.build("batch_norm")
    case.model.eval()
    case.model[1].train()
    with unchanged(case.model):
        zoo.assert_matches(case.fit(structure=structure), case, structure)


@pytest.mark.parametrize("name", ["conv2d", "head_per_token", "lstm", "mixture_of_experts"])
def test_a_small_memory_budget_changes_nothing(name, structure):
    case = zoo.build(name)
    posterior = case.fit(data=(case.inputs, case.targets), structure=structure, memory=20_000)
    precision = case.precision(structure)
    oracle.assert_exact(posterior.precision(), precision)
    prediction = posterior.predict(case.test_inputs, covariance="joint", memory=20_000)
    oracle.assert_exact(prediction.output_cov, oracle.joint_covariance(case.test, precision))


@pytest.mark.parametrize(
    "name", ["conv2d", "conv_grouped", "batch_norm", "lstm", "transformer_time_major"]
)
def test_float32_is_close_to_exact(name, structure):
    # Torch runs other kernels, with other graphs, in float32.
    case = zoo.build(name)
    case.model.float()
    data = zoo.batches(case.inputs.float(), case.targets, 4)
    posterior = case.fit(data=data, structure=structure)
    precision = case.precision(structure)
    oracle.assert_exact(posterior.precision(), precision, 1e-4)
    variance = posterior.predict(case.test_inputs.float()).output_var
    oracle.assert_exact(variance, oracle.output_variance(case.test, precision), 1e-3)


def test_bfloat16_curvature_survives_thousands_of_batches(structure):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).bfloat16()
    inputs, targets = torch.randn(40, 3).bfloat16(), torch.randn(40, 1).bfloat16()
    data = 100 * zoo.batches(inputs, targets, 2)
    posterior = sublace.laplace(
        model, data, sublace.Gaussian(noise=1.0), structure=structure, prior_precision=1.0
    )
    ggn = 100 * oracle.ggn(oracle.linearise(model, inputs), targets.double(), oracle.gaussian(1.0))
    expected = oracle.precision(ggn, 1.0, structure)
    assert (posterior.precision() - expected).norm() < 0.02 * expected.norm()
    assert (posterior.precision().diagonal() / expected.diagonal() - 1).abs().max() < 0.02
