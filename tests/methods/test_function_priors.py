"""Priors that are stated on the functions: noise-contrastive, and fitted to a Gaussian process."""

import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal, Normal, kl_divergence

import sublace

NOISE = sublace.Gaussian(0.3)


def test_a_contrastive_linear_model_reaches_the_optimum_of_its_loss():
    x, model = torch.randn(200, 2).double(), nn.Linear(2, 1).double()
    y, moved = x @ x.new_tensor([[1], [-0.5]]) + 0.3 * torch.randn(200, 1), x.new_tensor([2.0, 0])
    options = {"output_std": 2.0, "strength": 0.1, "prior_precision": 5.0, "learning_rate": 0.05}
    posterior = sublace.noise_contrastive(
        model, (x, y), NOISE, input_noise=lambda x: x + moved, steps=600, **options
    )
    mean, root = (each.double().requires_grad_() for each in (torch.zeros(3), torch.eye(3)))
    prior = MultivariateNormal(torch.zeros(3).double(), torch.eye(3).double() / 5)
    search = torch.optim.LBFGS([mean, root], max_iter=200, line_search_fn="strong_wolfe")

    def outputs(inputs):
        rows = nn.functional.pad(inputs, (0, 1), value=1)
        return Normal(rows @ mean, (rows @ root).norm(dim=1))

    def loss():
        search.zero_grad()
        total = (((outputs(x).mean - y[:, 0]).square() + outputs(x).variance) / 0.18).sum()
        total = total + kl_divergence(MultivariateNormal(mean, root @ root.T), prior)
        total = total + 0.1 * kl_divergence(Normal(y[:, 0], 2.0), outputs(x + moved)).sum()
        total.backward()
        return total

    search.step(loss)
    found = posterior.subset.gather(posterior.mean())
    torch.testing.assert_close(found, mean.detach(), rtol=0, atol=0.005)
    widths = posterior.covariance().diagonal().sqrt()
    torch.testing.assert_close(widths, root.detach().norm(dim=1), rtol=0.05, atol=0)


def test_a_contrastive_prior_widens_the_gap_and_not_the_data(unchanged, tmp_path):
    x = torch.cat([torch.linspace(-2, -1, 30), torch.linspace(1, 2, 30)])[:, None]
    data, likelihood = (x, x.sin() + 0.1 * torch.randn(60, 1)), sublace.Gaussian(0.1)
    model = nn.Sequential(
        nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1)
    )
    state, away = torch.get_rng_state(), torch.tensor([[0.0]])
    with unchanged(model):
        posterior = sublace.noise_contrastive(model, data, likelihood, steps=400)
    assert torch.equal(state, torch.get_rng_state())
    near, far = (posterior.predict(each).epistemic.sqrt() for each in (x, away))
    assert far > 0.5 * data[1].std() and near.mean() < far / 4
    assert (posterior.predict(x).mean - x.sin()).abs().mean() < 0.05
    posterior.save(tmp_path / "file")
    assert torch.equal(sublace.load(tmp_path / "file", model).predict(away).epistemic.sqrt(), far)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"likelihood": "bernoulli"}, "outputs in other units"),
        ({"model": nn.Sequential(nn.Linear(2, 1), nn.Tanh())}, "that of a trainable nn.Linear"),
        ({"data": (torch.ones(4, 2), torch.eye(4, 1))}, "no spread to scale"),
        ({"data": (torch.eye(4, 2), torch.ones(4, 1))}, "output_std"),
        ({"prior_precision": "evidence"}, "Give a number"),
    ],
)
def test_a_contrastive_prior_refuses_what_it_cannot_widen(changes, message):
    usual = {"model": nn.Linear(2, 1), "data": (torch.eye(4, 2), torch.eye(4, 1))}
    with pytest.raises(sublace.SublaceError, match=message):
        sublace.noise_contrastive(**usual | {"likelihood": NOISE} | changes)


def test_the_prior_of_a_linear_kernel_is_recovered(unchanged):
    model, x, state = nn.Linear(3, 2).double(), torch.randn(40, 3), torch.get_rng_state()
    with unchanged(model):
        found = sublace.functional_prior(model, x, lambda x: x @ x.T / 9 + 4, steps=100, draws=256)
    assert torch.equal(state, torch.get_rng_state())
    assert found == pytest.approx({"weight": 9, "bias": 1 / 4}, rel=0.05)
    functions = sublace.prior(model, NOISE, prior_precision=found)
    assert functions.covariance()[0, 0] == pytest.approx(1 / 9, rel=0.05)


class Erf(nn.Module):
    def forward(self, x):
        return x.erf()


def test_the_prior_of_the_arcsine_kernel_is_recovered():
    """Williams (1997) gives the covariance of a layer of erf units in closed form."""

    def kernel(x):
        products = 2 * (4 * x.double() @ x.double().T + 1)
        norms = (1 + products.diagonal()).sqrt()
        return 2 / torch.pi * (products / norms / norms[:, None]).asin()

    model = nn.Sequential(nn.Linear(1, 32), Erf(), nn.Linear(32, 1, bias=False))
    found = sublace.functional_prior(model, torch.linspace(-2, 2, 16)[:, None], kernel, steps=150)
    assert found == pytest.approx({"0.weight": 1 / 4, "0.bias": 1, "2.weight": 32}, rel=0.2)


@pytest.mark.filterwarnings("ignore:The prior's functions")
def test_draws_that_run_one_at_a_time_give_the_same_prior():
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)).double()
    problem = model, torch.randn(8, 2), lambda x: (-torch.cdist(x, x)).exp()
    together, apart = (
        sublace.functional_prior(*problem, steps=4, draws=8, memory=memory)
        for memory in (None, 999)
    )
    assert apart == pytest.approx(together, rel=1e-6)


def test_it_warns_of_a_process_that_the_network_cannot_match():
    with pytest.warns(UserWarning, match="still far from the process"):
        sublace.functional_prior(
            nn.Linear(1, 1), torch.randn(9, 1), lambda x: torch.eye(9), steps=9
        )


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("rbf", "cannot be called"),
        (lambda x, other: x @ other.T, "with one batch"),
        (lambda x: x, r"returned shape \(4, 2\)"),
        (lambda x: torch.cdist(x, x), "not a covariance"),
        (lambda x: x @ x.T * torch.nan, "not a covariance"),
    ],
)
def test_a_kernel_must_give_a_covariance(kernel, message):
    with pytest.raises(sublace.SublaceError, match=message):
        sublace.functional_prior(nn.Linear(2, 1), torch.randn(4, 2), kernel)


def test_targets_among_the_inputs_are_not_blamed_on_the_kernel():
    with pytest.raises(sublace.SublaceError, match="argument"):
        sublace.functional_prior(nn.Linear(2, 1), (torch.eye(2), torch.ones(2)), lambda x: x @ x.T)


@pytest.mark.parametrize(
    ("precisions", "expected"),
    [
        ([1.0, 2.0], 2.0),
        ([1.0, 2.0, 3.0, 4.0], {"2.weight": 3.0, "2.bias": 4.0}),
        (range(1, 8), torch.tensor([5.0, 6.0, 7.0])),
    ],
    ids=["layers", "parameters", "weights"],
)
def test_a_contrastive_prior_reports_the_last_layers_own_precisions(precisions, expected):
    model = nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 1))
    data, given = (torch.randn(20, 1), torch.randn(20, 1)), torch.tensor(precisions).double()
    posterior = sublace.noise_contrastive(model, data, NOISE, prior_precision=given, steps=2)
    torch.testing.assert_close(posterior.prior_precision, expected, check_dtype=False)
