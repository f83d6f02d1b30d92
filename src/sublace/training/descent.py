"""Gradient steps on the negative log-likelihood."""

import math
from collections.abc import Collection, Iterable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from sublace.base.errors import SublaceError
from sublace.base.randomness import OwnDrawsWhileNeeded
from sublace.data.batch import Batch
from sublace.likelihoods.term import Term
from sublace.problem import Problem
from sublace.training.minibatches import double_if_single

WEIGHT_DECAY = 1e-4
"""The default penalty on the mean loss, wherever the weights are trained."""


class DivergedError(SublaceError):
    """The error for training whose steps were so long that the output is no longer finite."""


class Descent:
    """A copy of the model in train mode, in which only the `trained` parameters need gradients."""

    def __init__(self, problem: Problem, trained: Collection[str]) -> None:
        self._problem, self._drawing = problem, OwnDrawsWhileNeeded()
        self.network = problem.private_copy()
        self.network.model.train()
        for module in self.network.model.modules():
            # It would wait for ranks that have no batch in this step.
            if problem.ranks.size > 1 and isinstance(module, nn.SyncBatchNorm):
                vars(module)["forward"] = super(nn.SyncBatchNorm, module).forward
        for name, parameter in self.network.differentiable.items():
            parameter.requires_grad_(name in trained)
        self.parameters = {name: self.network.parameters[name] for name in trained}

    def run(self, batch: Batch) -> Tensor:
        """Return the copy's output, with any dropout drawn from our own generator."""
        inputs = self._problem.runner.inputs(batch)
        with self._drawing() if self.network.model.training else nullcontext():
            return self.network.run_unguarded(inputs)

    def loss(self, batch: Batch) -> Tensor:
        """Return the negative log-likelihood of a batch, as a mean over its examples.

        A noise level that is not known yet is taken to be 1. It raises `DivergedError` if the
        weights have made the output NaN or infinite.
        """
        network, likelihood = self.network, self._problem.likelihood
        with torch.enable_grad():
            output = self.run(batch).to(network.dtype)
            finite_only = not likelihood.allows_infinite_outputs
            if not output.sum() < math.inf or (finite_only and output.isinf().any()):
                self._problem.runner(batch)  # which names a fault in the data
                raise DivergedError("Training diverged. Lower learning_rate, or scale the data.")
            return -Term.of(likelihood, output.detach(), batch).log_probs(output).sum() / len(batch)

    def step(self, batch: Batch, optimiser: torch.optim.Optimizer) -> None:
        """Take one step of the `optimiser` on the loss of a batch."""
        optimiser.zero_grad()
        self.loss(batch).backward()
        take_step(optimiser)

    def held_out_loss(self, batches: Iterable[Batch]) -> float:
        """Return the negative log-likelihood in eval mode, summed over the examples."""
        problem, total = self._problem, 0.0
        with self.network.borrowed():
            for chunk in problem.runner.forward_chunks(batches, problem.budget):
                total += float(self.loss(double_if_single(problem.runner, chunk))) * len(chunk)
        return total

    def trained_weights(self) -> dict[str, Tensor]:
        """Return the trained parameters, and the buffers that have moved, as BatchNorm's do."""
        now = dict(self.network.model.named_buffers())
        moved = {
            name: now[name]
            for name, was in self._problem.network.model.named_buffers()
            if was.layout == torch.strided and now[name].shape == was.shape
            if not now[name].equal(was.to(now[name].device))
        }
        return {name: tensor.detach() for name, tensor in (self.parameters | moved).items()}


def take_step(optimiser: torch.optim.Optimizer) -> None:
    """Step the optimiser, after making an embedding's sparse gradient dense, as Adam needs."""
    for group in optimiser.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
    optimiser.step()
