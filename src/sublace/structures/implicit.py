"""The implicit structure, which keeps only exact draws from the posterior (Antoran et al. 2023).

For n draws of k weights it keeps n k numbers, and a variance has a relative error of about sqrt(2 /
n).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from sublace.base import memory
from sublace.base.errors import SublaceError
from sublace.base.memory import SLAB
from sublace.curvature.operator import CurvatureOperator, row_cost
from sublace.curvature.passes import DataPasses
from sublace.curvature.sums import NoiseSum
from sublace.jacobians.jacobian import Jacobian
from sublace.priors import Prior
from sublace.priors.groups import PRECISION_RANGE, prior_at, prior_groups, typical_precisions
from sublace.structures.base import Structure
from sublace.structures.solvers import solve_by_conjugate_gradients

_DRAWS = 64, 4096
_TUNING_ROUNDS = 30
_COPIES = 8
_FLOAT64_UP_TO = 2**22


@dataclass(frozen=True, eq=False)
class Implicit(Structure):
    """A Gaussian that is known only through draws, with no matrix of any kind."""

    name = "implicit"
    reads_dense_rows = False
    takes_rank = takes_prior_per_weight = holds_draws = True

    draws: Tensor
    """The (draw, coordinate) draws, as offsets from the trained weights."""

    @classmethod
    def fit(cls, passes: DataPasses, prior: Prior) -> Self:
        """Make each draw z by solving P z = r, for the precision P and an r drawn from N(0, P).

        Draws cannot change their prior afterwards, so a prior that is to be tuned is tuned here, by
        MacKay's fixed point.
        """
        groups = prior_groups(passes.subset, passes.tuning) if passes.tuning else None
        network, size = passes.problem.network, len(passes.subset)
        count = passes.rank or int(np.clip(2**20 // size, *_DRAWS))
        dtype = torch.float64 if count * size <= _FLOAT64_UP_TO else network.dtype
        draw_bytes = _COPIES * size * dtype.itemsize
        fits = memory.free_bytes(network.device) // draw_bytes
        what = f'structure="implicit" with {count} draws of {size:,} weights'
        remedy = f'About rank={fits} would fit. "kfac" needs far less.'
        memory.require(count * draw_bytes, network.device, what, remedy)
        generator = torch.Generator().manual_seed(passes.problem.seed)
        from_prior = torch.randn(count, size, generator=generator, dtype=dtype).to(network.device)
        if rank := passes.problem.ranks.rank:  # whose noise must be independent of the others'
            generator.manual_seed(int(torch.randint(2**32, (rank,), generator=generator)[-1]))
        from_data = NoiseSum(torch.zeros_like(from_prior), generator)
        passes.run(from_data, extra=row_cost(passes, count))

        operator, draws = CurvatureOperator(passes), None
        if groups is not None:
            prior = prior_at(prior, groups, typical_precisions(prior, groups))
        for remaining in reversed(range(_TUNING_ROUNDS)):
            diagonal = prior.diagonal(from_prior)
            right_side = from_data.total + from_prior * diagonal.sqrt()
            draws = solve_by_conjugate_gradients(passes, operator, diagonal, right_side, draws)
            if groups is None or not remaining:
                break
            # Its mean is 1 - d P^-1 on the diagonal: how far the data determine each weight. Unlike
            # 1 - d z^2, it has no noise from the directions that keep their prior.
            shares = (from_prior * (from_prior - diagonal.sqrt() * draws)).mean(0)
            by_part = [float(share.sum()) for share in shares.split(prior.sizes)]
            determined = np.bincount(groups, by_part)
            distances = np.maximum(np.bincount(groups, prior.distances), 1e-300)
            tuned = prior_at(prior, groups, np.clip(determined / distances, *PRECISION_RANGE))
            if np.allclose(tuned.precisions, prior.precisions, rtol=0.005, atol=0):
                break
            prior = tuned
        assert draws is not None
        return cls(passes.subset, prior, draws.to(network.dtype))

    def update(self, passes: DataPasses) -> Self:
        _refuse("the earlier curvature, which an update needs")

    @property
    def columns(self) -> int:
        return len(self.draws)

    def apply_covariance_root(self, noise: Tensor) -> Tensor:
        return (noise @ self.draws).div_(self.columns**0.5)

    def whiten_jacobian(self, jacobian: Jacobian, entries: int) -> Iterator[Tensor]:
        yield jacobian.matvec(self.draws).movedim(0, -1) / self.columns**0.5

    def sample(self, count: int, seed: int) -> Iterator[Tensor]:
        if count > self.columns:
            raise SublaceError(
                f"This implicit posterior holds {self.columns} draws, and {count} were asked for. "
                f"Ask for fewer, or fit it with rank={count}."
            )
        order = torch.randperm(self.columns, generator=torch.Generator().manual_seed(seed))
        return (self.draws[some] for some in order[:count].split(max(1, SLAB // len(self.subset))))

    def variances(self) -> Tensor:
        return self.draws.square().mean(0)

    def with_prior(self, prior: Prior, scale: float = 1.0) -> Self:
        _refuse("a way to change its prior without the data")

    def precision_matvec(self, vectors: Tensor) -> Tensor:
        _refuse("a precision")

    def log_det(self) -> float:
        _refuse("a log-determinant")

    def notes(self) -> list[str]:
        error = (2 / self.columns) ** 0.5
        return [f"It holds {self.columns:,} draws, so variances are within about {error:.0%}."]


def _refuse(what: str) -> NoReturn:
    """Raise the error that says that an implicit posterior does not have `what`."""
    raise SublaceError(
        f'structure="implicit" keeps only draws of the weights, and does not have {what}. '
        'Fit again, with structure="ekfac" if you need that.'
    )
