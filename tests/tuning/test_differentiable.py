"""The evidence as a function of the prior and the noise, against autograd on its dense form."""

import dense
import oracle
import pytest
import torch
import zoo

import sublace
from sublace import SublaceError


def leaf(*shape):
    return (0.5 + torch.rand(shape, dtype=torch.float64)).requires_grad_()


def spread(case, values):
    """One value, one for each parameter or one for each weight, as one for each weight."""
    sizes = torch.tensor([each.numel() for each in case.model.parameters()])
    return values.repeat_interleave(sizes) if values.shape == sizes.shape else values


def exact(case, structure, prior, noise=None, mean=0.0, curvature=None):
    density = case.density if noise is None else oracle.gaussian(noise)
    curvature = case.ggn if curvature is None else curvature
    curvature = curvature if noise is None else curvature * (zoo.NOISE / noise) ** 2
    fit = oracle.log_likelihood(case.train, case.targets, density)
    precision = oracle.precision(curvature, prior, structure)
    return oracle.log_evidence(fit, case.train.weights, precision, prior, mean)


def assert_same_slopes(found, expected, *leaves):
    oracle.assert_exact(found.detach(), expected.detach())
    slopes = (torch.autograd.grad(3 * each, leaves) for each in (found, expected))
    for one, other in zip(*slopes, strict=True):
        oracle.assert_exact(one, other)


@pytest.mark.parametrize("mean", [None, 0.4])
@pytest.mark.parametrize("form", ["shared", "parameters", "weights"])
def test_values_and_gradients(form, mean, structure):
    case = zoo.build("regressor")
    count = len(list(case.model.parameters()))
    prior = leaf(*{"shared": (), "parameters": (count,), "weights": (case.size,)}[form])
    posterior, noise = case.fit(structure=structure, prior_mean=mean), leaf()
    before = posterior.log_evidence()
    found = posterior.log_evidence(prior_precision=prior, noise=noise)
    expected = exact(case, structure, spread(case, prior), noise, mean or 0.0)
    assert_same_slopes(found, expected, prior, noise)
    assert type(before) is float and posterior.log_evidence() == before


@pytest.mark.parametrize("structure", [*dense.KRONECKER, "low_rank"])
def test_an_approximate_structure_follows_its_dense_form(structure):
    case = zoo.build("regressor")
    posterior, layers, noise = case.fit(**dense.options(structure)), leaf(2), leaf()
    curvature = posterior.precision() - zoo.PRIOR * torch.eye(case.size, dtype=torch.float64)
    prior = spread(case, layers.repeat_interleave(2))
    found = posterior.log_evidence(prior_precision=layers, noise=noise)
    assert_same_slopes(found, exact(case, "full", prior, noise, curvature=curvature), layers, noise)


@pytest.mark.parametrize("size", [4, "auto"])
def test_the_gradient_of_a_subnetwork_is_that_of_its_values(size):
    case = zoo.build("regressor")
    posterior = sublace.subnetwork(
        case.model, case.data, case.likelihood, size=size, prior_precision=1.0
    )

    def evidence(first, last, noise):
        return posterior.log_evidence(prior_precision={"*": first, "2": last}, noise=noise)

    assert torch.autograd.gradcheck(evidence, (leaf(), leaf(), leaf()), atol=1e-6, rtol=1e-5)


def test_a_tensor_that_broadcasts_gets_the_sum_of_its_weights_gradients():
    case = zoo.build("classifier")
    first = case.model[0].weight
    columns = leaf(first.shape[1])
    found = case.fit().log_evidence(prior_precision={"*": 2.0, "0.weight": columns})
    prior = torch.cat([columns.repeat(len(first)), torch.full([case.size - first.numel()], 2.0)])
    assert_same_slopes(found, exact(case, "full", prior), columns)


@pytest.mark.parametrize("curvature", ["ggn", "empirical_fisher"])
@pytest.mark.parametrize("history", ["estimated", "validated", "updated", "loaded"])
def test_another_noise_gives_the_evidence_of_a_fit_with_it(history, curvature, tmp_path):
    case = zoo.build("scalar_regressor")
    options = {"curvature": curvature, "prior_mean": 0.2, "calibration": "scale"}
    if history == "validated":
        options["validation"] = torch.randn(20, *case.inputs.shape[1:]).double(), torch.randn(20)
    posterior = case.fit(case.data[:1] if history == "updated" else None, "gaussian", **options)
    if history == "updated":
        posterior = posterior.update(case.data[1:])
    if history == "loaded":
        posterior.save(tmp_path / "file")
        posterior = sublace.load(tmp_path / "file", case.model)
    prior = leaf(case.size).detach()
    expected = case.fit(None, sublace.Gaussian(0.9), prior_precision=prior, **options)
    found = posterior.log_evidence(prior_precision=prior, noise=0.9)
    assert float(found) == pytest.approx(expected.log_evidence(), rel=1e-10)


def test_float32_and_the_callers_modes():
    case = zoo.build("classifier")
    data, prior = (case.inputs.float(), case.targets), leaf(case.size)
    posterior = sublace.laplace(case.model.float(), data, "categorical", structure="diag")
    with torch.inference_mode():
        posterior.log_evidence(prior_precision=1.0)
    with torch.autocast("cpu"):
        found = posterior.log_evidence(prior_precision=prior.float())
    slopes = (torch.autograd.grad(each, prior)[0] for each in (found, exact(case, "diag", prior)))
    oracle.assert_exact(*slopes, 1e-5)


def test_refusals():
    classifier, regressor = zoo.build("classifier"), zoo.build("regressor")
    for posterior, arguments, message in [
        (classifier.fit(), {"noise": 1.0}, "Gaussian likelihood"),
        (classifier.fit(), {"prior_precision": "evidence"}, "with_prior"),
        (classifier.fit(), {"prior_precision": -leaf(classifier.size)}, "positive"),
        (classifier.fit(structure="kfac"), {"prior_precision": leaf(4)}, "share a block"),
        (classifier.fit(structure="kfac"), {"prior_precision": leaf(classifier.size)}, "each w"),
        (classifier.fit(structure="implicit", rank=2), {"prior_precision": 1.0}, "only draws"),
        (regressor.fit(likelihood="gaussian"), {"noise": 1.0}, "noise levels"),
        (regressor.fit(), {"noise": torch.tensor(0.0)}, "noise must be a positive"),
        (sublace.prior(regressor.model, "gaussian"), {"noise": 1.0}, "has no evidence"),
    ]:
        with pytest.raises(SublaceError, match=message):
            posterior.log_evidence(**arguments)
    with pytest.raises(SublaceError, match="first derivatives only"):
        prior = leaf()
        value = classifier.fit().log_evidence(prior_precision=prior)
        torch.autograd.grad(value, prior, create_graph=True)
