"""Discovers which example owns each row of an operation.

Operations see flattened rows: example-major, time-major, packed, or routed by the data. So the
same backward pass is run again with each example's cotangent multiplied by a tag, and a row's
gradient grows by its owner's tag. Tags are signed powers of two, which scale floats exactly.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sublace.base.transfers import send
from sublace.jacobians.tracing.layout import Irregular, Layout, Regular

_TAGS = [sign * 2.0**power for power in range(-3, 5) for sign in (1, -1)]
_SILENT, _SHARED = -1, -2


def example_tags(examples: int) -> list[Tensor]:
    """Return an (example,) vector of tags for each digit of the examples' numbers in base 16."""
    base, numbers = len(_TAGS), torch.arange(examples)
    digits = next(count for count in range(1, 17) if base**count >= examples)
    return [torch.tensor(_TAGS)[numbers // base**place % base] for place in range(digits)]


def find_owners(plain: Tensor, tagged: Sequence[Tensor]) -> Tensor:
    """Return each row's example, from the tags by which its gradient was scaled.

    A row without a gradient gets -1, and one that matches no one example gets -2. No value is read,
    so that the caller can fetch the answers for all the operations at once.

    Args:
        plain: The (row, entry) gradient for an untagged cotangent.
        tagged: The same gradient with each vector of `example_tags` applied to the cotangent.
    """
    precision = torch.finfo(plain.dtype)
    plain = plain.to(torch.promote_types(plain.dtype, torch.float32))
    options = send(torch.tensor(_TAGS, dtype=plain.dtype), plain.device)
    size, pivot = plain.abs().max(dim=1, keepdim=True)  # (row, 1)
    # Gradients this close to underflow do not scale exactly, and are too small to matter.
    floor = precision.tiny if precision.bits == 16 else precision.tiny / precision.eps
    silent = size < floor
    owners, matched = torch.zeros_like(pivot), torch.ones_like(silent)
    for place, gradient in enumerate(tagged):
        ratio = gradient.gather(1, pivot) / plain.gather(1, pivot)
        digit = (ratio - options).abs().nan_to_num(0).argmin(dim=1, keepdim=True)
        tag = options[digit]
        slack = min(precision.eps**0.5, 0.02) * size * tag.abs() + floor * (1 + 32 * silent)
        matched &= (gradient - tag * plain).abs_().amax(1, keepdim=True) <= slack
        owners += digit * len(options) ** place
    return owners.masked_fill_(silent, _SILENT).masked_fill_(~matched, _SHARED)[:, 0]


def find_layout(owners: Tensor, examples: int, device: torch.device) -> tuple[Layout | None, bool]:
    """Work out the layout of one operation on `device`, from its rows' `owners` on the host.

    Returns:
        The layout, or None if some row serves several examples; and whether the evidence was strong
        enough to reuse that answer for another batch.
    """
    if ((owners == _SHARED) | (owners >= examples)).any():
        return None, True
    seen = (owners >= 0).nonzero()[:, 0]
    each, remainder = divmod(len(owners), examples)
    outers = [] if remainder else [outer for outer in range(1, each + 1) if each % outer == 0]
    layouts, known = (Regular(outer, examples, each // outer) for outer in outers), owners[seen]
    fitting = [layout for layout in layouts if torch.equal(layout.owners(seen), known)]
    if not fitting:
        return Irregular.of(owners, examples, device), False
    # Where few rows have a gradient, as under a classification token, several layouts fit.
    return fitting[0], len(fitting) == 1 and bool((known != known[:1]).any())
