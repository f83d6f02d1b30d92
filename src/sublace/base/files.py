"""Reads and writes a safetensors file with a JSON header and checksums (docs/file-format.md)."""

import hashlib
import json
import operator
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.fingerprint import checksum, describe_layout

FORMAT = 2

PathLike = str | os.PathLike[str]
Contents = tuple[dict[str, Any], dict[str, Tensor]]
"""A header that JSON can hold, and tensors by name."""


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` only if the block succeeds."""
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode  # save_file makes it private
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        os.replace(draft, target)
    except (OSError, SafetensorError) as error:
        raise SublaceError(f"Cannot save to {path}: {error}. Nothing was changed.") from error
    finally:
        with suppress(OSError):  # it has become the target, or could never be made
            draft.unlink()


def write(path: PathLike, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Save a JSON header and named tensors atomically, with the format version and checksums."""
    stored, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        stored[name] = tensor.clone() if memory in seen else tensor  # safetensors refuses sharing
        seen.add(memory)
    checksums = {name: checksum(tensor) for name, tensor in stored.items()}
    layouts = {name: describe_layout(tensor) for name, tensor in stored.items()}
    whole = {"format": FORMAT, **header, "checksums": checksums, "layouts": layouts}
    text = json.dumps(whole, default=operator.index)
    with atomic_write(path) as draft:
        save_file(stored, draft, {"sublace": text, "sha256": _hash_header(text)})


@contextmanager
def open_checked(path: PathLike) -> Iterator[Contents]:
    """Yield the header and the tensors of a file, after checking its version and checksums.

    A `KeyError` or `TypeError` raised inside the block is reported as damage to the file too.
    """
    try:
        with torch.inference_mode(False):
            yield _read(path)
    except OSError as error:
        raise SublaceError(f"Cannot read {path}: {error}") from error
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise SublaceError(
            f"{path} is truncated, damaged or not saved by sublace ({error!r}). Save it again."
        ) from error


def add_prefix(folder: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors with each name changed to `folder/name`."""
    return {f"{folder}/{name}": tensor for name, tensor in tensors.items()}


def select_prefix(folder: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors named `folder/name`, each under `name`. This undoes `add_prefix`."""
    prefix = f"{folder}/"
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def _read(path: PathLike) -> Contents:
    """Return a file's header and tensors, and refuse a newer format or a failed checksum."""
    if Path(path).is_dir():
        raise SublaceError(f"Cannot read {path}: it is a folder. Pass the file that save wrote.")
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
        header = json.loads(metadata["sublace"])
        if header["format"] > FORMAT:
            raise SublaceError(
                f"{path} has the newer format version {header['format']}, and this release reads "
                f"up to {FORMAT}. Upgrade sublace."
            )
        if _hash_header(metadata["sublace"]) != metadata["sha256"]:
            raise SublaceError(f"{path} is damaged: its header fails its checksum. Save it again.")
        # Cloned out of the mapped file, which may be overwritten and is not aligned for BLAS.
        tensors = {name: file.get_tensor(name).clone() for name in header["checksums"]}
    for name, tensor in tensors.items():
        layout = describe_layout(tensor)
        expected = header["checksums"][name], header.get("layouts", {}).get(name, layout)
        if (checksum(tensor), layout) != expected:
            raise SublaceError(f"{path} is damaged: {name!r} fails its checksum. Save it again.")
    return header, tensors


def _hash_header(text: str) -> str:
    """Return the SHA-256 of a header's JSON text, in hexadecimal."""
    return hashlib.sha256(text.encode()).hexdigest()
