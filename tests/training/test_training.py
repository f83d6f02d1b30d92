"""Training to a MAP estimate."""

import pytest
import torch
import zoo
from oracle import assert_exact
from torch import nn

import sublace
from sublace.training.descent import Descent


def line():
    x = torch.randn(40, 3, dtype=torch.float64)
    return nn.Linear(3, 1, bias=False).double(), x, x.sum(1, True) + torch.randn(40, 1)


@pytest.mark.parametrize(("likelihood", "noise"), [("gaussian", 1), (sublace.Gaussian(2), 2)])
def test_it_reaches_the_ridge_solution(likelihood, noise):
    model, x, y = line()
    trained = sublace.train(
        model, (x, y), likelihood, epochs=300, learning_rate=0.1, weight_decay=0.5
    )
    expected = torch.linalg.solve(x.T @ x + 0.5 * 40 * noise**2 * torch.eye(3), x.T @ y)
    assert_exact(trained.weight.T, expected, 1e-5)


def test_it_stops_early_at_the_best_weights(monkeypatch):
    model, x, y = line()
    nn.init.zeros_(model.weight)
    losses, held_out = [], Descent.held_out_loss
    monkeypatch.setattr(
        Descent, "held_out_loss", lambda *a: losses.append(held_out(*a)) or losses[-1]
    )
    options = {"epochs": 1000, "learning_rate": 0.05, "patience": 2}
    trained = sublace.train(model, (x, y), "gaussian", validation=(x, y / 2), **options)
    final = -torch.distributions.Normal(trained(x), 1).log_prob(y / 2).sum()
    assert len(losses) < 50 and losses[0] > min(losses) == pytest.approx(final.item())


def test_it_trains_a_copy_and_only_what_is_trainable(unchanged):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    model[0].requires_grad_(False)
    data, random = (torch.randn(20, 3), torch.arange(20) % 2), torch.get_rng_state()
    with unchanged(model):
        trained = sublace.train(model, data, "categorical", epochs=2, batch_size=8)
        with torch.inference_mode():
            again = sublace.train(model, data, "categorical", epochs=2, batch_size=8)
    assert torch.equal(torch.get_rng_state(), random) and not trained.training
    for name, value in trained.state_dict().items():
        assert torch.equal(value, again.state_dict()[name])
        assert torch.equal(value, model.state_dict()[name]) == name.startswith("0.")
    assert [p.requires_grad for p in trained.parameters()] == [False] * 2 + [True] * 4
    assert all(p.grad is None for p in trained.parameters())


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize(
    "name", ["batch_norm", "squeezed_scalar", "packed_sequences", "embedding_sparse"]
)
@pytest.mark.parametrize("method", [sublace.train, sublace.swag])
def test_an_example_that_is_left_over_does_no_harm(method, name, held, monkeypatch):
    if not held:
        monkeypatch.setattr("sublace.training.minibatches.Minibatches._all_at_once", lambda _: None)
    case = zoo.build(name)
    options = {"validation": case.data[-1:]} if method is sublace.train else {"draws": 1}
    method(
        case.model,
        case.data,
        case.likelihood,
        epochs=2,
        batch_size=2,
        learning_rate=1e-3,
        **options,
    )


def test_divergence_and_faulty_data_are_told_apart():
    model, x, y = line()
    with pytest.raises(sublace.SublaceError, match="diverged"):
        sublace.swag(model, (x, y), "gaussian", learning_rate=1e6)
    x[25, 0] = torch.nan
    with pytest.raises(sublace.SublaceError, match=r"batch 2 .* inputs hold NaN"):
        sublace.train(model, zoo.batches(x, y, 10), "gaussian")
