"""Iterative methods that reach the curvature only through its products with vectors."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from sublace.curvature.passes import DataPasses

Matvec = Callable[[Tensor], Tensor]
"""A function that multiplies each row of a (vector, coordinate) tensor by the curvature."""

_MOST_PASSES = 30
_MOST_ITERATIONS = 1000
# The solver's error as a share of a draw, both measured in the posterior's standard deviations.
_TOLERANCE = 0.003


def find_leading_eigenpairs(
    passes: DataPasses, multiply: Matvec, rank: int, width: int
) -> tuple[Tensor, Tensor]:
    """Find the curvature's leading eigenvalues and eigenvectors, by restarted block iteration.

    Each step multiplies `width` vectors in one pass over the data, until the first `rank` pairs
    have converged. If they never do, a note is added to `passes`. The result is at least `width`
    descending eigenvalues and their (direction, coordinate) eigenvectors.
    """
    network = passes.problem.network
    generator = torch.Generator().manual_seed(passes.problem.seed)
    fresh = torch.randn(width, len(passes.subset), generator=generator, dtype=network.dtype)
    fresh = fresh.to(network.device)
    basis = images = fresh[:0]
    epsilon = torch.finfo(network.dtype).eps
    for _ in range(_MOST_PASSES):
        fresh = torch.linalg.qr(torch.cat([basis, fresh]).T).Q.T[len(basis) :].contiguous()
        basis, images = torch.cat([basis, fresh]), torch.cat([images, multiply(fresh)])
        projected = (basis @ images.T).double()
        values, rotation = torch.linalg.eigh(projected + projected.T)
        values = values.flip(0)[: 2 * width] / 2
        rotation = rotation.T.flip(0)[: 2 * width].to(basis.dtype)
        basis, images = rotation @ basis, rotation @ images
        fresh = images[:width] - values[:width, None].to(basis.dtype) * basis[:width]
        # An eigenvalue's error is about the square of this relative residual.
        allowed = epsilon**0.3 * (values[:rank].abs() + (passes.floor or 0))
        rounding = 100 * epsilon * values[0].abs()
        if (fresh[:rank].norm(dim=1) <= allowed + rounding).all():
            break
    else:
        passes.notes.append(f"The last eigenpairs had not converged after {_MOST_PASSES} passes.")
    return values, basis


def solve_by_conjugate_gradients(
    passes: DataPasses, multiply: Matvec, diagonal: Tensor, right_side: Tensor, start: Tensor | None
) -> Tensor:
    """Solve (G + diag(diagonal)) z = b for the curvature G and each row b of `right_side`.

    `diagonal` is the prior's precision, which is also the preconditioner. A `start` is a first
    guess, and is overwritten. If the solver does not converge, it warns and adds a note to
    `passes`.
    """
    solution = torch.zeros_like(right_side) if start is None else start
    residual = (
        right_side.clone() if start is None else right_side - multiply(start) - diagonal * start
    )
    step = residual / diagonal
    # Since P is at least the prior's precision, this bounds the squared error in the norm of P.
    error = (residual * step).sum(1, keepdim=True)
    tiny = torch.finfo(error.dtype).tiny
    for _ in range(_MOST_ITERATIONS):
        if error.mean() <= _TOLERANCE**2 * len(diagonal):
            return solution
        image = multiply(step).addcmul_(step, diagonal)
        length = error / (step * image).sum(1, keepdim=True).clamp(min=tiny)
        solution.addcmul_(step, length)
        residual.addcmul_(image, length, value=-1)
        preconditioned = residual / diagonal
        error, previous = (residual * preconditioned).sum(1, keepdim=True), error
        step = preconditioned.addcmul_(step, error / previous.clamp(min=tiny))
    note = (
        f"Conjugate gradients had not converged after {_MOST_ITERATIONS} iterations, so variances "
        "may be too small. A larger prior_precision converges sooner."
    )
    if note not in passes.notes:
        passes.notes.append(note)
        warnings.warn(note, stacklevel=1)
    return solution
