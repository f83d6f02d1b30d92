"""The estimators' network, and its size and training for a number of rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import nn

from sublace.errors import one_of, positive_integer
from sublace.isolation import seeded

_LEAST_STEPS, _MOST_STEPS = 60, 25_000
_PLATEAU_STEPS = 250


def perceptron(widths: Sequence[int], seed: int = 0) -> nn.Sequential:
    """The `widths` run from the inputs to the outputs."""
    layers: list[nn.Module] = []
    with torch.inference_mode(False), seeded(torch.device("cpu"), seed):
        for inputs, outputs in pairwise(widths):
            layers += [nn.Linear(inputs, outputs, dtype=torch.float32), nn.GELU()]
    return nn.Sequential(*layers[:-1])


def widths_of(network: nn.Module) -> list[int]:
    layers = [layer for layer in network.children() if isinstance(layer, nn.Linear)]
    return [layers[0].in_features, *(layer.out_features for layer in layers)]


def hidden_widths(given: object, rows: int) -> list[int]:
    if not isinstance(given, str):
        widths = given if isinstance(given, Sequence | np.ndarray) else [given]
        return [positive_integer("Each of hidden_layer_sizes", width) for width in widths]
    one_of("hidden_layer_sizes", given, ["auto"])
    if rows < 2000:  # with a dozen columns that is under 1,000 weights, so none need be selected
        return [16, 16] if rows < 250 else [24, 24]
    return [min(math.isqrt(rows), 128)] * (2 if rows < 5000 else 3)


@dataclass(frozen=True)
class Schedule:
    """Arguments of `train`."""

    epochs: int
    batch_size: int
    patience: int

    @classmethod
    def for_rows(cls, rows: int, max_epochs: int | str) -> Self:
        # On a huge table the batches grow, so that enough epochs remain for the rate to fall.
        batch_size = max(int(np.clip(rows // 32, 128, 512)), math.ceil(rows / 1000))
        steps = math.ceil(rows / batch_size)
        if max_epochs == "auto":
            epochs = math.ceil(min(max(4 * rows, _LEAST_STEPS), _MOST_STEPS) / steps)
        else:
            epochs = positive_integer("max_epochs", max_epochs)
        # A plateau can last a few hundred steps, however few make an epoch.
        patience = min(math.ceil(epochs / 12), max(10, _PLATEAU_STEPS // steps))
        return cls(epochs, batch_size, patience)
