"""The Gaussian prior on the weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real

import torch
from torch import Tensor, nn

from sublace.errors import SublaceError, one_of, positive_number
from sublace.network import Network
from sublace.subsets import Subset, matching

PriorPrecision = float | str | Mapping[str, float]
PriorMean = float | Mapping[str, Tensor] | nn.Module | None

TUNED = ("auto", "evidence", "evidence_per_layer")


@dataclass(frozen=True)
class Prior:
    """N(mean, I / precision) on each part of a subset. Every field has one entry for each."""

    precisions: tuple[float, ...]
    sizes: tuple[int, ...]
    distances: tuple[float, ...]
    """The squared distance from the mean to the trained weights: all that is needed of the mean."""

    def diagonal(self, like: Tensor) -> Tensor:
        """(coordinate,): each weight's precision."""
        sizes = torch.tensor(self.sizes, device=like.device)
        return like.new_tensor(self.precisions).repeat_interleave(sizes)

    def at(self, indices: Tensor) -> Tensor:
        """The precisions of some coordinates, in float64."""
        stops = indices.new_tensor(self.sizes).cumsum(0)
        parts = torch.searchsorted(stops, indices, right=True)
        return indices.new_tensor(self.precisions, dtype=torch.float64)[parts]

    def times(self, factor: float) -> Prior:
        return replace(self, precisions=tuple(factor * each for each in self.precisions))

    def by_name(self, subset: Subset) -> float | dict[str, float]:
        """One precision, or one for each parameter where they differ."""
        if len(set(self.precisions)) == 1:
            return self.precisions[0]
        parts = zip(subset.members, self.precisions, strict=True)
        return {name: precision for names, precision in parts for name in names}

    def describe(self) -> str:
        low, high = min(self.precisions), max(self.precisions)
        return f"precision {low:.4g}" + (f" to {high:.4g}" if high > low else "")

    def log_density(self) -> float:
        """At the trained weights, without the powers of 2 pi that cancel in the evidence."""
        parts = zip(self.precisions, self.sizes, self.distances, strict=True)
        return sum(size * math.log(d) - d * distance for d, size, distance in parts) / 2


def make_prior(
    network: Network, subset: Subset, precision: PriorPrecision, mean: PriorMean
) -> Prior:
    """The prior that the arguments describe. One that is to be tuned starts at precision 1."""
    precisions = resolve_precisions(network, subset, precision)
    pieces = from_mean(network, subset, mean).split(subset.sizes)
    distances = [float(torch.linalg.vector_norm(p, dtype=torch.float64)) ** 2 for p in pieces]
    if not math.isfinite(sum(distances)):
        raise SublaceError("prior_mean holds NaN or infinity. Give it finite values.")
    return Prior(precisions, tuple(subset.sizes), tuple(distances))


def from_mean(network: Network, subset: Subset, mean: PriorMean) -> Tensor:
    """(coordinate,): the trained weights less the prior's mean."""
    weights = {name: network.parameters[name].detach() for name in subset.names}
    if mean is not None:
        weights = {name: _wide(w) - _centre(mean, name, w) for name, w in weights.items()}
    return subset.gather(weights)


def resolve_precisions(
    network: Network, subset: Subset, precision: PriorPrecision
) -> tuple[float, ...]:
    if isinstance(precision, str):
        one_of("prior_precision", precision, TUNED)
        precision = 1.0
    if isinstance(precision, Mapping):
        return _by_glob(network, subset, precision)
    return (positive_number("prior_precision", precision),) * len(subset.parts)


def _by_glob(network: Network, subset: Subset, globs: Mapping[str, float]) -> tuple[float, ...]:
    matches = {glob: matching(network, glob) for glob in globs}
    precisions: dict[str, float] = {}
    for glob in sorted(globs, key=lambda glob: len(matches[glob])):  # the narrowest glob wins
        value = positive_number(f"prior_precision[{glob!r}]", globs[glob])
        precisions = dict.fromkeys(matches[glob], value) | precisions
    for name in subset.names:
        if name not in precisions:
            raise SublaceError(
                f"prior_precision has no glob that matches {name!r}. Add one, or a default '*'."
            )
    for first, *others in subset.members:
        if differing := [name for name in others if precisions[name] != precisions[first]]:
            raise SublaceError(
                f"The subset's coordinates mix {first!r} and {differing[0]!r}, which must then "
                "share a prior. Give them the same one, or pass this mapping when selecting."
            )
    return tuple(precisions[names[0]] for names in subset.members)


def _wide(weight: Tensor) -> Tensor:
    return weight.to(torch.promote_types(weight.dtype, torch.float32))


def _centre(mean: PriorMean, name: str, weight: Tensor) -> Tensor | float:
    if isinstance(mean, Real):
        return float(mean)
    if isinstance(mean, nn.Module):
        mean = dict(mean.named_parameters(remove_duplicate=False))
    centre = mean.get(name) if isinstance(mean, Mapping) else None
    if not isinstance(centre, Tensor) or centre.shape != weight.shape:
        raise SublaceError(
            f"prior_mean has no tensor {name!r} of shape {tuple(weight.shape)}. Pass a number, "
            "a state dict or a model of the same architecture."
        )
    return centre.detach().to(weight.device)
