"""Pruning zeroes the weights that a rule leaves out, in a copy, and OBS moves the survivors."""

import oracle
import pytest
import torch
import zoo
from selection.test_rules import kfac_precision, without_room_for_a_full_posterior
from subsets.test_subspaces import choose
from torch import nn

import sublace
from sublace import SublaceError

SIZE = 12
MODELS = ["batch_norm", "frozen_first_layer", "tied_embedding_and_head", "lstm"]


def trainable(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])


def surgeon(case, precision, kept):
    """The nearest weights in that metric of those that are zero outside `kept`, by Lagrange."""
    weights, covariance = case.train.weights, precision.inverse()
    gone = torch.ones(case.size, dtype=torch.bool).index_fill(0, kept, False)
    multipliers = torch.linalg.solve(covariance[gone][:, gone], weights[gone])
    return weights - covariance[:, gone] @ multipliers


@pytest.mark.parametrize("rule", ["obd", "obs", "magnitude"])
@pytest.mark.parametrize("name", MODELS)
def test_only_the_chosen_weights_are_left(name, rule, unchanged):
    case = zoo.build(name)
    with unchanged(case.model):
        pruned, survivors = choose(sublace.prune, case, size=SIZE, rule=rule)
    kept = survivors.indices
    assert torch.equal(kept, choose(sublace.select, case, size=SIZE, rule=rule).indices)
    assert torch.equal(trainable(pruned).nonzero()[:, 0], kept)
    if rule == "obs":
        oracle.assert_exact(trainable(pruned), surgeon(case, case.precision(), kept))
    else:
        assert torch.equal(trainable(pruned)[kept], case.train.weights[kept])

    before, after = case.model.state_dict(keep_vars=True), pruned.state_dict(keep_vars=True)
    assert list(after) == list(before) and pruned.training == case.model.training
    for key, value in before.items():
        assert after[key].data_ptr() != value.data_ptr()
        assert value.requires_grad or torch.equal(after[key], value)


@pytest.mark.parametrize("name", ["classifier", "conv2d"])
def test_obs_falls_back_on_kfac(name, monkeypatch):
    without_room_for_a_full_posterior(monkeypatch)
    case = zoo.build(name)
    pruned, survivors = choose(sublace.prune, case, size=SIZE)
    expected = surgeon(case, kfac_precision(case), survivors.indices)
    oracle.assert_exact(trainable(pruned), expected, 1e-4)


def test_obs_on_ridge_regression_is_fitting_again():
    inputs, targets = torch.randn(20, 6).double(), torch.randn(20, 1).double()

    def ridge(columns):
        return torch.linalg.solve(oracle.precision(columns.T @ columns, 2.0), columns.T @ targets).T

    model = nn.Linear(6, 1, bias=False).double()
    model.weight.data = ridge(inputs).contiguous()
    likelihood = sublace.Gaussian(noise=1.0)
    pruned, kept = sublace.prune(model, (inputs, targets), likelihood, size=3, prior_precision=2.0)
    oracle.assert_exact(pruned.weight.detach()[:, kept.indices], ridge(inputs[:, kept.indices]))


def test_the_survivors_take_a_full_posterior():
    case = zoo.build("classifier")
    with torch.inference_mode():
        pruned, survivors = choose(sublace.prune, case, size=25)
    posterior = sublace.laplace(
        pruned, case.data, case.likelihood, subset=survivors, prior_precision=zoo.PRIOR
    )
    linear = oracle.linearise(pruned, case.inputs).columns(survivors.indices)
    expected = oracle.precision(oracle.ggn(linear, case.targets, case.density), zoo.PRIOR)
    oracle.assert_exact(posterior.precision(), expected)


def test_a_size_above_the_number_of_weights_only_copies():
    case = zoo.build("classifier")
    pruned, survivors = choose(sublace.prune, case, size=1000)
    assert pruned is not case.model and len(survivors) == case.size
    assert torch.equal(trainable(pruned), case.train.weights)


@pytest.mark.parametrize("rule", ["kfe", "eigendamage", "optimal"])
def test_directions_cannot_be_pruned(rule):
    with pytest.raises(SublaceError, match="single weights"):
        choose(sublace.prune, zoo.build("classifier"), size=5, rule=rule)
