"""Counts, on a CPU, the calls that would make the host wait for a GPU.

Inside `PretendDevice` every tensor is taken to be on a device unless it is known to be on the host:
it was made without `device=`, came from `.cpu()`, or was computed from such tensors alone. So a
tensor of unknown origin counts against the library. The others report the device `cpu:0`, by which
a move to their device is recognised.

The waits of the model's own forward pass are listed apart. Autograd's kernels are not seen.
"""

import traceback
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from sublace.model.network import Network
from sublace.model.runner import Runner

DEVICE = torch.device("cpu", 0)

# These read values, or give a result whose shape depends on values, or check for an error.
_BLOCKING = """
    item __bool__ __int__ __float__ __index__ __contains__ __format__ __repr__ __array__ tolist
    numpy is_nonzero equal allclose nonzero argwhere unique unique_consecutive masked_select isin
    bincount histc one_hot multinomial linalg_cholesky cholesky linalg_eigh linalg_eigvalsh
    linalg_svd linalg_svdvals linalg_inv linalg_solve linalg_lstsq linalg_pinv cholesky_inverse
"""
_INDEXING = "__getitem__", "__setitem__", "index_put", "index_put_"


class PretendDevice(TorchFunctionMode):
    """Lists in `passes`, for each chunk of each pass over some data, the places that would wait."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.waits, self.model_waits, self.passes = [], [], []
        self._host, self._in_model = WeakIdKeyDictionary(), False
        call, chunks, from_numpy = Network.call, Runner.chunks, torch.from_numpy

        def apart(*args):
            self._in_model, self.model_waits = True, []  # of the latest forward pass
            try:
                return call(*args)
            finally:
                self._in_model = False

        def counted(*args):
            self.passes.append(own := [])
            start = len(self.waits)
            for chunk in chunks(*args):
                yield chunk
                own.append(self.waits[start:])
                start = len(self.waits)

        monkeypatch.setattr(Network, "call", apart)
        monkeypatch.setattr(Runner, "chunks", counted)
        monkeypatch.setattr(torch, "from_numpy", lambda array: self.on_host(from_numpy(array)))

    def on_host(self, tree):
        """Mark the tensors in `tree` as being on the host, and return it."""
        self._host.update((leaf, True) for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
        return tree

    def later_chunks(self):
        """Return the waits of each chunk that was not the first of its pass."""
        return [chunk for each in self.passes for chunk in each[1:]]

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name == "__get__" and self._is_there(args[0]):
            pretended = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
            if func.__self__.__name__ in pretended:
                return pretended[func.__self__.__name__]
        given = tree_leaves((args, kwargs))
        tensors = [each for each in given if isinstance(each, Tensor)]
        there = self._ends_there(name, args, kwargs, tensors)
        moved = name in ("to", "cpu", "as_tensor") and tensors and there != self._is_there(args[0])
        if self._waits(name, args, kwargs, tensors, there):
            frames = traceback.extract_stack(limit=4)[:-1]
            place = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
            (self.model_waits if self._in_model else self.waits).append(f"{name} at {place}")
        if any(isinstance(each, torch.device) for each in given):
            args, kwargs = tree_map(lambda x: "cpu" if x is DEVICE else x, (args, kwargs))
        result = func(*args, **kwargs)
        result = result.clone() if moved else result
        if not there:
            self.on_host(result)
        return result

    def _is_there(self, value):
        return isinstance(value, Tensor) and not value.is_meta and value not in self._host

    def _ends_there(self, name, args, kwargs, tensors):
        """Say whether a call's result is on the device."""
        places = [kwargs.get("device"), *(args[1:2] if name == "to" else ())]
        for place in places:
            if isinstance(place, Tensor):
                return self._is_there(place)
            if isinstance(place, str | torch.device):
                return torch.device(place) == DEVICE
        return name != "cpu" and any(map(self._is_there, tensors))

    def _waits(self, name, args, kwargs, tensors, there):
        """Say whether a call would wait: to read values, or to copy between host and device."""
        if name in ("to", "cpu", "as_tensor", "tensor", "new_tensor"):
            source = args[name == "new_tensor"]
            crosses = there != self._is_there(source) and not getattr(source, "is_meta", False)
            crosses &= isinstance(source, Tensor) or there
            return crosses and not (there and kwargs.get("non_blocking"))
        if not any(map(self._is_there, tensors)):
            return False
        if name in _INDEXING:
            indices = args[1] if isinstance(args[1], tuple) else args[1:2]
            masks = any(getattr(index, "dtype", None) == torch.bool for index in indices)
            scalars = any(self._is_there(index) and not index.dim() for index in indices)
            if masks or scalars or any(isinstance(index, list) for index in indices):
                return True
        if any(tensor.dim() and tensor in self._host for tensor in tensors):
            return True  # an index or a source that must be copied first
        if name == "repeat_interleave":
            return len(tensors) > 1 and "output_size" not in kwargs
        return name in _BLOCKING.split() or (name == "where" and len(args) == 1)
