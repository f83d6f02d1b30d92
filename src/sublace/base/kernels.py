"""Restricts a GPU to its exact and deterministic kernels for the length of a call."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

# The switches belong to the process, so the first call in sets them and the last one out resets.
_SWITCHING = threading.Lock()
_calls: list[None] = []
_undo = ExitStack()


@contextmanager
def exact_kernels(device: torch.device) -> Iterator[None]:
    """Run a block in full float32 with deterministic cuDNN, whatever the caller has chosen.

    By default a convolution keeps only the ten bits of TF32. A posterior is far narrower along
    the training data's Jacobians than across them, so that error would pass for variance.
    Nothing is changed unless `device` is a CUDA one.
    """
    if device.type != "cuda":
        yield
        return
    try:
        with _SWITCHING:
            _calls.append(None)
            if len(_calls) == 1:
                _switch_to_exact_kernels(_undo)
        yield
    finally:
        with _SWITCHING:
            _calls.pop()
            if not _calls:
                _undo.close()


def _switch_to_exact_kernels(undo: ExitStack) -> None:
    """Turn off TF32 and cuDNN's varying algorithms, and push the old settings onto `undo`.

    A precision that was ever written stops following the one above it. So they are set from the
    top down, and only those that do not follow are touched.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn

    def switch(owner: object, name: str, value: object) -> None:
        if (before := getattr(owner, name)) != value:
            undo.callback(setattr, owner, name, before)
            setattr(owner, name, value)

    # Torch refuses to read its older switch where that disagrees with the newer ones.
    with suppress(RuntimeError):
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            undo.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
    for owner in backends, cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn:
        switch(owner, "fp32_precision", "ieee")
    switch(cudnn, "deterministic", True)
    switch(cudnn, "benchmark", False)
