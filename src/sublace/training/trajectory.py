"""SGD with momentum within a subset, onwards from the trained weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from sublace.curvature.passes import with_noise
from sublace.data.batch import Batch
from sublace.errors import SublaceError, positive_number
from sublace.priors import PriorMean, PriorPrecision, from_mean, make_prior
from sublace.problem import Problem
from sublace.progress import counted
from sublace.subsets import Subset
from sublace.training.descent import Descent, DivergedError
from sublace.training.minibatches import Minibatches

_MOMENTUM = 0.9
_WEIGHT_DECAY = 1e-4
_FIRST_RATE = 0.1
_TRIAL_STEPS = 40
_STATISTICS_BATCHES = 50


class Trajectory:
    """An unknown noise is the residuals', and a prior left open is a weight decay of 1e-4."""

    def __init__(
        self,
        problem: Problem,
        subset: Subset,
        batch_size: int | None,
        learning_rate: float | None,
        prior_precision: PriorPrecision,
        prior_mean: PriorMean,
    ) -> None:
        self.subset, self.likelihood = subset, with_noise(problem, problem.data)
        self.problem, examples = problem, problem.count(problem.data)
        # Without several batches an epoch there is no noise, and the iterates stand still.
        size = min(128, max(2, examples // 8)) if batch_size is None else batch_size
        self.batches = Minibatches(problem, size)
        if isinstance(prior_precision, str) and prior_precision != "auto":
            raise SublaceError(f'SGD has no prior_precision="{prior_precision}". Give a number.')
        precision = (
            _WEIGHT_DECAY * examples if isinstance(prior_precision, str) else prior_precision
        )
        self.prior = make_prior(problem.network, subset, precision, prior_mean)
        self._offset = from_mean(problem.network, subset, prior_mean)
        self._decay = self.prior.diagonal(self._offset) / examples
        self._descent = Descent(replace(problem, likelihood=self.likelihood), subset.names)
        given = learning_rate is not None and positive_number("learning_rate", learning_rate)
        self.rate = given or self._stable_rate()

    def iterates(
        self, count: int, epochs_each: float = 1, cycle: Callable[[float], float] = lambda _: 1
    ) -> Iterator[Tensor]:
        """Changes of the weights. Between two, the rate is multiplied by `cycle` from 0 to 1."""
        change, velocity = torch.zeros_like(self._offset), torch.zeros_like(self._offset)
        steps, batches = max(1, round(epochs_each * len(self.batches))), self.batches.forever()
        for _ in counted(count, "SGD", self.problem.progress):
            for step, batch in enumerate(islice(batches, steps)):
                velocity = velocity.mul_(_MOMENTUM).add_(self.slope(change, batch)[1])
                change = change - self.rate * cycle(step / steps) * velocity
            yield change

    def slope(self, change: Tensor, batch: Batch) -> tuple[float, Tensor]:
        """The mean loss, and its gradient with the prior's."""
        self._move_to(change)
        loss, parameters = self._descent.loss(batch), self._descent.parameters
        gradient = self._decay * (self._offset + change)
        if loss.requires_grad:
            found = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
            dense = (each.to_dense() for each in found)
            gradient += self.subset.gather(dict(zip(parameters, dense, strict=True)))
        return float(loss), gradient

    def statistics(self, changes: Tensor) -> Mapping[str, Tensor]:
        """BatchNorm's buffers for each of the (draw, coordinate) changes, with dropout off."""
        if not self.normalises:
            return {}
        network, rows = self._descent.network, []
        batches = list(islice(self.batches, _STATISTICS_BATCHES))
        for change in changes:
            self._move_to(change)
            with network.borrowed():
                for norm in self._norms.values():
                    norm.reset_running_stats()
                    norm.training, norm.momentum = True, None
                for batch in batches:
                    network.as_it_is(self.problem.runner.inputs(batch))
                rows.append(
                    {
                        f"{name}.{buffer}".lstrip("."): getattr(norm, buffer)
                        for name, norm in self._norms.items()
                        for buffer in ("running_mean", "running_var")
                    }
                )
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    @property
    def normalises(self) -> bool:
        return bool(self._norms)

    @property
    def _norms(self) -> dict[str, _BatchNorm]:
        modules = self._descent.network.model.named_modules()
        return {n: m for n, m in modules if isinstance(m, _BatchNorm) and m.track_running_stats}

    def _move_to(self, change: Tensor) -> None:
        for name, weight in self.subset.displaced(self.problem.network.parameters, change).items():
            self._descent.parameters[name].copy_(weight)

    def _stable_rate(self) -> float:
        """The largest of 0.1, 0.03, ... under which a short run keeps the loss near its start."""
        batches = list(islice(self.batches.forever(), _TRIAL_STEPS))
        zero = torch.zeros_like(self._offset)
        start = [self.slope(zero, batch)[0] for batch in batches]
        allowed = 0.1 + 0.25 * abs(sum(start)) / len(start)
        for rate in (_FIRST_RATE * 0.3**cuts for cuts in range(30)):
            change, velocity, excess = zero, zero, 0.0
            try:
                for batch, before in zip(batches, start, strict=True):
                    loss, gradient = self.slope(change, batch)
                    velocity, excess = _MOMENTUM * velocity + gradient, excess + loss - before
                    change = change - rate * velocity
            except DivergedError:
                excess = math.inf
            if excess <= allowed * len(batches):
                return rate / 2  # a longer run meets worse batches
        raise SublaceError("SGD diverges at every rate. Check the data and the likelihood.")
