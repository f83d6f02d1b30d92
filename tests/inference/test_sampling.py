"""The density that the samplers follow, and what they say of their chains."""

import copy
import sys
import warnings
from contextlib import contextmanager

import oracle
import pytest
import torch
import zoo
from oracle import assert_exact
from torch import nn

import sublace
from sublace.inference.log_posterior import open_log_posterior
from sublace.inference.whitening import Whitened
from sublace.problem import open_problem

MODELS = """scalar_regressor multilabel heteroscedastic dropout batch_norm embedding_max_norm
embedding_sparse transformer_with_padding lstm bare_parameters inplace_residual head_convolutional
module_called_twice module_under_two_names tied_embedding_and_head siamese frozen_first_layer
unused_parameters mixture_of_experts packed_sequences weight_norm_by_hook spectral_norm
masks_its_own_weight hook_changes_the_output custom_function_in_numpy graph_convolution checkpointed
overwrites_its_input picked_by_forward"""
BRIEF = {"sampler": "metropolis", "chains": 2, "draws": 10, "warmup": 5, "thinning": 1}


@contextmanager
def target_of(case, subset="all", batch_size=None, structure="diag"):
    with (
        open_problem(
            case.model, case.data, case.likelihood, case.forward, None, 0, False
        ) as problem,
        open_log_posterior(
            problem, problem.subset(subset), zoo.PRIOR, None, batch_size, structure
        ) as target,
    ):
        yield target


def exact(name, indices, change):
    """The log density and its gradient, from a model of its own with the change written in."""
    case = zoo.build(name)
    model, weights = case.model.eval(), case.train.weights.clone()
    if not any(p.requires_grad for p in model.parameters()):
        model.requires_grad_()
    parameters = [p for p in model.parameters() if p.requires_grad]
    weights[indices] += change
    nn.utils.vector_to_parameters(weights.clone(), parameters)
    outputs = (case.forward or oracle.call)(model, case.inputs)
    fit = sum(map(case.density.log_prob, outputs, case.targets))
    slopes = torch.autograd.grad(fit, parameters, materialize_grads=True)
    slope = torch.cat([each.to_dense().flatten() for each in slopes]) - zoo.PRIOR * weights
    return fit.detach() - zoo.PRIOR * weights[indices].square().sum() / 2, slope[indices]


def assert_density(target, name):
    changes = 0.1 * torch.randn(3, len(target.subset), dtype=torch.float64)
    with torch.enable_grad():
        expected = [exact(name, target.subset.indices, change) for change in changes]
    values, gradients = map(torch.stack, zip(*expected, strict=True))
    for points in (1, 3):
        value, gradient = target(changes[:points])
        assert_exact(value, values[:points])
        assert_exact(gradient, gradients[:points])
    assert_exact(target.density(changes), values)


@pytest.mark.parametrize("name", MODELS.split())
def test_the_density_is_the_oracles(name, unchanged):
    case = zoo.build(name)
    later = zoo.scattered(case.size // 2) + case.size // 2
    for subset in ("all", later):
        with unchanged(case.model), target_of(case, subset, batch_size=4) as target:
            assert_density(target, name)


@pytest.mark.parametrize("name", ["classifier", "batch_norm", "squeezed_scalar"])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_data_that_are_not_held_count_each_example_once(name, batch_size, monkeypatch):
    monkeypatch.setattr("sublace.training.minibatches.Minibatches._all_at_once", lambda _: None)
    monkeypatch.setattr("sublace.inference.log_posterior.LogPosterior._hold", lambda *_: None)
    with target_of(zoo.build(name), batch_size=batch_size) as target:
        assert target.examples == 9
        assert_density(target, name)


def test_minibatches_of_unequal_sizes_average_to_all_the_data(monkeypatch):
    monkeypatch.setattr("sublace.training.minibatches.Minibatches._all_at_once", lambda _: None)
    with target_of(zoo.build("classifier"), batch_size=7) as target:
        point, minibatches = target.prior_mean[None] / 2, target.minibatches()
        both = [target(point, next(minibatches))[1] for _ in range(2)]
        assert_exact(sum(both) / 2, target(point)[1])


class Opaque(torch.autograd.Function):
    """Like a compiled extension, it uses its weight in no torch operation."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return torch.from_numpy(x.numpy() * weight.numpy())

    @staticmethod
    def backward(context, slope):
        x, weight = context.saved_tensors
        return slope * weight, (slope * x).sum(0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize(
    "layer",
    [
        lambda: zoo.Net(lambda m, x: Opaque.apply(x, m.weight), weight=zoo.table.parameter(3)),
        lambda: torch.jit.script(nn.Linear(3, 3)),
    ],
    ids=["extension", "script"],
)
def test_a_layer_that_hides_its_use_of_a_weight_is_still_run(layer):
    model = nn.Sequential(layer(), nn.Tanh(), nn.Linear(3, 1)).double()
    x, y = torch.randn(9, 3).double(), torch.randn(9, 1).double()
    with (
        open_problem(model, (x, y), sublace.Gaussian(1), None, None, 0, False) as problem,
        open_log_posterior(problem, problem.subset("0.weight"), 1.0, None, None) as target,
    ):
        found = target.outputs(target.prior_mean[None], target.held[0], {})
        assert_exact(found[0], model[1:](0 * x + getattr(model[0], "bias", 0)))


@pytest.mark.parametrize("structure", ["full", "diag", "kfac"])
def test_a_factor_that_is_not_written_out_whitens_and_has_its_transpose(structure, monkeypatch):
    monkeypatch.setattr("sublace.inference.whitening._DENSE_UP_TO", 0)
    with target_of(zoo.build("conv2d"), structure=structure) as target:
        shape = Whitened.of(target, target.laplace.structure)
        identity = torch.eye(len(target.subset), dtype=torch.float64)
        root = shape.apply_root(identity)
        assert_exact(root @ target.laplace.structure.dense() @ root.T, identity)
        assert_exact(shape.apply_root_transpose(identity), root.T)


def regression():
    x = torch.randn(20, 2)
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)), (x, x[:, :1].sin())


def sampled(model, data, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The chains have not mixed")
        return sublace.mcmc(model, data, "gaussian", **BRIEF | options)


def test_layers_before_the_first_random_weight_are_not_run_for_each_draw(monkeypatch):
    model, data = regression()
    calls, tanh = [], torch.tanh
    monkeypatch.setattr(torch, "tanh", lambda x: calls.append(1) or tanh(x))

    def count(subset, draws):
        calls.clear()
        sampled(model, data, subset=subset, draws=draws)
        return len(calls)

    assert count("2", 10) == count("2", 40)
    assert count("0", 10) + 30 <= count("0", 40)


def test_chains_that_have_not_mixed_say_so():
    with pytest.warns(UserWarning, match="have not mixed") as caught:
        posterior = sublace.mcmc(*regression(), "gaussian", **BRIEF, step_size=1e-3)
    assert caught.pop(UserWarning).filename == __file__
    assert posterior.diagnostics["r_hat"] > 1.05 and "have not mixed" in posterior.summary()


def test_arviz_gets_each_chains_weights_and_their_outputs():
    model, (x, y) = regression()
    found = sampled(model, (x, y), subset="2", step_size=1e-3).to_arviz(x[:4]).posterior
    weights, outputs = (torch.tensor(found[name].values) for name in ("weights", "outputs"))
    assert weights.shape == (2, 10, 4) and outputs.shape == (2, 10, 4, 1)
    assert weights.std(1).max() < weights.std(0).max() / 10  # each chain hardly moved
    assert_exact(outputs[..., 0], weights[..., :3] @ model[:2](x[:4]).T + weights[..., 3:], 1e-5)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    for module in ("pyro", "arviz"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(sublace.SublaceError, match=r'pyro.*pip install ".\[mcmc\]"'):
        sampled(*regression(), sampler="nuts")
    with pytest.raises(sublace.SublaceError, match=r'arviz.*pip install ".\[mcmc\]"'):
        sampled(*regression(), sampler="sgld").to_arviz()


@pytest.mark.parametrize("name", ["closure_over_submodules", "closure_over_a_parameter"])
def test_a_model_that_cannot_be_copied_is_refused(name, unchanged):
    case = zoo.build(name)
    with unchanged(case.model), pytest.raises(sublace.SublaceError, match="needs a copy"):
        sublace.mcmc(case.model, case.data, case.likelihood)


@pytest.mark.parametrize("subset", ["2", torch.arange(0, 13, 2)], ids=["whole", "scattered"])
def test_the_weights_that_smc_learns_are_those_it_predicts_with(subset, tmp_path, unchanged):
    model, (x, y) = regression()
    options = {"particles": 20, "moves": 1, "epochs": 2, "learning_rate": 0.1}
    with unchanged(model):
        posterior = sublace.smc(
            model, (x, y), "gaussian", subset=subset, learn_others=True, **options
        )
    posterior.save(tmp_path / "file")
    spare = copy.deepcopy(model)
    spare.load_state_dict(posterior.mean())
    prediction = sublace.load(tmp_path / "file", model).predict(x, method="mean")
    assert torch.equal(prediction.mean, spare(x))
    assert not torch.equal(spare[0].weight, model[0].weight)
