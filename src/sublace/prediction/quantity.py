"""The distribution of a function of a network's outputs."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from sublace.base import memory
from sublace.base.errors import SublaceError, probability
from sublace.model.outputs import Outputs

# A function counts as linear if it is so at this many draws, stretched this far either way.
_PROBES, _STRETCH = 8, 4.0
_MOST_BEND = 1e-5

Function = Callable[[Tensor], Any]


@dataclass(frozen=True, eq=False, repr=False)
class Quantity:
    """The posterior distribution of a derived quantity, from `derive`.

    Examples:
        >>> import torch, sublace
        >>> x, y = torch.randn(20, 2), torch.randn(20, 1)
        >>> posterior = sublace.laplace(torch.nn.Linear(2, 1), (x, y), "gaussian")
        >>> rates = sublace.derive(posterior, x[:3], torch.exp, samples=50)
        >>> rates.exact, rates.var.shape, rates.cov.shape, rates.draws.shape
        (False, torch.Size([3, 1]), torch.Size([3, 3]), torch.Size([50, 3, 1]))
    """

    mean: Tensor
    """The mean, in the shape that the function returned."""
    var: Tensor
    """The variance, in the same shape."""
    draws: Tensor
    """Draws of the quantity, along a new first axis."""
    exact: bool
    """Whether it is a Gaussian in closed form. Otherwise its intervals come from the `draws`."""
    _covariance: Callable[[], Tensor]

    def __repr__(self) -> str:
        source = "exact" if self.exact else f"{len(self.draws)} draws"
        return f"Quantity({source}, {tuple(self.mean.shape)})"

    @cached_property
    def cov(self) -> Tensor:
        """The (entry, entry) covariance of the flattened quantity."""
        needed = 4 * self.mean.numel() * self.mean.nbytes
        memory.require(needed, self.mean.device, "This covariance", "Derive fewer numbers.")
        return self._covariance()

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Return the central interval that holds each entry with posterior probability `level`.

        Args:
            level: A probability between 0 and 1.

        Returns:
            The lower and the upper ends, each in the shape of `mean`.
        """
        tail = (1 - probability("level", level)) / 2
        if self.exact:
            reach = NormalDist().inv_cdf(1 - tail) * self.var.sqrt()
            return self.mean - reach, self.mean + reach
        # On average the k-th of n draws has a share k / (n + 1) of the distribution below it.
        if not (rank := math.floor(tail * (len(self.draws) + 1) + 1e-9)):
            message = f"{len(self.draws)} draws are too few for this level, so this is their range."
            warnings.warn(f"{message} Use more draws or members, or a lower level.", stacklevel=2)
            rank = 1
        ordered = self.draws.sort(0).values
        return ordered[rank - 1], ordered[-rank]


@dataclass(frozen=True, eq=False)
class GaussianOutputs:
    """A Gaussian over the outputs of some examples, whose covariance need not be written out."""

    mean: Tensor
    """The (example, *output) mean."""
    draw: Callable[[int], Tensor]
    """Gives up to so many (draw, example, *output) draws."""
    project: Callable[[Tensor], Tensor]
    """Gives the covariance of the outputs' inner products with (row, example, *output) rows."""
    most_rows: int
    """How many rows `project` can afford."""


def apply_to_draws(function: Function, draws: Tensor) -> Quantity:
    """Return the quantity whose draws are the `function` of each of these draws of the outputs."""
    values = [_call(function, draw) for draw in draws]
    if len({value.shape for value in values}) > 1:
        raise SublaceError("The function's result changes shape between draws. Keep it to one.")
    if not (stacked := torch.stack(values)).isfinite().all():
        raise SublaceError(
            "The function is NaN or infinite at some draws of the outputs. Make it finite for all "
            "the outputs that the posterior allows, as by clamping before a logarithm."
        )
    mean = stacked.mean(0)
    gaps = (stacked - mean).reshape(len(stacked), -1) / len(stacked) ** 0.5
    return Quantity(mean, gaps.square().sum(0).view_as(mean), stacked, False, lambda: gaps.T @ gaps)


def apply_to_gaussian(
    function: Function, outputs: GaussianOutputs, samples: int, seed: int
) -> Quantity:
    """Return a linear function's distribution in closed form, and any other's from draws."""
    if (linear := _find_rows(function, outputs)) is None:
        return apply_to_draws(function, outputs.draw(samples))
    mean, covariance = linear[0], outputs.project(linear[1]).to(linear[0])
    flat = mean.reshape(1, -1)
    groups = torch.arange(mean.numel(), device=mean.device)[None]
    gaussian = Outputs.from_covariance(flat, groups, covariance[None])
    draws = gaussian.sample(samples, seed).reshape(samples, *mean.shape)
    return Quantity(mean, gaussian.var.view_as(mean), draws, True, covariance.clone)


def mix_quantities(members: Sequence[Quantity]) -> Quantity:
    """Return the equal mixture of an ensemble's quantities, by the law of total variance."""
    like = members[0].mean
    if any(member.mean.shape != like.shape for member in members):
        raise SublaceError("The members' outputs differ in shape. Make them predict the same.")
    means = torch.stack([member.mean.to(like) for member in members])
    gaps = (means - means.mean(0)).reshape(len(means), -1) / len(means) ** 0.5
    within = torch.stack([member.var.to(like) for member in members]).mean(0)
    # A member with fewer draws repeats them, so that all weigh the same.
    rows = torch.arange(max(len(member.draws) for member in members))
    draws = torch.cat([member.draws[rows % len(member.draws)].to(like) for member in members])

    def covariance() -> Tensor:
        return sum(
            (member._covariance().to(like) / len(means) for member in members), gaps.T @ gaps
        )

    var = within + gaps.square().sum(0).view_as(like)
    return Quantity(means.mean(0), var, draws, False, covariance)


def _find_rows(function: Function, outputs: GaussianOutputs) -> tuple[Tensor, Tensor] | None:
    """Return a function's value at the mean, and its (entry, example, *output) Jacobian there.

    Return None unless it is linear as far as the outputs range, and has few enough entries.
    """
    centre = outputs.mean
    with torch.enable_grad():
        point = centre.clone().requires_grad_()
        try:
            value = _call(function, point)
            if not value.requires_grad or value.numel() > outputs.most_rows:
                return None
            grads = [torch.autograd.grad(v, point, retain_graph=True)[0] for v in value.flatten()]
        except RuntimeError:  # as when it goes through NumPy. A true fault recurs on the draws.
            return None
    value, rows = value.detach(), torch.stack(grads)
    steps = _STRETCH * (outputs.draw(_PROBES) - centre)
    points = centre + torch.cat([steps, -steps])
    found = [_call(function, each) for each in points]
    if any(each.shape != value.shape for each in found):
        return None
    matrix, flat = rows.reshape(len(rows), -1).T, points.reshape(len(points), -1)
    expected = (flat - centre.flatten()) @ matrix  # (probe, entry)
    errors = (torch.stack(found) - value).reshape(len(points), -1) - expected
    rounding = (
        4 * torch.finfo(centre.dtype).eps * (flat.abs() @ matrix.abs() + value.flatten().abs())
    )
    linear = (errors.abs() <= _MOST_BEND * expected.abs().amax(0) + rounding).all()
    return (value, rows) if linear and rows.isfinite().all() else None


def _call(function: Function, outputs: Tensor) -> Tensor:
    """Apply a user's function to a copy of the outputs, and return real numbers in their dtype."""
    value = function(outputs.clone())
    if not isinstance(value, Tensor) or value.is_complex() or not value.numel():
        found = f"a {type(value).__name__}"
        found = "an empty or complex tensor" if isinstance(value, Tensor) else found
        raise SublaceError(
            f"The function returned {found}. Return one real tensor, and stack several results."
        )
    return value.to(outputs)
