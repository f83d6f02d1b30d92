"""Recognises a subset that is the output layer itself, whose Jacobian needs no backward pass."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sublace.jacobians.biases import feature_axis
from sublace.jacobians.engine import Trace
from sublace.jacobians.factored import Outer
from sublace.jacobians.graph import Node, output_shape
from sublace.jacobians.views import along_views


@dataclass(frozen=True, eq=False)
class Head:
    weight: str
    bias: str | None
    term: Outer
    """Only its inputs mean anything."""
    sources: Tensor
    """(example, *output): where each output lies in the layer's (example, position, feature)."""


def find_head(trace: Trace) -> Head | None:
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
    reached = _replay(trace, site.node, entries)
    term = site.term(trace.output.new_zeros(()).expand(1, *shape), layout)
    assert isinstance(term, Outer)
    if reached is None or term.groups > 1 or term.present is not None:
        return None
    arranged = layout.by_example(site.rows(entries[None]))[0]  # (example, slot, feature, *place)
    order = arranged.movedim(2, -1).flatten()
    return Head(weight, bias, term, order.argsort()[reached])


def _replay(trace: Trace, node: Node, entries: Tensor) -> Tensor | None:
    """Carry the numbers of a node's entries to the output, if only views and shifts lie between."""
    while (reached := along_views(trace.graph, node, entries)) is not None:
        (node, slot, _), entries = reached
        if node is None:
            return entries
        if node.name() != "AddBackward0" or slot or output_shape(node) != entries.shape:
            break
    return None
