"""On a GPU, every model and method gives what it gives on a CPU. Without one, these are skipped."""

import copy
from dataclasses import replace
from functools import partial

import oracle
import pytest
import torch
import zoo
from methods import test_methods
from torch import nn

import sublace
from sublace import diagnostics, plot
from sublace.selection import RULES

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:The chains have not mixed"),
]
STRUCTURES = "full", "diag", "kfac", "ekfac", "inf", "low_rank", "implicit"
CPU_ONLY = "custom_function_in_numpy", "packed_sequences"
LIKELIHOODS = "gaussian", "categorical", "bernoulli", "heteroscedastic"


def on_gpu(name, dtype=torch.float64):
    """The data stay on the CPU. The zoo's functions make tensors without naming a device."""
    case = zoo.build(name)

    def forward(model, inputs):
        with torch.device("cuda"):
            return (case.forward or oracle.call)(model, inputs)

    return replace(case, model=case.model.to("cuda", dtype), forward=forward)


def small(likelihood):
    """A float64 network on the CPU, its copy on the GPU, and data."""
    layers = nn.Conv2d(1, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 5), nn.Tanh()
    model = nn.Sequential(*layers, nn.Linear(5, 2)).double()
    x = torch.randn(40, 1, 3, 3, dtype=torch.float64)
    values = x[:, 0, 0, :2]
    targets = values, values.argmax(1), (values > 0).double(), values[:, :1]
    return model, copy.deepcopy(model).cuda(), x, targets[LIKELIHOODS.index(likelihood)]


def convolutional():
    """Wide enough for the GPU to take its fast, rough and unrepeatable kernels."""
    block = nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.Tanh()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 8)
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.Tanh(), *block, *head)
    return model, torch.randn(64, 3, 16, 16), torch.randint(8, (64,))


def assert_alike(found, expected, tolerance=1e-6):
    assert found.is_cuda
    oracle.assert_exact(found.cpu(), expected, tolerance)


@pytest.mark.parametrize("name", [name for name in zoo.ZOO if name not in CPU_ONLY])
def test_every_model_is_exact(name):
    case = on_gpu(name)
    posterior, precision = case.fit(), case.precision()
    assert_alike(posterior.precision(), precision)
    variance = posterior.predict(case.test_inputs).output_var
    assert_alike(variance, oracle.output_variance(case.test, precision))

    indices = zoo.scattered(case.size)
    assert_alike(case.fit(subset=indices).precision(), case.precision(indices=indices))
    here, there = (each.fit(structure="ekfac") for each in (case, zoo.build(name)))
    for method in ("glm", "mc_glm"):
        assert here.predict(case.test_inputs, method=method, samples=4).output_var.isfinite().all()
    oracle.assert_exact(here.precision().trace().cpu(), there.precision().trace(), 1e-6)


@pytest.mark.parametrize("name", [name for name, entry in zoo.ZOO.items() if entry.fast])
def test_ordinary_layers_avoid_the_generic_path_in_float32(name):
    case = on_gpu(name, torch.float32)
    posterior = case.fit()
    assert "generic" not in posterior.summary()
    assert_alike(posterior.precision(), case.precision(), 1e-3)


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_saved_posterior_predicts_alike_on_the_other_device(structure, likelihood, tmp_path):
    on_cpu, model, x, y = small(likelihood)
    fit = partial(sublace.laplace, data=(x, y), likelihood=likelihood, structure=structure)
    posterior = fit(model, validation=(2 * x, y))
    posterior = posterior if structure == "implicit" else posterior.update((x / 2, y))
    posterior.save(tmp_path / "file")
    loaded = sublace.load(tmp_path / "file", on_cpu)
    found, expected = (each.predict(x, covariance="outputs") for each in (posterior, loaded))
    for field in ("output_cov", "epistemic", "total", "novelty"):
        assert_alike(getattr(found, field), getattr(expected, field))
    assert_alike(found.log_prob(y), expected.log_prob(y))
    assert sublace.evaluate(posterior, (x, y)) == pytest.approx(sublace.evaluate(loaded, (x, y)))
    loaded.save(tmp_path / "file")
    assert torch.equal(
        sublace.load(tmp_path / "file", model).predict(x).total, posterior.predict(x).total
    )
    for method in ("mc_glm", "lr_glm", "mc", "map"):
        prediction = posterior.predict(x, method=method, samples=5)
        assert prediction.sample(2).is_cuda and prediction.novelty.isfinite().all()


@pytest.mark.parametrize("curvature", ["mc_fisher", "empirical_fisher", "hessian"])
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_other_curvatures(likelihood, curvature):
    *models, x, y = small(likelihood)
    options = {"curvature": curvature, "prior_precision": "evidence_per_layer"}
    options |= {"fisher_samples": 200} if curvature == "mc_fisher" else {}
    expected, found = (sublace.laplace(m, (x, y), likelihood, **options) for m in models)
    tolerance = 0.3 if curvature == "mc_fisher" else 1e-4
    assert found.log_evidence() == pytest.approx(expected.log_evidence(), rel=tolerance)


@pytest.mark.parametrize("link", ["shared_probit", "centred_probit", "probit", "bridge", "mc"])
def test_links_and_input_gradients(link):
    *models, x, y = small("categorical")

    def gradient(model):
        inputs = x.clone().requires_grad_()
        prediction = sublace.laplace(model, (x, y), "categorical").predict(inputs, link=link)
        return torch.autograd.grad(prediction.total.sum(), inputs)[0]

    oracle.assert_exact(*map(gradient, models), 1e-4)


@pytest.mark.parametrize("remainder", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_every_rule(rule, remainder, tmp_path):
    on_cpu, model, x, y = small("gaussian")
    options = {"size": 12, "rule": rule, "remainder": remainder, "validation": (2 * x, y)}
    posterior = sublace.subnetwork(model, (x, y), "gaussian", **options)
    posterior.save(tmp_path / "file")
    expected = sublace.load(tmp_path / "file", on_cpu).predict(x)
    assert_alike(posterior.predict(x).total, expected.total)
    assert next(posterior.sample(1)).popitem()[1].is_cuda
    assert posterior.penalty(model).item() == 0

    core, full = posterior.core, sublace.laplace(model, (x, y), "gaussian")
    assert 0 < diagnostics.kept_variance(core, full, x) < 1
    assert diagnostics.wasserstein_distance(core, full) > 0
    assert diagnostics.overlap(core, core) == pytest.approx(1)
    assert sum(diagnostics.layer_spread(core).values()) == pytest.approx(12)


@pytest.mark.parametrize("memory", [None, 1e6])
def test_pruning(memory):
    model, x, y = convolutional()
    options = {"size": 3000, "prior_precision": 1.0, "memory": memory or 2**30}
    expected, found = (
        sublace.prune(each, (x[:8], y[:8]), "categorical", **options)[0]
        for each in (model.double(), copy.deepcopy(model).cuda())
    )
    assert_alike(found[-1].weight.detach(), expected[-1].weight.detach(), 1e-3)


@pytest.mark.parametrize("likelihood", ["gaussian", "categorical"])
@pytest.mark.parametrize("method", test_methods.EVERY)
def test_every_method(method, likelihood, tmp_path, unchanged):
    model, x, y = test_methods.problem(likelihood)
    model, random = model.cuda(), torch.cuda.get_rng_state()
    with unchanged(model):
        posterior = test_methods.EVERY[method](model, (x, y), likelihood)
        found = test_methods.answers(posterior, x, y)
        posterior.save(tmp_path / "file")
        assert torch.equal(
            test_methods.answers(sublace.load(tmp_path / "file", model), x, y), found
        )
    assert found.is_cuda and found.isfinite().all()
    assert torch.equal(torch.cuda.get_rng_state(), random)
    axes = plot.reliability(posterior.predict(x, samples=8), y)
    points = axes.collections[0].get_offsets()  # the diagonal is drawn whatever the data
    assert len(points) and ((points >= 0) & (points <= 1 + 1e-6)).all()


def test_training_subspaces_and_a_deep_kernel():
    _, model, x, y = small("gaussian")
    problem = (x, y), "gaussian"
    first, second = (sublace.train(model, *problem, epochs=n, validation=(x, y)) for n in (3, 30))
    assert (second(x.cuda()).cpu() - y).norm() < (model(x.cuda()).cpu() - y).norm()
    for posterior in (
        sublace.laplace(first, *problem, subset=sublace.curve_subspace(first, second, *problem)),
        sublace.laplace(
            first, *problem, subset=sublace.trajectory_subspace(first, *problem, size=2)
        ),
        sublace.gaussian_process((x, y), features=first),
    ):
        assert posterior.predict(x).log_prob(y).isfinite().all()
    rows = x.flatten(1).cuda()
    assert sublace.gaussian_process((rows, y)).predict(rows).log_prob(y).isfinite().all()


@pytest.mark.parametrize("matmul", ["highest", "high"])
def test_float32_is_not_rounded_to_tf32_and_repeats_bit_for_bit(matmul, request):
    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    torch.set_float32_matmul_precision(matmul)
    model, x, y = convolutional()
    options = {"subset": torch.arange(0, 10_000, 20), "prior_precision": 0.01}

    def variance(model):
        return sublace.laplace(model, (x, y), "categorical", **options).predict(x).output_var

    expected, found = variance(copy.deepcopy(model).double()), variance(model.cuda())
    assert_alike(found, expected, 1e-5)
    assert torch.equal(variance(model), found)
    assert torch.get_float32_matmul_precision() == matmul and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_default_call_in_each_precision(dtype):
    model, x, y = convolutional()
    options = {"size": 100, "prior_precision": 1.0}
    expected = sublace.subnetwork(model, (x, y), "categorical", **options).predict(x)
    posterior = sublace.subnetwork(model.to("cuda", dtype), (x, y), "categorical", **options)
    assert "generic" not in posterior.summary()
    assert_alike(posterior.predict(x).output_var, expected.output_var, 0.1)
    calibrated = sublace.subnetwork(model, (x, y), "categorical", size=100).predict(x)
    assert calibrated.novelty.isfinite().all()
