"""Plots of predictions and of subsets.

Each draws on the matplotlib axes `ax`, or on new ones, and returns them.
"""

from sublace.plot.predictions import band, reliability, risk_coverage, shift, uncertainty_map
from sublace.plot.subsets import kept_variance, layer_spread, overlap, wasserstein_distance

__all__ = [
    "band",
    "kept_variance",
    "layer_spread",
    "overlap",
    "reliability",
    "risk_coverage",
    "shift",
    "uncertainty_map",
    "wasserstein_distance",
]
