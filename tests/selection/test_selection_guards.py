"""Selection with arguments and models at the edge of what it takes."""

import oracle
import pytest
import zoo
from subsets.test_subspaces import choose, kinds, some

import sublace
from sublace import SublaceError, diagnostics


def test_what_a_rule_is_given_holds_no_graph():
    def rule(request):
        for name in ("weights", "precisions", "kfac_variances", "squared_gradients"):
            assert not getattr(request, name).requires_grad
        return request.weights

    choose(sublace.select, zoo.build("classifier"), size=3, rule=rule)


@pytest.mark.parametrize("function", [sublace.select, sublace.subnetwork, sublace.prune])
def test_a_misspelt_prior_is_refused(function):
    with pytest.raises(SublaceError, match="evidenc'"):
        choose(function, zoo.build("classifier"), size=3, prior_precision="evidenc")


@pytest.mark.parametrize(
    "name", ["closure_over_submodules", "closure_over_a_parameter", "weight_norm"]
)
def test_a_copy_that_would_not_work_is_refused(name):
    case = zoo.build(name)
    with pytest.raises(SublaceError):
        choose(sublace.prune, case, size=case.size // 2, rule="magnitude")


@kinds
def test_a_subset_serves_the_model_in_another_dtype(kind):
    case = zoo.build("classifier")
    exact = case.fit(subset=some(kind, case))
    precision = exact.precision()
    case.model.float()
    oracle.assert_exact(case.fit(subset=exact.subset).precision(), precision, 1e-5)


@pytest.mark.parametrize("size", [0.0, False])
def test_a_zero_that_is_no_integer_is_refused(size):
    with pytest.raises(SublaceError, match="size"):
        choose(sublace.subnetwork, zoo.build("classifier"), size=size)


def test_an_empty_core_loses_everything():
    case = zoo.build("classifier")
    empty, posterior = choose(sublace.subnetwork, case, size=0, rule="obd").core, case.fit()
    assert empty.indices.tolist() == []
    distance = diagnostics.wasserstein_distance(empty, posterior)
    oracle.assert_exact(distance**2, case.precision().inverse().trace())
    assert diagnostics.kept_variance(empty, posterior, case.inputs) == 0


def test_labelled_data_are_refused_as_a_reference():
    case = zoo.build("classifier")
    with pytest.raises(SublaceError, match="Leave the targets out"):
        sublace.select(case.model, case.data, "categorical", size=3, reference=case.data[0])
