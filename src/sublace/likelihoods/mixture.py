"""The predictive of an ensemble, which is an equal mixture of its members' predictives."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.likelihoods.links import ClassPredictive
from sublace.likelihoods.predictive import Predictive
from sublace.likelihoods.values import ValuePredictive
from sublace.model.outputs import Outputs


def mix_predictives(members: Sequence[Predictive]) -> Predictive:
    """Return the equal mixture of several predictives of the same targets."""
    first = members[0]
    if len(shapes := {tuple(member.outputs.mean.shape) for member in members}) > 1:
        raise SublaceError(
            f"The ensemble's members give outputs of different shapes, {sorted(shapes)}. They must "
            "all predict the same targets."
        )
    if len({member.likelihood.shift_invariant for member in members}) > 1:
        raise SublaceError(
            "Some of the ensemble's members predict one class, and others a label for each output. "
            "Give all members the same kind of likelihood."
        )
    kind = _MixedClasses if isinstance(first, ClassPredictive) else _MixedValues
    outputs = _pool_outputs([member.outputs for member in members])
    return kind(first.likelihood, outputs, "mc", first.samples, first.seed, members=members)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Mixed(Predictive):
    """An equal mixture of the `members`' predictives, with their pooled `outputs` as its own."""

    members: Sequence[Any]

    def sample(self, count: int, seed: int) -> Tensor:
        """Return (draw, example, ...) targets, with all the examples of a draw from one member."""
        random = np.random.default_rng(seed)
        draws = torch.stack([m.sample(count, int(random.integers(2**62))) for m in self.members])
        return draws[random.integers(len(draws), size=count), np.arange(count)]

    def scaled(self, factor: float) -> Predictive:
        return replace(self, members=[member.scaled(factor) for member in self.members])

    def widened(self, factor: float) -> Predictive:
        return replace(self, members=[member.widened(factor) for member in self.members])

    def require_noise(self) -> None:
        for member in self.members:
            member.require_noise()


class _MixedClasses(_Mixed, ClassPredictive):  # type: ignore[misc]
    """A mixture of predictives of labels, in which the members' disagreement is epistemic."""

    @cached_property
    def log_probs(self) -> Tensor:
        return _log_mean(member.log_probs for member in self.members)

    @cached_property
    def epistemic(self) -> Tensor:
        return (self.total - _mean(member.aleatoric for member in self.members)).clamp(min=0)


class _MixedValues(_Mixed, ValuePredictive):
    """A mixture of predictives of numbers, in which the variance of their means is epistemic."""

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        columns = zip(*(member.moments for member in self.members), strict=True)
        means, epistemic, aleatoric = map(torch.stack, columns)
        return means.mean(0), epistemic.mean(0) + means.var(0, correction=0), aleatoric.mean(0)

    def log_prob(self, target: Tensor) -> Tensor:
        return _log_mean(member.log_prob(target) for member in self.members)

    def cdf(self, value: Tensor) -> Tensor:
        return _mean(member.cdf(value) for member in self.members)


def _pool_outputs(members: Sequence[Outputs]) -> Outputs:
    """Return the moments of the members' mixed outputs, by the law of total variance."""
    first = members[0]
    means = torch.stack([member.mean.to(first.mean) for member in members])
    gaps = (means - means.mean(0)).nan_to_num(0)  # a masked logit stays put
    var = _mean(member.var for member in members) + gaps.square().mean(0)
    if first.cov is None:
        return Outputs(means.mean(0), var, first.groups)
    rows = gaps.reshape(len(gaps), *first.cov.shape[:-1])
    between = torch.einsum("m...i,m...j->...ij", rows, rows) / len(rows)
    within = _mean(member.cov for member in members if member.cov is not None)
    return Outputs(means.mean(0), var, first.groups, cov=within + between)


def _mean(values: Iterable[Tensor]) -> Tensor:
    """Return the elementwise mean of several tensors."""
    return torch.stack(list(values)).mean(0)


def _log_mean(logs: Iterable[Tensor]) -> Tensor:
    """Return the log of the elementwise mean of several tensors, given their logs."""
    stacked = torch.stack(list(logs))
    return stacked.logsumexp(0) - math.log(len(stacked))
