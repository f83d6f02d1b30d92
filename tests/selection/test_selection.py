"""Which weights a name, an index or a rule chooses."""

import oracle
import pytest
import torch
import zoo

import sublace


def select(case, **options):
    options = {"prior_precision": zoo.PRIOR} | options
    return sublace.select(case.model, case.data, case.likelihood, **options)


def largest(scores, size):
    return scores.topk(size).indices.sort().values.tolist()


@pytest.mark.parametrize(
    ("name", "globs", "parameters"),
    [
        ("classifier", ["*.bias"], ["0.bias", "2.bias"]),
        ("classifier", ["2"], ["2.weight", "2.bias"]),
        ("classifier", ["2.bias", "0.weight"], ["0.weight", "2.bias"]),
        ("classifier", ["0.*", "*.weight"], ["0.weight", "0.bias", "2.weight"]),
        ("tied_linear_layers", ["twin.weight"], ["layer.weight"]),
        ("tied_linear_layers", ["twin", "layer.weight"], ["layer.weight", "twin.bias"]),
        ("module_under_two_names", ["alias"], ["layer.weight", "layer.bias"]),
        ("frozen_first_layer", ["*.weight"], ["2.weight", "4.weight"]),
        ("mixture_of_experts", ["experts.1"], ["experts.1.weight", "experts.1.bias"]),
    ],
)
def test_globs_choose_whole_parameters_once_each(name, globs, parameters):
    case = zoo.build(name)
    posterior, indices = case.fit(subset=globs), case.train.indices(*parameters)
    assert list(posterior.subset.names) == parameters
    assert len(posterior.subset) == len(indices)
    zoo.assert_matches(posterior, case, indices=indices)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_indices_may_come_in_any_order(dtype):
    case = zoo.build("classifier")
    posterior = case.fit(subset=torch.tensor([42, 0, 19, 7], dtype=dtype))
    assert list(posterior.subset.names) == ["0.weight", "2.bias"]
    zoo.assert_matches(posterior, case, indices=torch.tensor([0, 7, 19, 42]))


@pytest.mark.parametrize("name", ["classifier", "regressor", "conv1d", "tied_linear_layers"])
def test_variance_takes_the_largest_marginal_variances(name):
    case = zoo.build(name)
    variances = 1 / case.precision("diag").diagonal()
    assert select(case, size=10, rule="variance").indices.tolist() == largest(variances, 10)


def test_variance_heeds_a_prior_for_each_layer():
    case = zoo.build("classifier")
    by_name = {"0.weight": 30.0, "0.bias": 30.0, "2.weight": 0.1, "2.bias": 0.1}
    variances = 1 / case.precision("diag", prior=case.train.per_weight(by_name)).diagonal()
    subset = select(case, size=20, rule="variance", prior_precision=by_name)
    assert subset.indices.tolist() == largest(variances, 20)


@pytest.mark.parametrize("name", ["classifier", "frozen_first_layer", "tied_linear_layers"])
def test_magnitude_takes_the_largest_weights(name):
    case = zoo.build(name)
    subset = select(case, size=10, rule="magnitude")
    assert subset.indices.tolist() == largest(case.train.weights.abs(), 10)


def test_random_is_seeded_and_uniform_over_weights():
    case = zoo.build("classifier")
    draws = [select(case, size=20, rule="random", seed=seed).indices for seed in range(100)]
    assert torch.equal(select(case, size=20, rule="random", seed=7).indices, draws[7])
    assert all(len(draw) == 20 and (draw.diff() > 0).all() for draw in draws)
    frequencies = torch.cat(draws).bincount(minlength=case.size) / 100
    assert (frequencies - 20 / case.size).abs().max() < 4 * 0.05


@pytest.mark.parametrize("rule", ["variance", "magnitude", "random"])
def test_a_size_above_the_number_of_weights_takes_them_all(rule):
    case = zoo.build("classifier")
    assert select(case, size=10**6, rule=rule).indices.tolist() == list(range(case.size))


def test_ties_do_not_change_the_size():
    case = zoo.build("unused_parameters")
    subset = select(case, size=5, rule="variance")
    assert len(subset) == 5
    assert not case.ggn.diagonal()[subset.indices].any()


@pytest.mark.parametrize("rule", ["variance", "magnitude", "random"])
def test_a_subnetwork_is_a_full_laplace_posterior_on_the_selection(rule):
    case = zoo.build("conv2d")
    subset = select(case, size=25, rule=rule, seed=3)
    zoo.assert_matches(case.fit(subset=subset), case, indices=subset.indices)
    posterior = sublace.subnetwork(
        case.model,
        case.data,
        "categorical",
        size=25,
        rule=rule,
        remainder=False,
        prior_precision=zoo.PRIOR,
        seed=3,
    )
    zoo.assert_matches(posterior, case, indices=subset.indices)


def test_a_subnetwork_needs_no_options():
    case = zoo.build("regressor")
    posterior = sublace.subnetwork(case.model, case.data, "gaussian")
    prediction = posterior.predict(case.test_inputs)
    assert len(posterior.subset) == case.size
    oracle.assert_exact(prediction.mean, case.test.outputs)
    assert (prediction.epistemic > 0).all()
