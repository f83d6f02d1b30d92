"""Restricts a Gaussian over whole parameters to a subset of their coordinates."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sublace.base import memory
from sublace.base.errors import SublaceError
from sublace.base.memory import SLAB
from sublace.structures.base import Structure
from sublace.subsets import Subset


def restrict_precision(structure: Structure, subset: Subset, covariance: bool = False) -> Tensor:
    """Return the structure's precision among the subset's coordinates, as a dense float64 matrix.

    That is Q^T P Q, for the precision P and the subset's directions Q. With `covariance` it is Q^T
    P^-1 Q. Each coordinate takes one product with the structure, or under KFAC with its own block
    alone.
    """
    _check_covers(structure.subset, subset)
    device = structure.like.device
    if not len(subset):
        return torch.zeros(0, 0, dtype=torch.float64, device=device)
    what = f"A dense matrix over {len(subset):,} coordinates"
    memory.require(32 * len(subset) ** 2, device, what, "Choose a smaller subset.")
    subset, rows = subset.to(device), []
    dtype = torch.float64 if len(structure.subset) <= SLAB else structure.like.dtype
    for some, vectors in iterate_axes(subset, len(structure.subset), dtype, device):
        own = structure.over(some.names)
        vectors = own.subset.project(transfer_weights(vectors, some.support, own.subset.support))
        images = own.solve(vectors) if covariance else own.precision_matvec(vectors)
        images = transfer_weights(own.subset.lift(images), own.subset.support, subset.support)
        rows.append(subset.project(images).double())
    matrix = torch.cat(rows)
    return (matrix + matrix.T) / 2


def iterate_axes(
    subset: Subset, weights: int, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[Subset, Tensor]]:
    """Yield a few of the subset's coordinates at a time, with their directions in weight space.

    The directions are (coordinate, weight), over the weights that those coordinates touch. So few
    come at a time that a vector of `weights` numbers for each takes little memory.
    """
    for span in subset.spans.values():
        for indices in torch.arange(span.start, span.stop).split(max(1, 4 * SLAB // weights)):
            some = subset.take(indices, subset.origin)
            yield some, some.lift(torch.eye(len(some), dtype=dtype, device=device))


def transfer_weights(values: Tensor, source: Subset, target: Subset) -> Tensor:
    """Re-index (vector, weight) `values` from the weights of `source` to those of `target`.

    Weights that the source lacks are zero, and those that the target lacks are dropped.
    """
    by_name, parts = source.split(values), {part.name: part for part in source.parts}
    columns = [
        part.gather(parts[part.name].scatter(by_name[part.name]).reshape(len(values), -1))
        if part.name in parts
        else values.new_zeros(len(values), part.size)
        for part in target.parts
    ]
    return torch.cat(columns, dim=1)


def _check_covers(whole: Subset, subset: Subset) -> None:
    """Raise an error unless `whole` holds all of every parameter that `subset` touches."""
    complete = len(whole) == len(whole.support)
    shapes = {p.name: p.shape for p in whole.support.parts if complete and p.chosen is None}
    for part in subset.support.parts:
        if shapes.get(part.name) != part.shape:
            raise SublaceError(
                f"The posterior is not over all of {part.name!r}, of shape {part.shape}, which the "
                "subset touches. Pass a posterior over all the weights of the same model."
            )
