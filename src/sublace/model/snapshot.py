"""Sees that a model is as it was, in far less time than reading all its weights."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from sublace.base.torch_internals import MissingInternalError, versions

# A model of up to this many bytes is compared whole. Of a larger one, a few bytes of each tensor.
_WHOLE_BYTES = 2**20
_SAMPLED_BYTES = 128


class Snapshot:
    """The attributes of some modules, and the place and version of each of their tensors.

    Torch counts every write to a tensor, except one through `.data` or NumPy. A sample of the bytes
    shows those, unless the model is large and they touch under a hundredth of a tensor.
    """

    def __init__(self, modules: Iterable[nn.Module], tensors: list[Tensor]) -> None:
        states = [vars(module) for module in modules]
        attributes = (value for state in states for value in state.values())
        self._containers = [*states, *(v for v in attributes if isinstance(v, dict | list | set))]
        self._lengths = list(map(len, self._containers))
        self._filled = [c.values() if isinstance(c, dict) else c for c in self._containers if c]
        self._items = list(chain.from_iterable(self._filled))
        self._tensors, self._versions = tensors, versions(tensors)
        self._places = [tensor.data for tensor in tensors]
        self._samples = [(views, torch.cat(views)) for views in _sample_bytes(tensors)]

    @classmethod
    def take(cls, model: nn.Module, twin: nn.Module) -> Self | None:
        """Return a snapshot of a model and its twin, or None if a tensor is not plain memory."""
        tensors: list[Tensor] = [*model.parameters(), *model.buffers()]
        if all(type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided for t in tensors):
            with suppress(MissingInternalError, RuntimeError):  # such as one from inference mode
                snapshot = cls(chain(model.modules(), twin.modules()), tensors)
                return snapshot if snapshot.holds() else None
        return None

    def holds(self) -> bool:
        """Say whether nothing has been added, replaced, moved or written to since it was taken."""
        return (
            list(map(len, self._containers)) == self._lengths
            and all(map(operator.is_, chain.from_iterable(self._filled), self._items))
            and versions(self._tensors) == self._versions
            and all(map(_is_in_place, self._tensors, self._places))
            and all(torch.equal(torch.cat(views), was) for views, was in self._samples)
        )


def _is_in_place(tensor: Tensor, place: Tensor) -> bool:
    """Say whether a tensor still reads the same memory as `place` does, in the same way."""
    return tensor.dtype == place.dtype and tensor.device == place.device and tensor.is_set_to(place)


def _sample_bytes(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield, for each device, evenly spaced views of the bytes of its tensors."""
    whole, views = sum(t.nbytes for t in tensors) <= _WHOLE_BYTES, defaultdict[Any, Any](list)
    for tensor in tensors:
        span = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        entries = tensor.data.as_strided([span + 1 if tensor.numel() else 0], [1])
        data = entries.view(torch.uint8)
        step = 1 if whole else len(data) // _SAMPLED_BYTES | 1  # odd, to meet each byte of a number
        views[tensor.device].append(data[::step])
    yield from views.values()
