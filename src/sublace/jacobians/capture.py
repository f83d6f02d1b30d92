"""Finds every use of a parameter in the autograd graph, and applies the rule for each."""

import torch
from torch import Tensor

from sublace.base.torch_internals import Node, sequence_number
from sublace.jacobians.rules import convolution, elementwise, embedding, matmul, normalisation
from sublace.jacobians.tracing.graph import Graph
from sublace.jacobians.tracing.site import ParameterUse, Site, SiteRule
from sublace.jacobians.tracing.views import is_view, replay_view

RULES: dict[str, SiteRule] = (
    matmul.RULES | convolution.RULES | embedding.RULES | normalisation.RULES | elementwise.RULES
)
"""The rule for each kind of operation, by the name of its autograd node."""


class NoFastPathError(Exception):
    """Says why a parameter's Jacobian needs the slow, generic path."""


def find_sites(graph: Graph, name: str, shape: tuple[int, ...]) -> list[Site]:
    """Return the operations through which the named parameter reaches the output, earliest first.

    Raises:
        NoFastPathError: If some use has no rule, or the uses read the parameter in different
            shapes.
    """
    view = torch.empty(shape, device="meta")
    sites = _find_sites_after(graph, graph.leaves[name], 0, view, shape)
    if len({site.width for site in sites}) > 1:
        raise NoFastPathError("its uses read it in different shapes")
    return sorted(sites, key=lambda site: sequence_number(site.node))  # in the order of time


def _find_sites_after(
    graph: Graph, node: Node, output: int, view: Tensor, shape: tuple[int, ...]
) -> list[Site]:
    """Return the sites that read one output of `node`, directly or through further views.

    That output is `view`, a view without data of a parameter whose own shape is `shape`.
    """
    sites = []
    for edge in graph.consumers[node]:
        if edge.output != output:
            continue
        if edge.consumer is None:
            raise NoFastPathError("it is the output itself")
        use = ParameterUse(graph, edge.consumer, edge.slot, view, shape)
        try:
            sites += _find_sites_through_view(use)
        except NoFastPathError:
            rule = RULES.get(use.node.name())
            if rule is None or (site := rule(use)) is None:
                raise
            sites.append(site)
    return sites


def _find_sites_through_view(use: ParameterUse) -> list[Site]:
    """Return the sites beyond a use that is only a view, or raise `NoFastPathError`."""
    sites = []
    for output in sorted({edge.output for edge in use.graph.consumers[use.node]}):
        view = replay_view(use.view, use.node, output) if is_view(use.node) else None
        if view is None:
            operation = use.node.name().rpartition("::")[2].partition("Backward")[0]
            raise NoFastPathError(f"no rule for its use in {operation}")
        sites += _find_sites_after(use.graph, use.node, output, view, use.parameter)
    return sites
