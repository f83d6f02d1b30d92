"""Finds the last layer by running the model, since the order of definition says nothing."""

from sublace.base.torch_internals import MissingInternalError, Node, sequence_number
from sublace.data.batch import Batch
from sublace.jacobians.rules import convolution, matmul
from sublace.jacobians.tracing.graph import Graph
from sublace.jacobians.tracing.views import is_view
from sublace.model.runner import Runner
from sublace.subsets import layer_of


def find_last_layer(runner: Runner, batch: Batch) -> set[str]:
    """Return the names of the parameters of the model's last layer, found on a sample of `batch`.

    They are the last weight matrix or kernel to be used, the weights of any other output heads, and
    the other parameters of the same modules, even if they are frozen.
    """
    network = runner.network
    graph = Graph(runner(runner.sample(batch), network.differentiable), network.differentiable)
    products = {node for node in graph.nodes if node.name() in matmul.RULES | convolution.RULES}
    inner = _find_upstream(products)
    uses = {name: _find_uses(graph, leaf) for name, leaf in graph.leaves.items()}
    try:
        times = {node: sequence_number(node) for node in graph.nodes}
    except MissingInternalError as error:
        error.warn("the last layer is taken to be the one nearest the output")
        times = {node: -number for number, node in enumerate(graph.nodes)}
    used_at = {name: max(times[node] for node in nodes) for name, nodes in uses.items()}
    matrices = {name for name in uses if network.parameters[name].dim() > 1}

    def lateness(name: str) -> tuple[bool, bool, int]:
        # Whatever follows the last product is a scale or a normalisation, not a layer.
        is_matrix = name in matrices
        return is_matrix and bool(uses[name] & (products | inner)), is_matrix, used_at[name]

    heads = {name for name in matrices if uses[name] & (products - inner)}
    aliases, chosen = network.aliases(), set()
    for weight in heads | {max(uses, key=lateness)}:
        layers = {layer_of(alias) for alias in aliases[weight]}
        chosen |= {
            name
            for name in uses
            if any(layer_of(alias) in layers for alias in aliases[name])
            # The model's own parameters are not one layer.
            and ("" not in layers or used_at[name] >= used_at[weight])
        }
    # An adapter on the head is part of it, and is what was trained.
    return chosen & network.candidates.keys() or chosen


def _find_uses(graph: Graph, node: Node) -> set[Node]:
    """Return the first operations after a node that are more than views."""
    uses = set()
    for consumer, _, _ in graph.consumers[node]:
        if consumer is None:
            uses.add(node)
        else:
            uses |= _find_uses(graph, consumer) if is_view(consumer) else {consumer}
    return uses


def _find_upstream(nodes: set[Node]) -> set[Node]:
    """Return every node whose result feeds any of `nodes`, directly or not."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        children = {child for child, _ in pending.pop().next_functions if child is not None} - found
        found |= children
        pending += children
    return found
