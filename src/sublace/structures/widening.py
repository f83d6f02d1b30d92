"""Enlarges a core and its coupling, without the data from which their curvature came.

Two coordinates that were coupled to the core get the curvature that the core implies between them
(the Nystrom approximation). One that was not coupled has only its diagonal.
"""

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from sublace.structures.full import cholesky_with_jitter

# The core's curvature may be singular, so its diagonal is raised by the smaller of these shares of
# the prior and of itself. That stays in the result, which is then positive semidefinite.
_SHARE_OF_PRIOR = 1e-2
_SHARE_OF_CURVATURE = 1e-5


def widen_rows(rows: Tensor, diagonal: Tensor, prior: Tensor, size: int) -> Tensor:
    """Extend a core's rows of the curvature to those of the first `size` coordinates.

    Args:
        rows: The (core, core and then coupled) curvature.
        diagonal: The curvature's diagonal at those columns, and then at any further coordinates.
        prior: The (core,) prior precisions, on the scale of the curvature.
        size: The number of rows wanted.

    Returns:
        The (size, coordinate) curvature, with a column for each entry of `diagonal`.
    """
    core, known = rows.shape
    own, cross = rows.tensor_split([core], dim=1)
    ridge = torch.minimum(_SHARE_OF_PRIOR * prior, _SHARE_OF_CURVATURE * own.diagonal())
    factor = cholesky_with_jitter(own, ridge.where(ridge > 0, prior))[0]
    root = solve_triangular(factor, cross, upper=False)
    promoted = min(size, known) - core
    wider = rows.new_zeros(size, len(diagonal))
    wider[:core, :known] = rows
    wider[core : core + promoted, :core] = cross[:, :promoted].T
    wider[core : core + promoted, core:known] = root[:, :promoted].T @ root
    wider.diagonal().copy_(diagonal[:size])[:core].add_(ridge)
    return wider
