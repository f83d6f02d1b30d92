"""Fixed masks on the hidden units, and gradient steps through all of them."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from sublace.base import randomness
from sublace.data.batch import Batch
from sublace.problem import Problem
from sublace.training.descent import Descent


def draw_masks(count: int, units: int, overlap: float) -> Tensor:
    """Draw (mask, unit) booleans that use every unit, and whose sizes differ by at most one.

    The `overlap` is the share of one mask's units that another keeps too, over all pairs. A unit
    that is in r masks is in r (r - 1) of those pairs, so r is about 1 + overlap (count - 1).
    """
    fewer, raised = math.floor(1 + overlap * (count - 1)), torch.arange(units + 1)
    places = units * fewer + raised  # if so many units are in one more mask
    pairs = units * fewer * (fewer - 1) + 2 * fewer * raised
    best = int((pairs / places / (count - 1) - overlap).abs().argmin())
    masks, sizes = torch.zeros(count, units, dtype=torch.bool), torch.zeros(count)
    for number, unit in enumerate(randomness.permutation(units).tolist()):
        smallest = (sizes + randomness.uniform(count) / 2).argsort()[: fewer + (number < best)]
        masks[smallest, unit] = True
        sizes[smallest] += 1
    return masks


def mask_factors(mask: Tensor, weight: Tensor) -> Tensor:
    """Return the factors on an (output, unit, ...) `weight` that apply a (unit,) mask to its input.

    As in dropout, the units that are kept are scaled up to make up for the others.
    """
    scaled = mask.to(weight) * (len(mask) / int(mask.sum()))
    return scaled.view(-1, *[1] * (weight.dim() - 2))


class MaskedDescent(Descent):
    """A descent on the mean loss of several subnetworks, which share their weights.

    `masks` has the (mask, unit) booleans of each masked weight, by its name.
    """

    def __init__(self, problem: Problem, masks: Mapping[str, Tensor]) -> None:
        super().__init__(problem, problem.network.candidates)
        self._count, model = len(next(iter(masks.values()))), self.network.model
        self._factors = {
            name: [mask_factors(mask, self.parameters[name]) for mask in rows]
            for name, rows in masks.items()
        }
        self.statistics = {
            name: torch.stack([buffer] * self._count)
            for layer, module in model.named_modules()
            if isinstance(module, _BatchNorm)
            for name, buffer in module.named_buffers(layer)
        }
        """BatchNorm's buffers with a row for each mask, since each gives other activations."""

    def step_through_masks(self, batches: Iterator[Batch], adam: torch.optim.Optimizer) -> None:
        """Take one step, in which each mask has the next of the `batches`."""
        parameters, model = self.parameters, self.network.model
        whole = {name: parameters[name].clone() for name in self._factors}
        means = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
        # In a random order, or a loader that does not shuffle could give a mask the same examples.
        for row in randomness.permutation(self._count).tolist():
            for name, weight in whole.items():
                parameters[name].copy_(weight * self._factors[name][row])
            for name, rows in self.statistics.items():
                model.get_buffer(name).copy_(rows[row])
            loss = self.loss(next(batches))
            slopes = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
            for name, slope in zip(parameters, slopes, strict=True):
                factors = self._factors[name][row] if name in whole else 1
                means[name] += slope.to_dense() * factors / self._count
            for name, rows in self.statistics.items():
                rows[row] = model.get_buffer(name)
        for name, weight in whole.items():
            parameters[name].copy_(weight)
        for name, mean in means.items():
            parameters[name].grad = mean
        adam.step()
