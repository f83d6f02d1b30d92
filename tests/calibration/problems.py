"""Small trained networks, and draws from the distributions that they were trained on."""

import functools

import torch
from torch import nn

import sublace

CENTRES = 2.5 * torch.eye(3, 6)


def blobs(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (count,), generator=generator)
    return CENTRES[labels] + torch.randn(count, 6, generator=generator), labels


def wave(count, seed):
    """A sine with a gap between -1 and 2, in which it makes half a turn."""
    generator = torch.Generator().manual_seed(seed)
    x = 5 * torch.rand(count, 1, generator=generator) - 3.5
    x = x + 3 * (x > -1)
    return x, (2 * x).sin() + 0.1 * torch.randn(count, 1, generator=generator)


def _train(data, likelihood, outputs, epochs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(data[0].shape[1], 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU())
    model.append(nn.Linear(24, outputs))
    return sublace.train(model, data, likelihood, epochs=epochs, learning_rate=0.02, batch_size=300)


@functools.cache
def classifier():
    return _train(blobs(300, 0), "categorical", 3, 100)


@functools.cache
def regressor():
    return _train(wave(300, 0), "gaussian", 1, 500)


@functools.cache
def calibrated_classifier(rows=1000):
    return sublace.calibrate(classifier(), blobs(rows, 1), "categorical", data=blobs(300, 0))


@functools.cache
def default_regression():
    return sublace.subnetwork(regressor(), wave(300, 0), "gaussian", validation=wave(200, 1))


def nll(posterior, data, **options):
    return -float(posterior.predict(data[0], **options).log_prob(data[1]).mean())
