"""Weights that follow a Wiener process, against a Kalman filter written out in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

import sublace
from sublace import SublaceError

NOISE, PRIOR = 0.3, 2.0
LIKELIHOOD = sublace.Gaussian(NOISE)


def kalman_step(mean, covariance, x, y, drift):
    """The textbook form, with a gain and no precision."""
    design = torch.cat([x, torch.ones(len(x), 1)], 1)
    covariance = covariance + drift * torch.eye(len(mean))
    innovation = design @ covariance @ design.T + NOISE**2 * torch.eye(len(x))
    gain = covariance @ design.T @ innovation.inverse()
    return mean + gain @ (y[:, 0] - design @ mean), covariance - gain @ design @ covariance


def wandering(steps, rows=4):
    weights = torch.randn(3, 1).double()
    for _ in range(steps):
        weights, x = weights + 0.3 * torch.randn(3, 1), torch.randn(rows, 3).double()
        yield x, x @ weights + NOISE * torch.randn(rows, 1)


def start_filter(first, **options):
    mean, covariance = kalman_step(
        torch.zeros(4).double(), torch.eye(4).double() / PRIOR, *first, 0
    )
    vector_to_parameters(mean.clone(), (model := nn.Linear(3, 1).double()).parameters())
    posterior = sublace.laplace(model, first, LIKELIHOOD, prior_precision=PRIOR, **options)
    return model, posterior, mean, covariance


def network():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).double()


@pytest.mark.parametrize("structure", ["full", "low_rank"])
@pytest.mark.parametrize("drift", [1e-12, 0.09, 1e3])
def test_a_linear_model_is_a_kalman_filter(structure, drift, unchanged):
    first, *later = wandering(5)
    model, posterior, mean, covariance = start_filter(first, structure=structure)
    with unchanged(model):
        for x, y in later:
            posterior = posterior.update((x, y), drift=drift)
            mean, covariance = kalman_step(mean, covariance, x, y, drift)
            assert_close(posterior.covariance(), covariance, rtol=1e-6, atol=1e-7)
            assert_close(posterior.subset.gather(posterior.mean()), mean, rtol=1e-6, atol=1e-6)
    assert_close(posterior.predict(x).mean[:, 0], x @ mean[:3] + mean[3], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "fit",
    [
        *({"structure": name} for name in ("full", "diag", "kfac", "ekfac")),
        {"structure": "low_rank", "rank": 4},
        {"structure": "full", "prior_precision": torch.linspace(0.5, 9, 26)},
        {"structure": "low_rank", "prior_precision": torch.linspace(0.5, 9, 26)},
        {"size": 6, "remainder": False},
        {"size": 6},
        {"size": 0},
    ],
    ids=lambda fit: " ".join(str(each)[:8] for each in fit.values()),
)
def test_a_step_adds_its_variance_to_every_coordinate(fit):
    method = sublace.subnetwork if "size" in fit else sublace.laplace
    fit = {"prior_precision": PRIOR} | fit
    posterior = method(network(), next(wandering(1, 60)), LIKELIHOOD, **fit)
    structure = posterior._backend.fit.structure
    expected = structure.dense().inverse() + 0.2 * torch.eye(len(structure.subset)).double()
    assert_close(structure.drifted(0.2).dense().inverse(), expected)


@pytest.mark.parametrize("structure", ["full", "diag", "kfac"])
def test_a_network_moves_to_the_mode_of_the_new_posterior(structure):
    model, (first, (x, y)) = network(), wandering(2, 20)
    options = {"structure": structure, "prior_precision": PRIOR}
    before = sublace.laplace(model, first, LIKELIHOOD, **options)
    (moved := copy.deepcopy(model)).load_state_dict(before.update((x, y), drift=0.01).mean())
    change = parameters_to_vector(moved.parameters()) - parameters_to_vector(model.parameters())
    precision = (before.covariance() + 0.01 * torch.eye(26)).inverse()
    loss = (moved(x) - y).square().sum() / NOISE**2 + change @ precision @ change
    assert parameters_to_vector(torch.autograd.grad(loss, moved.parameters())).norm() < 1e-2
    assert change.norm() > 0.1


def test_the_default_posterior_tracks_a_moving_target():
    first, *later, (x, y) = wandering(8, 40)
    model = sublace.train(network(), first, LIKELIHOOD, epochs=100)
    still = tracking = sublace.subnetwork(model, first, LIKELIHOOD)
    for data in later:
        still, tracking = still.update(data), tracking.update(data, drift=0.05)
    assert tracking.predict(x).log_prob(y).mean() > still.predict(x).log_prob(y).mean() + 1


def test_a_given_model_is_the_mean():
    first, second = wandering(2)
    model, posterior, mean, covariance = start_filter(first)
    updated = posterior.update(second, drift=0.1, model=model)
    assert_close(updated.covariance(), kalman_step(mean, covariance, *second, 0.1)[1])
    assert_close(updated.subset.gather(updated.mean()), mean)
    with pytest.raises(SublaceError, match="after a drift"):
        updated.log_evidence()


def test_a_drifted_posterior_loads_beside_the_users_own_model(tmp_path, unchanged):
    first, second, third = wandering(3, 30)
    model, path = network(), tmp_path / "posterior.safetensors"
    posterior = sublace.subnetwork(model, first, LIKELIHOOD, size=6).update(second, drift=0.1)
    for each in (posterior.update(third), sublace.calibrate(posterior, third)):
        each.save(path)
        with unchanged(model):
            loaded = sublace.load(path, model)
        for a, b in [(each, loaded), (each.update(first, drift=1), loaded.update(first, drift=1))]:
            assert_close(a.predict(first[0]).mean, b.predict(first[0]).mean)
            assert_close(a.predict(first[0]).total, b.predict(first[0]).total)


@pytest.mark.parametrize("drift", [-1, float("nan"), float("inf"), "1", None, True])
def test_a_bad_drift_is_refused(drift):
    with pytest.raises(SublaceError, match="drift must be"):
        start_filter(data := next(wandering(1)))[1].update(data, drift=drift)


@pytest.mark.parametrize("structure", ["inf", "kernel", "implicit"])
def test_a_structure_that_cannot_drift_says_so(structure):
    with pytest.raises(SublaceError, match="cannot hold the covariance after a drift"):
        start_filter(data := next(wandering(1)), structure=structure)[1].update(data, drift=1)
