"""The Gaussian prior on the weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor, nn

from sublace.base.errors import SublaceError
from sublace.base.files import Contents
from sublace.base.transfers import send
from sublace.model.network import Network
from sublace.priors.precisions import PriorPrecision, is_automatic, resolve_precisions
from sublace.subsets import Subset
from sublace.subsets.flat import pick_weights

__all__ = [
    "Precisions",
    "Prior",
    "PriorMean",
    "PriorPrecision",
    "is_automatic",
    "make_prior",
    "offset_from_mean",
    "resolve_precisions",
]

PriorMean = float | Tensor | Mapping[str, Tensor] | nn.Module | None
Precisions = float | dict[str, float] | Tensor
"""A prior's precision as a posterior reports it: shared, by parameter name, or for each weight."""


@dataclass(frozen=True)
class Prior:
    """A Gaussian prior N(mean, I / precision) on each part of a subset.

    A part is the coordinates of one parameter, block or subspace. Every field has an entry for
    each part.
    """

    precisions: tuple[float, ...]
    """The precision, or the least one if each weight has its own."""
    sizes: tuple[int, ...]
    """The number of coordinates."""
    distances: tuple[float, ...]
    """The squared distance from the mean to the trained weights."""
    relative: tuple[float, ...] = ()
    """The factors by which the precisions differ from a shared one, where a layer has units."""
    per_weight: tuple[Tensor, ...] = ()
    """The (coordinate,) precisions in float64 on the CPU, if each weight has its own."""
    offsets: tuple[Tensor, ...] = ()
    """The (coordinate,) trained weights less the mean on the CPU, if a mean was given.

    Only the evidence under a precision for each weight needs more than the `distances`.
    """

    def with_precisions(self, values: Sequence[Tensor]) -> Self:
        """Return the prior with the same mean, and the `values` from `resolve_precisions`."""
        values, per_weight = [each.detach() for each in values], tuple[Tensor, ...]()
        if any(each.dim() for each in values):
            parts = zip(values, self.sizes, strict=True)
            per_weight = tuple(each.expand(size).clone() for each, size in parts)
        least = tuple(float(each.min()) for each in values)
        return replace(self, precisions=least, relative=(), per_weight=per_weight)

    @property
    def uniform(self) -> bool:
        """Whether all the coordinates share one precision."""
        return not self.per_weight and len(set(self.precisions)) == 1

    @property
    def values(self) -> list[Tensor]:
        """The precisions in the form that `with_precisions` takes."""
        return list(self.per_weight or torch.tensor(self.precisions, dtype=torch.float64))

    def in_units(self, subset: Subset, units: Mapping[str, float]) -> Self:
        """Return the prior with each parameter's standard deviation multiplied by its unit."""
        relative = tuple(max(units.get(n, 1.0) for n in names) ** -2 for names in subset.members)
        if set(relative) == {1.0}:
            return self
        precisions = tuple(d * r for d, r in zip(self.precisions, relative, strict=True))
        return replace(self, precisions=precisions, relative=relative)

    @property
    def factors(self) -> tuple[float, ...]:
        """The `relative` precisions, which are all one if there are none."""
        return self.relative or (1.0,) * len(self.sizes)

    def diagonal(self, like: Tensor) -> Tensor:
        """Return the precision of each coordinate, in the dtype and on the device of `like`."""
        if self.per_weight:
            return send(torch.cat(self.per_weight).to(like.dtype), like.device)
        values = send(torch.tensor(self.precisions, dtype=like.dtype), like.device)
        sizes = send(torch.tensor(self.sizes), like.device)
        return values.repeat_interleave(sizes, output_size=sum(self.sizes))

    def at(self, indices: Tensor) -> Tensor:
        """Return the precisions of the coordinates at `indices`, in float64."""
        if self.per_weight:
            return torch.cat(self.per_weight).to(indices.device)[indices]
        stops = indices.new_tensor(self.sizes).cumsum(0)
        parts = torch.searchsorted(stops, indices, right=True)
        return indices.new_tensor(self.precisions, dtype=torch.float64)[parts]

    def scaled(self, factor: float) -> Self:
        """Return the prior with every precision multiplied by `factor`."""
        precisions = tuple(factor * each for each in self.precisions)
        per_weight = tuple(factor * each for each in self.per_weight)
        return replace(self, precisions=precisions, per_weight=per_weight)

    def drifted(self, variance: float) -> Self:
        """Return the prior with `variance` added to that of every coordinate."""
        return self.with_precisions([each / (1 + variance * each) for each in self.values])

    def by_name(self, subset: Subset) -> Precisions:
        """Return the one precision, that of each parameter by name, or those of the weights."""
        if self.per_weight:
            return torch.cat(self.per_weight)
        if self.uniform:
            return self.precisions[0]
        parts = zip(subset.members, self.precisions, strict=True)
        return {name: precision for names, precision in parts for name in names}

    def describe(self) -> str:
        """Return the precision, or the range of the precisions, as text for a summary."""
        return f"precision {_describe_range(self.values)}"

    def describe_parts(self) -> list[str]:
        """Return each part's precision, or the range of its weights' precisions, as text."""
        return [_describe_range([each]) for each in self.values]

    def log_density(self) -> float:
        """Return the log density at the trained weights, where each part has one precision.

        It leaves out the powers of 2 pi, which cancel in the evidence.
        """
        assert not self.per_weight
        parts = zip(self.precisions, self.sizes, self.distances, strict=True)
        return sum(size * math.log(d) - d * distance for d, size, distance in parts) / 2

    def encode(self) -> Contents:
        """Return the header and the tensors that a file holds of it."""
        header = {key: getattr(self, key) for key in ("precisions", "distances", "relative")}
        vectors = {"per_weight": self.per_weight, "offsets": self.offsets}
        return header, {key: torch.cat(parts) for key, parts in vectors.items() if parts}

    @classmethod
    def decode(cls, contents: Contents, sizes: Sequence[int]) -> Self:
        """Rebuild the prior over parts of these `sizes` from what `encode` returned."""
        fields: dict[str, Any] = {key: tuple(each) for key, each in contents[0].items()}
        fields |= {key: vector.split(list(sizes)) for key, vector in contents[1].items()}
        return cls(sizes=tuple(sizes), **fields)


def make_prior(
    network: Network, subset: Subset, precision: PriorPrecision, mean: PriorMean
) -> Prior:
    """Build the prior on `subset` from a user's `prior_precision` and `prior_mean`.

    A precision that is to be tuned starts at 1.
    """
    precisions = resolve_precisions(network, subset, precision)
    offsets = offset_from_mean(network, subset, mean).split(subset.sizes)
    distances = [float(torch.linalg.vector_norm(p, dtype=torch.float64)) ** 2 for p in offsets]
    if not math.isfinite(sum(distances)):
        raise SublaceError("prior_mean holds NaN or infinity. Give it finite values.")
    kept = tuple(p.cpu() for p in offsets) if mean is not None and subset.support is subset else ()
    prior = Prior((), tuple(subset.sizes), tuple(distances), offsets=kept)
    return prior.with_precisions(precisions)


def offset_from_mean(network: Network, subset: Subset, mean: PriorMean) -> Tensor:
    """Return the trained weights less the prior's mean, as a vector of the subset's coordinates."""
    weights = {name: network.parameters[name].detach() for name in subset.names}
    if isinstance(mean, Tensor):
        flat, centre = subset.support.gather(weights), mean.detach()
        if centre.dim() > 1:
            raise SublaceError(
                f"prior_mean has the shape {tuple(centre.shape)}. Flatten it, or pass a state dict."
            )
        if centre.numel() != 1:
            centre = pick_weights(network, subset, centre, "prior_mean")
        return subset.project(flat - centre.to(flat))
    if mean is not None:
        weights = {name: _widen(w) - _look_up_mean(mean, name, w) for name, w in weights.items()}
    return subset.gather(weights)


def _describe_range(values: Sequence[Tensor]) -> str:
    """Return the least of some precisions as text, and the largest too if that differs."""
    low, high = min(float(each.min()) for each in values), max(float(each.max()) for each in values)
    return f"{low:.4g}" + (f" to {high:.4g}" if high > low else "")


def _widen(weight: Tensor) -> Tensor:
    """Return a weight in at least float32."""
    return weight.to(torch.promote_types(weight.dtype, torch.float32))


def _look_up_mean(mean: PriorMean, name: str, weight: Tensor) -> Tensor | float:
    """Return the prior mean of the parameter `name`, from a number, a state dict or a model."""
    if isinstance(mean, Real):
        return float(mean)
    if isinstance(mean, nn.Module):
        mean = dict(mean.named_parameters(remove_duplicate=False))
    centre = mean.get(name) if isinstance(mean, Mapping) else None
    if not isinstance(centre, Tensor) or centre.shape != weight.shape:
        raise SublaceError(
            f"prior_mean has no tensor {name!r} of shape {tuple(weight.shape)}. Pass a number, "
            "a flat tensor, a state dict or a model of the same architecture."
        )
    return centre.detach().to(weight.device)
