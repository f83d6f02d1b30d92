"""Measures of how good a subset is, which `sublace.plot` draws, and of a model's complexity."""

from sublace.evaluation.diagnostics import (
    kept_variance,
    layer_spread,
    overlap,
    wasserstein_distance,
)
from sublace.evaluation.learning_coefficient import learning_coefficient

__all__ = [
    "kept_variance",
    "layer_spread",
    "learning_coefficient",
    "overlap",
    "wasserstein_distance",
]
