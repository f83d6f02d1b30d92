"""The dense covariance and the log density of a Gaussian posterior over weights."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from sublace.base import memory
from sublace.base.errors import SublaceError
from sublace.base.isolation import cpu_by_default
from sublace.posteriors.base import PosteriorBackend
from sublace.subsets import Subset
from sublace.subsets.flat import pick_weights


def among_weights(matrix: Tensor, subset: Subset) -> Tensor:
    """Return a symmetric matrix over the coordinates as one over the weights, if they span them."""
    if len(subset) < len(subset.support):
        return matrix
    subset = subset.to(matrix.device)
    return subset.lift(subset.lift(matrix).T)


@cpu_by_default()
def score_weights(
    backend: PosteriorBackend, weights: nn.Module | Mapping[str, Tensor] | Tensor
) -> Tensor:
    """Return the log density of `weights`, in any form that `Posterior.log_prob` takes."""
    subset = backend.subset
    if isinstance(weights, Tensor):
        flat = pick_weights(backend.fitted.network, subset, weights, "weights")
    else:
        flat = subset.support.gather(_check_names(subset, weights))
    with torch.autocast(flat.device.type, enabled=False):
        points = subset.to(flat.device).project(flat.double().reshape(-1, flat.shape[-1]))
        return backend.log_prob(points).view(flat.shape[:-1])


def _check_names(subset: Subset, weights: nn.Module | Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Return a model's or a mapping's tensors by name, once they are known to hold the subset."""
    if not isinstance(weights, Mapping):
        return subset.parameters_of(weights)
    for part in subset.support.parts:
        if not isinstance(found := weights.get(part.name), Tensor) or found.shape != part.shape:
            raise SublaceError(
                f"weights has no tensor {part.name!r} of shape {part.shape}. Pass a draw from "
                "sample, or the state dict of a model of the same architecture."
            )
    return weights


def factored_covariance(deviations: Tensor | None, root: Tensor | None) -> Tensor:
    """Return diag(deviations^2) + root^T root in float64. One of the two may be missing."""
    like = root if deviations is None else deviations
    assert like is not None
    size, what = like.shape[-1], f"The dense covariance of {like.shape[-1]:,} weights"
    memory.require(32 * size**2, like.device, what, "Choose a smaller subset.")
    rows = (like.new_zeros(0, size) if root is None else root).double()
    covariance = rows.T @ rows
    if deviations is not None:
        covariance.diagonal().add_(deviations.double().square())
    return covariance


def factored_log_prob(changes: Tensor, deviations: Tensor | None, root: Tensor | None) -> Tensor:
    """Return the log density of (point, coordinate) `changes` under that covariance, about zero.

    Without `deviations`, the (direction, coordinate) `root` is square.
    """
    if deviations is None:
        assert root is not None
        root = root.to(changes)
        squares = torch.linalg.solve(root, changes, left=False).square().sum(1)
        half_log_det = root.slogdet().logabsdet
    elif not deviations.all():
        raise SublaceError(
            f"{int((deviations == 0).sum()):,} weights have no variance, so this posterior has no "
            "density. Leave those that training never moved out of the subset."
        )
    else:
        deviations = deviations.to(changes)
        white, half_log_det = changes / deviations, deviations.log().sum()
        squares = white.square().sum(1)
        if root is not None:  # by the Woodbury identity
            rows = root.to(changes) / deviations
            factor = torch.linalg.cholesky(rows @ rows.T + torch.eye(len(rows)).to(rows))
            explained = torch.linalg.solve_triangular(factor, rows @ white.T, upper=False)
            squares = squares - explained.square().sum(0)
            half_log_det = half_log_det + factor.diagonal().log().sum()
    density: Tensor = -(squares + changes.shape[1] * math.log(2 * math.pi)) / 2 - half_log_det
    return density
