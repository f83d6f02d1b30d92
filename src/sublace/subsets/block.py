"""One layer's weights as a matrix, with a basis for its rows and one for its columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

_SETTINGS = "weight", "bias", "shape", "transposed"


@dataclass(frozen=True, eq=False)
class Block:
    """One layer's weights seen as a matrix, with a basis for its rows and one for its columns.

    A vector is a matrix of one row, and a grouped convolution has a matrix for each group.
    """

    weight: str
    """The name of the weight parameter."""
    bias: str | None
    """The name of the bias, if one is joined to the matrix as its last column."""
    shape: tuple[int, int, int]
    """The numbers of groups, rows and columns."""
    transposed: bool = False
    """Whether the weight is stored as (input, output), and so is turned to join its bias."""
    left: Tensor | None = None
    """The (group, row, direction) basis of orthonormal columns. None is the identity."""
    right: Tensor | None = None
    """The (group, column, direction) basis of orthonormal columns. None is the identity."""

    @property
    def names(self) -> list[str]:
        """The names of the block's weight, and of its bias if it has one."""
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    @property
    def rotated_shape(self) -> tuple[int, int, int]:
        """The numbers of groups, and of the directions in the left and the right basis."""
        groups, rows, columns = self.shape
        return groups, _count_directions(self.left, rows), _count_directions(self.right, columns)

    def matrix(self, parameters: Mapping[str, Tensor]) -> Tensor:
        """Arrange (..., flattened parameter) values, by name, as (..., group, row, column)."""
        groups, rows, _ = self.shape
        flat = parameters[self.weight]
        if self.transposed:
            matrix = torch.unflatten(flat, -1, (1, -1, rows)).mT
        else:
            matrix = torch.unflatten(flat, -1, (groups, rows, -1))
        if self.bias is None:
            return matrix
        bias = torch.unflatten(parameters[self.bias], -1, (groups, rows, 1))
        return torch.cat([matrix, bias], -1)

    def parameters(self, matrix: Tensor) -> dict[str, Tensor]:
        """Split a (..., group, row, column) matrix into flattened parameters, undoing `matrix`."""
        if self.bias is None:
            return {self.weight: matrix.flatten(-3)}
        weight = matrix[..., :-1].mT if self.transposed else matrix[..., :-1]
        return {self.weight: weight.flatten(-3), self.bias: matrix[..., -1].flatten(-2)}

    def rotate(self, matrix: Tensor) -> Tensor:
        """Return a matrix of weights in the block's bases, as `left^T @ matrix @ right`."""
        return _sandwich(matrix, self.left, self.right)

    def unrotate(self, matrix: Tensor) -> Tensor:
        """Return a matrix in the block's bases as weights, which is `left @ matrix @ right^T`."""
        left, right = (None if basis is None else basis.mT for basis in (self.left, self.right))
        return _sandwich(matrix, left, right)

    def spread(self, values: Tensor) -> Tensor:
        """Return the diagonal over the weights of an operator that is diagonal in these bases.

        For example, it turns the variances of independent rotated coordinates into those of the
        weights. `values` has the shape (..., *rotated_shape), and the result (..., *shape).
        """
        left, right = (None if b is None else b.square().mT for b in (self.left, self.right))
        return _sandwich(values, left, right)

    def describe(self) -> dict[str, str]:
        """Return, for each of the block's parameters, a few words on how it is factored."""
        groups, rows, columns = self.shape
        if rows == groups == 1 and self.bias is None:
            return {self.weight: "diagonal" if self.right is None else f"dense {columns}"}
        left, right = (
            f"{size}{' diagonal' if basis is None and size > 1 else ''}"
            for size, basis in ((rows, self.left), (columns, self.right))
        )
        text = f"Kronecker {left} x {right}" + (f" in {groups} groups" if groups > 1 else "")
        return {self.weight: text} | ({self.bias: "joined to its weight"} if self.bias else {})

    def settings(self) -> dict[str, Any]:
        """Return the fields other than the bases, for the JSON header of a file."""
        return {name: getattr(self, name) for name in _SETTINGS}

    def tensors(self) -> dict[str, Tensor]:
        """Return the bases that are not the identity, under their keys in a file."""
        bases = {f"{self.weight}/left": self.left, f"{self.weight}/right": self.right}
        return {key: basis for key, basis in bases.items() if basis is not None}

    @classmethod
    def restore(cls, settings: dict[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        """Rebuild a block from what its `settings` and `tensors` returned."""
        weight, bias, shape, transposed = (settings[name] for name in _SETTINGS)
        left, right = tensors.get(f"{weight}/left"), tensors.get(f"{weight}/right")
        return cls(weight, bias, tuple(shape), transposed, left, right)


def _count_directions(basis: Tensor | None, size: int) -> int:
    """Count the directions of a basis, where None is the identity of that `size`."""
    return size if basis is None else basis.shape[2]


def _sandwich(matrix: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    """Return `left^T @ matrix @ right` for each group, in the matrix's dtype. None is skipped."""
    if right is not None:
        matrix = torch.einsum("...grc,gck->...grk", matrix, right.to(matrix.dtype))
    if left is not None:
        matrix = torch.einsum("...grc,grk->...gkc", matrix, left.to(matrix.dtype))
    return matrix
