"""SGD with momentum within a subset, onwards from the trained weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice, repeat

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from sublace.base.errors import SublaceError, positive_number
from sublace.base.progress import track_steps
from sublace.curvature.passes import estimate_noise
from sublace.priors import PriorMean, PriorPrecision, make_prior, offset_from_mean
from sublace.problem import Problem
from sublace.subsets import Subset
from sublace.training.descent import WEIGHT_DECAY, Descent, DivergedError
from sublace.training.steps import Share, Steps

_MOMENTUM = 0.9
_FIRST_RATE = 0.1
_TRIAL_STEPS = 40
_STATISTICS_BATCHES = 50


class Trajectory:
    """A run of SGD with momentum on a subset's coordinates, starting at the trained weights.

    A position is a change from those weights. A noise level that is not known is estimated from
    the residuals, and `prior_precision="auto"` is a weight decay of 1e-4. Without a
    `learning_rate`, a stable one is found by short trial runs. The ranks of a process group take
    every step together.
    """

    def __init__(
        self,
        problem: Problem,
        subset: Subset,
        batch_size: int | None,
        learning_rate: float | None,
        prior_precision: PriorPrecision,
        prior_mean: PriorMean,
    ) -> None:
        self.subset, self.likelihood = subset, estimate_noise(problem, problem.data)
        self.problem, examples = problem, problem.count(problem.data)
        self._mean_weight = problem.mean_weight  # a weight counts as that many rows in a mean
        # Without several batches an epoch there is no noise, and the iterates stand still.
        size = min(128, max(2, examples // 8)) if batch_size is None else batch_size
        mixes = any(isinstance(module, _BatchNorm) for module in problem.network.model.modules())
        self.batches = Steps(problem, size, pooled=mixes)
        if isinstance(prior_precision, str) and prior_precision != "auto":
            raise SublaceError(f'SGD has no prior_precision="{prior_precision}". Give a number.')
        if isinstance(prior_precision, str):
            prior_precision = WEIGHT_DECAY * examples * self._mean_weight
        self.prior = make_prior(problem.network, subset, prior_precision, prior_mean)
        self._offset = offset_from_mean(problem.network, subset, prior_mean)
        self._decay = self.prior.diagonal(self._offset) / examples
        self._descent = Descent(replace(problem, likelihood=self.likelihood), subset.names)
        chosen = learning_rate is not None and positive_number("learning_rate", learning_rate)
        self.rate = chosen or self._find_stable_rate()

    def iterates(
        self, count: int, epochs_each: float = 1, cycle: Callable[[float], float] = lambda _: 1
    ) -> Iterator[Tensor]:
        """Yield `count` (coordinate,) changes of the weights, `epochs_each` epochs apart.

        The learning rate is multiplied by `cycle(t)`, as t goes from 0 to 1 between two of them.
        """
        steps = max(1, round(epochs_each * len(self.batches)))
        rates = (self.rate * cycle(step % steps / steps) for step in range(count * steps))
        ends = islice(self._descend(rates, self.batches.forever()), steps - 1, None, steps)
        return (next(ends)[1] for _ in track_steps(count, "SGD", self.problem.progress))

    def _descend(
        self, rates: Iterable[float], shares: Iterable[Share]
    ) -> Iterator[tuple[float, Tensor]]:
        """Take a step for each rate, and yield the loss before it and the weights' change after."""
        change = velocity = torch.zeros_like(self._offset)
        for rate, share in zip(rates, shares, strict=False):
            loss, gradient = self.slope(change, share)
            velocity = _MOMENTUM * velocity + gradient
            change = change - rate * velocity
            yield loss, change

    def slope(self, change: Tensor, share: Share) -> tuple[float, Tensor]:
        """Return a step's mean loss at the weights moved by `change`, and the gradient there.

        The (coordinate,) gradient includes the prior's share for one example. The loss does not.
        Both are summed over the ranks, and if one of them diverges, all raise `DivergedError`.
        """
        self._move_to(change)
        loss, gradient, diverged = 0.0, torch.zeros_like(self._offset), ""
        try:
            for batch, weight in share:
                mean = self._descent.loss(batch)
                loss += weight * float(mean)
                gradient += weight * self._differentiate(mean)
        except DivergedError as error:
            diverged = str(error)
        ranks = self.problem.ranks
        losses, errors = zip(*ranks.gather((loss, diverged), "taking a step"), strict=True)
        if any(errors):
            raise DivergedError(max(errors))
        ranks.sum_over_ranks(gradient)
        gradient = self._decay * (self._offset + change) + gradient
        return sum(losses) / self._mean_weight, gradient / self._mean_weight

    def _differentiate(self, loss: Tensor) -> Tensor:
        """Return the (coordinate,) gradient of a loss of the private copy."""
        if not loss.requires_grad:
            return torch.zeros_like(self._offset)
        parameters = self._descent.parameters
        found = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
        dense = (each.to_dense() for each in found)
        return self.subset.gather(dict(zip(parameters, dense, strict=True)))

    def statistics(self, changes: Tensor) -> Mapping[str, Tensor]:
        """Recompute BatchNorm's running statistics for each of the (draw, coordinate) `changes`.

        Dropout is off meanwhile. The result holds a (draw, feature) tensor for each buffer by name.
        """
        if not self.normalises:
            return {}
        network, rows = self._descent.network, []
        moments = "running_mean", "running_var"
        names = [f"{layer}.{moment}".lstrip(".") for layer in self._norms for moment in moments]
        batches = [b for share in islice(self.batches, _STATISTICS_BATCHES) for b, _ in share]
        for change in changes:
            self._move_to(change)
            with network.borrowed():
                for norm in self._norms.values():
                    norm.reset_running_stats()
                    norm.training, norm.momentum = True, None
                for batch in batches:
                    network.run_unguarded(self.problem.runner.inputs(batch))
                rows.append({name: network.model.get_buffer(name) for name in names})
        found = {name: torch.stack([row[name] for row in rows]) for name in names}
        # The first rank had the examples of all, so the others add nothing to its statistics.
        ranks = self.problem.ranks
        ranks.sum_over_ranks(*(each.zero_() if ranks.rank else each for each in found.values()))
        return found

    @property
    def normalises(self) -> bool:
        """Whether the model has a BatchNorm layer with running statistics."""
        return bool(self._norms)

    @property
    def _norms(self) -> dict[str, _BatchNorm]:
        """The private copy's BatchNorm layers that have running statistics, by name."""
        modules = self._descent.network.model.named_modules()
        return {n: m for n, m in modules if isinstance(m, _BatchNorm) and m.track_running_stats}

    def _move_to(self, change: Tensor) -> None:
        """Set the private copy's weights to the trained ones plus a (coordinate,) `change`."""
        for name, weight in self.subset.displaced(self.problem.network.parameters, change).items():
            self._descent.parameters[name].copy_(weight)

    def _find_stable_rate(self) -> float:
        """Return half the largest rate of 0.1, 0.03, ... that keeps a short run's loss in check."""
        shares = list(islice(self.batches.forever(), _TRIAL_STEPS))
        zero = torch.zeros_like(self._offset)
        start = [self.slope(zero, share)[0] for share in shares]
        allowed = 0.1 + 0.25 * abs(sum(start)) / len(start)
        for rate in (_FIRST_RATE * 0.3**cuts for cuts in range(30)):
            with suppress(DivergedError):
                losses = [loss for loss, _ in self._descend(repeat(rate), shares)]
                if sum(losses) - sum(start) <= allowed * len(shares):
                    return rate / 2  # a longer run meets worse batches
        raise SublaceError("SGD diverges at every rate. Check the data and the likelihood.")
