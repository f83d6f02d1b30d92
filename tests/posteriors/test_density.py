"""The covariance and the log density of the Gaussian posteriors."""

import dense
import oracle
import pytest
import torch
import zoo
from torch import nn
from torch.distributions import MultivariateNormal

import sublace
from sublace import SublaceError


def assert_density(posterior, mean, covariance):
    oracle.assert_exact(posterior.covariance(), covariance)
    points = (mean + 0.1 * torch.randn(2, 3, len(mean))).requires_grad_()
    found = posterior.log_prob(points)
    expected = MultivariateNormal(mean, covariance).log_prob(points)
    oracle.assert_exact(found.detach(), expected.detach())
    oracle.assert_exact(*(torch.autograd.grad(each.sum(), points)[0] for each in (found, expected)))


@pytest.mark.parametrize("structure", [*dense.EXPLICIT, "remainder", "row_space"])
def test_a_laplace_posterior(structure, monkeypatch):
    case = zoo.build("classifier")
    if structure in dense.EXPLICIT:
        posterior = case.fit(**dense.options(structure))
    else:
        monkeypatch.setattr("sublace.methods.subnetwork._USUAL_SIZE", case.size - 1)
        size = 4 if structure == "remainder" else "auto"
        posterior = sublace.subnetwork(
            case.model, case.data[:1], "categorical", size=size, prior_precision=1.0
        )
    assert structure in repr(posterior)
    precision = (
        case.precision(structure) if structure in ("full", "diag") else posterior.precision()
    )
    assert_density(posterior, case.train.weights, precision.inverse())


@pytest.mark.parametrize("subspace", [False, True])
def test_every_form_of_the_weights_over_a_subset(subspace):
    case = zoo.build("classifier")
    indices = zoo.scattered(case.size)
    basis = torch.eye(case.size, dtype=torch.float64)[indices]
    if subspace:
        basis = torch.linalg.qr(torch.randn(case.size, 3, dtype=torch.float64)).Q.T
    posterior = case.fit(subset=basis if subspace else indices)
    precision = oracle.precision(basis @ case.ggn @ basis.T, zoo.PRIOR)
    oracle.assert_exact(posterior.covariance(), precision.inverse())
    draw = case.model.state_dict() | next(posterior.sample(1))
    normal = MultivariateNormal(basis @ case.train.weights, precision_matrix=precision)
    case.model.load_state_dict(draw)  # the posterior remembers its own mean
    flat = nn.utils.parameters_to_vector(case.model.parameters()).detach()
    for weights in (draw, case.model, flat, flat if subspace else flat[indices]):
        oracle.assert_exact(posterior.log_prob(weights).detach(), normal.log_prob(basis @ flat))


@pytest.mark.parametrize("family", ["mean_field", "low_rank", "full", "swag"])
def test_a_gaussian_with_its_own_mean(family):
    model, x = nn.Linear(3, 1).double(), torch.randn(20, 3, dtype=torch.float64)
    problem = model, (x + x[:, :1], x.sum(1)), sublace.Gaussian(1.0)
    if family == "swag":
        posterior = sublace.swag(*problem, epochs=5, rank=3, learning_rate=0.01)
    else:
        posterior = sublace.variational(*problem, family=family, steps=20, rank=2)
    mean, covariance = posterior.subset.gather(posterior.mean()), posterior.covariance()
    dense.assert_drawn_from(
        dense.changes(posterior, model, 2000) + posterior.subset.gather(model.state_dict()) - mean,
        covariance.inverse(),
    )
    assert_density(posterior, mean, covariance)


def test_an_implicit_posterior_has_the_covariance_of_its_draws():
    case = zoo.build("classifier")
    posterior = case.fit(**dense.options("implicit"))
    oracle.assert_exact(posterior.covariance(), dense.covariance(posterior, case.model))
    with pytest.raises(SublaceError, match="only draws"):
        posterior.log_prob(case.model)


def test_refusals(monkeypatch):
    model = nn.Linear(60, 1)
    data = torch.randn(8, 60).index_fill(1, torch.tensor(0), 0), torch.randn(8)
    model.weight.data[0, 0] = 0
    problem, options = (model, data, "gaussian"), {"learning_rate": 1e-4}
    draws = sublace.snapshots(*problem, **options)
    for call in (draws.covariance, lambda: draws.log_prob(model)):
        with pytest.raises(SublaceError, match="no Gaussian"):
            call()
    swag, laplace = sublace.swag(*problem, epochs=3, **options), sublace.laplace(*problem)
    with pytest.raises(SublaceError, match="no variance"):
        swag.log_prob(model)
    for weights in (torch.ones(3), {"weight": model.weight}, nn.Linear(2, 1), None):
        with pytest.raises(SublaceError, match="shape"):
            laplace.log_prob(weights)
    monkeypatch.setattr("sublace.base.memory.free_bytes", lambda _: 0)
    for posterior in (swag, laplace):
        with pytest.raises(SublaceError, match=r"dense covariance.*smaller subset"):
            posterior.covariance()
