"""Measures of how good a subset is. `sublace.plot` draws each of them."""

from sublace.evaluation.diagnostics import (
    kept_variance,
    layer_spread,
    overlap,
    wasserstein_distance,
)

__all__ = ["kept_variance", "layer_spread", "overlap", "wasserstein_distance"]
