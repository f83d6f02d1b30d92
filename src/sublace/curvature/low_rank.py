"""The curvature's leading eigenpairs, by a block Lanczos iteration with thick restarts."""

from collections.abc import Callable

import torch
from torch import Tensor

from sublace import memory
from sublace.curvature.dense import dense_curvature
from sublace.curvature.hessian import without_negative
from sublace.curvature.operator import Operator
from sublace.curvature.passes import Passes
from sublace.priors import Prior
from sublace.structures import LowRank

_RANK = 100
_OVERSAMPLING = 10
_MOST_PASSES = 30
_DENSE_UP_TO = 1024
# Three blocks of vectors and their images, and the copies that a restart makes.
_COPIES = 12


def low_rank(passes: Passes, prior: Prior, earlier: LowRank | None) -> LowRank:
    network, size = passes.problem.network, len(passes.subset)
    vector_bytes = _COPIES * size * network.dtype.itemsize
    affordable = max(2, min(_RANK, passes.problem.budget // vector_bytes))
    rank = min(len(earlier.eigenvalues) if earlier else passes.rank or affordable, size)
    width = rank + min(rank, _OVERSAMPLING)
    fits = memory.free_bytes(network.device) // vector_bytes - _OVERSAMPLING
    memory.require(
        width * vector_bytes,
        network.device,
        f'structure="low_rank" with rank={rank} over {size:,} weights',
        f'A rank of about {max(fits, 0)} would fit. structure="kfac" needs far less.',
    )
    if size <= max(_DENSE_UP_TO, 3 * width):  # no larger than the iteration's own vectors
        curvature = dense_curvature(passes)
        if earlier:
            curvature += earlier.curvature_times(passes.zeros(size, size).fill_diagonal_(1))
        values, columns = torch.linalg.eigh(curvature)
        values, vectors = values.flip(0), columns.T.flip(0)
    else:
        operator = Operator(passes)

        def multiply(vectors: Tensor) -> Tensor:
            return operator(vectors) + (earlier.curvature_times(vectors) if earlier else 0)

        values, vectors = _leading_eigenpairs(passes, multiply, rank, width)
    values = without_negative(passes, values[:rank])
    vectors = vectors[:rank].to(network.dtype, memory_format=torch.contiguous_format, copy=True)
    return LowRank(passes.subset, prior, values.to(network.dtype), vectors)


def _leading_eigenpairs(
    passes: Passes, multiply: Callable[[Tensor], Tensor], rank: int, width: int
) -> tuple[Tensor, Tensor]:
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
        values, rotation = (
            values.flip(0)[: 2 * width] / 2,
            rotation.T.flip(0)[: 2 * width].to(basis.dtype),
        )
        basis, images = rotation @ basis, rotation @ images
        fresh = images[:width] - values[:width, None].to(basis.dtype) * basis[:width]
        # An eigenvalue's error is about the square of this relative residual.
        allowed = (
            epsilon**0.3 * (values[:rank].abs() + (passes.floor or 0))
            + 100 * epsilon * values[0].abs()
        )
        if (fresh[:rank].norm(dim=1) <= allowed).all():
            break
    else:
        passes.notes.append(f"The last eigenpairs had not converged after {_MOST_PASSES} passes.")
    return values, basis
