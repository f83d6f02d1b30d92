"""Random effects on a last layer, against dense closed forms and statsmodels."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import sublace
from sublace import SublaceError


class Counts(sublace.Likelihood):
    def distribution(self, output):
        return torch.distributions.Poisson(output.exp())


class HeavyTails(sublace.Likelihood):
    tunable = "noise"

    def distribution(self, output):
        return torch.distributions.StudentT(4.0, output, self.noise_scale)


DISTRIBUTIONS = {
    "gaussian": lambda output, noise=0.5: torch.distributions.Normal(output, noise),
    "bernoulli": lambda output: torch.distributions.Bernoulli(logits=output),
    "categorical": lambda output: torch.distributions.Categorical(logits=output),
    "counts": Counts().distribution,
}


def simulate(kind="gaussian", outputs=1, groups=8, examples=90, slopes=0.0):
    """Return a network, and data from it with effects, in groups of unequal size."""
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, outputs)).double()
    model[2].weight.data *= 4
    x, g = torch.randn(examples, 2).double(), torch.randint(groups, (examples,))
    with torch.no_grad():
        tilt = slopes * torch.randn(groups, outputs, 3).double()[g] @ model[:2](x)[..., None]
        output = model(x) + torch.randn(groups, outputs).double()[g] + tilt[..., 0]
    return model, x, g, DISTRIBUTIONS[kind](output).sample()


def dense_design(model, x, g, groups, slopes):
    """Return the (example, output, coordinate) design: weight, bias, then each group's effects."""
    features, eye = model[:2](x).detach(), torch.eye(model[2].out_features).double()
    weight = torch.einsum("cd,nf->ncdf", eye, features).flatten(2)
    bias = eye.expand(len(x), -1, -1)
    own = torch.cat([bias, weight], 2) if slopes else bias
    spread = torch.einsum("ng,nce->ncge", torch.eye(groups).double()[g], own)
    return torch.cat([weight, bias, spread.flatten(2)], 2)


def dense_laplace(design, y, distribution, outputs, groups, settings):
    """Return the mode, the covariance and the log evidence, by Newton's method on everything."""
    deviations = [settings[1 : 1 + outputs], settings[1 + outputs :].repeat_interleave(3)]
    prior = torch.cat(
        [settings[:1].expand(4 * outputs), torch.cat(deviations).repeat(groups) ** -2]
    )

    def loss(w):
        return (prior * w**2).sum() / 2 - distribution(design @ w).log_prob(y).sum()

    w = torch.zeros_like(prior)
    for _ in range(50):
        hessian = torch.func.jacrev(torch.func.grad(loss))(w)
        step = torch.linalg.solve(hessian, torch.func.grad(loss)(w))
        if step.abs().max() < 1e-11:
            return w, hessian.inverse(), -loss(w) + (prior.log().sum() - hessian.logdet()) / 2
        w = w - step / step.abs().max().clamp(min=1)
    raise AssertionError


@pytest.mark.parametrize(
    ("kind", "outputs", "slopes"),
    [
        ("gaussian", 1, False),
        ("gaussian", 2, True),
        ("bernoulli", 1, False),
        ("categorical", 3, False),
        ("counts", 1, True),
    ],
)
def test_it_is_the_dense_laplace_approximation_at_the_best_evidence(
    kind, outputs, slopes, unchanged
):
    model, x, g, y = simulate(kind, outputs, slopes=0.7 * slopes)
    with unchanged(model):
        likelihood = Counts() if kind == "counts" else kind
        posterior = sublace.mixed_effects(model, ((x, g), y), likelihood, slopes=slopes)
    deviations = [value for key, value in posterior.diagnostics.items() if "_sd" in key]
    noise = posterior.likelihood.noise.tolist() if kind == "gaussian" else []
    found = torch.tensor([posterior.prior_precision, *deviations, *noise], dtype=torch.float64)
    design = dense_design(model, x, g, 10, slopes)  # of which two groups have no data

    def oracle(settings):
        priors, *noise = settings.split(1 + len(deviations))
        return dense_laplace(
            design, y, lambda output: DISTRIBUTIONS[kind](output, *noise), outputs, 10, priors
        )

    mode, covariance, evidence = oracle(found)
    assert posterior.log_evidence() == pytest.approx(float(evidence), abs=1e-7)
    for step in 0.01 * torch.eye(len(found)).double():
        assert max(oracle(found * (sign * step).exp())[2] for sign in (1, -1)) < evidence + 1e-5

    new, labels = torch.randn(6, 2).double(), torch.tensor([0, 0, 3, 8, 8, 9])
    rows = dense_design(model, new, labels, 10, slopes).flatten(0, 1)
    expected = rows @ covariance @ rows.T
    joint = posterior.predict((new, labels), covariance="joint", memory=2e4)
    assert torch.allclose(joint.output_mean.flatten(), rows @ mode, atol=1e-7)
    assert torch.allclose(joint.output_cov, expected, atol=1e-7)
    assert torch.allclose(posterior.predict((new, labels)).output_var.flatten(), expected.diag())
    assert torch.allclose(posterior.mean()["2.weight"].flatten(), mode[: 3 * outputs], atol=1e-7)
    gap = sublace.derive(posterior, (new, labels), lambda f: (f[3] - f[5]).sum())
    difference = (rows.view(6, outputs, -1)[3] - rows.view(6, outputs, -1)[5]).sum(0)
    assert gap.exact and torch.allclose(gap.var, difference @ covariance @ difference)


@pytest.mark.parametrize("slopes", [False, True])
def test_a_linear_model_agrees_with_statsmodels(slopes):
    """Under a flat prior on the shared weights, the evidence is the restricted likelihood."""
    formulas = pytest.importorskip("statsmodels.formula.api")
    x, g = torch.randn(200, 1).double(), torch.randint(20, (200,))
    y = 1 + (2 + 0.7 * slopes * torch.randn(20, 1)[g]) * x + torch.randn(20, 1)[g]
    y = y + 0.5 * torch.randn(200, 1)
    model = nn.Linear(1, 1).double()
    ours = sublace.mixed_effects(
        model, ((x, g), y), "gaussian", slopes=slopes, prior_precision=1e-9
    )
    frame = pd.DataFrame({"x": x[:, 0], "y": y[:, 0], "g": g})
    tilt = {"x": "0 + x"} if slopes else None
    theirs = formulas.mixedlm("y ~ x", frame, groups="g", re_formula="1", vc_formula=tilt)
    theirs = theirs.fit(reml=True, gtol=1e-7)
    found = [ours.likelihood.noise, *(v for k, v in ours.diagnostics.items() if "_sd" in k)]
    expected = [theirs.scale, theirs.cov_re.iloc[0, 0], *theirs.vcomp]
    assert np.allclose([float(each) ** 2 for each in found], expected, rtol=1e-4)
    assert np.allclose([ours.mean()[name].item() for name in ("bias", "weight")], theirs.fe_params)
    assert np.allclose(ours.predict((x, g)).mean[:, 0], theirs.fittedvalues, atol=1e-4)


def test_intervals_cover_seen_and_unseen_groups_among_thousands():
    model, x, g, y = simulate(groups=3000, examples=12000)
    fit = (torch.arange(len(x)) < 9000) & (g < 2000)
    posterior = sublace.mixed_effects(model, ((x[fit], g[fit]), y[fit]), "gaussian")
    assert posterior.diagnostics["intercept_sd"] == pytest.approx(1, abs=0.06)
    widths = []
    for rows in (~fit & torch.isin(g, g[fit]), g >= 2000):
        low, high = posterior.predict((x[rows], g[rows])).interval(0.9)
        assert ((low < y[rows]) & (y[rows] < high)).double().mean() == pytest.approx(0.9, abs=0.025)
        widths.append((high - low).mean())
    assert widths[1] > 1.7 * widths[0]


def test_groups_that_do_not_differ_get_almost_no_variance():
    model, x, g, _ = simulate(examples=400)
    y = model(x).detach() + torch.randn(400, 1)
    posterior = sublace.mixed_effects(model, ((x, g), y), "gaussian", slopes=True)
    assert max(posterior.diagnostics["intercept_sd"], posterior.diagnostics["slope_sd"]) < 0.3


def test_the_units_of_the_targets_do_not_matter():
    model, x, g, y = simulate()
    plain = sublace.mixed_effects(model, ((x, g), y), "gaussian").predict((x, g + 4))
    for parameter in model[2].parameters():
        parameter.data *= 1e6
    large = sublace.mixed_effects(model, ((x, g), 1e6 * y), "gaussian").predict((x, g + 4))
    assert torch.allclose(large.total, 1e12 * plain.total, rtol=1e-3)


def test_a_last_layer_that_starts_far_off_is_fitted():
    model, x, g, y = simulate(examples=300)
    posterior = sublace.mixed_effects(model, ((x, g), y + 3e4), "gaussian", slopes=True)
    assert float(posterior.likelihood.noise) == pytest.approx(0.5, rel=0.1)
    assert posterior.diagnostics["slope_sd"] < 0.25


def test_a_likelihood_that_is_not_log_concave_has_its_noise_learnt():
    model, x, g, _ = simulate(groups=30, examples=600)
    y = model(x).detach() + torch.randn(30, 1)[g]
    y = y + 0.2 * torch.distributions.StudentT(4.0).sample((600, 1))
    posterior = sublace.mixed_effects(model, ((x, g), y), HeavyTails())
    assert posterior.likelihood.noise_scale == pytest.approx(0.2, rel=0.15)


def test_every_form_of_the_groups_gives_one_posterior():
    model, x, g, y = simulate()
    names = [f"site {number}" for number in g.tolist()]
    expected = sublace.mixed_effects(model, ((x, g), y), "gaussian").predict((x, g))
    loader = DataLoader([((x[n], names[n]), y[n]) for n in range(len(x))], batch_size=16)
    forms = [
        (((x, g.tolist()), y), (x.numpy(), g.numpy())),
        (((x, np.array(names)), y), (x, pd.Series(names, dtype="category"))),
        (loader, loader),
        ({"groups": names, "input": x, "labels": y}, {"input": x, "groups": tuple(names)}),
    ]
    for data, inputs in forms:
        posterior = sublace.mixed_effects(model, data, "gaussian", memory=2e5)
        found = posterior.predict(inputs, memory=2e5)
        assert torch.allclose(found.mean, expected.mean, atol=1e-6)
        assert torch.allclose(found.total, expected.total, atol=1e-6)
    assert torch.allclose(posterior.predict(inputs, method="map").mean, model(x))


@pytest.mark.parametrize(
    ("kind", "outputs"), [("gaussian", 1), ("categorical", 3), ("bernoulli", 1), ("counts", 1)]
)
def test_it_is_calibrated_saved_and_loaded(kind, outputs, tmp_path):
    model, x, g, y = simulate(kind, outputs, examples=240)
    model, x, names = model.float(), x.float(), np.array([f"site {n}" for n in g.tolist()])
    data, held = (((x[part], names[part]), y[part]) for part in (slice(120), slice(120, None)))
    likelihood = Counts() if kind == "counts" else kind
    plain = sublace.mixed_effects(model, data, likelihood)
    posterior = sublace.mixed_effects(model, data, likelihood, validation=held)
    posterior.save(tmp_path / "file")
    loaded = sublace.load(tmp_path / "file", model, likelihood=likelihood)
    inputs = x[[0, 0]], ["site 1", "elsewhere"]
    first = posterior.predict(inputs)
    assert first.output_var.dtype == torch.float32
    assert (first.output_var[1] > first.output_var[0]).all()
    assert torch.equal(first.output_var, plain.predict(inputs).output_var)
    for other in (loaded, pickle.loads(pickle.dumps(posterior))):
        assert torch.equal(other.predict(inputs).total, first.total)
        assert torch.equal(other.predict(inputs).familiarity, first.familiarity)
        assert other.summary() == posterior.summary()
    assert sublace.calibrate(plain, held).predict(inputs).familiarity.shape == (2,)
    assert all(map(math.isfinite, sublace.evaluate(loaded, held).values()))


def test_a_forward_gets_the_inputs_without_the_groups(tmp_path):
    model, x, g, y = simulate()

    def forward(model, inputs):
        features, offset = inputs
        return model(features)[:, 0] + offset

    inputs = x, torch.arange(90.0).double(), g
    posterior = sublace.mixed_effects(
        model, (inputs, y[:, 0] + inputs[1]), "gaussian", forward=forward
    )
    expected = sublace.mixed_effects(model, ((x, g), y), "gaussian").predict((x, g)).mean[:, 0]
    posterior.save(tmp_path / "file")
    loaded = sublace.load(tmp_path / "file", model, forward=forward)
    assert torch.allclose(loaded.predict(inputs).mean, expected + inputs[1], atol=1e-6)
    with pytest.raises(SublaceError, match="fitted with forward="):
        sublace.load(tmp_path / "file", model)


def test_mistakes_are_refused():
    model, x, g, y = simulate()
    for inputs, message in [
        (x, "have no groups"),
        ((x, g.double()), "not a flat sequence"),
        ((x, g[:, None]), "not a flat sequence"),
        ((x, ["a"] * 89 + [None]), "none missing"),
        ((x, g[:50]), "50 groups for 90 examples"),
        ((x, 0 * g), "at least two groups"),
        ((x, torch.arange(90)), "more than one example"),
    ]:
        with pytest.raises(SublaceError, match=message):
            sublace.mixed_effects(model, (inputs, y), "gaussian")
    with pytest.raises(SublaceError, match="one row of outputs"):
        sublace.mixed_effects(model, ((x[:, None], g), y[:, None]), "gaussian")
    with pytest.raises(SublaceError, match="prior_precision"):
        sublace.mixed_effects(model, ((x, g), y), "gaussian", prior_precision=0)
    posterior = sublace.mixed_effects(model, ((x, g), y), "gaussian")
    with pytest.raises(SublaceError, match="have no groups"):
        posterior.predict(x)
    with pytest.raises(SublaceError, match="none would be known"):
        posterior.predict((x[:1], ["1"]))
    with pytest.raises(SublaceError, match='no method="mc"'):
        posterior.predict((x, g), method="mc")
    with pytest.raises(SublaceError, match="no gradient in the inputs"):
        sublace.derive(posterior, (x, g), gradient=True)
