"""Gradient steps on a variational last layer, under a noise-contrastive prior."""

import torch
from torch import Tensor, nn

from sublace.base import randomness
from sublace.base.errors import SublaceError
from sublace.data.batch import Batch
from sublace.likelihoods.term import Term
from sublace.priors import Prior
from sublace.problem import Problem
from sublace.training.descent import Descent, DivergedError, take_step

_FIRST_SHARE = 0.1  # of the spread that is asked for, which the outputs have at the start
# A diagonal alone can be wide in a gap only through a unit that is zero on all the data, which
# smooth units seldom become. A direction can cancel several units on the data.
_RANK = 10
_FIRST_ROOT = 1e-3  # beside the diagonal's standard deviations


class ContrastiveDescent(Descent):
    """A descent in which the last layer's weights are the mean of a Gaussian.

    Its covariance is a diagonal plus a few directions. The outputs are linear in those weights, so
    their mean and variance have a closed form.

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
        self._head_precisions = self.head.gather(self._all.split(self._precisions))
        self._names: dict[object, str] = {self.parameters[n]: n for n in self.head.names}
        self.log_widths = torch.zeros_like(self._head_precisions, requires_grad=True)
        """The (coordinate,) logarithms of the diagonal's standard deviations."""
        self.root = randomness.normal(_RANK, len(self.head)).to(self.log_widths) * _FIRST_ROOT
        """The (direction, coordinate) square root of the rest of the covariance.

        It is negligible until the caller makes it require a gradient.
        """
        with self.network.borrowed():
            variance = self._moments(problem.runner.sample(problem.data.first))[1].mean()
        scale = _FIRST_SHARE * float(spread.mean()) / variance.sqrt()
        self.log_widths += scale.log()
        self.root *= scale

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
        widths = self.log_widths.exp()
        penalty = self._precisions @ self._all.gather(self.parameters).square()
        penalty = penalty + self._head_precisions @ (widths.square() + self.root.square().sum(0))
        relative = (self.root / widths).double()
        small = relative @ relative.T + torch.eye(_RANK, device=relative.device)
        complexity: Tensor = (penalty - small.logdet()) / 2 - self.log_widths.sum()
        return complexity

    def _moments(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the (example, *output) mean and variance of the outputs."""
        layer, names, calls = self._layer, self._names, []
        with layer.register_forward_hook(lambda _, inputs, output: calls.append((inputs, output))):
            mean = self.run(batch)
        linear = type(layer).forward is nn.Linear.forward and len(calls) == 1 and calls[0][0]
        if not (linear and layer.weight in names and _same_values(mean, calls[0][1])):
            raise SublaceError(
                "A noise-contrastive prior needs a model whose output is that of a trainable "
                "nn.Linear, run once. End the model with one, and scale the targets instead."
            )

        def through_layer(features: Tensor, rows: Tensor) -> Tensor:
            """Return the (row, position, output) outputs under (row, coordinate) weights."""
            own = self.head.split(rows)
            found = features @ own[names[layer.weight]].view(len(rows), -1, features.shape[1]).mT
            return found + own[names[layer.bias]][:, None] if layer.bias in names else found

        features = calls[0][0][0].to(dtype := self.network.dtype)
        features = features.reshape(-1, features.shape[-1])  # (position, feature)
        variance = through_layer(features.square(), (2 * self.log_widths).exp()[None])[0]
        variance = variance + through_layer(features, self.root).square().sum(0)
        return mean.to(dtype), variance.view(mean.shape) + torch.finfo(dtype).tiny ** 0.25


def _same_values(first: Tensor, second: Tensor) -> bool:
    """Say whether two tensors differ in their shape alone, counting all NaN as equal."""
    one, other = first.detach().flatten(), second.detach().flatten()
    return len(one) == len(other) and one.nan_to_num().equal(other.nan_to_num())
