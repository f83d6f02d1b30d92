"""The Woodbury identity, which inverts I + W W^T for a tall W through the small matrix W^T W."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Woodbury:
    """The small matrices that give the inverse of I + W W^T, its root and its log-determinant."""

    root: Tensor
    """The matrix C with (I + W W^T)^(-1/2) = I - W C W^T. Unlike M, it loses no small variance."""
    inverse: Tensor
    """The matrix M with (I + W W^T)^-1 = I - W M W^T."""
    log_det: float
    """The log-determinant of I + W W^T, summed over the batch."""

    @classmethod
    def of(cls, gram: Tensor, dtype: torch.dtype) -> "Woodbury":
        """Build the matrices in `dtype`, from a batch of float64 Gram matrices W^T W."""
        values, vectors = torch.linalg.eigh(gram)
        grown = 1 + values.clamp(min=0)
        root, inverse = (
            ((vectors / scale[..., None, :]) @ vectors.mT).to(dtype)
            for scale in (grown + grown.sqrt(), grown)
        )
        return cls(root, inverse, float(grown.log().sum()))
