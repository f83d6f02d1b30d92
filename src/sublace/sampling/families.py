"""Variational families. Each gives the spread around the mean, in units that Adam can work in."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from sublace.sampling.whitening import Whitened
from sublace.structures import Diagonal, Full

# The spread starts this far below the Laplace one, which the real network may not tolerate.
_FIRST_LOG_SCALE = -1.0


class Family(ABC):
    def __init__(self, shape: Whitened, rank: int) -> None:
        self._shape = shape
        self._log_scales = torch.full_like(shape.centre, _FIRST_LOG_SCALE)
        self.parameters = [self._log_scales]

    @abstractmethod
    def spread(self) -> tuple[Tensor | None, Tensor | None]:
        """The `deviations` and the `root` of a `Changes`."""

    def half_log_det(self) -> Tensor:
        """Of the covariance, which is the entropy less a constant."""
        return self._log_scales.sum()

    def noise(self, pairs: int) -> Tensor:
        """(draw, coordinate), in opposite pairs."""
        deviations, root = self.spread()
        steps = self._shape.noise(pairs) * (0 if deviations is None else deviations)
        if root is not None:
            steps = steps + torch.randn(pairs, len(root), dtype=root.dtype).to(root.device) @ root
        return torch.cat([steps, -steps])


class MeanField(Family):
    def __init__(self, shape: Whitened, rank: int) -> None:
        super().__init__(shape, rank)
        laplace = shape.target.laplace.structure
        assert isinstance(laplace, Full | Diagonal)
        curvature = laplace.curvature.diagonal() if isinstance(laplace, Full) else laplace.curvature
        self._units = (shape.target.precisions + curvature).rsqrt().to(shape.centre)

    def spread(self) -> tuple[Tensor, Tensor | None]:
        return self._units * self._log_scales.exp(), None

    def half_log_det(self) -> Tensor:
        return super().half_log_det() + self._units.log().sum()


class LowRank(MeanField):
    """A diagonal plus a few directions (Ong et al. 2018)."""

    def __init__(self, shape: Whitened, rank: int) -> None:
        super().__init__(shape, rank)
        self._directions = 0.1 * shape.noise(rank)
        self.parameters.append(self._directions)

    def spread(self) -> tuple[Tensor, Tensor]:
        root = self._shape.coloured(self._directions / len(self._units) ** 0.5)
        return super().spread()[0], root

    def half_log_det(self) -> Tensor:
        deviations, root = self.spread()
        inner = (root / deviations) @ (root / deviations).T
        return super().half_log_det() + (inner + torch.eye(len(inner)).to(inner)).logdet() / 2


class FullRank(Family):
    """A triangular factor on top of the Laplace one."""

    def __init__(self, shape: Whitened, rank: int) -> None:
        super().__init__(shape, rank)
        self._triangle = shape.centre.new_zeros(len(shape.centre), len(shape.centre))
        self.parameters.append(self._triangle)

    def spread(self) -> tuple[None, Tensor]:
        return None, self._shape.coloured(self._factor())

    def half_log_det(self) -> Tensor:
        return super().half_log_det() - self._shape.target.laplace.structure.log_det() / 2

    def noise(self, pairs: int) -> Tensor:
        steps = self._shape.coloured(self._shape.noise(pairs) @ self._factor())
        return torch.cat([steps, -steps])

    def _factor(self) -> Tensor:
        return (
            self._triangle.triu(1).div(len(self._triangle) ** 0.5) + self._log_scales.exp().diag()
        )


FAMILIES = {"mean_field": MeanField, "low_rank": LowRank, "full": FullRank}
