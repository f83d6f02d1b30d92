"""The curvature of a Gaussian after its weights take a Wiener step of variance q.

The step turns a precision P = G + D into (P^-1 + q I)^-1. With S = (I + q D)^-1, that is the sum of
a wider prior S D and a smaller curvature S G (I + q S G)^-1 S, which has the rank of G.
"""

import torch
from torch import Tensor


def drift_values(curvature: Tensor, prior: Tensor | float, variance: float) -> Tensor:
    """Return a diagonal curvature after the step, given the prior's precision before it."""
    return curvature / ((1 + variance * prior) * (1 + variance * (curvature + prior)))


def drift_rows(rows: Tensor, diagonal: Tensor, variance: float) -> Tensor:
    """Return the (row, coordinate) root F of a curvature F^T F after the step.

    Before the step, the precision is F^T F plus the (coordinate,) `diagonal`.
    """
    shrunk = rows / (1 + variance * diagonal)
    inner = variance * shrunk @ rows.T
    inner.diagonal().add_(1)
    drifted: Tensor = torch.linalg.solve_triangular(
        torch.linalg.cholesky(inner), shrunk, upper=False
    )
    return drifted
