"""Trains the members of one recipe side by side, until their folds' held-out rows gain no more."""

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softshrink

from sublace.base.errors import SublaceError
from sublace.base.progress import track_steps
from sublace.sklearn.folds import Folds
from sublace.sklearn.members import Bins, Members

# Training stops at this multiple of the last step that gained so many nats, plus so many steps.
_PATIENCE, _LEAST_GAIN, _LEAST_WAIT = 1.3, 0.003, 100
# The weights that are kept are a mean over about the last eighth of the steps, or this many.
_MOST_AVERAGED = 100
_TEMPERATURES = 1, 1.4, 2, 3
_DEGREES = 4
_LOG_LIMIT = 12
_MOST_EMBEDDED = 2**23


@dataclass(frozen=True, eq=False)
class Task:
    """A table in the units that the members work in."""

    inputs: Tensor
    bins: Bins
    targets: Tensor
    """The (row, target) values, or the (row,) numbers of the classes."""
    noise: Tensor
    """The (row, target) variances that are known, which are zero without error bars."""
    folds: Folds
    copies: Tensor | None = None
    """How often each row was given, if new rows may be further copies."""
    heaped: Tensor = field(default_factory=lambda: torch.tensor(False))
    """A (target,) mask of those that often take their least value. Heavy tails would make outliers
    of all their other values, so these are fitted as Gaussians."""

    @property
    def classifies(self) -> bool:
        """Whether the targets are classes."""
        return self.targets.dim() == 1

    def losses(self, members: Members, features: Tensor, rows: Tensor) -> Tensor:
        """Return the (fold, row) training losses of some rows.

        A regression's log-likelihood is weighted by its own standard deviation, so that noisy rows
        are still fitted (Seitzer et al. 2022).
        """
        output, log_spread, _ = members.forward(features)
        if self.classifies:
            return _cross_entropy(output, self.targets[rows].expand(len(output), -1))
        variance = bound_variance(log_spread) + self.noise[rows]
        losses = (self.targets[rows] - output).square() / variance
        if members.recipe.robust:
            losses = losses.where(self.heaped, (_DEGREES + 1) * (losses / _DEGREES).log1p())
        spread = variance.detach().sqrt()
        return ((losses + variance.log()) * spread / (2 * spread.mean(1, keepdim=True))).mean(2)

    def embed_held_out(self, members: Members) -> Tensor:
        """Return the (fold, place, feature) features of the rows that score each fold."""
        held = torch.from_numpy(self.folds.held)
        return torch.unflatten(members.embed(self.inputs[held.flatten()], self.bins), 0, held.shape)

    def score(self, output: Tensor, log_spread: Tensor) -> float:
        """Return the loss of the held-out rows' outputs, once those are roughly calibrated.

        Overconfidence is mended afterwards, so it must not stop the training (Berta et al. 2025).
        """
        held, weight = torch.from_numpy(self.folds.held), torch.from_numpy(self.folds.held_weight)
        targets, share = self.targets[held], (weight / weight.sum()).flatten().float()
        if self.classifies:
            found = (_cross_entropy(output / each, targets) for each in _TEMPERATURES)
            return min(float(share @ each.flatten()) for each in found)
        errors = (targets - output).abs().flatten(0, 1) + 1e-9
        shape = (bound_variance(log_spread) + self.noise[held]).flatten(0, 1) ** 0.25
        varying = (share @ (errors / shape)).log() + share @ shape.log()
        absolute = varying.minimum((share @ errors).log())
        return float(((share @ errors.square()).log() / 2).where(self.heaped, absolute).mean())


@dataclass(frozen=True)
class Schedule:
    """The estimator's settings for training."""

    size: int
    """The most rows in a step."""
    steps: int
    rate: float
    penalty: float
    """The L2 penalty on the mean loss."""
    progress: bool | None


def train_members(
    members: Members, task: Task, schedule: Schedule, random: torch.Generator
) -> Members:
    """Train by Adam, and return the running mean of the weights that scored best.

    All the folds stop at one step, since a single fold's few rows would choose it by chance.
    """
    recipe, weight = members.recipe, torch.from_numpy(task.folds.training).float()
    members.initialise(random)
    rate = schedule.rate * recipe.rate
    parameters: list[Tensor] = list(members.parameters())
    matrices = [members.gates, *members.weights, members.head, members.spread]
    groups: list[dict[str, Any]] = [
        {"params": [members.gates], "lr": rate * recipe.gate_rate},
        {"params": [each for each in parameters if each is not members.gates]},
    ]
    adam = torch.optim.Adam(groups, rate, (0.9, 0.99), weight_decay=schedule.penalty, fused=True)
    mean = deepcopy(members).requires_grad_(False)
    means: list[Tensor] = list(mean.parameters())
    best, least, mark, marked = means, math.inf, math.inf, 0
    held_out, every = task.embed_held_out(members), max(10, task.folds.held.size // 50)
    small = len(task.inputs) * members.gates.shape[1] <= _MOST_EMBEDDED
    every_row = members.embed(task.inputs, task.bins) if small else None
    batches = _shuffle_forever(len(task.inputs), schedule.size, random)
    for step in (done + 1 for done in track_steps(schedule.steps, "Training", schedule.progress)):
        rows = next(batches)
        features = (
            members.embed(task.inputs[rows], task.bins) if every_row is None else every_row[rows]
        )
        if recipe.jitter:
            features += recipe.jitter * torch.empty_like(features).normal_(generator=random)
        adam.zero_grad()
        (task.losses(members, features, rows) * weight[:, rows]).mean(1).sum().backward()
        adam.step()
        with torch.no_grad():
            torch._foreach_mul_(matrices, max(0.0, 1 - rate * recipe.decay))
            members.gates.copy_(softshrink(members.gates, rate * recipe.sparsity))
            torch._foreach_lerp_(means, parameters, min(1, max(8 / step, 1 / _MOST_AVERAGED)))
        if step % every == 0 or step == schedule.steps:
            # With no row to spare for scoring, the latest weights stand.
            score = task.score(*mean(held_out)[:2]) if task.folds.held_weight.any() else -step
            if score < least:
                least, best = score, [each.clone() for each in means]
            if score < mark - _LEAST_GAIN:
                mark, marked = score, step
            if step > _PATIENCE * marked + max(_LEAST_WAIT, 2 * every):
                break
    if not math.isfinite(least):
        raise SublaceError("Training diverged. Lower learning_rate.")
    torch._foreach_copy_(means, best)
    return mean


def bound_variance(log_spread: Tensor) -> Tensor:
    """Return the variance that the logarithm of a standard deviation gives, within safe limits."""
    return (2 * log_spread.clamp(-_LOG_LIMIT, _LOG_LIMIT)).exp()


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the (fold, row) losses of (fold, row, class) logits."""
    return logits.logsumexp(2) - logits.gather(2, labels[..., None])[..., 0]


def _shuffle_forever(rows: int, size: int, random: torch.Generator) -> Iterator[Tensor]:
    """Yield the numbers of each step's rows, one shuffled epoch after another."""
    for _ in count():
        yield from torch.randperm(rows, generator=random).tensor_split(math.ceil(rows / size))
