"""The families of Gaussians for variational inference, which differ in their covariance."""

from abc import ABC, abstractmethod
from typing import Any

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

    pairs = 2
    """How many pairs of opposite draws a step of the fit takes."""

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

    def parameter_groups(self, rate: float) -> list[dict[str, Any]]:
        """Return the parameters as an optimiser takes them, each group with its rate."""
        return [{"params": [each.requires_grad_() for each in self.parameters], "lr": rate}]

    def draw(self, pairs: int) -> tuple[Tensor, Tensor]:
        """Draw differentiable (2 * pairs, coordinate) offsets from the mean, from opposite noise.

        Each comes with an estimate of the entropy, less that of a standard normal. Where it can, it
        is the draw's own surprise, so that a perfect fit gives the ELBO with no Monte Carlo error.
        """
        noise = self._shape.draw_noise(pairs)
        noise = torch.cat([noise, -noise])
        offsets, half_log_det = self._transform(noise)
        return offsets, half_log_det + (noise.square() - 1).sum(1) / 2

    @abstractmethod
    def _transform(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the offsets that standard normal noise maps to, and that map's log determinant."""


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

    def _transform(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        return noise * self.covariance_factors()[0], self.half_log_det()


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

    def draw(self, pairs: int) -> tuple[Tensor, Tensor]:
        deviations, root = self.covariance_factors()
        steps = self._shape.draw_noise(pairs) * deviations
        steps = steps + randomness.normal(pairs, len(root), dtype=root.dtype).to(root.device) @ root
        return torch.cat([steps, -steps]), self.half_log_det().expand(2 * pairs)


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

    def _transform(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        return self._shape.apply_root(noise @ self._build_factor()), self.half_log_det()

    def _build_factor(self) -> Tensor:
        """Return the upper triangular root of the covariance in whitened coordinates."""
        above_diagonal = self._triangle.triu(1).div(len(self._triangle) ** 0.5)
        return above_diagonal + self._log_scales.exp().diag()
