"""A classifier's memory of its training rows, for tables whose rows recur with the same label."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

_CONCENTRATIONS = np.logspace(-2, 2, 17)
# The memory needs this many held-out rows whose inputs recur, and must gain this many nats on them.
_LEAST_REPEATS, _LEAST_GAIN = 30, 3.0


class Repeats(nn.Module):
    """How often each class was seen at exactly the same inputs, which are kept only as hashes.

    At given inputs, the classes have a Dirichlet prior whose mean is the networks' prediction p
    (MacKay and Peto 1995). After `counts`, the prediction is proportional to p + counts /
    concentration. New inputs have no counts, so they get p.
    """

    keys: Tensor
    counts: Tensor
    """The (key, class) counts over the concentration."""

    def __init__(self, keys: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(keys, dtype=torch.long))
        self.register_buffer("counts", torch.zeros(keys, classes, dtype=torch.float64))

    @classmethod
    def fit(
        cls, inputs: Tensor, labels: Tensor, copies: Tensor, held: Tensor, probs: Tensor
    ) -> Self:
        """Choose the concentration under which each copy of a row is best predicted from the rest.

        The networks gave the (place, class) `probs` to the rows numbered `held`, which they had not
        trained on. The memory is left empty unless it clearly helps.
        """
        keys, cell = _hash(inputs).unique(return_inverse=True)
        counts = probs.new_zeros(len(keys), probs.shape[1])
        counts.index_put_((cell, labels), copies, accumulate=True)
        seen, own = counts[cell[held]], labels[held, None]
        alike, others = seen.gather(1, own)[:, 0] - 1, seen.sum(1) - 1
        chance = probs.gather(1, own)[:, 0].clamp(min=1e-12)
        gains = {
            each: float(copies[held] @ ((alike / chance + each) / (others + each)).log())
            for each in _CONCENTRATIONS
        }
        concentration = max(gains, key=gains.__getitem__)
        if (others > 0).sum() < _LEAST_REPEATS or gains[concentration] < _LEAST_GAIN:
            return cls(0, probs.shape[1])
        repeats = cls(*counts.shape)
        repeats.keys, repeats.counts = keys, counts / concentration
        return repeats

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the (row, class) counts over the concentration, for standardised inputs."""
        if not len(self.keys):
            return self.counts.new_zeros(len(inputs), self.counts.shape[1])
        keys = _hash(inputs)
        place = torch.searchsorted(self.keys, keys).clamp(max=len(self.keys) - 1)
        return self.counts[place] * (self.keys[place] == keys)[:, None]


def _hash(inputs: Tensor) -> Tensor:
    """Return an integer for each row, from its bits in float32. Files hold these."""
    key = inputs.new_zeros(len(inputs), dtype=torch.long)
    for bits in (inputs.detach().float() + 0).view(torch.int32).T:  # adding turns -0 into 0
        key = (key ^ (key >> 29) ^ bits) * 0x2545F4914F6CDD1D
    return key
