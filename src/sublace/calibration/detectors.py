"""Turns an input's distances from the training data into one number, its novelty."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

PER_LAYER = 5
"""A layer's features, as logarithms: the Mahalanobis distance to the predicted class and its ratio
to that of the nearest other class, the same two for the centroids, and the activation's length.
After all the layers' comes the last layer's distance to the nearest centroid by the angle alone."""

FARTHEST = 30.0
"""The logarithm that stands for a distance which overflowed."""

_RIDGE = 0.01


class Usual(NamedTuple):
    """The features of held-out examples, in whose standard deviations a novelty is measured.

    The novelty is the sum of three detectors (Stouffer et al. 1949): the mean of all the distances,
    how unusual the features are jointly, and the distance by angle. To that is added how much
    longer the activations are than any held-out example's, which their directions cannot show.
    """

    log_mean: Tensor
    log_deviation: Tensor
    mean: Tensor
    deviation: Tensor
    root: Tensor
    """The (feature, feature) matrix that whitens the standardised logarithms."""
    detector_mean: Tensor
    detector_deviation: Tensor
    longest: Tensor

    @classmethod
    def fit(cls, features: Tensor) -> Self:
        """Describe the (example, feature) features of held-out examples."""
        log_mean, log_deviation = _measure(features)
        scores = ((features - log_mean) / log_deviation).double()
        # With few examples the correlations are chance, and the ridge takes over.
        ridge = _RIDGE + (features.shape[1] / len(features)) ** 2
        root = inverse_root(scores.T @ scores / len(scores), ridge).to(features)
        mean, deviation = _measure(features.clamp(max=FARTHEST).exp())
        usual = cls(log_mean, log_deviation, mean, deviation, root, *torch.zeros(3))
        detectors, length = usual._detect(features)
        mean, deviation = _measure(detectors)
        return usual._replace(
            detector_mean=mean, detector_deviation=deviation, longest=length.max()
        )

    def score(self, features: Tensor) -> Tensor:
        """Return the (example,) novelty."""
        detectors, length = self._detect(features)
        standardised = (detectors - self.detector_mean) / self.detector_deviation
        return standardised.sum(1) + (length - self.longest).clamp(min=0)

    def _detect(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (example, 3) detectors, and the layers' (example,) mean length."""
        scores = (features.clamp(max=FARTHEST).exp() - self.mean) / self.deviation
        layers = torch.unflatten(scores[:, :-1], 1, (-1, PER_LAYER)).mean(1)
        whitened = (features - self.log_mean) / self.log_deviation @ self.root
        detectors = layers[:, :4].mean(1), whitened.square().sum(1).log1p(), scores[:, -1]
        return torch.stack(detectors, 1), layers[:, 4]


def mean_log_distance(features: Tensor) -> Tensor:
    """Return each example's mean, over the layers, of its two log distances to its own class."""
    return torch.unflatten(features[:, :-1], 1, (-1, PER_LAYER))[..., [0, 2]].mean((1, 2))


def inverse_root(covariance: Tensor, ridge: float) -> Tensor:
    """Return a matrix R for which R R^T is the inverse of `covariance + ridge I`."""
    values, vectors = torch.linalg.eigh(covariance)
    root: Tensor = vectors * (values.clamp(min=0) + ridge).rsqrt()
    return root.contiguous()  # as it is once loaded, since another layout rounds differently


def _measure(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's mean and deviation, which is kept above the values' own rounding."""
    return values.mean(0), values.std(0, correction=0) + 1e-3 * values.abs().mean(0).clamp(min=1e-2)
