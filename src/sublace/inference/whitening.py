"""Whitening: a change of coordinates after which the posterior is about standard normal."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sublace.base import randomness
from sublace.inference.log_posterior import LogPosterior, Terms
from sublace.jacobians.jacobian import Jacobian
from sublace.structures import Structure

_DENSE_UP_TO = 1024
_ITERATIONS_TO_THE_MODE = 50


@dataclass(frozen=True, eq=False)
class Whitened:
    """A log posterior in coordinates z, where the change of the weights is `centre + R z`.

    R is a root of an approximate covariance `R R^T`, so the posterior of z is about standard
    normal. Points z and gradients have the shape (point, coordinate).
    """

    target: LogPosterior
    """The log posterior in its own coordinates, the changes of the weights."""
    centre: Tensor
    root: Structure | Tensor | None
    """The Gaussian whose covariance root is R, or the matrix R^T, or None for the identity."""

    @classmethod
    def of(cls, log_posterior: LogPosterior, structure: Structure | None) -> Self:
        """Whiten by a Gaussian `structure`, or not at all for None, around the trained weights.

        A small root is written out as a matrix.
        """
        zero = torch.zeros_like(log_posterior.prior_mean)
        if structure is None or len(zero) > _DENSE_UP_TO:
            return cls(log_posterior, zero, structure)
        identity = (zero + 1).diag().to(structure.like)
        return cls(log_posterior, zero, structure.apply_covariance_root(identity).to(zero))

    def apply_root(self, z: Tensor) -> Tensor:
        """Return `R z` for each row z, which turns whitened steps into steps of the weights."""
        if isinstance(self.root, Structure):
            return self.root.apply_covariance_root(z.to(self.root.like)).to(z)
        return z if self.root is None else z @ self.root

    def apply_root_transpose(self, gradient: Tensor) -> Tensor:
        """Return `R^T g` for each row g, which turns gradients in the weights into ones in z."""
        if isinstance(self.root, Structure):
            rows = Jacobian.from_rows(self.root.subset, gradient[:, None].to(self.root.like))
            return self.root.whitened_rows(rows)[:, 0].to(gradient)
        return gradient if self.root is None else gradient @ self.root.T

    def changes(self, z: Tensor) -> Tensor:
        """Return the changes of the weights, `centre + R z`, that whitened points stand for."""
        return self.centre + self.apply_root(z)

    def __call__(self, z: Tensor, terms: Terms | None = None) -> tuple[Tensor, Tensor]:
        """Return the (point,) log density less a constant, and its gradient in z.

        The likelihood is that of the `terms`, by default all the data.
        """
        value, gradient = self.target(self.changes(z), terms)
        return value, self.apply_root_transpose(gradient)

    def draw_noise(self, points: int) -> Tensor:
        """Draw standard normal (point, coordinate) noise, the same on every device."""
        return randomness.normal(points, len(self.centre), dtype=self.centre.dtype).to(
            self.centre.device
        )

    def centre_on_mode(self) -> Self:
        """Return a copy whose centre is the best point that a short run of L-BFGS finds.

        Training may have stopped short of the mode, or had another prior.
        """
        z = torch.zeros_like(self.centre)[None]
        optimiser = torch.optim.LBFGS(
            [z], max_iter=_ITERATIONS_TO_THE_MODE, history_size=10, line_search_fn="strong_wolfe"
        )
        least, best = math.inf, z.clone()

        def loss() -> float:
            nonlocal least, best
            with torch.no_grad():
                value, gradient = self(z)
            z.grad, energy = -gradient.nan_to_num(0, 0, 0), min(-float(value), 1e30)
            if energy < least:
                least, best = energy, z.clone()
            return energy

        optimiser.step(loss)
        return replace(self, centre=self.changes(best)[0])

    def estimate_shrinkage(self, points: Tensor) -> Tensor:
        """Return a matrix that shrinks the directions in which the density is stiff at `points`.

        The Laplace factor whitens the posterior near its mode. In a nonlinear network the stiff
        directions turn as a chain moves away, and its steps then shrink to nothing. The gradients'
        covariance is the Hessian's mean over the posterior. The matrix is its inverse root where
        it exceeds one by more than chance, and the identity elsewhere.
        """
        gradients = self(points)[1].nan_to_num(0, 0, 0)
        _, lengths, axes = torch.linalg.svd(gradients / len(points) ** 0.5, full_matrices=False)
        stiff = lengths > 1.5 * (1 + math.sqrt(points.shape[1] / len(points)))
        scales = (1 / lengths - 1).where(stiff, 0)
        identity = torch.eye(points.shape[1]).to(points)
        return identity.addmm_(axes.T * scales, axes)

    def draw_starts(self, points: int) -> Tensor:
        """Draw whitened starting points for chains from a standard normal.

        A point whose density is far below what the Gaussian expects is pulled towards the centre.
        """
        z = self.draw_noise(points)
        least = self(z[:1] * 0)[0] - 2 * len(self.centre) - 10
        for _ in range(40):
            if not (poor := ~(self(z)[0] >= least)).any():
                break
            z[poor] /= 2
        return z
