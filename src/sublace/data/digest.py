"""Notices that two passes over the same data did not see the same examples."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sublace.base.fingerprint import checksum
from sublace.base.memory import SLAB

GOLDEN_RATIO = (1 + 5**0.5) / 2
_MIXER = 0x2545F4914F6CDD1D


@dataclass
class Digest:
    """A summary of one pass over the data, made from a stream of numbers that stand for it.

    It holds their count, their plain sum, and a sum that depends on their order.
    """

    count: int = 0
    total: float = 0.0
    by_position: float = 0.0

    def add(self, values: Tensor) -> None:
        """Add a vector of the next numbers in the stream to the sums."""
        numbers = values.detach().cpu().double()
        places = torch.arange(self.count + 1, self.count + len(values) + 1, dtype=torch.float64)
        self.count += len(numbers)
        self.total += float(numbers.sum())
        self.by_position += float(numbers @ places.mul_(GOLDEN_RATIO).frac_().mul_(7))

    def matches(self, other: Self, ordered: bool = True, tolerance: float = 0.0) -> bool:
        """Say whether the sums agree, to a `tolerance` relative to the total and the count.

        Unless `ordered`, the same numbers in another order match too.
        """
        gaps = self.total - other.total, ordered * (self.by_position - other.by_position)
        return max(map(abs, gaps)) <= tolerance * (abs(self.total) + self.count)


def hash_bits(tensor: Tensor) -> Tensor:
    """Return a scalar below 2^32 that stands for a tensor's bits. It stays on a GPU, unread."""
    if not tensor.is_cuda or tensor.layout != torch.strided:
        return torch.tensor(hash(checksum(tensor)) % 2**32)
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    total = flat.new_zeros((), dtype=torch.long)
    for part in flat.as_strided(flat.shape, (1,)).view(torch.uint8).split(SLAB):
        # Each byte has a scrambled weight of its own, and the products wrap around.
        weights = torch.arange(1, len(part) + 1, device=part.device) * _MIXER
        total = total * _MIXER + ((weights ^ (weights >> 29)) * _MIXER * part).sum()
    return (total ^ (total >> 32)) % 2**32
