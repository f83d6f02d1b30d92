"""Keeps a public call and its caller's global torch state apart."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch

from sublace.base.kernels import exact_kernels
from sublace.base.randomness import seeded

_CALLER_HAS_DEFAULT_DEVICE = ContextVar("caller_has_default_device", default=False)


@contextmanager
def isolated(device: torch.device, seed: int = 0) -> Iterator[None]:
    """Run a block free of the caller's inference mode, autocast, TF32 and default device.

    It has random generators of its own. Gradients are off inside: whatever needs a graph turns
    them on.
    """
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        cpu_by_default(),
        seeded(seed),
        exact_kernels(device),
    ):
        yield


@contextmanager
def cpu_by_default() -> Iterator[None]:
    """Make new tensors on the CPU in a block, whatever `torch.set_default_device` was given."""
    if torch.get_default_device().type == "cpu":
        yield
        return
    token = _CALLER_HAS_DEFAULT_DEVICE.set(True)
    try:
        with torch.device("cpu"):
            yield
    finally:
        _CALLER_HAS_DEFAULT_DEVICE.reset(token)


def default_device_for_model(device: torch.device) -> AbstractContextManager[object]:
    """Give a model on `device` that default back, if its caller had set one that it may rely on."""
    return device if _CALLER_HAS_DEFAULT_DEVICE.get() else nullcontext()
