"""Moves tensors between the host and a GPU with as few waits as possible.

A GPU works through a queue while Python runs ahead. Reading one of its values, or an ordinary copy
to it, makes Python wait until the queue is empty, and the GPU then idles until there is more.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_Use = Callable[[Tensor], object]
_PENDING: ContextVar[list[tuple[Tensor, _Use]] | None] = ContextVar("pending", default=None)


def send(
    tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None, copy: bool = False
) -> Tensor:
    """Return the tensor on `device` as `Tensor.to` does, without a wait where that is safe.

    CUDA has read ordinary memory by the time that it returns. It reads pinned memory later, when a
    loader may have overwritten it, so that copy waits.
    """
    queued = tensor.is_cpu and device != tensor.device and device.type != "mps"
    plain = tensor.layout == torch.strided and not tensor.requires_grad
    queued = queued and plain and not tensor.is_pinned()
    return tensor.to(device, dtype, non_blocking=queued, copy=copy)


def read_together(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return some small tensors on the host, after one wait for all. Float64 must hold them."""
    if len(tensors) < 2 or not all(tensor.is_cuda for tensor in tensors):
        return [tensor.cpu() for tensor in tensors]
    flat = torch.cat([t.flatten().to(tensors[0].device, torch.float64) for t in tensors]).cpu()
    parts = zip(flat.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
    return [part.to(tensor.dtype).view(tensor.shape) for part, tensor in parts]


def when_read(values: Tensor, use: _Use) -> None:
    """Call `use` with the values on the host: now, or at the end of a `one_read` block."""
    if values.is_cuda and (pending := _PENDING.get()) is not None:
        pending.append((values, use))
    else:
        use(values.cpu())


@contextmanager
def one_read() -> Iterator[None]:
    """Put off the block's `when_read` calls for a GPU's values, and make them in order at its end.

    They are made even if the block fails, since a check among them may name the cause.
    """
    pending: list[tuple[Tensor, _Use]] = []
    token = _PENDING.set(pending)
    try:
        yield
    finally:
        _PENDING.reset(token)
        for (_, use), values in zip(pending, read_together([t for t, _ in pending]), strict=True):
            use(values)
