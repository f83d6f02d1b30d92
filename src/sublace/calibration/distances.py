"""How far an input's activations lie from those of the training data.

At each of a few layers there are Mahalanobis distances to the classes' means (Lee et al. 2018) and
distances to the nearest of some centroids, which stand in for the nearest neighbours of Sun et al.
(2022). All come from one forward pass. A centroid is the mean of at least three examples, unless
its class has fewer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sublace.calibration.detectors import FARTHEST, PER_LAYER, Usual, inverse_root
from sublace.calibration.landmarks import Landmarks
from sublace.calibration.step import Step
from sublace.data.batch import Batch
from sublace.likelihoods import Likelihood
from sublace.model.activations import summarise_layers
from sublace.model.probing import nearly_equal
from sublace.model.recorder import OUTPUT
from sublace.model.runner import Runner
from sublace.prediction.prediction import Prediction

_MOST_LAYERS = 8
# Wider activations are averaged down to this many numbers. The last layer may keep more.
_WIDTH, _LAST_WIDTH = 256, 1024
_CENTROIDS = 512
_LEAST_MEMBERS = 3
_EXAMPLES_PER_CLASS = 8
# As a share of the mean variance, so that a direction which the data never use stays finite.
_RIDGE = 0.01


@dataclass(frozen=True, eq=False)
class Distances(Step):
    """Measures each input against the training data, and sets the prediction's `novelty`."""

    name = "distances"
    adaptive = reads_inputs = True

    layers: list[str]
    classes: int
    """How many classes have means of their own, or 1 if an example has no single label."""
    centres: list[Tensor]
    """For each layer, the (feature,) mean activation."""
    roots: list[Tensor]
    """For each layer, the (feature, feature) matrix that whitens the spread within a class."""
    means: list[Tensor]
    """For each layer, the (class, feature) means."""
    centroids: list[Tensor]
    """For each layer, (centroid, feature) points. A last entry holds the last layer's by angle."""
    owners: list[Tensor]
    """For each entry of `centroids`, the (centroid,) class of each."""
    usual: list[Tensor] = field(default_factory=list)
    """The fields of a `Usual`."""

    @classmethod
    def fit(
        cls, runner: Runner, likelihood: Likelihood, chunks: Sequence[Batch], logits: bool
    ) -> Self:
        """Summarise labelled training `chunks`. `logits` says if the model's outputs are those."""
        names = _choose_layers(runner, chunks[0])
        summaries, labels, classes = [], [], 1
        for chunk in chunks:
            output, found = summarise_layers(runner, chunk, [*names, OUTPUT])
            summaries.append({n: narrow(v, min(v.shape[1], _LAST_WIDTH)) for n, v in found.items()})
            if logits and (truth := likelihood.one_label(output, chunk)) is not None:
                labels.append(truth.argmax(1))
                classes = truth.shape[1]
        names = [name for name in names if all(name in each for each in summaries)] or [OUTPUT]
        columns = {name: [each[name] for each in summaries] for name in names}
        widths = [_WIDTH] * (len(columns) - 1) + [_LAST_WIDTH]
        activations = [
            torch.cat([narrow(each, min(width, column[0].shape[1])) for each in column]).double()
            for column, width in zip(columns.values(), widths, strict=True)
        ]
        if len(labels) < len(chunks) or classes * _EXAMPLES_PER_CLASS > len(activations[0]):
            labels, classes = [activations[0].new_zeros(len(activations[0]), dtype=torch.long)], 1
        label = torch.cat(labels)
        parts = zip(*(_fit_layer(each, label, classes) for each in activations), strict=True)
        centres, roots, means, centroids, owners = map(list, parts)
        by_angle = _cluster_by_class(functional.normalize(activations[-1]), label, classes)
        centroids, owners = [*centroids, by_angle[0]], [*owners, by_angle[1]]
        real = (
            [t.to(runner.network.dtype) for t in ts] for ts in (centres, roots, means, centroids)
        )
        centres, roots, means, centroids = real
        return cls(list(columns), classes, centres, roots, means, centroids, owners)

    def with_usual(self, features: Tensor) -> Self:
        """Return the step with the (example, feature) `features` of held-out examples as usual."""
        return replace(self, usual=list(Usual.fit(features)))

    def observe(self, runner: Runner, likelihood: Likelihood, batch: Batch) -> Tensor:
        return self.measure(*summarise_layers(runner, batch, self.layers), likelihood)

    @property
    def watched_layers(self) -> list[str]:
        return self.layers

    def measure(self, output: Tensor, found: dict[str, Tensor], likelihood: Likelihood) -> Tensor:
        """Return the (example, feature) distances, from a pass's output and layers' summaries."""
        examples, columns = output.shape[0], []
        if self.classes > 1:
            predicted = likelihood.class_scores(output).reshape(examples, -1).argmax(1, True)
            is_own = predicted == torch.arange(self.classes, device=output.device)
        for number, name in enumerate(self.layers):
            centre, root = self.centres[number].to(output), self.roots[number].to(output)
            activation = narrow(found.get(name, centre.expand(examples, -1)), len(centre))
            point = _normalise(activation - centre, self.classes)
            means, centroids, origin = self._landmarks[number]
            for distances in (means.log_distances(point @ root), centroids.log_distances(point)):
                if self.classes > 1:
                    own = distances.gather(1, predicted)
                    columns += [own, own - distances.masked_fill(is_own, math.inf).amin(1, True)]
                else:
                    columns += [distances, 0 * distances]
            columns.append(origin.log_distances(activation))
        by_angle = self._by_angle.log_distances(functional.normalize(activation))
        features = torch.cat([*columns, by_angle], 1).nan_to_num(FARTHEST, FARTHEST)
        if all(name in found for name in self.layers):
            return features
        # A layer that a model skipped for these inputs says nothing either way.
        ran = [name in found for name in self.layers for _ in range(PER_LAYER)]
        measured = torch.tensor([*ran, ran[-1]], device=output.device)
        return features.where(measured, self.usual[0].to(output) if self.usual else 0)

    @cached_property
    def _landmarks(self) -> list[tuple[Landmarks, Landmarks, Landmarks]]:
        """For each layer: the classes' whitened means, their centroids, and the centre."""
        layers = zip(
            self.means, self.roots, self.centroids, self.owners, self.centres, strict=False
        )
        return [
            (
                Landmarks.of(means @ root, torch.arange(self.classes), self.classes),
                Landmarks.of(centroids, owners, self.classes),
                Landmarks.of(centre[None]),
            )
            for means, root, centroids, owners, centre in layers
        ]

    @cached_property
    def _by_angle(self) -> Landmarks:
        """The last layer's centroids by angle, of any class."""
        return Landmarks.of(self.centroids[-1])

    def score_novelty(self, features: Tensor) -> Tensor:
        """Return the (example,) novelty of what `observe` returned."""
        return Usual(*(each.to(features) for each in self.usual)).score(features.detach())

    def __call__(self, prediction: Prediction) -> Prediction:
        assert prediction._features is not None
        return replace(prediction, _novelty=self.score_novelty(prediction._features).clone)

    def describe(self) -> dict[str, str]:
        return {"novelty": f"distances from the training data at {len(self.layers)} layers"}


def find_distances(steps: Sequence[Step]) -> Distances | None:
    """Return the step that measures the inputs, if there is one among these."""
    return next((step for step in steps if isinstance(step, Distances)), None)


def _choose_layers(runner: Runner, batch: Batch) -> list[str]:
    """Name a few layers from the first to the last, or the output if the model shows none.

    A layer counts only if an example's summary is the same in any company, which rules out those
    that see time-major or routed rows, or padding that no mask marks.
    """
    if not runner.divisible(batch):
        return [OUTPUT]
    few = runner.sample(batch)
    together, *alone = (
        summarise_layers(runner, each)[1] for each in (few, few[:1], few[1:2], few[2:])
    )
    epsilon = torch.finfo(runner.network.input_dtype).eps
    names = [
        name
        for name, summary in together.items()
        if all(name in each and each[name].shape[1] == summary.shape[1] for each in alone)
        and nearly_equal(summary, torch.cat([each[name] for each in alone]), epsilon)
    ]
    layers = [name for name in names if name != OUTPUT] or [OUTPUT]
    places = np.linspace(len(layers) - 1, 0, min(len(layers), _MOST_LAYERS)).round()
    return [layers[int(place)] for place in reversed(places)]


def _fit_layer(activations: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, ...]:
    """Return one layer's centre, whitening root, class means, centroids and their classes."""
    centre = activations.mean(0)
    points = _normalise(activations - centre, classes)
    means = _mean_by_group(points, labels, classes)[0]
    covariance = (gaps := points - means[labels]).T @ gaps / len(points)
    ridge = (_RIDGE + points.shape[1] / len(points) / 4) * float(covariance.diagonal().mean())
    root = inverse_root(covariance, ridge or 1.0)
    return centre, root, means, *_cluster_by_class(points, labels, classes)


def _cluster_by_class(points: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return k-means centroids of each class's points, and the class of each (Lloyd 1982)."""
    found = {}
    for label in labels.unique().tolist():
        own = points[labels == label]
        centroids = own[: max(1, min(_CENTROIDS // classes, len(own) // (_LEAST_MEMBERS + 1)))]
        for _ in range(5):  # the points come in a random order, so the first ones are a fair start
            nearest = torch.addmm(centroids.square().sum(1), own, centroids.T, alpha=-2).argmin(1)
            centroids, counts = _mean_by_group(own, nearest, len(centroids))
            centroids = centroids[counts >= min(_LEAST_MEMBERS, int(counts.max()))]
        found[label] = centroids
    sizes = torch.tensor([len(each) for each in found.values()])
    return torch.cat(list(found.values())), torch.tensor(list(found)).repeat_interleave(sizes)


def _mean_by_group(points: Tensor, groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the mean of the points in each of `count` groups, and how many each has."""
    sums = points.new_zeros(count, points.shape[1]).index_add_(0, groups, points)
    sizes = groups.bincount(minlength=count)
    return sums / sizes.clamp(min=1)[:, None], sizes


def _normalise(centred: Tensor, classes: int) -> Tensor:
    """Scale a classifier's activations to length one, since their direction tells the class."""
    return functional.normalize(centred) if classes > 1 else centred


def narrow(activations: Tensor, width: int) -> Tensor:
    """Average neighbouring features of (example, feature) activations until `width` are left."""
    same = activations.shape[1] == width
    return activations if same else functional.adaptive_avg_pool1d(activations, width)
