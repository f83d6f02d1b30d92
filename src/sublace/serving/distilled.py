"""An estimate of the outputs' variance from what one forward pass shows.

A linearised variance is a sum over the layers, whose terms grow with the squared Mahalanobis
distance of a layer's input, its leverage. So the variance's logarithm is regressed on those of the
distances, and on the size of the outputs. Radial basis functions of the last layer's input add the
local detail, and vanish far from the examples. Beyond all of those, the variance grows with the
squared length of the activations, as that of a linear or a ReLU network does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sublace.calibration.detectors import PER_LAYER
from sublace.calibration.distances import narrow
from sublace.likelihoods import Likelihood
from sublace.model.outputs import Outputs
from sublace.serving.module import Pass

_PRECISIONS = 0.01, 0.1, 1, 10, 100
_BUMPS, _WIDTH, _NEIGHBOUR = 256, 256, 8
_LOG_RANGE = -60.0, 60.0


@dataclass(frozen=True, eq=False)
class Basis:
    """Turns what a pass has shown into the columns of a regression."""

    likelihood: Likelihood
    centre: Tensor
    deviation: Tensor
    """With `centre`, the (feature,) standardisation."""
    bounds: Tensor
    """The (2, feature) least and greatest values that were fitted to."""
    bumps: Tensor
    """The (bump, feature) centres of the radial basis functions."""
    widths: Tensor
    """Their (bump,) squared widths, each of which reaches a few of the others."""

    @classmethod
    def fit(cls, likelihood: Likelihood, passes: Sequence[Pass]) -> Self:
        """Standardise the features of some passes, and centre a bump on some of their examples."""
        features = torch.cat([_read_features(likelihood, seen) for seen in passes])
        embeddings = torch.cat([_read_embedding(seen) for seen in passes])
        bumps = embeddings[:: math.ceil(len(embeddings) / _BUMPS)]
        gaps = _square_gaps(bumps, bumps).sort().values[:, min(_NEIGHBOUR, len(bumps) - 1)]
        widths = gaps + 1e-3 * bumps.square().sum(1) + 1e-12  # which rounding cannot rival
        deviation = features.std(0, correction=0) + 1e-3
        bounds = torch.stack([features.amin(0), features.amax(0)])
        return cls(likelihood, features.mean(0), deviation, bounds, bumps, widths)

    def __call__(self, seen: Pass) -> Tensor:
        """Return the standard scores, how far each exceeds -1, 0 and 1, and the bumps."""
        like = seen.output
        features = _read_features(self.likelihood, seen).clamp(*self.bounds.to(like))
        scores = (features - self.centre.to(like)) / self.deviation.to(like)
        gaps = _square_gaps(_read_embedding(seen, self.bumps.shape[1]), self.bumps.to(like))
        bumps = (-gaps / self.widths.to(like)).clamp(min=-30).exp()
        return torch.cat([scores, *((scores - knot).relu() for knot in (-1, 0, 1)), 3 * bumps], 1)


@dataclass(frozen=True, eq=False)
class DistilledVariance:
    """A linear map from a pass's `basis` to log variances.

    A table of outputs has a variance for each column. The logits of a softmax, and outputs with
    more axes, share their mean variance.
    """

    likelihood: Likelihood
    basis: Basis
    reach: float
    """The greatest mean log length of the activations that was fitted to."""
    slopes: Tensor
    """Their shape is (basis column, output column or 1)."""
    offset: Tensor
    far: Tensor
    """The log variances less twice that length, for the longest activations."""

    @classmethod
    def fit(cls, likelihood: Likelihood, data: Sequence[tuple[Pass, Outputs]]) -> Self:
        """Fit to some passes, each with the posterior's own distribution of its outputs."""
        basis = Basis.fit(likelihood, [seen for seen, _ in data])
        columns = torch.cat([basis(seen) for seen, _ in data]).double()
        logs = torch.cat([_log_variances(likelihood, outputs) for _, outputs in data]).double()
        # The trend comes first, or it would lean on bumps that vanish where it is needed most.
        trend, bumps = (columns - columns.mean(0)).tensor_split([-len(basis.bumps)], 1)
        slopes = _fit_ridge(trend, centred := logs - logs.mean(0))
        slopes = torch.cat([slopes, _fit_ridge(bumps, centred - trend @ slopes)])
        offset = logs.mean(0) - columns.mean(0) @ slopes
        lengths = torch.cat([_read_length(seen) for seen, _ in data])[:, 0]
        longest = lengths.topk(math.ceil(len(lengths) / 20))
        far = (logs[longest.indices] - 2 * longest.values[:, None]).mean(0)
        parts = (each.to(lengths) for each in (slopes, offset, far))
        return cls(likelihood, basis, float(lengths.max()), *parts)

    def __call__(self, seen: Pass) -> Outputs:
        """Return the distribution of the outputs of one pass."""
        mean = seen.output
        logs = torch.addmm(self.offset.to(mean), self.basis(seen), self.slopes.to(mean))
        length = _read_length(seen)
        beyond = (2 * (length - self.reach)).clamp(0, 1)
        var = (logs + beyond * (self.far.to(mean) + 2 * length - logs)).clamp(*_LOG_RANGE).exp()
        var = var if mean.dim() == 2 else var.view(-1, *[1] * (mean.dim() - 1))
        var, groups = var.expand_as(mean), self.likelihood.output_groups(mean).to(mean.device)
        return Outputs(mean, var, groups, centred_var=var)


@dataclass(frozen=True)
class NoVariance:
    """The outputs of a network that has no uncertainty of its own."""

    likelihood: Likelihood

    def __call__(self, seen: Pass) -> Outputs:
        mean, zero = seen.output, torch.zeros_like(seen.output)
        groups = self.likelihood.output_groups(mean).to(mean.device)
        return Outputs(mean, zero, groups, centred_var=zero)


def _fit_ridge(columns: Tensor, targets: Tensor) -> Tensor:
    """Return the slopes for centred data, under the prior that predicts a left-out row best."""
    left, singular, right = torch.linalg.svd(columns, full_matrices=False)
    projected = left.T @ targets

    def left_out_error(precision: float) -> float:
        kept = left * (singular.square() / (singular.square() + precision))
        leverage = (kept * left).sum(1, True) + 1 / len(columns)
        return float(((targets - kept @ projected) / (1 - leverage)).square().sum())

    precision = min(_PRECISIONS, key=left_out_error)
    slopes: Tensor = right.T * (singular / (singular.square() + precision)) @ projected
    return slopes


def _square_gaps(points: Tensor, others: Tensor) -> Tensor:
    """Return the (point, other) squared distances."""
    lengths = points.square().sum(1, True) + others.square().sum(1)
    return (lengths - 2 * points @ others.T).clamp(min=0).nan_to_num(math.inf)


def _read_length(seen: Pass) -> Tensor:
    """Return the (example, 1) mean over the layers of the logarithm of the activation's length."""
    assert seen.features is not None
    return seen.features[:, PER_LAYER - 1 :: PER_LAYER].mean(1, True)


def _read_embedding(seen: Pass, width: int | None = None) -> Tensor:
    """Return the last layer's (example, feature) input, averaged down to a modest `width`."""
    assert seen.features is not None
    embedding = seen.features if seen.embedding is None else seen.embedding
    return narrow(embedding, width or min(_WIDTH, embedding.shape[1]))


def _read_features(likelihood: Likelihood, seen: Pass) -> Tensor:
    """Return the (example, feature) distances, and how sure any logits are."""
    assert seen.features is not None
    confidence = likelihood.output_confidence(seen.output)
    return (
        seen.features
        if confidence is None
        else torch.cat([seen.features, confidence.mean(1, True)], 1)
    )


def _log_variances(likelihood: Likelihood, outputs: Outputs) -> Tensor:
    """Return the (example, column or 1) logarithms of the variances that are to be matched."""
    var = (outputs.centred() if likelihood.shift_invariant else outputs).var
    if likelihood.shift_invariant or var.dim() != 2:
        var = var.reshape(len(var), -1).mean(1, True)
    return var.log().clamp(*_LOG_RANGE)
