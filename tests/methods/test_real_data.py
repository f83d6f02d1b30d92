"""Networks trained on public data get uncertainty that behaves."""

import gzip

import numpy as np
import torch
import zoo
from torch import nn

import sublace


def train(model, batches, loss, epochs, rate):
    optimiser = torch.optim.Adam(model.parameters(), lr=rate, weight_decay=1e-4)
    for inputs, targets in epochs * batches:
        optimiser.zero_grad()
        loss(model(inputs), targets).backward()
        optimiser.step()


def read_idx(path, header, count):
    with gzip.open(path) as file:
        return torch.frombuffer(bytearray(file.read(header + count)[header:]), dtype=torch.uint8)


def test_snelson_is_calibrated_on_the_data_and_unsure_away_from_them(data_file):
    table = np.loadtxt(data_file("snelson/snelson.csv"), delimiter=",", skiprows=1, dtype="float32")
    inputs, targets = torch.from_numpy(table[:, :1] - 3), torch.from_numpy(table[:, 1])
    model = nn.Sequential(nn.Linear(1, 24), nn.Tanh(), nn.Linear(24, 1), nn.Flatten(0))
    data, held_out = (inputs[:140], targets[:140]), (inputs[140:], targets[140:])
    train(model, [data], nn.functional.mse_loss, epochs=800, rate=0.03)

    posterior = sublace.laplace(model, data, "gaussian", structure="full")
    metrics = sublace.evaluate(posterior, held_out)
    assert 0.2 < posterior.likelihood.noise.item() < 0.36
    assert metrics["rmse"] < 0.36
    assert 0.8 <= metrics["coverage"] <= 0.99
    far = posterior.predict(torch.tensor([[-6.0], [6.0]])).epistemic
    assert far.min() > 10 * posterior.predict(held_out[0]).epistemic.median()


def test_a_subnetwork_tempers_a_classifier_on_rotated_mnist(data_file, tmp_path):
    pixels = read_idx(data_file("mnist/train-images-idx3-ubyte.gz"), 16, 1300 * 28 * 28)
    images = pixels.view(-1, 1, 28, 28) / 255
    labels = read_idx(data_file("mnist/train-labels-idx1-ubyte.gz"), 8, 1300).long()
    model = nn.Sequential(
        *(nn.Conv2d(1, 6, 5, stride=2), nn.BatchNorm2d(6), nn.ReLU(inplace=True)),
        *(nn.Conv2d(6, 8, 5, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10)),
    )
    data = zoo.batches(images[:1000], labels[:1000], 50)
    train(model, data, nn.functional.cross_entropy, epochs=6, rate=0.01)

    fitted = sublace.subnetwork(model, data, "categorical", size=400, rule="magnitude")
    assert "generic" not in fitted.summary()
    fitted.save(tmp_path / "mnist.safetensors")
    posterior = sublace.load(tmp_path / "mnist.safetensors", model)

    clean, rotated = images[1000:], images[1000:].rot90(1, (2, 3))
    accuracy = (model.eval()(clean).argmax(-1) == labels[1000:]).float().mean()
    assert accuracy > 0.75
    assert sublace.evaluate(posterior, (clean, labels[1000:]))["accuracy"] > accuracy - 0.02
    alone, tempered = (
        sublace.evaluate(posterior, (rotated, labels[1000:]), method=method)
        for method in ("map", "glm")
    )
    assert tempered["log_likelihood"] > alone["log_likelihood"]
    assert tempered["calibration_error"] < alone["calibration_error"]
    assert posterior.predict(rotated).epistemic.mean() > posterior.predict(clean).epistemic.mean()
