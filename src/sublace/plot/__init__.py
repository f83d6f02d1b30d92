"""Plots. Each draws on the matplotlib axes `ax`, or on new ones, and returns them."""

from sublace.plot.subsets import kept_variance, layer_spread, overlap, wasserstein_distance

__all__ = ["kept_variance", "layer_spread", "overlap", "wasserstein_distance"]
