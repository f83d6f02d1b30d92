"""Particles that go from the prior to the posterior, a minibatch at a time (Chopin 2002).

A minibatch comes in by powers of its likelihood, each as large as keeps half of the effective
sample size. Then the particles are resampled, and moved by Hamiltonian steps that are whitened
by the Laplace approximation to the data so far.
"""

import math

import torch
from torch import Tensor

from sublace.errors import SublaceError
from sublace.progress import tracked
from sublace.sampling.chains import accepted
from sublace.sampling.target import Piece, Target
from sublace.sampling.whitening import Whitened

_MOST_LEAPS = 10
_TRAJECTORY = 1.5


class Particles:
    def __init__(self, target: Target, count: int, moves: int) -> None:
        if target.held is None:
            raise SublaceError("smc holds all the data, and they exceed the budget. Raise memory.")
        self._target, self._pieces, self._moves = target, target.held, moves
        noise = Whitened.of(target, None).noise(count)
        self.changes = target.prior_mean + noise * target.precisions.rsqrt()
        self._log_weights = noise.new_full((count,), -math.log(count), dtype=torch.float64)
        self._step = 0.5
        self.log_evidence, self.stages, self.acceptance = 0.0, 0, 1.0
        self.evidence_variance = 0.0
        """Of the log evidence, if the moves make the particles independent."""

    def run(self) -> None:
        """Afterwards their weights are equal."""
        seen: list[tuple[Piece, float]] = []
        for piece in tracked(
            self._pieces, "SMC", self._target.examples, self._target.problem.progress
        ):
            power = 0.0
            while power < 1:
                fits = self._target.fits(self.changes, piece)
                if not fits.isfinite().any():
                    raise SublaceError("No particle has a finite likelihood. Narrow the prior.")
                step = self._largest_step(fits, 1 - power)
                self._reweigh(step * fits)
                power = 1.0 if step == 1 - power else power + step
                if power < 1:
                    self._resample()
                    self.move([*seen, (piece, power)])
            seen.append((piece, 1.0))
        self._resample()
        self.move(seen)

    def move(self, terms: list[tuple[Piece, float]]) -> None:
        """Under the prior and these terms of the likelihood."""
        target, structure = self._target, self._target.laplace.structure
        share = sum(len(piece) * power for piece, power in terms) / target.examples
        shape = Whitened.of(target, structure.with_prior(structure.prior, share))
        value, gradient = target(self.changes, terms)
        for _ in range(self._moves):
            start = momentum = shape.noise(len(value))
            proposal, new, slope = self.changes, value, gradient
            for _ in range(min(_MOST_LEAPS, math.ceil(_TRAJECTORY / self._step))):
                momentum = momentum + self._step / 2 * shape.pulled_back(slope)
                proposal = proposal + self._step * shape.coloured(momentum)
                new, slope = target(proposal, terms)
                momentum = momentum + self._step / 2 * shape.pulled_back(slope)
            kinetic = (start.square() - momentum.square()).sum(1) / 2
            taken, self.acceptance = accepted(new - value + kinetic)
            self.changes = proposal.where(taken[:, None], self.changes)
            value, gradient = new.where(taken, value), slope.where(taken[:, None], gradient)
            self._step = min(0.75, self._step * math.exp(1.5 * (self.acceptance - 0.7)))

    def _largest_step(self, fits: Tensor, remaining: float) -> float:
        def enough(step: float) -> bool:
            return _effective_share(self._log_weights + step * fits) >= 0.5

        if enough(remaining):
            return remaining
        low, high = remaining * 1e-20, remaining
        for _ in range(16):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if enough(middle) else (low, middle)
        return low

    def _reweigh(self, increments: Tensor) -> None:
        total = (self._log_weights + increments).logsumexp(0)
        self._log_weights = self._log_weights + increments - total
        self.log_evidence += float(total)

    def _resample(self) -> None:
        """Systematically."""
        count, weights = len(self.changes), self._log_weights
        self.evidence_variance += (1 / _effective_share(weights) - 1) / count
        marks = (torch.arange(count) + torch.rand(())).to(weights) / count
        chosen = torch.searchsorted(weights.exp().cumsum(0), marks).clamp(max=count - 1)
        self.changes, self.stages = self.changes[chosen], self.stages + 1
        weights.fill_(-math.log(count))


def _effective_share(log_weights: Tensor) -> float:
    return 1 / float(log_weights.softmax(0).square().sum()) / len(log_weights)
