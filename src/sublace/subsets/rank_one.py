"""The changes that rank-1 factors make to a network's weights (Dusenberry et al. 2020)."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from sublace.base.errors import SublaceError
from sublace.subsets.directions import _Directions
from sublace.subsets.subset import Part, Subset

# A gain is dropped if the others can make all but this share of its squared change.
_LEAST_NEW = 1e-6
# Smaller weights count as zero. Those of a dead unit decay until their squares have no inverse.
_LEAST_WEIGHT = 1e-15


@dataclass(frozen=True, eq=False)
class _Gains:
    """An orthonormal basis of the changes `W * (a 1^T + 1 b^T)` to one weight W.

    Of W's first two axes, the longer counts as its rows, and any further axes share their gains.
    There is a coordinate for each row's gain a. The others combine the columns' gains b, less what
    the rows' gains can do as well.
    """

    weight: Tensor
    columns: Tensor
    """The (coordinate, column) gains b that the later coordinates stand for."""

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        """Find the basis by a pivoted Cholesky factor, which drops the gains that are redundant."""
        from scipy.linalg import lapack  # slow to import

        squares = _square_by_row(weight.cpu().double())
        shared = squares.T @ (squares * _invert(squares.sum(1, keepdim=True)))
        scales = _invert(squares.sum(0)).sqrt()
        gram = (squares.sum(0).diag() - shared) * scales * scales[:, None]
        factor, pivots, rank, _ = lapack.dpstrf(gram.numpy(), tol=_LEAST_NEW, lower=True)
        rank = int((factor.diagonal()[:rank] ** 2 > _LEAST_NEW).sum())  # the first is not checked
        picks = scales.diag()[torch.from_numpy(pivots[:rank]).long() - 1]
        lower = torch.from_numpy(factor[:rank, :rank].copy()).tril()
        columns = torch.linalg.solve_triangular(lower, picks, upper=False)
        return cls(weight, columns.to(weight).contiguous())

    def __len__(self) -> int:
        return max(self.weight.shape[:2]) + len(self.columns)

    def lift(self, coordinates: Tensor) -> Tensor:
        """Turn (..., coordinate) values into (..., flattened weight) changes."""
        weight = self.weight.to(coordinates)
        squares = _square_by_row(weight)
        own, later = coordinates.split([len(squares), len(self.columns)], -1)
        inverse, b = _invert(squares.sum(1)), later @ self.columns.to(later)
        a = own * inverse.sqrt() - b @ squares.T * inverse
        gains: Tensor = a[..., None] + b[..., None, :]
        gains = gains if len(weight) == len(squares) else gains.mT
        return (gains[..., None] * weight.reshape(*weight.shape[:2], -1)).flatten(-3)

    def project(self, runs: Iterable[tuple[slice, Tensor]]) -> Tensor:
        """Apply the transpose of `lift` to (..., weight) values, which come in consecutive runs."""
        height, width, *others = self.weight.shape
        sums: Any = 0
        for span, run in runs:
            entries = torch.arange(span.start, span.stop, device=run.device) // math.prod(others)
            scaled = run * self.weight.flatten()[span].to(run)
            found = run.new_zeros(*run.shape[:-1], height + width)
            for places in (entries // width, height + entries % width):
                found = found.index_add(-1, places, scaled)
            sums = sums + found
        first, second = sums.split([height, width], -1)
        a, b = (first, second) if height >= width else (second, first)
        squares = _square_by_row(self.weight.to(a))
        inverse = _invert(squares.sum(1))
        later = (b - a * inverse @ squares) @ self.columns.to(a).T
        return torch.cat([a * inverse.sqrt(), later], -1)


@dataclass(frozen=True, eq=False, repr=False)
class RankOne(_Directions):
    """The span of `W * (r s^T) - W` for each weight W, to first order in `r - 1` and `s - 1`.

    A weight with m rows and n columns has at most m + n - 1 coordinates, since `r / c` and `c s`
    give the same product. The directions are never written out.
    """

    kind = "rank_one"
    unit = "rank-1 coordinates"

    gains: Mapping[str, _Gains]

    @classmethod
    def of(cls, among: Subset, parameters: Mapping[str, Tensor], dtype: torch.dtype) -> Subset:
        """Build the subset for those parameters of `among` that have at least two axes."""
        if isinstance(among, cls):
            return among
        if among.support is not among or any(part.chosen is not None for part in among.parts):
            raise SublaceError(
                f"Rank-1 factors scale whole rows and columns, and {among!r} does not hold whole "
                "parameters. Choose the subset by name."
            )
        matrices = (p.name for p in among.parts if len(p.shape) > 1)
        weights = {n: hardshrink(parameters[n].detach().to(dtype), _LEAST_WEIGHT) for n in matrices}
        parts = tuple(p for p in among.parts if p.name in weights and weights[p.name].any())
        if not parts:
            raise SublaceError(
                "Rank-1 factors need a weight with rows and columns that is not all zeros, and the "
                "subset has none. Include a linear, convolutional or embedding layer."
            )
        tensors: dict[str, Tensor] = {}
        for name in (part.name for part in parts):
            gains = _Gains.of(weights[name].contiguous())
            tensors |= {f"{name}/weight": gains.weight, f"{name}/columns": gains.columns}
            used = _square_by_row(gains.weight).sum(1).cpu() > 0
            if not used.all():
                used = torch.cat([used, used.new_ones(len(gains.columns))])
                tensors[f"{name}/chosen"] = used.nonzero()[:, 0]
        return cls.restore(Subset(parts, f"the gains of {among.origin}"), tensors, None)

    def lift(self, coordinates: Tensor) -> Tensor:
        by_part = zip(self.parts, coordinates.split(self.sizes, -1), strict=True)
        return torch.cat([self.gains[p.name].lift(p.scatter(own)) for p, own in by_part], -1)

    def project(self, weights: Tensor) -> Tensor:
        by_part = zip(self.parts, weights.split(self.within.sizes, -1), strict=True)
        found = [self.project_runs(p, [(slice(0, own.shape[-1]), own)]) for p, own in by_part]
        return torch.cat(found, -1)

    def project_runs(self, part: Part, runs: Iterable[tuple[slice, Tensor]]) -> Tensor:
        """Project one parameter's (..., weight) values, given in runs, onto a part's directions."""
        return part.gather(self.gains[part.name].project(runs))

    def take(self, indices: Tensor, origin: str) -> Subset:
        parts = tuple(self._parts_at(indices))
        gains = {part.name: self.gains[part.name] for part in parts}
        within = Subset(tuple(part for part in self.within.parts if part.name in gains), origin)
        return replace(self, parts=parts, origin=origin, within=within, gains=gains)

    def tensors(self) -> dict[str, Tensor]:
        chosen = {f"{name}/chosen": indices for name, indices in super().tensors().items()}
        fields = ((name, vars(gains)) for name, gains in self.gains.items())
        return chosen | {f"{name}/{key}": t for name, own in fields for key, t in own.items()}

    @classmethod
    def restore(cls, support: Subset, tensors: Mapping[str, Tensor], settings: Any) -> Self:
        gains = {n: _Gains(tensors[f"{n}/weight"], tensors[f"{n}/columns"]) for n in support.names}
        chosen = {n: tensors[key].cpu() for n in gains if (key := f"{n}/chosen") in tensors}
        parts = tuple(Part(name, (len(own),), 0, chosen.get(name)) for name, own in gains.items())
        return cls(parts, support.origin, support, gains)


def _square_by_row(weight: Tensor) -> Tensor:
    """Return the (row, column) sums of a weight's squares, with the longer axis as the rows."""
    squares = weight.reshape(*weight.shape[:2], -1).square().sum(2)
    return squares if len(squares) >= squares.shape[1] else squares.T


def _invert(values: Tensor) -> Tensor:
    """Return the reciprocals of sums of squares, and zero for those that are zero."""
    return values.reciprocal().where(values > 0, 0)
