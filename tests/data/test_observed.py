"""Weights, error bars and exposures reach every method, in any form of the data."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sublace
from sublace import Observed

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(40, 3, generator=GENERATOR).double()
TIMES = torch.randint(4, (40,), generator=GENERATOR)
ROWS = torch.arange(40).repeat_interleave(TIMES)
REAL = X[:, :2].sin() + 0.3 * torch.randn(40, 2, generator=GENERATOR)
TARGETS = {
    "gaussian": REAL,
    "student_t": REAL,
    "heteroscedastic": REAL[:, :1],
    "categorical": REAL.argmax(1),
    "bernoulli": (REAL > 0).double(),
    "poisson": (2 * REAL).exp().round(),
    "negative_binomial": (2 * REAL).exp().round(),
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()


def both_ways(call, likelihood="gaussian", **options):
    """The results with weights, and with each row repeated that many times."""
    y = TARGETS[likelihood]
    forms = (X, Observed(y, weight=TIMES)), (X[ROWS], y[ROWS])
    return [call(network(), data, likelihood, **options) for data in forms]


def assert_same(weighted, repeated, tolerance=1e-6):
    first, second = (each.predict(X) for each in (weighted, repeated))
    for name in ("output_mean", "output_var", "total"):
        torch.testing.assert_close(
            getattr(first, name), getattr(second, name), rtol=tolerance, atol=1e-9
        )


@pytest.mark.parametrize("likelihood", TARGETS)
def test_a_weight_is_a_repeated_row_under_every_likelihood(likelihood):
    weighted, repeated = both_ways(sublace.laplace, likelihood, prior_precision="evidence")
    assert_same(weighted, repeated, 1e-4)
    assert weighted.log_evidence() == pytest.approx(repeated.log_evidence())


@pytest.mark.parametrize(
    "options",
    [{"structure": each} for each in ("diag", "kfac", "ekfac", "low_rank", "inf", "kernel")]
    + [{"curvature": each} for each in ("hessian", "empirical_fisher")],
    ids=str,
)
def test_a_weight_is_a_repeated_row_in_every_structure(options):
    assert_same(*both_ways(sublace.laplace, prior_precision=2.0, **options))


@pytest.mark.parametrize("structure", ["kfac", "kfac_reduce"])
def test_a_weight_is_a_repeated_row_in_the_factors_of_sequences(structure):
    layers = nn.Embedding(5, 4), nn.Conv1d(4, 6, 2, groups=2), nn.LayerNorm(3), nn.Flatten()
    model, y = nn.Sequential(*layers, nn.Linear(18, 2)).double(), TARGETS["categorical"]
    tokens = torch.randint(5, (40, 4), generator=GENERATOR)
    weighted, repeated = (
        sublace.laplace(model, data, "categorical", structure=structure, prior_precision=1.0)
        for data in ((tokens, Observed(y, weight=TIMES)), (tokens[ROWS], y[ROWS]))
    )
    torch.testing.assert_close(weighted.precision(), repeated.precision())


@pytest.mark.parametrize("likelihood", ["gaussian", "categorical"])
def test_a_weight_is_a_repeated_row_in_the_default_call(likelihood):
    assert_same(*both_ways(sublace.subnetwork, likelihood), 1e-3)


@pytest.mark.parametrize("likelihood", ["gaussian", "student_t", "negative_binomial"])
def test_a_weight_is_a_repeated_row_in_a_mixed_model(likelihood):
    y, groups = TARGETS[likelihood], torch.arange(40) % 4
    forms = ((X, groups), Observed(y, weight=TIMES)), ((X[ROWS], groups[ROWS]), y[ROWS])
    weighted, repeated = (sublace.mixed_effects(network(), data, likelihood) for data in forms)
    assert weighted.log_evidence() == pytest.approx(repeated.log_evidence(), abs=1e-2)
    totals = (each.predict((X, groups)).total for each in (weighted, repeated))
    torch.testing.assert_close(*totals, rtol=1e-2, atol=0)


def test_a_weight_is_a_repeated_row_in_training():
    weighted, repeated = both_ways(sublace.train, epochs=10, weight_decay=0.1, learning_rate=0.05)
    torch.testing.assert_close(weighted(X), repeated(X), atol=1e-5, rtol=0)


def test_a_sampler_weighs_its_particles_by_the_weights_and_bars():
    model, y = nn.Linear(3, 2).double(), Observed(REAL, TIMES, noise=0.5 + TIMES)
    exact = sublace.laplace(model, (X, y), "gaussian", prior_precision=1.0).precision()
    design, weights = torch.cat([X, torch.ones(40, 1)], 1), TIMES / (0.5 + TIMES).square()
    covariance = (design.T @ (design * weights[:, None]) + torch.eye(4)).inverse()
    assert torch.allclose(exact.inverse()[:3, :3], covariance[:3, :3])
    found = sublace.smc(model, (X, y), "gaussian", subset="all", prior_precision=1.0).predict(X)
    mean = design @ covariance @ design.T @ (REAL * weights[:, None])
    variance = (design @ covariance * design).sum(1, keepdim=True)
    assert ((found.mean - mean).square() / variance).mean() < 0.05
    assert float((found.epistemic / variance).mean()) == pytest.approx(1, abs=0.2)


def test_a_weight_is_a_repeated_row_to_a_gaussian_process():
    x, y = X[:, :1], TARGETS["gaussian"][:, :1]
    fits = [
        sublace.gaussian_process(data, likelihood=sublace.Gaussian(0.3), inducing=12, steps=40)
        for data in ((x, Observed(y, weight=TIMES)), (x[ROWS], y[ROWS]), (x, y))
    ]
    weighted, repeated, plain = (each.predict(x).mean for each in fits)
    assert (weighted - repeated).abs().mean() < (weighted - plain).abs().mean() / 4


@pytest.mark.parametrize("likelihood", ["gaussian", "categorical", "bernoulli", "poisson"])
def test_a_weight_is_a_repeated_row_in_the_scores(likelihood):
    y = TARGETS[likelihood]
    posterior = sublace.calibrate(network(), (X, y), likelihood)
    weighted = sublace.evaluate(posterior, (X, Observed(y, weight=TIMES)), level=0.8)
    repeated = sublace.evaluate(posterior, (X[ROWS], y[ROWS]), level=0.8)
    exact = [name for name in repeated if "risk" not in name and name != "aurc"]
    assert [weighted[name] for name in exact] == pytest.approx([repeated[name] for name in exact])


BARS = 0.5 + TIMES.double()
OBSERVED = Observed(REAL, TIMES, BARS)


class Items(torch.utils.data.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row], Observed(REAL[row].numpy(), weight=int(TIMES[row]), noise=float(BARS[row]))


@pytest.mark.parametrize(
    "data",
    [
        Items(),
        DataLoader(Items(), batch_size=7, shuffle=True, num_workers=1),
        TensorDataset(X, OBSERVED),
        DataLoader(TensorDataset(X, OBSERVED), batch_size=7),
        DataLoader(list(zip(X, OBSERVED, strict=True)), batch_size=1),
        {"input": X, "labels": OBSERVED},
    ],
    ids=["dataset", "worker", "tensors", "loader", "zipped", "mapping"],
)
def test_it_passes_through_any_form_of_data(data):
    found, expected = (
        sublace.laplace(network(), each, "gaussian", prior_precision=1.0, memory=2**16)
        for each in (data, (X, OBSERVED))
    )
    assert_same(found, expected)


@pytest.mark.parametrize(
    ("likelihood", "field", "members"),
    [("gaussian", "noise", 2), ("student_t", "noise", 1), ("negative_binomial", "exposure", 1)],
)
def test_calibrated_intervals_cover_small_and_large_examples(likelihood, field, members, tmp_path):
    torch.manual_seed(0)
    model, x = nn.Linear(3, 1).double().requires_grad_(False), torch.randn(2400, 3).double()
    size = torch.tensor([1.0, 30.0]).repeat(1200)[:, None].double()
    y = model(x) + size * torch.randn(2400, 1)
    if field == "exposure":
        y = torch.poisson(5 * size * (model(x) + 0.2 * torch.randn(2400, 1)).exp())
        size = 5 * size
    observed = Observed(y, **{field: size})
    train, held_out = (x[:200], observed[:200]), (x[200:900], observed[200:900])
    posterior = sublace.laplace(model, train, likelihood, validation=held_out)
    if members > 1:
        posterior = sublace.calibrate(sublace.ensemble([posterior] * 2, likelihood), held_out)
    posterior.save(tmp_path / "file")
    prediction = (
        sublace.load(tmp_path / "file", model).predict(x[900:]).given(**{field: size[900:]})
    )
    for conformal in (False, True):
        lower, upper = prediction.interval(0.9, conformal=conformal)
        covered = ((lower <= y[900:]) & (y[900:] <= upper)).double().view(-1, 2).mean(0)
        assert covered.min() > 0.83 and covered.max() < 0.99
    scores = sublace.evaluate(posterior, (x[900:], observed[900:]))
    assert scores["conformal_coverage"] == pytest.approx(float(covered.mean()))
    assert scores["log_likelihood"] == pytest.approx(float(prediction.log_prob(y[900:]).mean()))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Observed(REAL, -TIMES)), "weight must be finite and not negative"),
        ((X, Observed(REAL, TIMES / 0)), "weight must be finite"),
        ((X, Observed(REAL, TIMES[1:])), r"40 examples, but weight has shape \(39,\)"),
        ((X, Observed(REAL, REAL.abs())), "one for each example"),
        ((X, Observed(REAL, 0)), "Every weight in the data is zero"),
        ((X, Observed(REAL, noise=TIMES)), "noise must be finite and positive"),
        ([(X, REAL), (X, OBSERVED)], "batch 1 .* the fields of Observed change"),
    ],
)
def test_bad_fields_are_refused(data, message):
    with pytest.raises(sublace.SublaceError, match=message):
        sublace.laplace(network(), data, "gaussian")


def test_a_weight_is_a_repeated_row_to_sgd():
    options = {"cycles": 2, "epochs": 3, "batch_size": 200}
    assert_same(*both_ways(sublace.snapshots, **options))


def test_a_gaussian_process_ignores_rows_of_weight_zero():
    wild = REAL.where(TIMES[:, None] > 0, 1e6)
    fits = (
        sublace.gaussian_process((X, Observed(y, TIMES)), inducing=4, steps=3) for y in (REAL, wild)
    )
    assert_same(*fits)


def test_a_gaussian_process_finds_a_rate_far_below_the_counts():
    counts = Observed(torch.poisson(20 * X[:, :1].sin().exp()), exposure=1e6)
    fit = sublace.gaussian_process((X[:, :1], counts), likelihood="poisson", inducing=8, steps=20)
    far = float(fit.predict(X[:1, :1] + 50).output_mean)
    assert far == pytest.approx(torch.tensor(20e-6).log().item(), abs=2)
    ratios = fit.predict(X[:, :1]).mean / (20e-6 * X[:, :1].sin().exp())
    assert ratios.log().abs().mean() < 0.2
