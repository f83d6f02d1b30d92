"""What comes from SGD's iterates: SWAG, snapshots, a selection rule and two subspaces."""

import copy

import pytest
import torch
from oracle import assert_exact
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import sublace
from sublace.training.trajectory import Trajectory

LIKELIHOOD = sublace.Gaussian(0.5)


def problem(*middle):
    model = nn.Sequential(nn.Linear(2, 3), *middle, nn.Tanh(), nn.Linear(3, 1)).double()
    x = torch.randn(32, 2, dtype=torch.float64)
    return model, (x, x[:, :1].sin() + 0.3 * torch.randn(32, 1))


def weights_of(model):
    return parameters_to_vector(model.parameters()).detach()


@pytest.fixture
def changes(monkeypatch):
    """Fills with the iterates of any run of SGD, less the weights that it started from."""
    seen, iterates = [], Trajectory.iterates

    def watched(*arguments):
        for change in iterates(*arguments):
            seen.append(change.clone())
            yield change

    monkeypatch.setattr(Trajectory, "iterates", watched)
    return seen


def assert_swag(posterior, iterates, rank):
    mean, covariance = iterates.mean(0), iterates.var(0, correction=0).diag()
    if rank:
        last = iterates[-rank:] - mean
        covariance = (covariance + last.T @ last / (rank - 1)) / 2
    assert_exact(posterior.subset.gather(posterior.mean()), mean)
    stored = posterior._backend.changes
    low_rank = stored.root.T @ stored.root if rank else 0
    assert_exact(stored.deviations.square().diag() + low_rank, covariance)
    draws = torch.stack([posterior.subset.gather(draw) for draw in posterior.sample(3000)])
    assert_exact(draws.T.cov(), covariance, 0.1)
    assert ((draws.mean(0) - mean).abs() < 0.1 * covariance.diagonal().sqrt()).all()


@pytest.mark.parametrize("rank", [0, 4])
def test_a_collector_has_the_moments_of_its_iterates(rank):
    model, data = problem()
    collector = sublace.SwagCollector(model, rank=rank)
    iterates = 3 + torch.randn(9, 13, dtype=torch.float64).cumsum(0) / 10
    for iterate in iterates:
        vector_to_parameters(iterate.clone(), model.parameters())
        collector.collect()
    posterior = collector.posterior(data, LIKELIHOOD)
    assert_swag(posterior, iterates, rank)
    assert ("low-rank" in posterior.summary()) == bool(rank)


def test_a_collector_needs_two_iterates():
    model, data = problem()
    collector = sublace.SwagCollector(model)
    collector.collect()
    with pytest.raises(sublace.SublaceError, match="Collect more"):
        collector.posterior(data, LIKELIHOOD)


def test_swag_has_the_moments_of_its_iterates_and_predicts_at_their_mean(changes):
    model, (x, y) = problem()
    posterior = sublace.swag(model, (x, y), "gaussian", epochs=8, rank=5)
    iterates = weights_of(model) + torch.stack(changes)
    assert_swag(posterior, iterates, 5)
    assert_exact(posterior.likelihood.noise, (model(x) - y).square().mean(0).sqrt())
    vector_to_parameters(iterates.mean(0), (swa := copy.deepcopy(model)).parameters())
    assert_exact(posterior.predict(x, method="mean").mean, swa(x))


def test_the_iterates_are_those_of_torchs_sgd(changes):
    model, (x, y) = problem()
    options = {"batch_size": 32, "learning_rate": 0.02, "prior_precision": 8.0}
    sublace.swag(model, (x, y), LIKELIHOOD, epochs=4, **options)
    start = weights_of(model)
    optimiser = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=8 / 32)
    for change in changes:
        optimiser.zero_grad()
        ((model(x) - y).square().mean() / (2 * 0.5**2)).backward()
        optimiser.step()
        assert_exact(start + change, weights_of(model))


def test_snapshots_are_the_ends_of_the_cycles(changes):
    model, data = problem()
    posterior = sublace.snapshots(model, data, LIKELIHOOD, cycles=3, epochs=1)
    draws = torch.stack([posterior.subset.gather(draw) for draw in posterior.sample(3)])
    assert_exact(draws, weights_of(model) + torch.stack(changes))
    with pytest.raises(sublace.SublaceError, match="holds 3 draws"):
        posterior.sample(4)


@pytest.mark.parametrize(
    ("method", "options"), [(sublace.swag, {"draws": 3}), (sublace.snapshots, {"cycles": 3})]
)
def test_each_draw_has_its_own_batch_norm_statistics_without_dropout(method, options):
    model, (x, y) = problem(nn.Dropout(), nn.BatchNorm1d(3))
    posterior = method(model, (x, y), LIKELIHOOD, epochs=3, batch_size=32, **options)
    draws = [*posterior.sample(3), posterior.mean()]
    outputs = [*posterior.predict(x).output_draws, posterior.predict(x, method="mean").mean]
    for draw, output in zip(draws, outputs, strict=True):
        hidden = x @ draw["0.weight"].T + draw["0.bias"]
        assert_exact(draw["2.running_mean"], hidden.mean(0))
        assert_exact(draw["2.running_var"], hidden.var(0))
        assert_exact(output, functional_call(model.eval(), draw, x))


def test_the_rule_takes_the_weights_that_vary_most(changes):
    subset = sublace.select(*problem(), LIKELIHOOD, size=4, rule="swag_variance")
    assert subset.indices.tolist() == sorted(torch.stack(changes).var(0).topk(4).indices.tolist())


def test_a_trajectorys_subspace_is_its_principal_components(changes):
    subspace = sublace.trajectory_subspace(*problem(), LIKELIHOOD, size=3, epochs=10)
    components = torch.linalg.eigh(torch.stack(changes).T.cov()).eigenvectors.flip(1)[:, :3]
    assert_exact(subspace.project(components.T).abs(), torch.eye(3), 1e-6)


def test_a_curves_plane_holds_the_other_model_and_a_way_round_the_barrier():
    x = torch.linspace(-2, 2, 64, dtype=torch.float64)[:, None]
    model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)).double()
    model = sublace.train(model, (x, y := (2 * x).sin()), "gaussian", learning_rate=0.1)
    other, spare = copy.deepcopy(model), copy.deepcopy(model)
    with torch.no_grad():  # the same function, with its units in another order
        for parameter, axis in zip(other.parameters(), (0, 0, 1), strict=False):
            parameter.copy_(parameter.roll(1, axis))
    plane = sublace.curve_subspace(model, other, (x, y), "gaussian")
    across = weights_of(other) - weights_of(model)
    assert_exact(plane.lift(across.norm() * torch.eye(2).double()[0]), across)

    def loss(*coordinates):
        change = across.norm() * plane.lift(torch.tensor(coordinates).double())
        vector_to_parameters(weights_of(model) + change, spare.parameters())
        return (spare(x) - y).square().mean().item()

    times = torch.linspace(0.1, 0.9, 9).tolist()
    curved = max(min(loss(time, height / 40) for height in range(40)) for time in times)
    assert curved < max(loss(time, 0) for time in times) / 5
    for wrong, message in ((model, "same weights"), (nn.Linear(1, 1), "same architecture")):
        with pytest.raises(sublace.SublaceError, match=message):
            sublace.curve_subspace(model, wrong, (x, y), "gaussian")
