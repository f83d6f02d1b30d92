"""No matrix, only exact draws from the posterior (Antoran et al. 2023).

With n draws it keeps n k numbers, and a variance has a relative error of about sqrt(2 / n).
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from sublace.errors import SublaceError
from sublace.jacobians.factored import SLAB
from sublace.jacobians.jacobian import Jacobian
from sublace.priors import Prior
from sublace.structures.base import Structure
from sublace.subsets import Subset


@dataclass(frozen=True, eq=False)
class Implicit(Structure):
    name = "implicit"
    reads_dense_rows = False

    draws: Tensor
    """(draw, coordinate)"""

    @property
    def columns(self) -> int:
        return len(self.draws)

    def colour(self, noise: Tensor) -> Tensor:
        return (noise @ self.draws).div_(self.columns**0.5)

    def whiten(self, jacobian: Jacobian, entries: int) -> Iterator[Tensor]:
        yield jacobian.times(self.draws).movedim(0, -1) / self.columns**0.5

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
        lacks("a way to change its prior without the data")

    def times(self, vectors: Tensor) -> Tensor:
        lacks("a precision")

    def log_det(self) -> float:
        lacks("a log-determinant")

    def tensors(self) -> dict[str, Tensor]:
        return {"draws": self.draws}

    @classmethod
    def restore(
        cls, subset: Subset, prior: Prior, tensors: Mapping[str, Tensor], settings: Any
    ) -> Self:
        return cls(subset, prior, tensors["draws"])

    def notes(self) -> list[str]:
        error = (2 / self.columns) ** 0.5
        return [f"It holds {self.columns:,} draws, so variances are within about {error:.0%}."]


def lacks(what: str) -> NoReturn:
    raise SublaceError(
        f'structure="implicit" keeps only draws of the weights, and does not have {what}. '
        'Fit again, with structure="ekfac" if you need that.'
    )
