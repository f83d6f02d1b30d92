"""Gradient steps under a Gaussian prior, whose precisions may change between epochs."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from sublace.data.batch import Batch
from sublace.likelihoods import Likelihood
from sublace.priors import Prior
from sublace.problem import Problem
from sublace.training.descent import Descent, take_step


class PriorDescent(Descent):
    """A descent on the negative log posterior of all the trainable weights.

    The prior has a mean of zero, and counts once for all the training `examples`.
    """

    def __init__(self, problem: Problem, prior: Prior, examples: int) -> None:
        super().__init__(problem, problem.network.candidates)
        self._given, self._examples, self.subset = problem, examples, problem.subset("all")
        self.adopt(prior, problem.likelihood)

    def adopt(self, prior: Prior, likelihood: Likelihood) -> None:
        """Take the next steps under another prior, and a likelihood with another noise."""
        output = self._given.sample_output.to(self.network.dtype)
        self._problem = replace(self._given, likelihood=likelihood)
        self._decay = prior.diagonal(output) / self._examples
        # Adam remembers the size of past gradients, so a new noise must leave that as it is.
        new, first = (each.output_units(output) for each in (likelihood, self._given.likelihood))
        self._scale = float(1 / (first / new).mean())

    def step(self, batch: Batch, optimiser: torch.optim.Optimizer) -> None:
        optimiser.zero_grad()
        with torch.enable_grad():
            penalty = self._decay @ self.subset.gather(self.parameters).square() / 2
            (self._scale * (self.loss(batch) + penalty)).backward()
        take_step(optimiser)

    def held_out_loss(self, batches: Iterable[Batch]) -> float:
        """Score under the likelihood as it was given, so that all epochs can be compared."""
        present, self._problem = self._problem, self._given
        try:
            return super().held_out_loss(batches)
        finally:
            self._problem = present
