"""The sums that a core and its remainder need, in one pass."""

import torch
from torch import Tensor

from sublace import memory
from sublace.curvature.dense import DiagonalSum
from sublace.curvature.passes import Passes, Sum
from sublace.jacobians.jacobian import Jacobian
from sublace.priors import Prior
from sublace.ranks import Ranks
from sublace.structures import Remainder

# The rows, a scaled copy, the coupling and a temporary, in float64.
BYTES_PER_ENTRY = 32


def coupled_to(passes: Passes, prior: Prior, core: Tensor, coupled: Tensor) -> Remainder:
    """For the ascending numbers of the coordinates in the core, and of those coupled to it."""
    memory.require(
        BYTES_PER_ENTRY * len(core) * (len(core) + len(coupled)),
        core.device,
        f"A core of {len(core):,} coordinates",
        "Choose a smaller size.",
    )
    diagonal, rows = DiagonalSum(passes), _CoreRowSum(passes, core, coupled)
    passes.run(diagonal, rows, extra=6 * rows.total.shape[1])
    values = diagonal.values.to(passes.problem.network.dtype)
    return Remainder(
        passes.subset, prior, values, core, coupled, rows.total, rows.squares[len(core) :].clone()
    )


def updated(passes: Passes, earlier: Remainder) -> Remainder:
    """New data keep the basis, the core and the coupled coordinates."""
    new = coupled_to(passes, earlier.prior, earlier.core, earlier.coupled)
    for name in ("diagonal", "rows", "coupled_diagonal"):
        getattr(new, name).add_(getattr(earlier, name), alpha=earlier.scale)
    return new


class _CoreRowSum(Sum):
    """The core's rows of J^T J, and the diagonal of their columns, all in float64."""

    def __init__(self, passes: Passes, core: Tensor, coupled: Tensor) -> None:
        self._active, self._places = torch.cat([core, coupled]).unique(return_inverse=True)
        self.total = passes.zeros(len(core), len(self._active))
        self.squares = passes.zeros(len(self._active))

    def add(self, jacobian: Jacobian) -> None:
        rows = jacobian.at(self._active).flatten(0, 1)[:, self._places].double()
        self.total.addmm_(rows[:, : len(self.total)].T, rows)
        self.squares += rows.square_().sum(0)

    def add_up(self, ranks: Ranks) -> None:
        ranks.add_up(self.total, self.squares)
