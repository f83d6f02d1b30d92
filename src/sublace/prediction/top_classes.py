"""The linearised predictive of one softmax, at a cost that does not grow with its classes.

The likeliest classes get a backward pass each, and so their exact variances. All the others share
their mean variance, which random probes estimate (Hutchinson 1989). The default link needs nothing
more, since it reads only the mean over the classes.
"""

import math
import warnings
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from sublace.jacobians.engine import Trace
from sublace.model.outputs import Outputs, centring_weights
from sublace.structures import Structure

_TOP = 2
_PROBES = 3
ROWS = _TOP + 1 + _PROBES
"""The backward passes that are needed at once: the top classes, the logits' mean and the probes."""
# An example gets more probes until the standard error of its probabilities is under this.
_TOLERANCE = 0.004
MOST_PROBES = _PROBES + ROWS
"""The most probes for an example, unless the user asks for more."""


@dataclass
class TopClasses:
    """Predicts chunks under one `structure`, and keeps the largest error that is left."""

    structure: Structure
    most_probes: int
    seed: int
    error: float = 0.0

    def predict(self, trace: Trace, groups: Tensor) -> Outputs:
        """Return a chunk's outputs, which form one group, with plain and centred variances."""
        outputs = Outputs(trace.output, trace.output, groups)
        logits = outputs.grouped(trace.output)[:, 0]  # (example, class)
        centre = centring_weights(logits)
        top = one_hot(logits.topk(_TOP).indices.T, logits.shape[1]) * (centre > 0).to(logits)
        tail = (centre > 0).to(logits) - top.sum(0)
        random, others = np.random.default_rng(self.seed), tail.sum(1).clamp(min=1)

        def covary(rows: Tensor) -> Tensor:
            return self.structure.covariance(trace.jacobian(outputs.ungrouped(rows[:, :, None])))

        def centred(rows: Tensor) -> Tensor:
            return rows - rows.sum(2, True) * centre

        def draw(probes: int) -> Tensor:  # the same for all examples, so none depends on its batch
            signs = torch.from_numpy(np.sign(random.random((probes, 1, tail.shape[1])) - 0.5))
            return centred(signs.to(tail) * tail) / others.sqrt()[:, None]

        covariance = covary(torch.cat([centred(top), centre[None], draw(_PROBES)]))
        own, cross = covariance.diagonal(0, 1, 2)[:, :_TOP], covariance[:, _TOP, :_TOP]
        estimate = _Estimate.of(covariance[:, -_PROBES:, -_PROBES:])
        for probes in count(_PROBES, ROWS):
            centred_var = _spread(own, estimate.mean, top, tail)
            deviation = estimate.standard_error * (1 - 1 / others).sqrt()  # none for a lone class
            error = _find_error(logits, centre, centred_var, deviation)
            if probes >= self.most_probes or not (rough := error > _TOLERANCE).any():
                break
            estimate = estimate.add(_Estimate.of(covary(draw(ROWS))), rough)
        self.error = max(self.error, float(error.max()))
        # Over all the classes, the covariances of the centred logits with their mean sum to zero.
        crosses = _spread(cross, -cross.sum(1) / others, top, tail)
        var = centred_var + 2 * crosses + covariance[:, _TOP, _TOP, None] * (centre > 0)
        var, centred_var = (outputs.ungrouped(v.clamp(min=0)[:, None]) for v in (var, centred_var))
        return replace(outputs, var=var, centred_var=centred_var)

    def warn(self) -> None:
        """Warn if the probes left some probability much less sure than was aimed for."""
        if self.error > 5 * _TOLERANCE:
            warnings.warn(
                f'Under method="top_glm", a probability has a standard error of {self.error:.2f}. '
                f'Pass method="top_glm" with samples={10 * self.most_probes}, or method="glm".',
                stacklevel=1,
            )


@dataclass(frozen=True)
class _Estimate:
    """The (example,) sums from which probes estimate a mean variance, and their own error."""

    probes: Tensor
    total: Tensor
    pairs: Tensor
    squares: Tensor
    """The sum of the squared covariances between two probes, of which there were `pairs`."""

    @classmethod
    def of(cls, covariance: Tensor) -> "_Estimate":
        """Sum up the (example, probe, probe) covariance of some probes."""
        variances, probes = covariance.diagonal(0, 1, 2), covariance.shape[1]
        total, squares = variances.sum(1), 2 * covariance.triu(1).square().sum((1, 2))
        ones = torch.ones_like(total)
        return cls(probes * ones, total, probes * (probes - 1) * ones, squares)

    def add(self, more: "_Estimate", wanted: Tensor) -> "_Estimate":
        """Return the sums with `more` probes for the examples that are `wanted`."""
        both = zip(vars(self).values(), vars(more).values(), strict=True)
        return _Estimate(*(old + wanted * new for old, new in both))

    @property
    def mean(self) -> Tensor:
        """The estimate itself."""
        return self.total / self.probes

    @property
    def standard_error(self) -> Tensor:
        """One probe's variance is at most twice the mean squared covariance of two."""
        return (2 * self.squares / self.pairs / self.probes).sqrt()


def _spread(own: Tensor, shared: Tensor, top: Tensor, tail: Tensor) -> Tensor:
    """Return (example, class) values: the `top` classes' own, and one that the `tail` shares."""
    return (own.T[..., None] * top).sum(0) + shared[:, None] * tail


def _find_error(logits: Tensor, centre: Tensor, var: Tensor, deviation: Tensor) -> Tensor:
    """Return the most that a probability moves, if the mean variance grows by its `deviation`."""
    shared = (centre * var).sum(1)
    low, high = (
        (logits * (1 + math.pi / 8 * each[:, None]).rsqrt()).softmax(1)
        for each in (shared, shared + deviation)
    )
    return (low - high).abs().amax(1)
