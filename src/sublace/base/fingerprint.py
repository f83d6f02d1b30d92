"""Recognises the weights that a posterior belongs to, by a checksum of each tensor."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

Fingerprint = Mapping[str, str]

_WIDTH = 1021  # a prime, so that the grid does not line up with a weight's own rows


def fingerprint(model: nn.Module) -> dict[str, str]:
    """Return the dtype, shape and checksum of each parameter and buffer, as text by name."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: f"{describe_layout(tensor)} {checksum(tensor)}" for name, tensor in tensors}


def describe_layout(tensor: Tensor) -> str:
    """Return a tensor's dtype and shape as text, such as "float32[2, 3]"."""
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def find_difference(
    expected: Fingerprint, model: nn.Module, unused: tuple[str, ...] = ()
) -> str | None:
    """Describe the first tensor in which `model` departs from a fingerprint, or return None.

    Tensors whose names start with one of the `unused` prefixes may differ.
    """
    found = fingerprint(model)
    for name, entry in expected.items():
        if name not in found:
            return f"the model has no parameter or buffer {name!r}"
        was, now = entry.rpartition(" ")[0], found[name].rpartition(" ")[0]
        if was != now:
            return f"{name!r} was {was} and is now {now}"
        if entry != found[name] and not name.startswith(unused):
            return f"{name!r} holds other values"
    extra = [name for name in found if name not in expected]
    return f"the model has an extra {extra[0]!r}" if extra else None


def checksum(tensor: Tensor) -> str:
    """Hash the row and column sums of the tensor's bits, laid out as a grid of integers.

    Integer sums run on the tensor's own device at the speed of memory, and are the same
    everywhere. They guard against accidents, not against forgery.
    """
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        return checksum(entries.indices()) + checksum(entries.values())
    data = tensor.contiguous().view(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) - len(data) % (8 * _WIDTH)
    digest = hashlib.sha256(data[whole:].cpu().clone().numpy().data)
    if whole:
        grid = data[:whole].view(torch.int64).view(-1, _WIDTH)
        digest.update(torch.cat([grid.sum(0), grid.sum(1)]).cpu().numpy().data)
    return digest.hexdigest()[:16]
