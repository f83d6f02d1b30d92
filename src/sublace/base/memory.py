"""The budget for working memory, and the refusal of results that cannot fit."""

import psutil
import torch

from sublace.base.errors import SublaceError, positive_number

CPU_BUDGET = 2**30

# The most entries that a temporary array should have. Small enough to stay in a CPU's cache.
SLAB = 2**21
# Asking the system takes longer than a small prediction, so this many bytes are taken for granted.
_TRIFLE = 2**16


def free_bytes(device: torch.device) -> int:
    """Return the bytes that are free on `device`, counting those that torch caches unused."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return int(psutil.virtual_memory().available)


def budget(memory: float | None, device: torch.device) -> int:
    """Return the bytes of working memory: `memory`, or else 1 GiB on a CPU or a quarter of a GPU.

    The default never depends on what is free at the moment: it sets the size of chunks, and so
    the rounding of results, which must be the same from one call to the next.
    """
    if memory is not None:
        return int(positive_number("memory", memory))
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory) // 4
    return CPU_BUDGET


def _show_size(size: float) -> str:
    """Return a number of bytes as text, in MB or GB."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def require(needed: int, device: torch.device, what: str, remedy: str) -> None:
    """Raise unless `needed` bytes are free. The error names `what` needs them, and the `remedy`."""
    if needed > _TRIFLE and needed > (free := free_bytes(device)):
        raise SublaceError(
            f"{what} needs {_show_size(needed)}, and {device} has {_show_size(free)} free. {remedy}"
        )
