"""The curvature as a linear map, each use of which is a pass over the data."""

import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.ranks import Ranks
from sublace.curvature.hessian import hessian_matvec
from sublace.curvature.passes import DataPasses, RowSum, check_finite
from sublace.jacobians.jacobian import Jacobian


class CurvatureOperator:
    """Multiplies vectors by the curvature, without forming it.

    Each call is a pass over the data. But if all rows of the Jacobian fit in half the memory
    budget, they are kept, and the first pass is the only one.
    """

    def __init__(self, passes: DataPasses) -> None:
        self._passes = passes
        self._rows: Tensor | None = None
        self._tried = False

    def __call__(self, vectors: Tensor) -> Tensor:
        """Multiply each (vector, coordinate) row by the curvature, and refuse data that changed."""
        passes = self._passes
        before, product = passes.tally.log_probs, self._multiply(vectors)
        # The examples' order matters only to simulated targets, which are drawn in that order.
        ordered = passes.curvature.kind == "mc_fisher"
        rounding = torch.finfo(passes.problem.network.input_dtype).eps ** 0.5
        if before.count and not before.matches(passes.tally.log_probs, ordered, rounding):
            raise SublaceError(
                "The data differed between two passes, and this structure solves a system that "
                "must stay the same. Pass a loader without shuffling or random augmentation."
            )
        return product

    def _multiply(self, vectors: Tensor) -> Tensor:
        """Compute the products from the kept rows if there are any, or else by a pass."""
        passes = self._passes
        if passes.curvature.kind == "hessian":
            return hessian_matvec(passes, vectors)
        if self._rows is not None:
            passes.problem.ranks.sum_over_ranks(images := vectors @ self._rows.T @ self._rows)
            return images
        product = _ProductSum(vectors)
        capacity = passes.problem.budget // 2 // vectors.element_size()
        store = _RowStore(-1 if self._tried else capacity)
        passes.run(product, store, extra=row_cost(passes, len(vectors)))
        check_finite(product.total)
        self._tried = True
        if store.complete:
            self._rows = torch.cat([vectors[:0], *store.rows]).to(vectors.dtype)
            if len(self._rows) > 2 * self._rows.shape[1]:  # a triangle has the same products
                self._rows = torch.linalg.qr(self._rows, mode="r").R
        return product.total


def row_cost(passes: DataPasses, vectors: int) -> int:
    """Count the numbers of working memory that each row needs, to multiply so many vectors."""
    outputs = (part.shape[0] if len(part.shape) > 1 else 1 for part in passes.subset.parts)
    return vectors * max(outputs)


class _ProductSum(RowSum):
    """The products of the curvature J^T J with some (vector, coordinate) vectors."""

    def __init__(self, vectors: Tensor) -> None:
        self._vectors = vectors
        self.total = vectors.new_zeros(vectors.shape)

    def add_rows(self, jacobian: Jacobian) -> None:
        jacobian.add_transpose_matvec(self.total, jacobian.matvec(self._vectors))

    def sum_over_ranks(self, ranks: Ranks) -> None:
        ranks.sum_over_ranks(self.total)


class _RowStore(RowSum):
    """Keeps the Jacobian's rows, or none at all once they outgrow `capacity` numbers."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.rows: list[Tensor] = []
        self.complete = False

    def add_rows(self, jacobian: Jacobian) -> None:
        self._capacity -= jacobian.empty.shape[:2].numel() * len(jacobian.subset)
        if self._capacity < 0:
            self.rows = []
        else:
            self.rows.append(jacobian.dense().flatten(0, 1))

    def sum_over_ranks(self, ranks: Ranks) -> None:
        """Record whether every process kept all its rows. The rows themselves are not shared."""
        self.complete = all(ranks.gather(self._capacity >= 0, "keeping rows"))
