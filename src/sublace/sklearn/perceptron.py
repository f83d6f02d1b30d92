"""The estimators' network, and its size and training for a number of rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from sublace.errors import SublaceError, positive_integer
from sublace.isolation import seeded

_MOST_STEPS = 25_000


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
    if isinstance(given, str):
        if given != "auto":
            raise SublaceError(
                f'hidden_layer_sizes={given!r} is not known. Use "auto" or a tuple of widths.'
            )
        width = int(np.clip(math.sqrt(rows), 16, 128))
        return [width] * (3 if rows >= 5000 else 2)
    widths = given if isinstance(given, Sequence | np.ndarray) else [given]
    return [positive_integer("Each of hidden_layer_sizes", width) for width in widths]


@dataclass(frozen=True)
class Schedule:
    """Arguments of `train`."""

    epochs: int
    batch_size: int
    patience: int

    @classmethod
    def for_rows(cls, rows: int, max_epochs: int | str) -> "Schedule":
        batch_size = int(np.clip(rows // 32, 128, 512))
        steps = math.ceil(rows / batch_size)
        epochs = math.ceil(min(2 * rows + 20, _MOST_STEPS) / steps)
        if max_epochs != "auto":
            epochs = positive_integer("max_epochs", max_epochs)
        return cls(epochs, batch_size, int(np.clip(epochs // 12, 1, 10)))
