"""Finds the subspace that keeps the most predictive variance on the reference inputs.

Let P be the posterior's precision, R R^T = P^-1, and J the reference's Jacobian. The subspace is
spanned by R times the leading right singular vectors of J R (Spantini et al. 2017; Faller and
Martin 2025). P is exact where that fits the memory budget, and otherwise KFAC's.
"""

import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.ranks import Ranks
from sublace.curvature.passes import RowSum, check_finite
from sublace.jacobians.jacobian import Jacobian
from sublace.prediction.linearised import find_predictive_directions
from sublace.selection.request import Choice, Request
from sublace.structures import Structure
from sublace.subsets import Subspace


def optimal(request: Request) -> Choice:
    """Choose the subspace that keeps the most predictive variance on the reference inputs.

    It has fewer directions than were asked for if those already keep all of the variance.
    """
    problem, reference, posterior = request.problem, request.reference, request.best_posterior
    passes = reference.passes(request.candidates)
    rows = reference.examples * reference.probes
    if rows * posterior.columns * posterior.like.element_size() <= problem.budget:
        passes.run(whitened := _WhitenedRows(posterior))
        leading = _find_singular_vectors(torch.cat(whitened.rows), request.size)
        vectors = posterior.apply_covariance_root(leading.to(posterior.like.dtype))
    else:
        vectors = find_predictive_directions(
            passes.linearisation,
            posterior,
            reference.inputs,
            min(request.size, reference.examples * problem.sample_output.numel()),
            problem.seed,
            problem.budget,
            problem.ranks,
        )
    subspace = Subspace.spanned_by(request.candidates, vectors, problem.network.dtype, "")
    return Choice(subspace, torch.arange(len(subspace)))


class _WhitenedRows(RowSum):
    """Collects a pass's Jacobian rows, each times the root of the posterior's covariance."""

    reads_dense_rows = True

    def __init__(self, posterior: Structure) -> None:
        self._posterior = posterior
        self.rows: list[Tensor] = []

    def add_rows(self, jacobian: Jacobian) -> None:
        self.rows.append(self._posterior.whitened_rows(jacobian).flatten(0, 1))

    def sum_over_ranks(self, ranks: Ranks) -> None:
        shards = ranks.gather([rows.cpu() for rows in self.rows], "gathering rows")
        self.rows = [rows.to(self._posterior.like.device) for shard in shards for rows in shard]


def _find_singular_vectors(rows: Tensor, count: int) -> Tensor:
    """Return up to `count` leading right singular vectors of a matrix, as (vector, column).

    They come from the smaller of its two Gram matrices.
    """
    check_finite(rows.square())
    if not rows.any():
        raise SublaceError("No weight moves the outputs on the reference inputs. Pass others.")
    if len(rows) >= rows.shape[1]:
        vectors: Tensor = torch.linalg.eigh((rows.T @ rows).double()).eigenvectors
        return vectors.T.flip(0)[:count]
    values, vectors = torch.linalg.eigh((rows @ rows.T).double())
    rank = int((values > 100 * torch.finfo(rows.dtype).eps * values[-1]).sum())
    vectors = (vectors * values.abs().rsqrt()).T.flip(0)[: min(count, rank)]
    return vectors.to(rows.dtype) @ rows
