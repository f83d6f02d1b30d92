"""Priors in which groups of parts share a precision, which is the form that tuning searches."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sublace.priors import Prior, PriorPrecision
from sublace.subsets import Subset

Vector = NDArray[np.float64]
PRECISION_RANGE = 1e-6, 1e10


def prior_groups(subset: Subset, tuning: PriorPrecision) -> list[int]:
    """Return, for each part of a subset, the number of the group whose precision it shares.

    Each layer is a group if `tuning` is "evidence_per_layer". Otherwise there is one group.
    """
    layers = [part.layer if tuning == "evidence_per_layer" else "" for part in subset.parts]
    numbers = {layer: number for number, layer in enumerate(dict.fromkeys(layers))}
    return [numbers[layer] for layer in layers]


def prior_at(prior: Prior, groups: Sequence[int], precisions: Vector) -> Prior:
    """Return the prior in which each part has the precision of its group, `precisions[group]`."""
    parts = zip(groups, prior.factors, strict=True)
    return replace(prior, precisions=tuple(float(precisions[g]) * factor for g, factor in parts))


def typical_precisions(prior: Prior, groups: Sequence[int]) -> Vector:
    """Return for each group the precision under which its trained weights are a typical draw.

    That is their count over their squared distance from the mean. The precision that maximises
    the evidence is never larger.
    """
    distances = np.maximum(np.bincount(groups, np.multiply(prior.distances, prior.factors)), 1e-300)
    return np.clip(np.bincount(groups, prior.sizes) / distances, *PRECISION_RANGE)
