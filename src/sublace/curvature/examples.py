"""Keeps the Jacobian's rows of all examples or of a few, and projects the others on them."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sublace.base.ranks import Ranks
from sublace.curvature.gram import add_lower_gram, mirror_lower
from sublace.curvature.passes import DataPasses, RowSum, check_finite
from sublace.jacobians.held import Held
from sublace.jacobians.jacobian import Jacobian
from sublace.jacobians.tangent_kernel import Blocks, TangentKernel

# A direction whose squared length is below this share of the longest one's is lost in rounding.
_NEGLIGIBLE = 1e-11
_TINY = 1e-200

_Keyed = tuple[Held, NDArray[np.float64]]
"""Some examples' rows, and the random key of each example."""


class HeldExamples(RowSum):
    """Collects the rows of every example, or of a random sample of `capacity` examples.

    The sample is without replacement, with chances in proportion to the squared length of an
    example's rows, which is its share of the curvature's trace (Efraimidis and Spirakis 2006).
    """

    def __init__(self, passes: DataPasses, kernel: TangentKernel, capacity: int | None) -> None:
        self._kernel, self._capacity, self._seed = kernel, capacity, passes.problem.seed
        self._random = np.random.default_rng([passes.problem.own_seed, 1])
        self._chunk: list[Held] = []
        self._held: list[_Keyed] = []

    def add_rows(self, jacobian: Jacobian) -> None:
        self._chunk.append(Held.of(jacobian))

    def end_chunk(self) -> None:
        if not self._chunk:  # every target was ignored
            return
        block, self._chunk = Held.join_passes(self._chunk), []
        keys = self._random.exponential(size=block.examples)
        if self._capacity is not None:
            lengths = self._kernel.within_examples(block).diagonal(dim1=1, dim2=2).sum(1)
            check_finite(lengths)
            keys /= lengths.cpu().numpy().clip(min=_TINY)
        self._held.append((block, keys))
        self._thin()

    def sum_over_ranks(self, ranks: Ranks) -> None:
        if ranks.size > 1:
            own = [(block.map(Tensor.cpu), keys) for block, keys in self._held]
            self._held = [each for shard in ranks.gather(own, "gathering rows") for each in shard]
            self._thin()

    def add_sample(self, blocks: Blocks, trace: float) -> None:
        """Offer such a sample of earlier data, whose curvature has this `trace`, on every rank.

        The least keys of many examples are a Poisson process whose rate is their trace.
        """
        random, counts = np.random.default_rng([self._seed, 2]), [b.examples for b in blocks]
        keys = random.permutation(random.exponential(size=sum(counts)).cumsum()) / max(trace, _TINY)
        self._held += zip(blocks, np.split(keys, np.cumsum(counts)), strict=False)
        self._thin()

    def result(self) -> tuple[Held, ...]:
        """Hand over the rows, on the model's device."""
        held, device, self._held = self._held, self._kernel.device, []
        return Held.join_examples(block.map(lambda t: t.to(device)) for block, _ in held)

    def _thin(self) -> None:
        """Drop all but the `capacity` examples with the least keys."""
        if self._capacity is None or sum(len(keys) for _, keys in self._held) <= self._capacity:
            return
        most = np.sort(np.concatenate([keys for _, keys in self._held]))[self._capacity - 1]
        self._held = [
            (block if len(kept) == len(keys) else block.take(kept), keys[kept])
            for block, keys in self._held
            if (kept := np.flatnonzero(keys <= most).tolist())
        ]


class ProjectedSum(RowSum):
    """The curvature within the span of some `held` rows, in a basis orthonormal under a kernel."""

    def __init__(self, kernel: TangentKernel, held: Blocks) -> None:
        self._kernel, self._held = kernel, held
        self._basis = _orthonormalise(kernel(held, held))  # (direction, held row)
        self._total = self._basis.new_zeros(len(self._basis), len(self._basis))

    def add_rows(self, jacobian: Jacobian) -> None:
        add_lower_gram(self._total, self._kernel([Held.of(jacobian)], self._held) @ self._basis.T)

    def add_mixtures(self, mixing: Tensor, rows: Blocks) -> None:
        """Add the curvature of (mixture, row) sums of `rows`, which every process has alike."""
        add_lower_gram(self._total, mixing @ self._kernel(rows, self._held) @ self._basis.T)

    def sum_over_ranks(self, ranks: Ranks) -> None:
        ranks.sum_over_ranks(self._total)

    def result(self) -> tuple[Tensor, Tensor]:
        """Return the eigenvalues, and the (direction, held row) eigenvectors times their roots."""
        check_finite(self._total)
        values, vectors = torch.linalg.eigh(mirror_lower(self._total))
        values = values.clamp(min=0)
        return values, (vectors * values.sqrt()).T @ self._basis


def _orthonormalise(gram: Tensor) -> Tensor:
    """Return (direction, row) sums of some rows that are orthonormal, given the rows' `gram`.

    The rows are first scaled to one length, since those of a sure classifier differ by many powers
    of ten.
    """
    scales = gram.diagonal().rsqrt().where(gram.diagonal() > _TINY, 0)
    values, vectors = torch.linalg.eigh(gram * scales * scales[:, None])
    kept = values > _NEGLIGIBLE * values[-1]
    basis: Tensor = (vectors[:, kept] * values[kept].rsqrt()).T * scales
    return basis
