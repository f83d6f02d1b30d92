"""Particles that go from the prior to the posterior, a minibatch at a time (Chopin 2002).

A minibatch comes in by powers of its likelihood, each as large as keeps half of the effective
sample size. Then the particles are resampled, and moved by Hamiltonian steps that are whitened
by the Laplace approximation to the data so far.
"""

import math

import torch
from torch import Tensor

from sublace.base import randomness
from sublace.base.errors import SublaceError
from sublace.base.progress import track_examples
from sublace.inference.log_posterior import LogPosterior, PreparedBatch
from sublace.inference.mcmc.chains import accept_or_reject
from sublace.inference.whitening import Whitened

_MOST_LEAPS = 10
_TRAJECTORY = 1.5


class Particles:
    """A weighted population of `count` points, which starts as draws from the prior.

    `run` carries it to the posterior, with `moves` Hamiltonian moves after each resampling.
    `stages` counts the resamplings, and `acceptance` is the latest move's mean acceptance rate.
    """

    def __init__(self, log_posterior: LogPosterior, count: int, moves: int) -> None:
        if log_posterior.held is None:
            raise SublaceError("smc holds all the data, and they exceed the budget. Raise memory.")
        self._target, self._pieces, self._moves = log_posterior, log_posterior.held, moves
        noise = Whitened.of(log_posterior, None).draw_noise(count)
        self.changes = log_posterior.prior_mean + noise * log_posterior.precisions.rsqrt()
        """The particles, as (particle, coordinate) changes of the trained weights."""
        self._log_weights = noise.new_full((count,), -math.log(count), dtype=torch.float64)
        self._step = 0.5
        self.log_evidence, self.stages, self.acceptance = 0.0, 0, 1.0
        self.evidence_variance = 0.0
        """The variance of `log_evidence`, if the moves make the particles independent."""

    def run(self) -> None:
        """Take in all the data and sum up `log_evidence`. The particles end equally weighted."""
        seen: list[tuple[PreparedBatch, float]] = []
        examples, progress = self._target.examples, self._target.problem.progress
        for batch in track_examples(self._pieces, "SMC", examples, progress):
            power = 0.0
            while power < 1:
                log_likelihoods = self._target.score(self.changes, batch)
                if not log_likelihoods.isfinite().any():
                    raise SublaceError("No particle has a finite likelihood. Narrow the prior.")
                step = self._find_largest_step(log_likelihoods, 1 - power)
                self._reweigh(step * log_likelihoods)
                power = 1.0 if step == 1 - power else power + step
                if power < 1:
                    self._resample()
                    self.move([*seen, (batch, power)])
            seen.append((batch, 1.0))
        self._resample()
        self.move(seen)

    def move(self, terms: list[tuple[PreparedBatch, float]]) -> None:
        """Make Hamiltonian moves that leave the prior times these likelihood `terms` invariant.

        The step size adapts towards an acceptance rate of 0.7.
        """
        log_posterior, structure = self._target, self._target.laplace.structure
        share = sum(len(batch) * power for batch, power in terms) / log_posterior.examples
        whitened = Whitened.of(log_posterior, structure.with_prior(structure.prior, share))
        value, gradient = log_posterior(self.changes, terms)
        for _ in range(self._moves):
            start = momentum = whitened.draw_noise(len(value))
            proposal, new, slope = self.changes, value, gradient
            for _ in range(min(_MOST_LEAPS, math.ceil(_TRAJECTORY / self._step))):
                momentum = momentum + self._step / 2 * whitened.apply_root_transpose(slope)
                proposal = proposal + self._step * whitened.apply_root(momentum)
                new, slope = log_posterior(proposal, terms)
                momentum = momentum + self._step / 2 * whitened.apply_root_transpose(slope)
            kinetic = (start.square() - momentum.square()).sum(1) / 2
            taken, self.acceptance = accept_or_reject(new - value + kinetic)
            self.changes = proposal.where(taken[:, None], self.changes)
            value, gradient = new.where(taken, value), slope.where(taken[:, None], gradient)
            self._step = min(0.75, self._step * math.exp(1.5 * (self.acceptance - 0.7)))

    def _find_largest_step(self, log_likelihoods: Tensor, remaining: float) -> float:
        """Return the largest rise in a batch's power that keeps half of the effective sample size.

        It is at most `remaining`. `log_likelihoods` are those of the batch, for each particle.
        """

        def enough(step: float) -> bool:
            return _measure_effective_share(self._log_weights + step * log_likelihoods) >= 0.5

        if enough(remaining):
            return remaining
        low, high = remaining * 1e-20, remaining
        for _ in range(16):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if enough(middle) else (low, middle)
        return low

    def _reweigh(self, increments: Tensor) -> None:
        """Add `increments` to the log weights, and move their normaliser into `log_evidence`."""
        total = (self._log_weights + increments).logsumexp(0)
        self._log_weights = self._log_weights + increments - total
        self.log_evidence += float(total)

    def _resample(self) -> None:
        """Resample systematically to equal weights, and add this stage's `evidence_variance`."""
        count, weights = len(self.changes), self._log_weights
        self.evidence_variance += (1 / _measure_effective_share(weights) - 1) / count
        marks = (torch.arange(count) + randomness.uniform()).to(weights) / count
        chosen = torch.searchsorted(weights.exp().cumsum(0), marks).clamp(max=count - 1)
        self.changes, self.stages = self.changes[chosen], self.stages + 1
        weights.fill_(-math.log(count))


def _measure_effective_share(log_weights: Tensor) -> float:
    """Return the effective sample size of weighted particles, as a share of their number."""
    return 1 / float(log_weights.softmax(0).square().sum()) / len(log_weights)
