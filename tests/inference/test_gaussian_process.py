"""Gaussian processes, against a wide network and the exact process.

The format fixture is never rewritten. If it is missing, running this file as a script writes it.
"""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from posteriors.test_formats import answers, network, wave
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sublace
from sublace import SublaceError, gaussian_process
from sublace.inference.gp.kernels import ArcsineKernel

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1-gp.safetensors"
QUICK = {"inducing": 12, "steps": 3}


def curves(count, outputs=1):
    """Far from standardised, and with another noise in each column."""
    generator = torch.Generator().manual_seed(count)
    x = torch.randn(count, 2, generator=generator, dtype=torch.float64)
    y = torch.stack([(2 * x[:, 0]).sin() + x[:, 1] / 2, x[:, 1].tanh()], 1)
    y += torch.tensor([0.1, 0.3]) * torch.randn(count, 2, generator=generator)
    return 100 + x * torch.tensor([30, 0.01]), (50 + 10 * y)[:, :outputs]


def exact(kernel, tensors, column, noise, x, y, new):
    """The mean, covariance and log evidence of one column, at the learnt hyperparameters."""
    points = (torch.cat([x, new]) - x.mean(0)) / x.std(0, correction=0)
    columns = tensors["process/log_columns"][column, 0].exp()
    if kernel == "arcsine":
        points = torch.cat([torch.ones(len(points), 1), points], 1)
        inner = 2 * points * columns @ points.T
        norms = (1 + inner.diag()).sqrt()
        gram = 2 / math.pi * (inner / norms.outer(norms)).asin()
    else:
        distance = ((points[:, None] - points) / columns).norm(dim=-1)
        r = math.sqrt(5) * distance
        gram = (-(distance**2) / 2).exp() if kernel == "rbf" else (1 + r + r**2 / 3) * (-r).exp()
    gram, n = gram * tensors["process/log_scale"][column].exp() * y.var(correction=0), len(x)
    noisy = gram[:n, :n] + noise**2 * torch.eye(n)
    weights = torch.linalg.solve(noisy, gram[:n, n:]).T
    evidence = torch.distributions.MultivariateNormal(y.mean().expand(n), noisy).log_prob(y)
    return y.mean() + weights @ (y - y.mean()), gram[n:, n:] - weights @ gram[:n, n:], evidence


def saved(posterior, folder):
    posterior.save(folder / "gp.safetensors")
    return folder / "gp.safetensors"


def test_the_arcsine_kernel_is_the_covariance_of_a_wide_erf_network():
    x, variances = torch.randn(6, 3).double(), torch.tensor([0.5, 2.0, 0.1, 1.0]).double()
    kernel = ArcsineKernel(3).requires_grad_(False)
    kernel.log_variances.copy_(variances.log())
    weights = torch.randn(4, 200_000).double() * variances.sqrt()[:, None]
    hidden = torch.erf(weights[0] + x @ weights[1:])
    covariance = hidden @ hidden.T / hidden.shape[1]  # under output weights of variance 1 / width
    torch.testing.assert_close(kernel(x).to_dense(), covariance, atol=7e-3, rtol=0)
    torch.testing.assert_close(kernel(x, diag=True), kernel(x).to_dense().diag())


@pytest.mark.parametrize(
    ("kernel", "count", "outputs", "options"),
    [
        ("arcsine", 200, 1, {}),
        ("rbf", 90, 2, {"inducing": 40, "steps": 50, "batch_size": 50}),
        ("matern", 50, 1, {"steps": 30, "likelihood": sublace.Gaussian(1.0)}),
    ],
)
def test_regression_is_nearly_the_exact_process(kernel, count, outputs, options, tmp_path):
    (x, y), new = curves(count, outputs), curves(20)[0]
    posterior = gaussian_process((x, y), kernel=kernel, **options)
    tensors, noise = load_file(saved(posterior, tmp_path)), posterior.likelihood.noise
    assert noise.tolist() == pytest.approx([1, 3][:outputs], rel=0.25)
    prediction = posterior.predict(new, covariance="joint", memory=50_000)
    joint, evidence = torch.zeros(20, outputs, 20, outputs).double(), 0
    for c in range(outputs):
        mean, cov, own = exact(kernel, tensors, c, noise[c], x, y[:, c], new)
        joint[:, c, :, c], evidence = cov, evidence + own
        assert ((prediction.mean[:, c] - mean).abs() < 0.15 * cov.diag().sqrt()).all()
        torch.testing.assert_close(prediction.epistemic[:, c], cov.diag(), rtol=0.1, atol=0)
    joint = joint.view(20 * outputs, -1)
    assert (prediction.output_cov - joint).norm() < 0.05 * joint.norm()
    assert evidence - 1 < posterior.log_evidence() == posterior.diagnostics["elbo"] < evidence
    within = posterior.predict(new, covariance="outputs").output_cov
    torch.testing.assert_close(within, prediction.epistemic.diag_embed())


@pytest.mark.parametrize(("likelihood", "classes"), [("categorical", 3), ("bernoulli", 2)])
def test_classification_is_sure_only_near_the_data(likelihood, classes):
    labels = torch.arange(240) % classes
    x = torch.tensor([[0.0, 0], [5, 0], [0, 5]])[labels] + torch.randn(240, 2)
    options = {"kernel": "rbf", "inducing": 16, "steps": 30, "batch_size": 60}
    posterior = gaussian_process((x[:120], labels[:120]), likelihood=likelihood, **options)
    scores = sublace.evaluate(posterior, (x[120:], labels[120:]))
    assert scores["accuracy"] > 0.95 and scores["log_likelihood"] > -0.15
    near, far = posterior.predict(x), posterior.predict(x + 500)
    assert near.probs.dtype == torch.float32
    torch.testing.assert_close(far.probs, torch.full_like(far.probs, 1 / classes))
    assert far.epistemic.min() > 3 * near.epistemic.mean()


def test_many_classes_are_centred_without_their_covariance():
    x = torch.randn(80, 2)
    posterior = gaussian_process((x, torch.arange(80) % 40), likelihood="categorical", **QUICK)
    plain, whole = (
        posterior.predict(x, link="centred_probit", covariance=kind) for kind in (None, "outputs")
    )
    torch.testing.assert_close(plain.probs, whole.probs)


def test_a_deep_kernel_beats_the_plain_one_on_a_step(unchanged):
    x = torch.rand(600, 1) * 2 - 1
    y = x.sign() + 0.05 * torch.randn(600, 1)
    features = nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 2))
    options = {"kernel": "rbf", "inducing": 24, "steps": 100}
    plain = gaussian_process((x[:150], y[:150]), **options)
    with unchanged(features):
        deep = gaussian_process((x[:150], y[:150]), features=features, **options)
        scores = [sublace.evaluate(each, (x[150:], y[150:])) for each in (plain, deep)]
    assert deep.log_evidence() > plain.log_evidence() + 20
    assert scores[1]["rmse"] < scores[0]["rmse"]


@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize("likelihood", ["gaussian", "categorical"])
def test_a_loaded_file_predicts_bit_for_bit(deep, likelihood, tmp_path):
    x, labels = torch.randn(40, 2), torch.arange(40) % 3
    features = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout()) if deep else None
    data = DataLoader(TensorDataset(x, labels), batch_size=7, shuffle=True)
    posterior = gaussian_process(data, features=features, likelihood=likelihood, **QUICK)
    loaded = sublace.load(path := saved(posterior, tmp_path), features)
    before, after = (each.predict(x, covariance="joint") for each in (posterior, loaded))
    for field in ("output_mean", "output_cov", "epistemic", "total"):
        assert torch.equal(getattr(before, field), getattr(after, field))
    assert loaded.summary() == posterior.summary() and "arcsine" in loaded.summary()
    with pytest.raises(SublaceError, match="features="):
        sublace.load(path, None if deep else nn.Linear(2, 4))


def test_a_file_holds_no_training_row(tmp_path):
    x, y = curves(10)
    tensors = load_file(saved(gaussian_process((x, y), kernel="rbf", steps=40), tmp_path))
    rows = (x - tensors["inputs/centre"]) / tensors["inputs/scale"]
    assert torch.cdist(tensors["process/points"], rows).min() > 1e-3
    stored = torch.cat([tensor.flatten() for tensor in tensors.values()])
    assert not torch.isin(torch.cat([x, y, rows], 1), stored).any()


def test_the_seed_decides_and_the_global_state_is_left_alone():
    (x, y), state = curves(40), torch.get_rng_state()
    with torch.inference_mode():
        means = [gaussian_process((x, y), seed=s, **QUICK).predict(x).mean for s in (1, 1, 2)]
    assert torch.equal(means[0], means[1]) and not torch.equal(means[0], means[2])
    assert torch.equal(state, torch.get_rng_state())


def test_it_is_a_member_of_an_ensemble(tmp_path):
    x, y, model = torch.randn(30, 2), torch.randn(30, 1), nn.Linear(2, 1)
    members = [gaussian_process((x, y), **QUICK), sublace.laplace(model, (x, y), "gaussian")]
    both = sublace.ensemble(members, "gaussian")
    torch.testing.assert_close(both.predict(x).mean, sum(m.predict(x).mean for m in members) / 2)
    loaded = sublace.load(saved(both, tmp_path), [None, model])
    assert sublace.evaluate(loaded, (x, y)) == sublace.evaluate(both, (x, y))


def test_mistakes_are_named():
    x, y = curves(20)
    posterior = gaussian_process((x, y), **QUICK)
    for message, call in {
        "kernel='linear'": lambda: gaussian_process((x, y), kernel="linear"),
        "cannot take": lambda: gaussian_process((x, y), likelihood="heteroscedastic"),
        "targets hold NaN": lambda: gaussian_process((x, y * math.nan)),
        "inputs hold NaN": lambda: gaussian_process((x * math.nan, y)),
        "Flatten": lambda: gaussian_process((x, y[..., None])),
        "not an integer": lambda: gaussian_process((x, y / 50), likelihood="categorical"),
        "is huge": lambda: gaussian_process((x, y.long() ** 6), likelihood="categorical"),
        "diverged": lambda: gaussian_process((x, y), learning_rate=1e4),
        "takes 2 columns": lambda: posterior.predict(x[:, :1]),
        "Leave method= out": lambda: posterior.predict(x, method="glm"),
        "no draws of the weights": lambda: posterior.sample(1),
    }.items():
        with pytest.raises(SublaceError, match=message):
            call()


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gpytorch", None)
    for call in (lambda: gaussian_process(curves(5)), lambda: sublace.load(FIXTURE, network())):
        with pytest.raises(SublaceError, match=r'pip install "\.\[gp\]"'):
            call()


def test_importing_sublace_does_not_load_gpytorch():
    script = "import sys, sublace; assert 'gpytorch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_first_format_predicts_what_it_did():
    expected = json.loads(FIXTURE.with_suffix(".json").read_text())
    assert answers(sublace.load(FIXTURE, network())) == pytest.approx(expected, rel=1e-7)


if __name__ == "__main__" and not FIXTURE.exists():
    fitted = gaussian_process((wave(12, 2), wave(12, 2).cos()), features=network(), inducing=5)
    fitted.save(FIXTURE)
    FIXTURE.with_suffix(".json").write_text(json.dumps(answers(fitted)) + "\n")
