"""The only file that touches the private names of torch's autograd and dispatcher.

Torch may rename any of them. Each function here then raises `MissingInternalError`, and its caller
warns and goes on by a slower way that needs no private name.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode

Node = Any
"""A `torch.autograd.graph.Node`, which is the backward step of one operation."""


class MissingInternalError(AttributeError):
    """The error for a version of torch that lacks a private name which sublace reads."""

    def warn(self, consequence: str) -> None:
        """Tell the user which name is missing, and what sublace does without it."""
        warnings.warn(f"{self}, so {consequence}. Look for a newer sublace.", stacklevel=1)


def saved(node: Node, name: str) -> Any:
    """Return what an operation saved under `name` for its backward pass, such as its input."""
    return _read_private(node, f"_saved_{name}")


def saved_integer(node: Node, name: str) -> Any:
    """Return a saved integer that may be negative, or None where the operation was given none."""
    return as_signed(saved(node, name))


def as_signed(value: int | None) -> Any:
    """Restore the sign of a saved integer, since autograd reports a negative one as unsigned."""
    return value - 2**64 if value is not None and value >= 2**63 else value


def output_metadata(node: Node) -> Any:
    """Return an object with a `shape` and a `dtype` for each output of an operation."""
    return _read_private(node, "_input_metadata")


def output_shape(node: Node, output: int = 0) -> tuple[int, ...]:
    """Return the shape of one output of an operation."""
    return tuple(output_metadata(node)[output].shape)


def sequence_number(node: Node) -> int:
    """Return a number that orders operations by the time at which they ran."""
    return int(_read_private(node, "_sequence_nr")())


def is_leaf(node: Node) -> bool:
    """Say whether a node accumulates a tensor's gradient, and is not an operation."""
    return node is not None and node.name().endswith("::AccumulateGrad")


def name_leaves(nodes: list[Node], parameters: Mapping[str, Tensor]) -> dict[str, Node]:
    """Return, by name, the nodes among these that accumulate a parameter's gradient."""
    try:
        owners = {id(_read_private(node, "variable")): node for node in nodes if is_leaf(node)}
    except MissingInternalError:  # the public way needs each parameter to require a gradient
        owners = {}
        for parameter in filter(torch.is_floating_point, parameters.values()):
            before, edge = parameter.requires_grad, get_gradient_edge(parameter.requires_grad_())
            owners[id(parameter.requires_grad_(before))] = edge.node
        owners = {key: node for key, node in owners.items() if node in nodes}
    names = {id(parameter): name for name, parameter in parameters.items()}
    return {names[key]: node for key, node in owners.items() if key in names}


def versions(tensors: list[Tensor]) -> list[int]:
    """Return each tensor's count of the operations that have written to it."""
    return [_read_private(tensor, "_version") for tensor in tensors]


def gradient_hooks(parameter: Tensor) -> dict[int, Any] | None:
    """Return the dictionary of the hooks that `register_hook` put on a tensor, if there is one."""
    try:
        hooks: dict[int, Any] | None = _read_private(parameter, "_backward_hooks")
    except MissingInternalError as error:
        error.warn("any hooks on the parameters stay on, and may alter the Jacobians")
        return None
    return hooks


@contextmanager
def intercept_operations(
    handle: Callable[[Any, Any, dict[str, Any]], Any] | None,
) -> Iterator[None]:
    """Have `handle(operation, args, kwargs)` run each of this thread's operations in a block.

    None suspends the innermost such block. Entering a dispatch mode in the public way sets flags
    for the whole process, which two threads would leave set.
    """
    try:
        push = _read_private(torch._C, "_push_on_torch_dispatch_stack")
        pop = _read_private(torch._C, "_pop_torch_dispatch_stack")
    except MissingInternalError as error:
        error.warn("loaders and dropout draw from the global generator, whatever the seed")
        yield
        return
    with ExitStack() as undo:
        if handle is None:
            undo.callback(push, pop(None))
        else:
            push(_Interceptor(handle))
            undo.callback(pop, None)
        yield


class _Interceptor(TorchDispatchMode):
    """The dispatch mode behind `intercept_operations`."""

    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Spare the import of torch's compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


def name_arguments(operation: Any) -> set[str]:
    """Return the names of the arguments of one overload of an operation."""
    return {argument.name for argument in _read_private(operation, "_schema").arguments}


def _read_private(owner: object, name: str) -> Any:
    """Return a private attribute of a torch object, or raise `MissingInternalError`."""
    try:
        return getattr(owner, name)
    except AttributeError:
        message = f"torch {torch.__version__} has no {type(owner).__name__}.{name}"
        raise MissingInternalError(message) from None
