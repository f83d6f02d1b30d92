"""From the Gaussian over outputs to probabilities, intervals and samples."""

import math

import oracle
import pytest
import torch
import zoo
from numpy.polynomial.hermite_e import hermegauss
from torch import distributions, nn
from torch.utils.data import DataLoader, TensorDataset
from zoo.table import features

import sublace

CLASSIFIERS = [("classifier", -1), ("head_per_token", -1), ("head_convolutional", 1)]
DRAWS = 10_000
# Five standard errors of a mean of DRAWS numbers between 0 and 1.
MONTE_CARLO = 5 * 0.5 / math.sqrt(DRAWS)


def probit(mean, variance):
    return mean / (1 + math.pi / 8 * variance).sqrt()


def entropy(probs, dim=-1):
    return -torch.special.xlogy(probs, probs).sum(dim)


def binary_entropy(probs):
    return entropy(torch.stack([probs, 1 - probs], dim=-1))


def draw_outputs(case, precision):
    """(draw, example, ...) outputs of the linearised network."""
    values, vectors = torch.linalg.eigh(precision)
    changes = (torch.randn(10 * DRAWS, case.size, dtype=torch.float64) / values.sqrt()) @ vectors.T
    shifts = torch.einsum("nck,sk->snc", case.test.jacobians, changes)
    return case.test.outputs + shifts.reshape(-1, *case.test.outputs.shape)


def assert_within(actual, expected, error):
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=error)


@pytest.mark.parametrize("name", ["classifier", "scalar_regressor", "head_convolutional"])
def test_the_joint_covariance_spans_batches(name, structure):
    case = zoo.build(name)
    posterior = case.fit(structure=structure)
    expected = oracle.joint_covariance(case.test, case.precision(structure))
    loader = DataLoader(TensorDataset(case.test_inputs, torch.zeros(4)), batch_size=3)
    for inputs in (case.test_inputs, loader):
        prediction = posterior.predict(inputs, covariance="joint")
        oracle.assert_exact(prediction.output_cov, expected)
        oracle.assert_exact(prediction.output_var.reshape(-1), expected.diagonal())


def test_results_are_plain_tensors_and_covariances_come_on_request():
    case = zoo.build("classifier")
    prediction = case.fit().predict(case.test_inputs)
    assert prediction.output_cov is None
    assert not any(
        getattr(prediction, field).requires_grad
        for field in ("output_mean", "output_var", "probs", "epistemic", "aleatoric", "total")
    )


@pytest.mark.parametrize(("name", "dim"), CLASSIFIERS)
def test_the_classical_probit(name, dim, structure):
    case = zoo.build(name)
    variance = oracle.output_variance(case.test, case.precision(structure))
    probs = case.fit(structure=structure).predict(case.test_inputs, link="probit").probs
    oracle.assert_exact(probs, probit(case.test.outputs, variance).softmax(dim))


@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("link", ["auto", "centred_probit"])
@pytest.mark.parametrize(("name", "dim"), CLASSIFIERS)
def test_the_default_probit_shares_the_variance_of_centred_logits(
    name, dim, link, subset, structure
):
    case = zoo.build(name)
    posterior = case.fit(structure=structure, subset=subset)
    indices = posterior.subset.indices

    def centred(model, inputs):
        logits = model(inputs)
        return logits - logits.mean(dim, keepdim=True)

    linear = oracle.linearise(case.model, case.test_inputs, centred).columns(indices)
    variance = oracle.output_variance(linear, case.precision(structure, indices))
    variance = variance.mean(dim, keepdim=True) if link == "auto" else variance
    probs = posterior.predict(case.test_inputs, link=link).probs
    oracle.assert_exact(probs, probit(linear.outputs, variance).softmax(dim))


def test_a_shift_common_to_all_logits_does_not_move_the_default_link():
    case = zoo.build("classifier")

    def shifted(model, inputs):
        logits = model(inputs)
        return logits + 5 * logits.square().sum(-1, keepdim=True)

    plain, other = (case.fit(forward=f).predict(case.test_inputs) for f in (None, shifted))
    oracle.assert_exact(other.probs, plain.probs)
    oracle.assert_exact(other.epistemic, plain.epistemic)


@pytest.mark.parametrize("link", ["auto", "probit"])
def test_the_bernoulli_probit(link, structure):
    case = zoo.build("multilabel")
    variance = oracle.output_variance(case.test, case.precision(structure))
    prediction = case.fit(structure=structure).predict(case.test_inputs, link=link)
    oracle.assert_exact(prediction.probs, probit(case.test.outputs, variance).sigmoid())


def test_the_monte_carlo_link_integrates_the_softmax(structure):
    case = zoo.build("classifier")
    probs = draw_outputs(case, case.precision(structure)).softmax(-1)
    prediction = case.fit(structure=structure).predict(case.test_inputs, link="mc", samples=DRAWS)
    assert_within(prediction.probs, probs.mean(0), MONTE_CARLO)
    assert_within(prediction.aleatoric, entropy(probs).mean(0), MONTE_CARLO)


def test_the_monte_carlo_link_integrates_the_sigmoid(structure):
    case = zoo.build("multilabel")
    probs = draw_outputs(case, case.precision(structure)).sigmoid()
    prediction = case.fit(structure=structure).predict(case.test_inputs, link="mc", samples=DRAWS)
    assert_within(prediction.probs, probs.mean(0), MONTE_CARLO)
    assert_within(prediction.aleatoric, binary_entropy(probs).mean(0), MONTE_CARLO)


@pytest.mark.parametrize("index", [0, 42], ids=["moves every logit", "moves one logit"])
def test_sampling_with_a_singular_output_covariance(index, structure):
    case, indices = zoo.build("classifier"), torch.tensor([index])
    posterior = case.fit(structure=structure, subset=indices)
    prediction = posterior.predict(case.test_inputs, link="mc", samples=DRAWS)

    quantiles = distributions.Normal(0.0, 1.0).icdf((torch.arange(2000) + 0.5) / 2000).double()
    changes = quantiles / case.precision(structure, indices)[0].sqrt()
    logits = case.test.outputs + changes[:, None, None] * case.test.jacobians[..., index]
    assert_within(prediction.probs, logits.softmax(-1).mean(0), MONTE_CARLO)
    assert prediction.sample(5).shape == (5, 4)


@pytest.mark.parametrize("name", ["classifier", "multilabel", "head_convolutional"])
def test_the_monte_carlo_link_depends_on_the_seed_alone(name, structure):
    case = zoo.build(name)
    posterior = case.fit(structure=structure)

    def probs(inputs=case.inputs, **options):
        return posterior.predict(inputs, link="mc", samples=50, **options).probs

    assert torch.equal(probs(), probs())
    oracle.assert_exact(probs(DataLoader(TensorDataset(case.inputs, case.targets), 2)), probs())
    oracle.assert_exact(probs(memory=20_000), probs())
    assert not torch.allclose(probs(seed=1), probs())


@pytest.mark.parametrize("link", ["shared_probit", "centred_probit", "probit", "mc"])
@pytest.mark.parametrize(("name", "dim"), [*CLASSIFIERS, ("multilabel", None)])
def test_the_entropy_splits_into_two_parts(name, dim, link):
    case = zoo.build(name)
    prediction = case.fit().predict(case.test_inputs, link=link)
    total = binary_entropy(prediction.probs) if dim is None else entropy(prediction.probs, dim)
    oracle.assert_exact(prediction.total, total)
    oracle.assert_exact(prediction.epistemic + prediction.aleatoric, total)
    assert (prediction.epistemic >= 0).all()
    assert (prediction.aleatoric >= 0).all()
    assert prediction.epistemic.mean() > 0.01


@pytest.mark.parametrize("link", ["shared_probit", "centred_probit", "probit", "mc"])
def test_a_tight_prior_gives_back_the_network(link):
    case = zoo.build("classifier")
    prediction = case.fit(prior_precision=1e14).predict(case.test_inputs, link=link)
    oracle.assert_exact(prediction.probs, case.test.outputs.softmax(-1), 1e-6)
    assert prediction.epistemic.abs().max() < 1e-6


@pytest.mark.parametrize(
    "name", ["classifier", "regressor", "multilabel", "heteroscedastic", "head_per_token"]
)
def test_map_is_the_network_alone(name):
    case = zoo.build(name)
    prediction = case.fit().predict(case.inputs, method="map")
    oracle.assert_exact(prediction.output_mean, case.train.outputs)
    assert not prediction.output_var.any()
    assert prediction.epistemic.abs().max() < 1e-12
    examples = zip(case.train.outputs, case.targets, strict=True)
    expected = torch.stack([case.density.log_prob(output, target) for output, target in examples])
    oracle.assert_exact(prediction.log_prob(case.targets), expected)


def test_class_log_probabilities_and_samples_follow_the_probabilities():
    case = zoo.build("classifier")
    prediction = case.fit().predict(case.inputs)
    expected = prediction.probs[torch.arange(9), case.targets].log()
    oracle.assert_exact(prediction.log_prob(case.targets), expected)

    labels = prediction.sample(DRAWS)
    assert labels.shape == (DRAWS, 9)
    assert_within(nn.functional.one_hot(labels).double().mean(0), prediction.probs, MONTE_CARLO)


@pytest.mark.parametrize(
    "name", ["regressor", "multilabel", "heteroscedastic", "head_per_token", "head_convolutional"]
)
def test_samples_are_seeded_and_shaped_like_targets(name):
    case = zoo.build(name)
    prediction = case.fit().predict(case.inputs)
    samples = prediction.sample(7, seed=1)
    assert samples.shape == (7, *case.targets.shape)
    assert torch.equal(samples, prediction.sample(7, seed=1))
    assert not torch.equal(samples, prediction.sample(7, seed=2))
    assert prediction.log_prob(samples[0]).isfinite().all()


def test_the_gaussian_predictive(structure):
    # A linear model's outputs share no weights, so they are independent.
    case = zoo.make_case(lambda: (nn.Linear(4, 2), features(4)), "gaussian")
    prediction = case.fit(structure=structure).predict(case.inputs)
    variance = oracle.output_variance(case.train, case.precision(structure))
    normal = distributions.Normal(case.train.outputs, (variance + zoo.NOISE**2).sqrt())

    oracle.assert_exact(prediction.mean, normal.mean)
    oracle.assert_exact(prediction.epistemic, variance)
    oracle.assert_exact(prediction.aleatoric, torch.full_like(variance, zoo.NOISE**2))
    oracle.assert_exact(prediction.total, normal.variance)
    oracle.assert_exact(prediction.log_prob(case.targets), normal.log_prob(case.targets).sum(-1))
    lower, upper = prediction.interval(0.8)
    oracle.assert_exact(normal.cdf(lower), torch.full_like(lower, 0.1))
    oracle.assert_exact(normal.cdf(upper), torch.full_like(upper, 0.9))

    standardised = (prediction.sample(DRAWS) - normal.mean) / normal.stddev
    assert standardised.mean(0).abs().max() < 5 / math.sqrt(DRAWS)
    assert (standardised.var(0) - 1).abs().max() < 5 * math.sqrt(2 / DRAWS)


def test_the_heteroscedastic_predictive(structure):
    case = zoo.build("heteroscedastic")
    prediction = case.fit(structure=structure).predict(case.test_inputs)
    mean, log_variance = case.test.outputs.chunk(2, dim=-1)
    variances = oracle.output_variance(case.test, case.precision(structure))
    of_mean, of_log_variance = variances.chunk(2, dim=-1)

    oracle.assert_exact(prediction.mean, mean)
    oracle.assert_exact(prediction.epistemic, of_mean)
    # The noise variance is log-normal under the posterior, and this is its mean.
    oracle.assert_exact(prediction.aleatoric, (log_variance + of_log_variance / 2).exp())
    # A target's second moment about the mean, by quadrature over both outputs.
    nodes, weights = map(torch.from_numpy, hermegauss(40))
    shifts, log_shifts = (each[..., None].sqrt() * nodes for each in (of_mean, of_log_variance))
    squares = shifts.square() + (log_variance[..., None] + log_shifts).exp()
    oracle.assert_exact(prediction.total, squares @ weights / weights.sum())

    lower, upper = prediction.interval(0.9)
    samples = prediction.sample(DRAWS)
    coverage = ((lower < samples) & (samples < upper)).double().mean(0)
    assert_within(coverage, torch.full_like(coverage, 0.9), MONTE_CARLO)


def test_weight_samples_have_the_posteriors_moments(structure):
    case, draws = zoo.build("regressor"), 4000
    indices = torch.tensor([0, 1, 4, 5, 9, 35, 36])
    posterior = case.fit(structure=structure, subset=indices)
    samples = list(posterior.sample(draws, seed=0))
    shapes = {name: value.shape for name, value in samples[0].items()}
    assert shapes == {"0.weight": (5, 4), "2.bias": (2,)}

    touched = case.train.indices(*shapes)
    flat = torch.stack([torch.cat([s["0.weight"].reshape(-1), s["2.bias"]]) for s in samples])
    changes, chosen = flat - case.train.weights[touched], torch.isin(touched, indices)
    assert not changes[:, ~chosen].any()
    white = changes[:, chosen] @ torch.linalg.cholesky(case.precision(structure, indices))
    assert white.mean(0).abs().max() < 5 / math.sqrt(draws)
    assert (white.T.cov() - torch.eye(7)).abs().max() < 5 * math.sqrt(2 / draws)


def test_weight_samples_are_seeded(structure):
    posterior = zoo.build("classifier").fit(structure=structure)
    first, again, other = (list(posterior.sample(2, seed=seed)) for seed in (1, 1, 2))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not torch.equal(first[0]["0.weight"], other[0]["0.weight"])
    assert not torch.equal(first[0]["0.weight"], first[1]["0.weight"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_monte_carlo_link_has_a_gradient_when_the_logits_move_together(dtype):
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2))
    x = torch.randn(200, 2, dtype=dtype)
    data = x, (x[:, 0] > 0).long()
    posterior = sublace.laplace(model.to(dtype), data, "categorical", prior_precision=1e-3)
    prediction = posterior.predict(x.clone().requires_grad_(), link="mc", samples=4096)
    assert prediction.probs.requires_grad
    expected = posterior.predict(x, link="mc", samples=4096).probs
    torch.testing.assert_close(prediction.probs.detach(), expected, rtol=0, atol=0.01)
