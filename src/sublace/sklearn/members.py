"""Perceptrons of one kind, one for each fold, that run side by side in batched products."""

from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from sublace.data.scaling import Floats
from sublace.sklearn.recipes import Recipe

_BINS, _MOST_BINS = 16, 512
# Beyond this many standard deviations, an input grows only as its logarithm.
_SOFT_LIMIT = 3.0


class Bins(nn.Module):
    """How far each input has passed through each of its quantile bins (Gorishniy et al. 2022)."""

    columns: Tensor
    starts: Tensor
    widths: Tensor
    means: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.register_buffer("columns", torch.zeros(count, dtype=torch.long))
        for name in ("starts", "widths", "means"):
            self.register_buffer(name, torch.zeros(count, dtype=torch.float64))

    @classmethod
    def fit(cls, inputs: Floats) -> Self:
        """Place the bins of (row, column) inputs. A column of two values needs none."""
        sample = inputs[:: 1 + len(inputs) // 20_000]
        numeric = [n for n, column in enumerate(sample.T) if len(np.unique(column)) > 2]
        shares = np.linspace(0, 1, min(_BINS, _MOST_BINS // max(1, len(numeric))) + 1)
        edges = {n: np.unique(np.quantile(sample[:, n], shares, method="nearest")) for n in numeric}
        found = [(n, low, high - low) for n, own in edges.items() for low, high in pairwise(own)]
        bins, table = cls(len(found)), torch.tensor(found, dtype=torch.float64).view(-1, 3)
        bins.columns.copy_(table[:, 0])
        bins.starts.copy_(table[:, 1])
        bins.widths.copy_(table[:, 2].clamp(min=1e-6))
        bins.means.copy_(bins(torch.from_numpy(sample)).mean(0))
        return bins

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the centred (row, bin) features."""
        return ((inputs[:, self.columns] - self.starts) / self.widths).clamp(0, 1) - self.means


class Members(nn.Module):
    """A perceptron of one `recipe` for each of the `folds`, with a gate on each input.

    Each has a head of `outputs` values, and one of `spreads` logarithms of a standard deviation.
    """

    def __init__(
        self, recipe: Recipe, folds: int, inputs: int, bins: int, outputs: int, spreads: int
    ) -> None:
        super().__init__()
        self.recipe, widths = recipe, [inputs + bins * (recipe.bins > 0), *recipe.widths]

        def zeros(*shape: int) -> Any:
            return nn.Parameter(torch.zeros(folds, *shape, dtype=torch.float32))

        self.gates = zeros(widths[0], 1)
        self.weights = nn.ParameterList(zeros(*shape) for shape in pairwise(widths))
        self.biases = nn.ParameterList(zeros(1, width) for width in widths[1:])
        self.head, self.head_bias = zeros(widths[-1], outputs), zeros(1, outputs)
        self.spread, self.spread_bias = zeros(widths[-1], spreads), zeros(1, spreads)

    @torch.no_grad()
    def initialise(self, random: torch.Generator) -> None:
        """Draw the weights that training starts from."""
        self.gates.fill_(1)
        for number, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            scale = 1 if number else self.recipe.first_scale
            weight.normal_(0, scale / weight.shape[1] ** 0.5, generator=random)
            bias.normal_(0, 0.3, generator=random)
        self.head.normal_(0, 0.1 / self.head.shape[1] ** 0.5, generator=random)

    def keep_folds(self, folds: slice) -> None:
        """Drop the perceptrons of all other folds."""
        for parameter in self.parameters():
            parameter.data = parameter.data[folds].clone()

    def embed(self, inputs: Tensor, bins: Bins) -> Tensor:
        """Return the features of standardised (row, column) inputs, in the weights' dtype."""
        features = _SOFT_LIMIT * (inputs / _SOFT_LIMIT).asinh()
        if self.recipe.bins:
            features = torch.cat([features, self.recipe.bins * bins(inputs)], 1)
        return features.to(self.head.dtype)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the two heads and the last hidden layer, each as (fold, row, column).

        The `features` are (row, feature), or have a first axis for the folds.
        """
        hidden = features.expand(self.head.shape[0], -1, -1)
        activation = getattr(nn.functional, self.recipe.activation)
        for number, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            hidden = activation(bias.baddbmm(hidden, weight if number else weight * self.gates))
        output = self.head_bias.baddbmm(hidden, self.head)
        return output, self.spread_bias.baddbmm(hidden, self.spread), hidden
