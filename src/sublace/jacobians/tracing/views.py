"""Follows a parameter through the views that lie between it and the operation that uses it.

A view is replayed on a tensor without data, whose strides and offset then say where each entry
of the operand lies in the parameter.
"""

from collections.abc import Callable

from torch import Tensor

from sublace.base.torch_internals import (
    Node,
    as_signed,
    output_metadata,
    output_shape,
    saved,
    saved_integer,
)
from sublace.jacobians.factored import Rectangle
from sublace.jacobians.tracing.graph import Edge, Graph


def _replay_reshape(view: Tensor, node: Node, output: int) -> Tensor:
    """Give `view` the shape of the node's output."""
    return view.view(output_shape(node))


def _replay_split(view: Tensor, node: Node, output: int) -> Tensor:
    """Return the part of `view` that a split puts in the given output."""
    dim = saved_integer(node, "dim")
    start = sum(output_shape(node, earlier)[dim] for earlier in range(output))
    return view.narrow(dim, start, output_shape(node, output)[dim])


def _replay_slice(view: Tensor, node: Node, output: int) -> Tensor:
    """Slice `view` as the node sliced its argument."""
    span = slice(*(saved_integer(node, name) for name in ("start", "end", "step")))
    return view[(slice(None),) * (saved_integer(node, "dim") % view.dim()) + (span,)]


# These keep the entries and their order, so the output's shape is all that a replay needs.
_RESHAPES = ("Alias", "Clone", "ReshapeAlias", "ToCopy", "UnsafeView", "Unsqueeze", "View")
_VIEWS: dict[str, Callable[[Tensor, Node, int], Tensor]] = {
    "TBackward0": lambda view, node, _: view.t(),
    "TransposeBackward0": lambda view, node, _: view.transpose(
        saved_integer(node, "dim0"), saved_integer(node, "dim1")
    ),
    "PermuteBackward0": lambda view, node, _: view.permute(*map(as_signed, saved(node, "dims"))),
    "ExpandBackward0": lambda view, node, _: view.expand(output_shape(node)),
    "SelectBackward0": lambda view, node, _: view.select(
        saved_integer(node, "dim"), saved_integer(node, "index")
    ),
    "UnbindBackward0": lambda view, node, output: view.select(saved_integer(node, "dim"), output),
    "SliceBackward0": _replay_slice,
    "SplitBackward0": _replay_split,
    "SplitWithSizesBackward0": _replay_split,
    **{f"SqueezeBackward{overload}": _replay_reshape for overload in range(3)},
    **{f"{operation}Backward0": _replay_reshape for operation in _RESHAPES},
}


def is_view(node: Node) -> bool:
    """Say whether an operation only selects, rearranges or copies entries, in a known way."""
    return node.name() in _VIEWS


def replay_view(view: Tensor, node: Node, output: int) -> Tensor | None:
    """Apply a view operation to `view` and return one output, or None if strides cannot say it."""
    try:
        return _VIEWS[node.name()](view, node, output)
    except RuntimeError:
        return None


def follow_views(graph: Graph, node: Node, view: Tensor) -> tuple[Edge, Tensor] | None:
    """Follow a node's output through views, to the first operation that is not one.

    Returns:
        The edge to that operation and what those views make of `view`, which may be copied if it
        has data. None if the path branches or a view cannot be replayed.
    """
    while len(edges := graph.consumers[node]) == 1:
        node = edges[0].consumer
        if node is None or not is_view(node) or len(output_metadata(node)) > 1:
            return edges[0], view
        if (followed := replay_view(view if view.is_meta else view.contiguous(), node, 0)) is None:
            break
        view = followed
    return None


def as_rectangle(view: Tensor, parameter: tuple[int, ...]) -> Rectangle | None:
    """Locate a 2-D view in a parameter of the given shape, or return None if it is no rectangle."""
    size = view.untyped_storage().nbytes() // view.element_size()
    natural = size // parameter[0] if parameter else 1
    found = []
    for transposed, matrix in enumerate((view, view.t())):
        (rows, columns), (width, step) = matrix.shape, matrix.stride()
        if rows == 1:  # a stride along an axis of one means nothing
            width = natural if columns <= natural else columns
        if width and size % width == 0 and (step == 1 or columns == 1):
            row, column = divmod(int(view.storage_offset()), width)
            if column + columns <= width:
                found.append(Rectangle(width, row, column, bool(transposed)))
    return min(found, key=lambda rectangle: rectangle.width != natural, default=None)
