"""What is known about this computer and this process."""

import platform
import resource
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

RESULTS = Path(__file__).parent / "results"


def describe(*packages: str, device: str = "cpu") -> str:
    cpu = _field("/proc/cpuinfo", "model name") or platform.processor()
    hardware = [cpu] if device == "cpu" else [torch.cuda.get_device_name(), cpu]
    return ", ".join([*hardware, f"Python {platform.python_version()}", *map(_release, packages)])


def peak_megabytes(device: str = "cpu") -> float:
    """The most memory that this process has held, or on a GPU that its tensors have."""
    if device != "cpu":
        return torch.cuda.max_memory_allocated() / 1e6
    # On Linux, `ru_maxrss` starts from the parent's peak, whereas VmHWM starts afresh.
    if peak := _field("/proc/self/status", "VmHWM"):
        return int(peak.removesuffix("kB")) * 1024 / 1e6
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def prime_allocator() -> None:
    """Free one large block, after which glibc reuses memory instead of faulting it in again.

    sublace, laplace-torch and the floor are all timed after it.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


def limit_memory(gigabytes: float) -> None:
    """Make a huge allocation an exception here rather than an emergency for the computer."""
    limit = int(gigabytes * 1e9)
    with suppress(ValueError):  # A lower limit is in force, or the system takes none.
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def _release(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"{package} (no installed version)"


def _field(path: str, name: str) -> str | None:
    with suppress(OSError):
        for line in Path(path).read_text().splitlines():
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return None
