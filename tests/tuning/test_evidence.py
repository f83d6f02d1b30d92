"""The prior, the log evidence, and the values that the evidence chooses."""

import copy

import oracle
import pytest
import scipy.optimize
import torch
import zoo
from torch import nn

import sublace


def evidence(case, structure, prior, indices=None, prior_mean=0.0):
    weights = case.train.weights if indices is None else case.train.weights[indices]
    fit = oracle.log_likelihood(case.train, case.targets, case.density)
    precision = case.precision(structure, indices, prior)
    return oracle.log_evidence(fit, weights, precision, prior, prior_mean)


def maximise(function, count):
    """The positive arguments at which `function` is largest, and its value there."""

    def loss(logs):
        logs = torch.tensor(logs, requires_grad=True)
        value = -function(logs.exp())
        return value.item(), torch.autograd.grad(value, logs)[0].numpy()

    result = scipy.optimize.minimize(loss, count * [0.0], jac=True, bounds=count * [(-12, 12)])
    return torch.tensor(result.x).exp(), -result.fun


@pytest.mark.parametrize("whole", [True, False], ids=["all", "scattered"])
@pytest.mark.parametrize(
    "name",
    [
        "classifier",
        "regressor",
        "multilabel",
        "heteroscedastic",
        "head_per_token",
        "head_convolutional",
        "tied_embedding_and_head",
        "unused_parameters",
    ],
)
def test_the_log_evidence_is_exact(name, whole, structure):
    case = zoo.build(name)
    indices = None if whole else zoo.scattered(case.size)
    posterior = case.fit(structure=structure, subset="all" if whole else indices)
    assert posterior.prior_precision == zoo.PRIOR
    assert isinstance(posterior.log_evidence(), float)
    oracle.assert_exact(posterior.log_evidence(), evidence(case, structure, zoo.PRIOR, indices))


def test_a_linear_model_at_its_mode_is_a_gaussian_process():
    inputs, targets = torch.randn(20, 3).double(), torch.randn(20).double()
    test_inputs, noise, prior = torch.randn(5, 3).double(), 0.4, 2.5
    gram = inputs @ inputs.T / prior + noise**2 * torch.eye(20, dtype=torch.float64)
    model = nn.Linear(3, 1, bias=False).double()
    model.weight.data[0] = inputs.T @ torch.linalg.solve(gram, targets) / prior
    posterior = sublace.laplace(
        model, (inputs, targets), sublace.Gaussian(noise), structure="full", prior_precision=prior
    )

    marginal = torch.distributions.MultivariateNormal(torch.zeros_like(targets), gram)
    oracle.assert_exact(posterior.log_evidence(), marginal.log_prob(targets))
    cross = test_inputs @ inputs.T / prior
    covariance = test_inputs @ test_inputs.T / prior - cross @ torch.linalg.solve(gram, cross.T)
    oracle.assert_exact(posterior.predict(test_inputs, covariance="joint").output_cov, covariance)


@pytest.mark.parametrize("order", [1, -1], ids=["widest first", "narrowest first"])
def test_the_narrowest_glob_sets_a_parameters_prior(order, structure):
    case, indices = zoo.build("classifier"), torch.arange(0, 43, 2)
    globs = dict([("*", 0.5), ("2.*", 3.0), ("2.bias", 9.0)][::order])
    posterior = case.fit(structure=structure, subset=indices, prior_precision=globs)

    by_name = {"0.weight": 0.5, "0.bias": 0.5, "2.weight": 3.0, "2.bias": 9.0}
    prior = case.train.per_weight(by_name)[indices]
    precision = case.precision(structure, indices, prior)
    assert posterior.prior_precision == by_name
    oracle.assert_exact(posterior.precision(), precision)
    oracle.assert_exact(posterior.log_evidence(), evidence(case, structure, prior, indices))
    variance = oracle.output_variance(case.test.columns(indices), precision)
    oracle.assert_exact(posterior.predict(case.test_inputs).output_var, variance)


@pytest.mark.parametrize("form", ["number", "mapping", "module"])
def test_the_prior_mean_moves_the_evidence_and_nothing_else(form, structure):
    case = zoo.build("classifier")
    indices = zoo.scattered(case.size)
    other = zoo.randomise(copy.deepcopy(case.model))
    given = {"number": 0.3, "mapping": dict(other.named_parameters()), "module": other}[form]
    flat = nn.utils.parameters_to_vector(other.parameters()).detach()
    mean = 0.3 if form == "number" else flat[indices]

    posterior = case.fit(structure=structure, subset=indices, prior_mean=given)
    zoo.assert_matches(posterior, case, structure, indices)
    expected = evidence(case, structure, zoo.PRIOR, indices, mean)
    oracle.assert_exact(posterior.log_evidence(), expected)


@pytest.mark.parametrize("size", [100, 1000], ids=["remainder", "full"])
@pytest.mark.parametrize(
    ("examples", "largest_input", "noise"), [(200, 1e7, 1e-3), (10, 1.0, 1e-5)], ids=str
)
def test_tuning_survives_unscaled_inputs_and_a_tiny_noise(examples, largest_input, noise, size):
    model = nn.Sequential(
        nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
    )
    scales = largest_input ** torch.linspace(0, 1, 5)
    model[0].weight.data /= scales
    inputs = torch.randn(examples, 5) * scales
    targets = model(inputs).detach() + noise * torch.randn(examples, 1)
    posterior = sublace.subnetwork(model, (inputs, targets), "gaussian", size=size)
    for factor in (1 / 1.1, 1.1):
        other = posterior.with_prior(posterior.prior_precision * factor)
        assert other.log_evidence() < posterior.log_evidence()


@pytest.mark.parametrize("prior_mean", [0.0, 0.4])
@pytest.mark.parametrize("name", ["classifier", "regressor", "heteroscedastic"])
def test_the_tuned_prior_maximises_the_evidence(name, prior_mean, structure):
    case = zoo.build(name)
    posterior = case.fit(structure=structure, prior_precision="evidence", prior_mean=prior_mean)
    best, value = maximise(lambda prior: evidence(case, structure, prior, None, prior_mean), 1)
    assert posterior.prior_precision == pytest.approx(best.item(), rel=0.01)
    assert posterior.log_evidence() == pytest.approx(value, abs=1e-4)
    precision = case.precision(structure, prior=posterior.prior_precision)
    oracle.assert_exact(posterior.precision(), precision)


def test_the_evidence_leaves_a_given_noise_alone():
    posterior = zoo.build("regressor").fit(prior_precision="evidence")
    assert set(posterior.likelihood.noise.tolist()) == {zoo.NOISE}


def test_a_prior_for_each_layer_maximises_the_evidence(structure):
    case = zoo.build("classifier")
    posterior = case.fit(structure=structure, prior_precision="evidence_per_layer")
    prior = case.train.per_weight(posterior.prior_precision)
    oracle.assert_exact(posterior.precision(), case.precision(structure, prior=prior))
    oracle.assert_exact(posterior.log_evidence(), evidence(case, structure, prior))

    layer = torch.tensor([int(owner.startswith("2.")) for owner in case.train.owners])
    _, value = maximise(lambda priors: evidence(case, structure, priors[layer]), 2)
    assert posterior.log_evidence() >= value - 1e-4


def test_the_noise_is_tuned_together_with_the_prior(structure):
    case = zoo.build("regressor")
    residuals = case.targets - case.train.outputs
    spread = residuals.square().mean(0).sqrt()
    ggn = oracle.ggn(case.train, case.targets, oracle.gaussian(spread))

    def objective(values):
        prior, factor = values
        fit = oracle.normal_log_density(residuals, 0.0, (factor * spread) ** 2).sum()
        precision = oracle.precision(ggn / factor**2, prior, structure)
        return oracle.log_evidence(fit, case.train.weights, precision, prior)

    (prior, factor), value = maximise(objective, 2)
    posterior = case.fit(likelihood="gaussian", structure=structure, prior_precision="evidence")
    assert posterior.prior_precision == pytest.approx(prior.item(), rel=0.01)
    oracle.assert_exact(posterior.likelihood.noise, factor * spread, 0.01)
    assert posterior.log_evidence() == pytest.approx(value, abs=1e-4)

    tuned = oracle.ggn(case.train, case.targets, oracle.gaussian(posterior.likelihood.noise))
    precision = oracle.precision(tuned, posterior.prior_precision, structure)
    oracle.assert_exact(posterior.precision(), precision)


@pytest.mark.parametrize("prior", ["evidence", "evidence_per_layer"])
@pytest.mark.parametrize("degeneracy", ["zero weights", "no curvature", "no residual"])
def test_tuning_stays_finite_where_the_evidence_has_no_maximum(degeneracy, prior, structure):
    model, inputs, targets = nn.Linear(2, 1, bias=False), torch.randn(8, 2), torch.randn(8, 1)
    if degeneracy == "zero weights":
        nn.init.zeros_(model.weight)
    elif degeneracy == "no curvature":
        inputs.zero_()
    else:
        targets = model(inputs).detach()
    posterior = sublace.laplace(
        model, (inputs, targets), "gaussian", structure=structure, prior_precision=prior
    )
    total = posterior.predict(torch.randn(3, 2)).total
    assert total.isfinite().all()
    assert (total > 0).all()
    assert torch.tensor(posterior.log_evidence()).isfinite()
