"""Recording and replaying the layers that come before the first random weight.

Their outputs are the same for every draw of the weights, so they need to run only once.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sublace.data.batch import clone_leaves, leaves

Calls = list[tuple[nn.Module, Any]]
"""Modules in the order of their calls, each with its output, or None if nothing needs that."""


class _UseWatcher(TorchFunctionMode):
    """A torch function mode that sets `used` at the first computation with any `watched` tensor."""

    def __init__(self, watched: Collection[Tensor]) -> None:
        super().__init__()
        self._watched, self.used = set(map(id, watched)), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Asking for a dtype or a shape is no use of the values.
        if not self.used and any(isinstance(leaf, Tensor) for leaf in leaves(result)):
            self.used = any(id(leaf) in self._watched for leaf in leaves((args, kwargs)))
        return result


def record_calls(model: nn.Module, random: Collection[Tensor], run: Callable[[], object]) -> Calls:
    """Call `run`, and return the outermost module calls that end before a `random` tensor is used.

    `run` is one forward pass of the `model`. Only calls that return a tensor or a tuple of tensors
    are recorded.
    """
    calls: Calls = []
    open_calls: list[tuple[nn.Module, int]] = []
    watch = _UseWatcher(random)

    def begin(module: nn.Module, _: Any) -> None:
        open_calls.append((module, len(calls)))

    def end(module: nn.Module, _: Any, output: Any) -> None:
        start = open_calls.pop()[1]
        plain = type(output) in (Tensor, tuple) and all(
            leaf is None or isinstance(leaf, Tensor) for leaf in leaves(output)
        )
        if watch.used or not plain or not open_calls:
            return
        parent, parent_start = open_calls[-1]
        del calls[start:]
        if type(parent) is nn.Sequential and start > parent_start and calls[-1][0] in parent:
            calls[-1] = calls[-1][0], None  # only this call read it
        calls.append((module, clone_leaves(output)))

    with ExitStack() as hooks, watch:
        for module in model.modules():
            hooks.callback(module.register_forward_pre_hook(begin).remove)
            hooks.callback(module.register_forward_hook(end, prepend=True).remove)
        run()
    return calls


@contextmanager
def replay_calls(calls: Calls) -> Iterator[None]:
    """Make the recorded calls return their recorded outputs without computing, for one run.

    This replaces the modules' `forward` for that long, so use it only on a private copy of a model.
    """
    queues: dict[nn.Module, deque[Any]] = defaultdict(deque)
    for module, output in calls:
        queues[module].append(output)
    own = {module: vars(module).get("forward") for module in queues}
    try:
        for module, queue in queues.items():
            vars(module)["forward"] = partial(_replay_next, queue, module.forward)
        yield
    finally:
        for module, forward in own.items():
            vars(module).pop("forward", None)
            vars(module).update({} if forward is None else {"forward": forward})


def _replay_next(queue: deque[Any], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return a module's next recorded output, or call its real `forward` if none is left."""
    if not queue:
        return forward(*args, **kwargs)
    output = queue.popleft()
    return args[0] if output is None else clone_leaves(output)  # the next layer may work in place
