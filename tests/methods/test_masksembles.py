"""Masksembles: its masks, its training beside a true ensemble's, and its file."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import sublace
from sublace.base.randomness import seeded
from sublace.training.masks import draw_masks


def network(bias=True):
    hidden = nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(6, 1, bias=bias)).double()


def regression():
    x = torch.randn(20, 2).double()
    return x, x[:, :1].sin()


@pytest.mark.parametrize("count", [2, 4, 7])
@pytest.mark.parametrize("overlap", [0, 0.1, 0.5, 0.9])
def test_the_masks_have_the_chosen_overlap(count, overlap):
    with seeded(0):
        masks = draw_masks(count, 100, overlap).double()
    shared, sizes = masks @ masks.T, masks.sum(1)
    assert masks.any(0).all() and sizes.max() - sizes.min() <= 1
    found = (shared.sum() - shared.trace()) / (count - 1) / sizes.sum()
    assert found == pytest.approx(overlap, abs=0.01)


def test_with_no_overlap_it_is_an_ensemble_of_networks_trained_apart(unchanged):
    model, (x, y) = network(bias=False), regression()
    options = {"masks": 2, "overlap": 0, "epochs": 20, "learning_rate": 0.02, "weight_decay": 0}
    with unchanged(model):
        posterior = sublace.masksembles(model, (x, y), sublace.Gaussian(1.0), **options)
    for found, draw in zip(posterior.predict(x).output_draws, posterior.sample(2), strict=True):
        one, two = draw["2.weight"].any(0), draw["4.weight"].any(0)
        first, first_bias, second, second_bias, last = (p.detach() for p in model.parameters())
        own = first[one], first_bias[one], second[two][:, one], second_bias[two], last[:, two]

        def run(own=own):
            hidden = 2 * functional.linear(x, *own[:2]).tanh()
            return 2 * functional.linear(hidden, *own[2:4]).tanh() @ own[4].T

        adam = torch.optim.Adam([each.requires_grad_() for each in own], 0.02)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 20)
        for _ in range(20):
            adam.zero_grad()
            ((run() - y).square().mean() / 4).backward()  # the share of one member in two
            adam.step()
            schedule.step()
        torch.testing.assert_close(found, run().detach(), rtol=1e-9, atol=1e-9)


def test_each_mask_has_its_own_statistics_and_all_are_saved(tmp_path):
    layers = nn.Conv1d(4, 6, 1), nn.ReLU(), nn.Conv1d(6, 4, 3), nn.BatchNorm1d(4, momentum=1.0)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 3))
    x, labels, state = torch.randn(20, 4, 3), torch.arange(20) % 3, torch.get_rng_state()
    posterior = sublace.masksembles(model, (x, labels), "categorical", epochs=2, learning_rate=1e-9)
    assert torch.equal(state, torch.get_rng_state())
    assert "inputs of 2.weight, 5.weight" in posterior.summary()  # and not of the data
    posterior.save(tmp_path / "file")
    loaded = sublace.load(tmp_path / "file", model)
    assert torch.equal(loaded.predict(x).probs, posterior.predict(x).probs)
    for found, draw in zip(loaded.predict(x).output_draws, loaded.sample(4), strict=True):
        model.load_state_dict(draw)
        torch.testing.assert_close(model.eval()(x), found)
        torch.testing.assert_close(model[:3](x).mean((0, 2)), draw["3.running_mean"])


def test_the_noise_is_that_of_the_residuals_and_the_draws_are_functions():
    data, (x, y) = regression(), regression()
    posterior = sublace.masksembles(
        network(), data, "gaussian", layers="4", validation=(x, y), epochs=2
    )
    prediction = posterior.predict(x)
    noise = (prediction.mean - y).square().mean(0).sqrt()
    torch.testing.assert_close(posterior.likelihood.noise, noise)
    torch.testing.assert_close(sublace.derive(posterior, x).mean, prediction.mean)
    with pytest.raises(sublace.SublaceError, match="has 4 masks"):
        posterior.sample(5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"masks": 1}, "2 or more"),
        ({"overlap": 1}, "below 1"),
        ({"overlap": 0.999}, "keeps every unit"),
        ({"masks": 7}, "The model has no hidden units"),
        ({"layers": "0"}, "'0.weight' has no hidden units"),
    ],
)
def test_masks_that_would_show_nothing_are_refused(options, message):
    with pytest.raises(sublace.SublaceError, match=message):
        sublace.masksembles(network(), regression(), "gaussian", **options)
