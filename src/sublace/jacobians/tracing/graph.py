"""The autograd graph of one forward pass: its nodes, and gradients at them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from sublace.base.errors import SublaceError
from sublace.base.torch_internals import Node, is_leaf, name_leaves, output_shape, saved

_REORDERING = re.compile(
    "Index|Gather|Scatter|Sort|Topk|Take|Put|MaskedSelect|Roll|Pack|WithSizes|CopySlices|Sparse"
)


class Edge(NamedTuple):
    """An operation that reads a node's output."""

    consumer: Node
    """The operation that reads it, or None for the model's caller."""
    slot: int
    """Which of the consumer's arguments it is."""
    output: int
    """Which of the node's outputs it is."""


class Graph:
    """The operations that led to a model's `output`, with the operations that read each one."""

    def __init__(self, output: Tensor, parameters: Mapping[str, Tensor]) -> None:
        self.output = output
        self.consumers: dict[Node, list[Edge]] = defaultdict(list)
        self.nodes: list[Node] = []
        if output.grad_fn is not None:
            self.nodes.append(output.grad_fn)
            self.consumers[output.grad_fn].append(Edge(None, 0, output.output_nr))
        for node in self.nodes:  # grows as it is read
            if node.name() == "CheckpointFunctionBackward":
                raise reentrant_checkpoint_error()
            for slot, (child, which) in enumerate(node.next_functions):
                if child is not None:
                    if child not in self.consumers:
                        self.nodes.append(child)
                    self.consumers[child].append(Edge(node, slot, which))
        self.leaves = name_leaves(self.nodes, parameters)
        """The node of each parameter that the output depends on."""
        # Read off the parameters, so that the generic path needs no private name of torch's.
        self._shapes = {node: parameters[name].shape for name, node in self.leaves.items()}

    def form(self) -> int:
        """Return a hash that two passes share if they ran the same operations on any batch."""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        form: list[object] = [*self.leaves]
        for node in self.nodes:
            # An axis of length one hides the order in which it was flattened with others.
            ones = [size == 1 for size in output_shape(node)]
            edges = [(numbers.get(reader), *rest) for reader, *rest in self.consumers[node]]
            form.append((node.name(), _index_or_slice_start(node), *ones, *edges))
        return hash(tuple(form))

    def require_second_derivatives(self, purpose: str, remedy: str) -> None:
        """Raise an error if the graph holds a custom `autograd.Function`.

        A backward pass written in Python may silently leave terms out of its own derivative. The
        message names the `purpose` that needs them and offers the `remedy`.
        """
        for node in self.nodes:
            if isinstance(node, BackwardCFunction):
                raise SublaceError(
                    f"{purpose} needs second derivatives, which the custom autograd.Function "
                    f"{type(node).__name__.removesuffix('Backward')} cannot be trusted to have. "
                    f"Write that step with ordinary torch operations, or {remedy}."
                )

    def may_reorder(self, known: set[Node]) -> bool:
        """Say whether an operation outside `known` could move examples in a way the data decide."""
        return any(_may_reorder(node) for node in self.nodes if node not in known)

    def gradients(self, nodes: Sequence[Node], cotangent: Tensor) -> list[Tensor]:
        """Backpropagate `cotangent` from the output, and return the gradient at each of `nodes`.

        The pass stops at those nodes, and computes no weight gradient on the way.
        """
        edges, cotangents = (
            [GradientEdge(node, 0) for node in nodes],
            cotangent.to(self.output.dtype),
        )
        try:
            found = torch.autograd.grad(
                self.output,
                edges,
                cotangents,
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        except AssertionError as error:  # from a backward pass of the model's own, as in Reformer
            raise SublaceError(
                "The model refuses a backward pass in eval mode. Choose a subset after the layers "
                f'that do, such as "last_layer". It says: {error}'
            ) from error
        return [
            cotangent.new_zeros(self._shapes[node] if node in self._shapes else output_shape(node))
            if gradient is None
            else gradient.to_dense()
            for node, gradient in zip(nodes, found, strict=True)
        ]

    def rows(self, nodes: Sequence[Node], cotangent: Tensor) -> list[Tensor]:
        """Return `gradients`, rescaling the cotangent where float16 would lack the range for it."""
        if self.output.dtype != torch.float16:
            return self.gradients(nodes, cotangent)
        exponent = cotangent.detach().abs().max().frexp().exponent
        scale = (exponent.clamp(min=-120).float() - 2).exp2()
        return [gradient.float() * scale for gradient in self.gradients(nodes, cotangent / scale)]


def _index_or_slice_start(node: Node) -> object:
    """Return the index that a node selects or the start of its slice, or else None.

    Python code can reorder examples with those alone, so they are part of a graph's form.
    """
    if node.name() == "SelectBackward0":
        return saved(node, "index")
    return saved(node, "start") if node.name() == "SliceBackward0" else None


def _may_reorder(node: Node) -> bool:
    """Say whether an operation could move rows in a way that depends on the data."""
    name = node.name()
    if name in ("MmBackward0", "BmmBackward0"):
        # A constant matrix that combines rows may be a permutation, as in one-hot routing.
        left, right = (child is None for child, _ in node.next_functions)
        return left if name == "MmBackward0" else (left or right) and output_shape(node)[0] == 1
    if name == "EmbeddingBackward0":
        return not is_leaf(node.next_functions[0][0])
    return isinstance(node, BackwardCFunction) or _REORDERING.search(name) is not None


def reentrant_checkpoint_error() -> SublaceError:
    """Return the error for a model that uses re-entrant activation checkpointing."""
    return SublaceError(
        "The model uses re-entrant activation checkpointing, which hides its operations from "
        "autograd. Pass use_reentrant=False to torch.utils.checkpoint, or turn it off."
    )
