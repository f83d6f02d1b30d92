"""Gradient steps on a variational last layer, under a noise-contrastive prior."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sublace.base import randomness
from sublace.base.errors import SublaceError
from sublace.data.batch import Batch
from sublace.likelihoods.term import Term
from sublace.priors import Prior
from sublace.problem import Problem
from sublace.training.descent import Descent, DivergedError, take_step

_FIRST_SHARE = 0.1  # of the spread that is asked for, which the outputs have at the start


class ContrastiveDescent(Descent):
    """A descent in which the last layer's weights are the means of a diagonal Gaussian.

    The outputs are linear in those weights, so their mean and variance have a closed form.

    Args:
        prior: That of all the weights, which counts once for all the training `examples`.
        spread: The (column,) standard deviations that perturbed inputs should give.
        strength: The weight of that wish, beside one example's log-likelihood.
    """

    def __init__(
        self, problem: Problem, prior: Prior, examples: int, spread: Tensor, strength: float
    ) -> None:
        super().__init__(problem, problem.network.candidates)
        self.head, self._all = problem.subset("last_layer"), problem.subset("all")
        self._layer = self.network.model.get_submodule(self.head.parts[0].layer)
        self._spread, self._strength, self._examples = spread, strength, examples
        self._precisions = prior.diagonal(self._all.gather(self.parameters))
        self._own = {name: self.parameters[name] for name in self.head.names}
        self.log_widths = {n: torch.zeros_like(p, requires_grad=True) for n, p in self._own.items()}
        """The logarithms of the standard deviations of the `head`'s parameters, by name."""
        with self.network.borrowed():
            variance = self._moments(problem.runner.sample(problem.data.first))[1].mean()
        for each in self.log_widths.values():
            each += (_FIRST_SHARE * float(spread.mean()) / variance.sqrt()).log()

    def step_with(self, batch: Batch, perturbed: Batch, optimiser: torch.optim.Optimizer) -> None:
        """Take one step on a batch of the data, and on the same with `perturbed` inputs."""
        optimiser.zero_grad()
        with torch.enable_grad():
            likelihood, (mean, variance) = self._problem.likelihood, self._moments(batch)
            term = Term.of(likelihood, mean.detach(), batch)
            offset = variance.sqrt() * randomness.normal(*mean.shape).to(mean)
            fit = term.log_probs(torch.cat([mean + offset, mean - offset])).mean()
            mean, variance = self._moments(perturbed)
            wanted = likelihood.spread_columns(self._spread, mean).square()
            divergence = ((wanted + (term.target - mean).square()) / variance + variance.log()) / 2
            contrast = divergence.reshape(len(batch), -1).sum(1)
            contrast = (contrast if term.weight is None else contrast * term.weight).mean()
            loss = self._strength * contrast - fit + self._complexity() / self._examples
            if not loss.isfinite():
                self._problem.runner(batch)  # which names a fault in the data
                raise DivergedError("Training diverged. Lower learning_rate, or scale the data.")
            loss.backward()
        take_step(optimiser)

    def _complexity(self) -> Tensor:
        """Return, less a constant, the head's divergence from its prior and the others' penalty."""
        squares = {name: parameter.square() for name, parameter in self.parameters.items()}
        squares |= {name: squares[name] + (2 * log).exp() for name, log in self.log_widths.items()}
        entropy = self.head.gather(self.log_widths).sum()
        return self._precisions @ self._all.gather(squares) / 2 - entropy

    def _moments(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the (example, *output) mean and variance of the outputs."""
        layer, calls = self._layer, []
        with layer.register_forward_hook(lambda _, inputs, output: calls.append((inputs, output))):
            mean = self.run(batch)
        linear = type(layer).forward is nn.Linear.forward and len(calls) == 1 and calls[0][0]
        names = {parameter: name for name, parameter in self._own.items()}
        if not (linear and layer.weight in names and _same_values(mean, calls[0][1])):
            raise SublaceError(
                "A noise-contrastive prior needs a model whose output is that of a trainable "
                "nn.Linear, run once. End the model with one, and scale the targets instead."
            )
        weight, bias = (
            (2 * self.log_widths[names[each]]).exp() if each in names else None
            for each in (layer.weight, layer.bias)
        )
        assert weight is not None
        variance = functional.linear(calls[0][0][0].square(), weight, bias).reshape(mean.shape)
        dtype = self.network.dtype
        return mean.to(dtype), variance.to(dtype) + torch.finfo(dtype).tiny ** 0.25


def _same_values(first: Tensor, second: Tensor) -> bool:
    """Say whether two tensors differ in their shape alone, counting all NaN as equal."""
    one, other = first.detach().flatten(), second.detach().flatten()
    return len(one) == len(other) and one.nan_to_num().equal(other.nan_to_num())
