"""Scores the network alone and its posterior on digits rotated by each angle."""

from dataclasses import dataclass

from torch import Tensor

from sublace import Posterior
from sublace.cli.demo.digits import rotate

ANGLES = range(0, 91, 15)
SHOWN_ANGLES = ANGLES[::2]
METHODS = {"map": "network alone", "glm": "posterior"}
"""The name to show for each `method` of `Posterior.predict` that is compared."""


@dataclass(frozen=True)
class Scores:
    """How well one predictor does on the digits at one angle."""

    nll: float
    """The mean negative log-likelihood, in nats."""
    accuracy: float
    confidence: float
    """The mean probability of the predicted class."""


Comparison = dict[str, dict[int, Scores]]
"""The scores by predictive method, and then by angle."""


def compare(posterior: Posterior, images: Tensor, labels: Tensor) -> Comparison:
    """Score the network alone and the posterior on the images, rotated by each of `ANGLES`."""
    turned = {angle: rotate(images, angle) for angle in ANGLES}
    return {
        method: {angle: _score(posterior, turned[angle], labels, method) for angle in ANGLES}
        for method in METHODS
    }


def _score(posterior: Posterior, images: Tensor, labels: Tensor, method: str) -> Scores:
    """Score the predictions that the posterior makes by `method` against the labels."""
    prediction = posterior.predict(images, method=method, progress=False)
    confidence, guess = prediction.probs.max(-1)
    nll, accuracy = -prediction.log_prob(labels).mean(), (guess == labels).double().mean()
    return Scores(float(nll), float(accuracy), float(confidence.mean()))
