"""The curvature as a linear map, each use of which is a pass over the data."""

import torch
from torch import Tensor

from sublace.curvature.hessian import hessian_times
from sublace.curvature.passes import Passes, Sum, Tally, check_finite
from sublace.errors import SublaceError
from sublace.jacobians.jacobian import Jacobian
from sublace.ranks import Ranks


class Operator:
    """If all rows of the Jacobian fit in half the budget, the first pass is the only one."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._rows: Tensor | None = None
        self._tried = False

    def __call__(self, vectors: Tensor) -> Tensor:
        """The curvature times each (vector, coordinate) row."""
        before = self._passes.tally
        product = self._multiply(vectors)
        if before.examples and not self._same_data(before, self._passes.tally):
            raise SublaceError(
                "The data differed between two passes, and this structure solves a system that "
                "must stay the same. Pass a loader without shuffling or random augmentation."
            )
        return product

    def _same_data(self, first: Tally, second: Tally) -> bool:
        """Their order matters only to simulated targets, which are drawn in that order."""
        gaps = [first.log_likelihood - second.log_likelihood]
        if self._passes.curvature.kind == "mc_fisher":
            gaps.append(first.by_position - second.by_position)
        rounding = torch.finfo(self._passes.problem.network.input_dtype).eps ** 0.5
        return bool(max(map(abs, gaps)) <= rounding * (abs(first.log_likelihood) + first.examples))

    def _multiply(self, vectors: Tensor) -> Tensor:
        passes = self._passes
        if passes.curvature.kind == "hessian":
            return hessian_times(passes, vectors)
        if self._rows is not None:
            passes.problem.ranks.add_up(images := vectors @ self._rows.T @ self._rows)
            return images
        product = _ProductSum(vectors)
        store = _RowStore(
            -1 if self._tried else passes.problem.budget // 2 // vectors.element_size()
        )
        passes.run(product, store, extra=row_cost(passes, len(vectors)))
        check_finite(product.total)
        self._tried = True
        if store.complete:
            self._rows = torch.cat([vectors[:0], *store.rows]).to(vectors.dtype)
            if len(self._rows) > 2 * self._rows.shape[1]:  # a triangle has the same products
                self._rows = torch.linalg.qr(self._rows, mode="r").R
        return product.total


def row_cost(passes: Passes, vectors: int) -> int:
    """The working numbers that products with so many vectors take, for each row."""
    return vectors * max(
        part.shape[0] if len(part.shape) > 1 else 1 for part in passes.subset.parts
    )


class _ProductSum(Sum):
    def __init__(self, vectors: Tensor) -> None:
        self._vectors = vectors
        self.total = vectors.new_zeros(vectors.shape)

    def add(self, jacobian: Jacobian) -> None:
        jacobian.add_transpose_times(self.total, jacobian.times(self._vectors))

    def add_up(self, ranks: Ranks) -> None:
        ranks.add_up(self.total)


class _RowStore(Sum):
    """Keeps the rows, or none at all once they outgrow its capacity."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.rows: list[Tensor] = []
        self.complete = False

    def add(self, jacobian: Jacobian) -> None:
        self._capacity -= jacobian.empty.shape[:2].numel() * len(jacobian.subset)
        if self._capacity < 0:
            self.rows = []
        else:
            self.rows.append(jacobian.dense().flatten(0, 1))

    def add_up(self, ranks: Ranks) -> None:
        """Each rank keeps its own."""
        self.complete = all(ranks.gather(self._capacity >= 0, "keeping rows"))
