"""One Gaussian kernel on CIFAR-10's pixels, and on the features of a CNN that was never trained."""

import os
import sys
from itertools import product
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn.functional import one_hot

import sublace

BANDWIDTHS = 1 / 8, 1 / 4, 1 / 2, 1, 2, 4  # in units of the mean squared distance
RIDGES = 0.01, 0.1, 1


def read(name, count=None):
    with np.load(Path(os.environ["SUBLACE_DATA"], "cifar10", f"{name}.npz")) as file:
        images, labels = torch.tensor(file["images"][:count]), torch.tensor(file["labels"][:count])
    return images.permute(0, 3, 1, 2) / 255, labels


def untrained_cnn(filters):
    convolution = nn.Conv2d(3, filters, 3, bias=False)
    return nn.Sequential(convolution, nn.ReLU(), nn.MaxPool2d(3, 2), nn.AdaptiveAvgPool2d(4))


@torch.no_grad()
def squared_distances(network, images, known):
    """(image, training image), between standardised features. The first `known` are to train on."""
    features = torch.cat([network(some - 0.5).flatten(1) for some in images.split(25)])
    spread, centre = torch.std_mean(features[:known], 0)
    features = (features - centre) / (spread + 1e-6)
    distances = torch.cdist(features, features[:known]).square_()
    return distances.div_(distances[:known].mean())


def regress(distances, labels, new, bandwidth, ridge):
    """The mean of a Gaussian process that is fitted to one-hot labels, at the rows `new`."""
    count = len(labels)
    kernel = (distances[:count, :count] / -bandwidth).exp_()
    kernel.diagonal().add_(ridge)
    weights = torch.cholesky_solve(one_hot(labels, 10) - 0.1, torch.linalg.cholesky(kernel))
    return (distances[new, :count] / -bandwidth).exp() @ weights


def tune(distances, labels):
    """The bandwidth and ridge that best classify the last fifth, and its scores and labels."""
    held = slice(len(labels) * 4 // 5, len(labels))
    scores = {
        setting: regress(distances, labels[: held.start], held, *setting)
        for setting in product(BANDWIDTHS, RIDGES)
    }
    best = max(scores, key=lambda setting: (scores[setting].argmax(1) == labels[held]).sum())
    return best, (scores[best], labels[held])


def classify(distances, labels, test_labels):
    """Score the test images, which are the last rows, after training on the first."""
    setting, held_out = tune(distances, labels)
    scores = regress(distances, labels, slice(-len(test_labels), None), *setting)
    # Regression gives scores. The held-out ones teach sublace to turn them into probabilities.
    identity = nn.Linear(10, 10, bias=False)
    nn.init.eye_(identity.weight)
    posterior = sublace.calibrate(identity, held_out, "categorical", shifts=None)
    return sublace.evaluate(posterior, (scores, test_labels))


def draw(results, nearest, train, test, path):
    figure = Figure(figsize=(10, 3.9), layout="constrained")
    curves, queries, *panels = figure.subplots(1, 4, width_ratios=[7, 1, 4, 4])
    for name, scores in results.items():
        accuracies = [100 * each["accuracy"] for each in scores.values()]
        curves.semilogx(list(scores), accuracies, "o-", label=name)
    curves.set_xticks(list(scores), [f"{count:,}" for count in scores])
    curves.set(xlabel="Training images", ylabel="Test accuracy (%)")
    curves.minorticks_off()
    curves.grid(alpha=0.3)
    curves.legend()

    def show(axis, title, images, right):  # (row, column, colour, height, width) and (row, column)
        axis.set(title=title, xlim=(0, images.shape[1]), ylim=(len(images), 0))
        axis.set_axis_off()
        for row, column in np.ndindex(right.shape):
            box = column + 0.04, column + 0.96, row + 0.86, row + 0.02
            axis.imshow(images[row, column].permute(1, 2, 0).numpy(), extent=box, aspect=1.1)
            if right[row, column]:
                axis.fill_between(box[:2], row + 0.88, row + 0.95, color="limegreen", linewidth=0)

    images, labels = (each[:6, None] for each in test)
    show(queries, "Test", images, labels < 0)
    for axis, (name, rows) in zip(panels, nearest.items(), strict=True):
        show(axis, f"Nearest: {name}", train[0][rows[:6]], train[1][rows[:6]] == labels)
    figure.savefig(path, dpi=90)


def main(counts=(100, 300, 1000, 3000, 10_000), filters=512, path="random_features.png"):
    torch.manual_seed(0)
    train, test = read("train", max(counts)), read("test", 1000)
    images, known = torch.cat([train[0], test[0]]), len(train[0])
    results, nearest = {}, {}
    print(f"{'':<14}{'images':>7}{'accuracy':>10}{'log-likelihood':>16}")
    for name, network in {"pixels": nn.Identity(), "untrained CNN": untrained_cnn(filters)}.items():
        distances = squared_distances(network, images, known)
        nearest[name] = distances[known:].topk(4, largest=False).indices
        results[name] = {n: classify(distances, train[1][:n], test[1]) for n in counts}
        for n, scores in results[name].items():
            print(f"{name:<14}{n:>7}{scores['accuracy']:>10.3f}{scores['log_likelihood']:>16.3f}")
    draw(results, nearest, train, test, path)
    return results, {name: train[1][rows] == test[1][:, None] for name, rows in nearest.items()}


QUICK = {"counts": (100, 300), "filters": 32}

if __name__ == "__main__":
    main(**QUICK if "--quick" in sys.argv else {})
