"""Finds the distance from each point to the nearest landmark of each class, in one product."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# No distance is less than a thousandth of the points' own length, which rounding could undercut.
_FLOOR = 1e-3**2


@dataclass(frozen=True, eq=False)
class Landmarks:
    """Points with classes, in float64. Each class is padded to the size of the largest."""

    matrix: Tensor
    """Minus twice the (feature, class * landmark) points."""
    squares: Tensor
    """Their (class * landmark,) squared lengths, which are infinite for padding."""
    empty: Tensor
    """The (class,) marks of those without a landmark."""

    @classmethod
    def of(cls, points: Tensor, owners: Tensor | None = None, classes: int = 1) -> Self:
        """Arrange (landmark, feature) points by the class of each, which must ascend."""
        counts = [len(points)] if owners is None else owners.bincount(minlength=classes).tolist()
        points = points.double()
        matrix = pad_sequence(list(points.split(counts)), batch_first=True)
        squares = ((1 + _FLOOR) * points.square().sum(1)).split(counts)
        padded = pad_sequence(list(squares), batch_first=True, padding_value=math.inf)
        return cls(-2 * matrix.flatten(0, 1).T.contiguous(), padded.flatten(), padded[:, 0].isinf())

    def log_distances(self, points: Tensor) -> Tensor:
        """Return the (point, class) logarithms of the distances.

        A class without a landmark is at a distance of two, the most between points of length one.
        """
        device, precise = points.device, points.double()
        gaps = torch.addmm(self.squares.to(device), precise, self.matrix.to(device))
        nearest = gaps.unflatten(1, (len(self.empty), -1)).amin(2)
        # ONNX's optimiser would drop a factor that is nearly one, or a term that is nearly zero.
        lengths = precise.square().sum(1, True)
        squares: Tensor = (nearest + lengths + _FLOOR * lengths).clamp(min=1e-30)
        return (squares.masked_fill(self.empty.to(device), 4).log() / 2).to(points.dtype)
