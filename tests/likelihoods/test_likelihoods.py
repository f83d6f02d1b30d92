"""Each likelihood gives the right curvature, exactly or by sampling."""

import oracle
import pytest
import torch
import zoo
from torch import distributions, nn
from zoo.table import features

import sublace

ONE_OF_EACH = ["classifier", "regressor", "multilabel", "heteroscedastic", "head_per_token"]


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "head_convolutional", "lstm"])
def test_the_empirical_fisher_is_exact(name, structure):
    case = zoo.build(name)
    fisher = oracle.empirical_fisher(case.train, case.targets, case.density)
    posterior = case.fit(structure=structure, curvature="empirical_fisher")
    oracle.assert_exact(posterior.precision(), oracle.precision(fisher, zoo.PRIOR, structure))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_monte_carlo_fisher_converges_to_the_ggn(name, structure):
    case = zoo.build(name)
    posterior = case.fit(structure=structure, curvature="mc_fisher", fisher_samples=1000)
    # 9,000 draws leave an error of a few percent.
    error = posterior.precision() - case.precision(structure)
    assert 0 < error.norm() < 0.1 * oracle.precision(case.ggn, 0.0, structure).norm()


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_monte_carlo_fisher_depends_on_the_seed_alone(name, structure):
    case = zoo.build(name)

    def precision(size, **options):
        data = zoo.batches(case.inputs, case.targets, size)
        options |= {"structure": structure, "curvature": "mc_fisher", "fisher_samples": 2}
        return case.fit(data, **options).precision()

    expected = precision(9)
    assert torch.equal(precision(9), expected)
    oracle.assert_exact(precision(2), expected)
    oracle.assert_exact(precision(9, memory=20_000), expected)
    assert not torch.allclose(precision(9, seed=1), expected)


def test_copies_of_an_example_get_their_own_monte_carlo_draws():
    case = zoo.build("regressor")
    data = 150 * [(case.inputs[:1].expand(10, -1), case.targets[:1].expand(10, -1))]
    ggn = 1500 * oracle.ggn(case.train.rows(slice(1)), case.targets[:1], case.density)
    error = case.fit(data, curvature="mc_fisher").precision() - oracle.precision(ggn, zoo.PRIOR)
    assert error.norm() < 0.15 * ggn.norm()


def test_the_default_curvature_is_exact_up_to_256_outputs():
    model = zoo.randomise(nn.Linear(1, 256, bias=False))
    inputs = torch.tensor([[1.0], [-2.0]], dtype=torch.float64)
    data = inputs, torch.tensor([0, 255])
    posterior = sublace.laplace(model, data, "categorical", structure="full", prior_precision=1.0)
    probs = model(inputs).detach().softmax(-1)
    ggn = sum(x**2 * (p.diag() - p.outer(p)) for x, p in zip(inputs, probs, strict=True))
    oracle.assert_exact(posterior.precision(), oracle.precision(ggn, 1.0))


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_saturated_logits_stay_finite(likelihood, structure):
    def builder():
        return zoo.Net(lambda m, x: 60 * m.layer(x), layer=nn.Linear(4, 3)), features(4)

    case = zoo.make_case(builder, likelihood)
    zoo.assert_matches(case.fit(structure=structure), case, structure)
    case.model.float()
    posterior = case.fit((case.inputs.float(), case.targets), structure=structure)
    prediction = posterior.predict(100 * case.test_inputs.float())
    for values in (prediction.probs, prediction.epistemic, prediction.aleatoric):
        assert values.isfinite().all()
    assert torch.tensor(posterior.log_evidence()).isfinite()


def test_a_masked_class_is_impossible(structure):
    case = zoo.build("classifier")

    def forward(model, inputs):
        return nn.functional.pad(model(inputs), (0, 1), value=-1e30)

    posterior = case.fit(forward=forward, structure=structure)
    oracle.assert_exact(posterior.precision(), case.precision(structure))
    assert not posterior.predict(case.test_inputs, link="mc").probs[:, -1].any()


@pytest.mark.parametrize(
    ("name", "dim", "axis"),
    [
        ("scalar_regressor", None, 1),
        ("regressor", None, 1),
        ("head_image_regression", None, 1),
        ("head_image_regression", -1, 3),
    ],
)
def test_omitted_noise_is_the_residual_of_each_column(name, dim, axis, structure):
    case = zoo.build(name)
    others = [other for other in range(case.targets.ndim) if other != axis]
    noise = (case.targets - case.train.outputs).square().mean(others, keepdim=True).sqrt()[0]
    posterior = case.fit(likelihood=sublace.Gaussian(dim=dim), structure=structure)
    oracle.assert_exact(posterior.likelihood.noise, noise.reshape(-1))

    ggn = oracle.ggn(case.train, case.targets, oracle.gaussian(noise))
    oracle.assert_exact(posterior.precision(), oracle.precision(ggn, zoo.PRIOR, structure))
    aleatoric = posterior.predict(case.test_inputs).aleatoric
    oracle.assert_exact(aleatoric, noise.square().expand_as(case.test.outputs))


def test_noise_can_be_given_for_each_column(structure):
    case, noise = zoo.build("regressor"), torch.tensor([0.1, 2.0], dtype=torch.float64)
    posterior = case.fit(likelihood=sublace.Gaussian(noise=noise), structure=structure)
    ggn = oracle.ggn(case.train, case.targets, oracle.gaussian(noise))
    oracle.assert_exact(posterior.precision(), oracle.precision(ggn, zoo.PRIOR, structure))


def test_a_likelihood_can_be_reused_on_other_data():
    case, likelihood = zoo.build("regressor"), sublace.Gaussian()
    first = case.fit((case.inputs, case.train.outputs + 0.5), likelihood)
    second = case.fit((case.inputs, case.train.outputs + 2.0), likelihood)
    oracle.assert_exact(first.likelihood.noise, [0.5, 0.5])
    oracle.assert_exact(second.likelihood.noise, [2.0, 2.0])


@pytest.mark.parametrize("prior", ["auto", 1.0])
def test_intervals_reflect_small_noise(prior, structure):
    model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    inputs = torch.randn(2000, 2)
    targets = model(inputs).detach() + 0.05 * torch.randn(2000, 1)
    posterior = sublace.laplace(
        model,
        (inputs[:1000], targets[:1000]),
        "gaussian",
        structure=structure,
        prior_precision=prior,
    )
    lower, upper = posterior.predict(inputs[1000:]).interval(0.95)
    assert (upper - lower).mean().item() == pytest.approx(2 * 1.96 * 0.05, rel=0.1)
    inside = (lower < targets[1000:]) & (targets[1000:] < upper)
    assert inside.double().mean().item() == pytest.approx(0.95, abs=0.03)


class Poisson(sublace.Likelihood):
    def distribution(self, output):
        return distributions.Poisson(output.exp())


class IndependentPoisson(sublace.Likelihood):
    def distribution(self, output):
        return distributions.Independent(distributions.Poisson(output.exp()), 1)


class PoissonDensity(sublace.Likelihood):
    def log_prob(self, output, target):
        return (target * output - output.exp() - torch.lgamma(target + 1)).sum(-1)


class Softmax(sublace.Likelihood):
    def distribution(self, output):
        return distributions.Categorical(logits=output)


POISSON = oracle.Likelihood(lambda f, y: (y * f - f.exp() - torch.lgamma(y + 1)).sum())


@pytest.mark.parametrize("curvature", ["ggn", "empirical_fisher"])
@pytest.mark.parametrize("likelihood", [Poisson, IndependentPoisson, PoissonDensity])
def test_a_users_likelihood_is_exact(likelihood, curvature, structure):
    case = zoo.build("regressor")
    counts = torch.poisson(case.train.outputs.exp())
    data = zoo.batches(case.inputs, counts, 4)
    posterior = case.fit(data, likelihood(), structure=structure, curvature=curvature)

    matrix = getattr(oracle, curvature)(case.train, counts, POISSON)
    precision = oracle.precision(matrix, zoo.PRIOR, structure)
    oracle.assert_exact(posterior.precision(), precision)
    variance = posterior.predict(case.test_inputs).output_var
    oracle.assert_exact(variance, oracle.output_variance(case.test, precision))
    fit = oracle.log_likelihood(case.train, counts, POISSON)
    evidence = oracle.log_evidence(fit, case.train.weights, precision, zoo.PRIOR)
    oracle.assert_exact(posterior.log_evidence(), evidence)


def test_a_users_likelihood_may_couple_the_outputs(structure):
    case = zoo.build("classifier")
    zoo.assert_matches(case.fit(likelihood=Softmax(), structure=structure), case, structure)


def test_a_users_distribution_gives_a_monte_carlo_fisher():
    case = zoo.build("classifier")
    posterior = case.fit(likelihood=Softmax(), curvature="mc_fisher", fisher_samples=500)
    assert (posterior.precision() - case.precision()).norm() < 0.1 * case.ggn.norm()


def test_a_users_distribution_gives_predictive_moments():
    case = zoo.build("regressor")
    counts = torch.poisson(case.train.outputs.exp())
    posterior = case.fit((case.inputs, counts), Poisson(), prior_precision=50.0)
    prediction = posterior.predict(case.test_inputs, samples=5000)
    # The rate is log-normal.
    mean = (prediction.output_mean + prediction.output_var / 2).exp()
    torch.testing.assert_close(prediction.mean, mean, rtol=0.03, atol=0)
    torch.testing.assert_close(prediction.aleatoric, mean, rtol=0.03, atol=0)
    epistemic = mean**2 * prediction.output_var.expm1()
    torch.testing.assert_close(prediction.epistemic, epistemic, rtol=0.15, atol=0)
