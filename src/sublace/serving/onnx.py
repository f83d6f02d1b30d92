"""Writes a module that returns a dictionary to an ONNX file."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from sublace.base.errors import import_extra
from sublace.data.batch import as_tensor, map_leaves, tensor_leaves


def write_onnx(module: nn.Module, path: str | PathLike[str], inputs: Any) -> None:
    """Export a module with a free batch size, and name the file's outputs by the module's keys."""
    import_extra("onnxscript", "onnx")
    inputs = map_leaves(as_tensor, inputs)
    tensors = tensor_leaves(inputs)
    # An export takes an axis of length one to be fixed, so every example batch has three rows.
    batched = [t.shape[:1] == tensors[0].shape[:1] for t in tensors]
    rows = torch.arange(3) % len(tensors[0])
    examples = tuple(t[rows] if cut else t for t, cut in zip(tensors, batched, strict=True))
    axes = tuple(_free_axes(t) if cut else None for t, cut in zip(tensors, batched, strict=True))
    flat = _Flat(module, inputs).eval()
    program = torch.onnx.export(flat, examples, dynamic_shapes=(axes,), dynamo=True, verbose=False)
    assert program is not None
    named = isinstance(inputs, Mapping) and all(isinstance(v, Tensor) for v in inputs.values())
    plain = ["inputs"] if len(tensors) == 1 else [f"inputs_{n}" for n in range(len(tensors))]
    names = [*(inputs if named else plain), *flat(*examples)]
    graph = program.model.graph
    for value in (value for node in graph for value in node.outputs):
        if value.name in names:  # torch names the result of its first mean "mean"
            value.name = f"{value.name}_inside"
    for value, name in zip([*graph.inputs, *graph.outputs], names, strict=True):
        value.name = name
    program.save(path)


def _free_axes(tensor: Tensor) -> dict[int, Any]:
    """Return the axes of an input whose length may vary: the first, and any others of tokens."""
    others = () if tensor.is_floating_point() else range(1, tensor.dim())
    return {0: torch.export.Dim.DYNAMIC} | dict.fromkeys(others, torch.export.Dim.AUTO)


class _Flat(nn.Module):
    """Calls a module with its arguments in the places of the tensors of a `template`."""

    def __init__(self, module: nn.Module, template: Any) -> None:
        super().__init__()
        self.module = module
        self._template = map_leaves(lambda v: Tensor if isinstance(v, Tensor) else v, template)

    def forward(self, *tensors: Tensor) -> Any:
        given = iter(tensors)
        return self.module(map_leaves(lambda v: next(given) if v is Tensor else v, self._template))
