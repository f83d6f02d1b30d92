"""Lets a prediction be differentiated in its inputs, and in nothing else."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import grad
from torch.autograd.function import once_differentiable

from sublace.base.errors import SublaceError
from sublace.data.batch import map_leaves, tensor_leaves
from sublace.model.outputs import Outputs

Context = Callable[[], AbstractContextManager[Any]]


def wants_gradient(inputs: Any) -> bool:
    """Say whether gradients are enabled and any tensor among the inputs requires one."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensor_leaves(inputs))


def differentiate_in_inputs(
    predict: Callable[[Any], Outputs], inputs: Any, borrowed: Context
) -> Outputs:
    """Return `predict(inputs)`, with gradients that reach the inputs and nothing else.

    `predict` runs on detached copies of the inputs, and its graph stays private. A user's backward
    pass through that graph would fill in the model's own gradients, and could run after the model
    was handed back. `borrowed` makes the context that prepares the model for the private pass.
    """
    originals, copies = [], []

    def detach_copy(leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) and leaf.requires_grad):
            return leaf
        originals.append(leaf)
        copies.append(leaf.detach().requires_grad_())
        return copies[-1]

    with torch.enable_grad():
        outputs = predict(map_leaves(detach_copy, inputs))
        values = {field.name: getattr(outputs, field.name) for field in fields(outputs)}
        values = {name: v for name, v in values.items() if v is not None and v.requires_grad}
        bridge: Any = _Bridge
        bridged = bridge.apply((list(values.values()), copies, borrowed), *originals)
    return replace(outputs, **dict(zip(values, bridged, strict=True)))


class _Bridge(torch.autograd.Function):
    """An autograd node that joins the user's inputs to outputs computed from copies of them."""

    @staticmethod
    def forward(context: Any, graph: Any, *originals: Tensor) -> tuple[Tensor, ...]:
        """Keep the `graph` of (outputs, input copies, context), and return detached outputs."""
        context.graph = graph
        context.set_materialize_grads(False)
        return tuple(value.detach().clone() for value in graph[0])

    @staticmethod
    @once_differentiable
    def backward(context: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        """Pull the outputs' gradients back through the private graph to the inputs."""
        values, copies, borrowed = context.graph
        pairs = [pair for pair in zip(values, cotangents, strict=True) if pair[1] is not None]
        if not pairs:
            return None, *(None for _ in copies)
        roots, used = zip(*pairs, strict=True)
        try:
            with borrowed():
                gradients = grad(roots, copies, used, retain_graph=True, allow_unused=True)
        except NotImplementedError as error:
            raise SublaceError(
                f"A gradient of the variance needs the model's second derivatives, but {error}"
            ) from error
        return None, *gradients
