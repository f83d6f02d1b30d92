"""The three image classifiers of the study of shift, with their data."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import nn

import sublace
from studies import data, models
from studies.images import Augmented
from studies.results import stored

MEMBERS = 5
"""Networks 0 to 2 are reported on, 3 and 4 served for development, and all are the ensemble."""
SEEDS = range(3)


@dataclass(frozen=True)
class Task:
    title: str
    source: str
    train_rows: int
    validation_rows: int

    def split(self, classes: range = range(10)) -> list[data.Labelled]:
        """Return the training and the validation examples of those classes, numbered from zero."""
        images, labels = _images(self.source, "train")
        ends = [self.train_rows, self.train_rows + self.validation_rows]
        parts = zip(images.tensor_split(ends)[:2], labels.tensor_split(ends), strict=False)
        return [only(part, classes) for part in parts]

    def test(self) -> data.Labelled:
        return _images(self.source, "test")

    def network(self, seed: int, classes: range = range(10)) -> nn.Module:
        """Return a network that was trained on those classes, from disk if it is there."""
        name = f"shift/{self.title}/network-{seed}-{classes.start}-{classes.stop}"
        return stored(name, lambda: self._train(seed, classes))

    def _train(self, seed: int, classes: range) -> nn.Module:
        train, lenet = self.split(classes)[0], self.title.startswith("LeNet")
        model = models.lenet(seed) if lenet else models.resnet(train[0].shape[1], 8, seed)
        model[-1] = nn.Linear(model[-1].in_features, len(classes))
        batches = train if lenet else Augmented(train, flips=self.source == "cifar10")
        rate = 3e-3 if lenet else 0.01
        return sublace.train(
            model, batches, "categorical", epochs=20, learning_rate=rate, seed=seed
        )


TASKS = [
    Task("LeNet, MNIST", "mnist", 10_000, 2000),
    Task("ResNet-8, MNIST", "mnist", 5000, 2000),
    Task("ResNet-8, CIFAR-10", "cifar10", 7000, 2000),
]


def only(examples: data.Labelled, classes: range) -> data.Labelled:
    images, labels = examples
    kept = torch.isin(labels, torch.tensor(classes))
    return images[kept], labels[kept] - classes.start


@cache
def _images(source: str, part: str) -> data.Labelled:
    if source == "cifar10":
        return data.cifar10(part)
    return data.images(source, "train" if part == "train" else "t10k")
