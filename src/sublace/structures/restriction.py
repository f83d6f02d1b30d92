"""What a Gaussian over whole parameters says about a subset of them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sublace import memory
from sublace.errors import SublaceError
from sublace.jacobians.factored import SLAB
from sublace.structures.base import Structure
from sublace.structures.kronecker import Kfac
from sublace.subsets import Subset


def restricted(structure: Structure, subset: Subset, covariance: bool = False) -> Tensor:
    """Q^T P Q, or Q^T P^-1 Q for the `covariance`, in float64.

    Each coordinate takes one product with the structure, or under KFAC with its own block alone.
    """
    _check_covers(structure.subset, subset)
    device = structure.like.device
    if not len(subset):
        return torch.zeros(0, 0, dtype=torch.float64, device=device)
    what = f"A dense matrix over {len(subset):,} coordinates"
    memory.require(32 * len(subset) ** 2, device, what, "Choose a smaller subset.")
    subset, rows = subset.to(device), []
    dtype = torch.float64 if len(structure.subset) <= SLAB else structure.like.dtype
    for some, vectors in axes(subset, len(structure.subset), dtype, device):
        own = structure.over(some.names) if isinstance(structure, Kfac) else structure
        vectors = own.subset.project(moved(vectors, some.support, own.subset.support))
        images = own.subset.lift(own.solve(vectors) if covariance else own.times(vectors))
        rows.append(subset.project(moved(images, own.subset.support, subset.support)).double())
    matrix = torch.cat(rows)
    return (matrix + matrix.T) / 2


def axes(
    subset: Subset, weights: int, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[Subset, Tensor]]:
    """A few coordinates at a time, and their (coordinate, weight of their support) directions."""
    for span in subset.spans.values():
        for indices in torch.arange(span.start, span.stop).split(max(1, 4 * SLAB // weights)):
            some = subset.take(indices, subset.origin)
            yield some, some.lift(torch.eye(len(some), dtype=dtype, device=device))


def moved(values: Tensor, source: Subset, target: Subset) -> Tensor:
    """(vector, weight) from one set of weights to another, with zeros where the first has none."""
    pieces, parts = source.split(values), {part.name: part for part in source.parts}
    return torch.cat(
        [
            part.gather(parts[part.name].scatter(pieces[part.name]).reshape(len(values), -1))
            if part.name in parts
            else values.new_zeros(len(values), part.size)
            for part in target.parts
        ],
        dim=1,
    )


def _check_covers(whole: Subset, subset: Subset) -> None:
    complete = len(whole) == len(whole.support)
    shapes = {p.name: p.shape for p in whole.support.parts if complete and p.chosen is None}
    for part in subset.support.parts:
        if shapes.get(part.name) != part.shape:
            raise SublaceError(
                f"The posterior is not over all of {part.name!r}, of shape {part.shape}, which the "
                "subset touches. Pass a posterior over all the weights of the same model."
            )
