"""Pairs a weight with its bias, which can then be read as the weight of a constant input."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from sublace.base.torch_internals import Node, output_shape, saved
from sublace.jacobians.rules.convolution import Convolution
from sublace.jacobians.rules.elementwise import Broadcast
from sublace.jacobians.rules.matmul import Product
from sublace.jacobians.tracing.graph import Graph
from sublace.jacobians.tracing.site import Site
from sublace.jacobians.tracing.verification import Plan
from sublace.jacobians.tracing.views import follow_views
from sublace.subsets import Subset


def find_biases(graph: Graph, subset: Subset, plans: Mapping[str, Plan]) -> dict[str, str]:
    """Map each weight that has a bias to that bias, by name, among the subset's whole parameters.

    A bias is a parameter that is added to the weight's output at every use, and nowhere else.
    """
    sizes = {part.name: part.size for part in subset.parts if part.chosen is None}
    sites = {
        name: [site for site, _ in plan]
        for name, plan in plans.items()
        if name in sizes and not isinstance(plan, str)
    }
    added = {
        site.node: (name, site.view)
        for name, own in sites.items()
        for site in own
        if isinstance(site, Broadcast) and site.inputs is None and site.scale == 1
    }

    def bias_at(site: Site, axis: int) -> str | None:
        for node, features in _places_to_add(graph, site.node, axis):
            name, view = added.get(node, ("", features))
            if sizes.get(name) == output_shape(site.node)[axis] and _same_entries(view, features):
                return name
        return None

    biases = {}
    for name, own in sites.items():
        axes = [feature_axis(site, sizes[name]) for site in own]
        bias, *others = {axis and bias_at(site, axis) for site, axis in zip(own, axes, strict=True)}
        if bias and not others and len(sites[bias]) == len(own):
            biases[name] = bias
    return biases


def feature_axis(site: Site, size: int) -> int | None:
    """Return the axis of a site's output that holds its features.

    The result is None unless the site is a linear layer or an ordinary convolution that uses all
    `size` entries of its weight.
    """
    shape = output_shape(site.node)
    if isinstance(site, Convolution) and not site.transposed:
        return 1 if shape[1] * site.width == size else None
    if isinstance(site, Product) and len(shape) > 1:
        axis = -2 if site.weight_first else -1
        return axis if site.inputs.shape[1] * shape[axis] == size else None
    return None


def _places_to_add(graph: Graph, node: Node, axis: int) -> Iterator[tuple[Node, Tensor]]:
    """Yield the nodes at which a bias could be added: `node`, and an addition that follows it.

    Each comes with the view that a bias along `axis` would have there, as a tensor without data.
    """
    shape = output_shape(node)
    features = torch.empty(shape[axis], device="meta")
    features = features.view(-1, *[1] * (len(shape) - 1 - axis % len(shape))).expand(shape)
    yield node, features
    if (reached := follow_views(graph, node, features)) is not None:
        (consumer, slot, _), features = reached
        is_addition = consumer is not None and consumer.name() == "AddBackward0"
        if is_addition and (slot == 0 or saved(consumer, "alpha") == 1):
            yield consumer, features


def _same_entries(first: Tensor, second: Tensor) -> bool:
    """Say whether two views have the same shape and read the same storage offsets."""
    if first.shape != second.shape or first.storage_offset() != second.storage_offset():
        return False
    strides = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(size == 1 or one == other for size, one, other in strides)
