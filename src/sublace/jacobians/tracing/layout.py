"""Layouts, which say to which example each row of an operation belongs.

A row is what the operation treats separately, such as an image or a token. An example's slots are
its own rows, in order.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from sublace.base.transfers import send


@dataclass(frozen=True)
class Regular:
    """A layout whose rows unflatten to (outer, example, inner). If time-major, inner is one."""

    outer: int
    examples: int
    inner: int

    def present(self, places: int = 1) -> Tensor | None:
        """Return None, which says that every example has a row in every slot."""
        return None

    def owners(self, rows: Tensor) -> Tensor:
        """Return the example that owns each of these row numbers."""
        return rows // self.inner % self.examples

    def by_example(self, values: Tensor) -> Tensor:
        """Regroup (pass, row, ...) values as (pass, example, slot, ...)."""
        nested = torch.unflatten(values, 1, (self.outer, self.examples, self.inner))
        return nested.transpose(1, 2).flatten(2, 3)

    def resized(self, examples: int, rows: int) -> "Regular | None":
        """Return this layout for a batch of another size, or None unless just one such fits."""
        each, remainder = divmod(rows, examples)
        if remainder == 0 and each == self.outer * self.inner:
            return Regular(self.outer, examples, self.inner)
        if remainder or (self.outer == 1) == (self.inner == 1):
            return None
        return Regular(1, examples, each) if self.outer == 1 else Regular(each, examples, 1)


@dataclass(frozen=True, eq=False)
class Irregular:
    """A layout of packed or routed rows, in which an example with fewer is padded with zeros."""

    table: Tensor
    """The (example, slot) numbers of each example's rows. An empty slot holds `rows`."""
    rows: int
    """The number of rows in all."""

    @classmethod
    def of(cls, owners: Tensor, examples: int, device: torch.device) -> Self:
        """Build the layout on `device` from each row's example, or -1 if it reaches no output."""
        rows = (owners >= 0).nonzero()[:, 0]
        owned, by_owner = owners[rows].sort(stable=True)
        counts = owned.bincount(minlength=examples)
        slots = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[owned]
        table = owners.new_full((examples, max(1, int(counts.max()))), len(owners))
        table[owned, slots] = rows[by_owner]
        return cls(send(table, device), len(owners))

    def present(self, places: int = 1) -> Tensor | None:
        """Return an (example, slot * place) mask of the filled slots, each `places` times."""
        return (self.table < self.rows).repeat_interleave(places, dim=1)

    def by_example(self, values: Tensor) -> Tensor:
        """Regroup (pass, row, ...) values as (pass, example, slot, ...), with empty slots zero."""
        return pad(values, (0, 0) * (values.dim() - 2) + (0, 1))[:, self.table]


Layout = Regular | Irregular
