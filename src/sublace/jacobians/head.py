"""Recognises a subset that is the output layer itself, whose Jacobian needs no backward pass."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sublace.base.torch_internals import Node, output_shape
from sublace.jacobians.biases import feature_axis
from sublace.jacobians.engine import Trace
from sublace.jacobians.factored import OuterProduct
from sublace.jacobians.tracing.views import follow_views


@dataclass(frozen=True, eq=False)
class Head:
    """An output layer that is the whole subset, as one forward pass used it."""

    weight: str
    """The name of its weight. `bias` is that of its bias, if the subset has one."""
    bias: str | None
    term: OuterProduct
    """The weight's factored Jacobian, of which only the inputs are real. The gradients are zero."""
    sources: Tensor
    """The (example, *output) flat indices into the layer's (example, position, feature) result."""


def find_head(trace: Trace) -> Head | None:
    """Return the trace's subset as an output layer, or None if it is anything else.

    It must be one whole weight that is used once, with or without its bias, and only views and
    additions may lie between it and the model's output.
    """
    subset = trace.linearisation.subset
    if subset.support is not subset:
        return None
    parts = {part.name: part for part in subset.parts}
    weight = next(iter(trace.biases or parts))
    bias, plan = trace.biases.get(weight), trace.plans.get(weight)
    if parts.keys() - {weight, bias} or not isinstance(plan, list) or len(plan) > 1:
        return None
    site, layout = plan[0]
    if parts[weight].chosen is not None or not feature_axis(site, parts[weight].size):
        return None
    output, shape = trace.graph.output, output_shape(site.node)
    entries = torch.arange(math.prod(shape), device=output.device).view(shape)
    reached = None
    with trace.linearisation.tolerating_missing_internals():
        reached = _carry_to_output(trace, site.node, entries)
    term = site.term(trace.output.new_zeros(()).expand(1, *shape), layout)
    assert isinstance(term, OuterProduct)
    if reached is None or term.groups > 1 or term.present is not None:
        return None
    arranged = layout.by_example(site.rows(entries[None]))[0]  # (example, slot, feature, *place)
    order = arranged.movedim(2, -1).flatten()
    return Head(weight, bias, term, order.argsort()[reached])


def _carry_to_output(trace: Trace, node: Node, entries: Tensor) -> Tensor | None:
    """Arrange `entries`, which number a node's outputs, as they appear in the model's output.

    The result is None unless only views and additions lie between the two.
    """
    while (reached := follow_views(trace.graph, node, entries)) is not None:
        (node, slot, _), entries = reached
        if node is None:
            return entries
        if node.name() != "AddBackward0" or slot or output_shape(node) != entries.shape:
            break
    return None
