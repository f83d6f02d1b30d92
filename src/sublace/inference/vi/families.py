"""The families of Gaussians for variational inference, which differ in their covariance."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from sublace.base import randomness
from sublace.inference.whitening import Whitened
from sublace.structures import Diagonal, Full

# The scale starts this far below the Laplace one, which the real network may not tolerate.
_FIRST_LOG_SCALE = -1.0


class Family(ABC):
    """The trainable covariance of a variational Gaussian. Its mean is kept elsewhere.

    Its `parameters` are relative to the Laplace posterior behind `whitened`, so that one rate of
    Adam suits them all. Only the low-rank family uses `rank`.
    """

    def __init__(self, whitened: Whitened, rank: int) -> None:
        self._shape = whitened
        self._log_scales = torch.full_like(whitened.centre, _FIRST_LOG_SCALE)
        self.parameters = [self._log_scales]

    @abstractmethod
    def covariance_factors(self) -> tuple[Tensor | None, Tensor | None]:
        """Return the (coordinate,) deviations d and the (direction, coordinate) root U.

        The covariance is `diag(d^2) + U^T U`. A part that the family lacks is None.
        """

    def half_log_det(self) -> Tensor:
        """Return half the log determinant of the covariance: the entropy less a constant."""
        return self._log_scales.sum()

    def draw_offsets(self, pairs: int) -> Tensor:
        """Draw differentiable (2 * pairs, coordinate) offsets from the mean, in opposite pairs."""
        deviations, root = self.covariance_factors()
        steps = self._shape.draw_noise(pairs) * (0 if deviations is None else deviations)
        if root is not None:
            steps = (
                steps + randomness.normal(pairs, len(root), dtype=root.dtype).to(root.device) @ root
            )
        return torch.cat([steps, -steps])


class MeanFieldFamily(Family):
    """A diagonal covariance, in units of the inverse root of the Laplace precision's diagonal."""

    def __init__(self, whitened: Whitened, rank: int) -> None:
        super().__init__(whitened, rank)
        laplace = whitened.target.laplace.structure
        assert isinstance(laplace, Full | Diagonal)
        curvature = laplace.curvature.diagonal() if isinstance(laplace, Full) else laplace.curvature
        self._units = (whitened.target.precisions + curvature).rsqrt().to(whitened.centre)

    def covariance_factors(self) -> tuple[Tensor, Tensor | None]:
        return self._units * self._log_scales.exp(), None

    def half_log_det(self) -> Tensor:
        return super().half_log_det() + self._units.log().sum()


class LowRankFamily(MeanFieldFamily):
    """A diagonal covariance plus `rank` directions (Ong et al. 2018)."""

    def __init__(self, whitened: Whitened, rank: int) -> None:
        super().__init__(whitened, rank)
        self._directions = 0.1 * whitened.draw_noise(rank)
        self.parameters.append(self._directions)

    def covariance_factors(self) -> tuple[Tensor, Tensor]:
        root = self._shape.apply_root(self._directions / len(self._units) ** 0.5)
        return super().covariance_factors()[0], root

    def half_log_det(self) -> Tensor:
        deviations, root = self.covariance_factors()
        inner = (root / deviations) @ (root / deviations).T
        return super().half_log_det() + (inner + torch.eye(len(inner)).to(inner)).logdet() / 2


class FullRankFamily(Family):
    """A full covariance, as a triangular factor on top of the Laplace posterior's root."""

    def __init__(self, whitened: Whitened, rank: int) -> None:
        super().__init__(whitened, rank)
        self._triangle = whitened.centre.new_zeros(len(whitened.centre), len(whitened.centre))
        self.parameters.append(self._triangle)

    def covariance_factors(self) -> tuple[None, Tensor]:
        return None, self._shape.apply_root(self._build_factor())

    def half_log_det(self) -> Tensor:
        return super().half_log_det() - self._shape.target.laplace.structure.log_det() / 2

    def draw_offsets(self, pairs: int) -> Tensor:
        steps = self._shape.apply_root(self._shape.draw_noise(pairs) @ self._build_factor())
        return torch.cat([steps, -steps])

    def _build_factor(self) -> Tensor:
        """Return the upper triangular root of the covariance in whitened coordinates."""
        above_diagonal = self._triangle.triu(1).div(len(self._triangle) ** 0.5)
        return above_diagonal + self._log_scales.exp().diag()


FAMILIES: dict[str, type[Family]] = {
    "mean_field": MeanFieldFamily,
    "low_rank": LowRankFamily,
    "full": FullRankFamily,
}
