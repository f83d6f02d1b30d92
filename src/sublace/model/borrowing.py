"""Changes a module, or a switch of the whole process, for one pass, and records the way back."""

import operator
import threading
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.attention import SDPBackend, sdpa_kernel

from sublace.base.torch_internals import gradient_hooks
from sublace.data.batch import tensor_leaves

BORROWING = threading.RLock()
"""Held during any such change, or else two threads would each restore the other's."""


def borrow_modules(modules: list[nn.Module], undo: ExitStack) -> None:
    """Put modules in eval mode with cloned buffers, and push the way back onto `undo`."""
    copies: list[dict[str, Any]] = []
    for module in modules:
        # Not module.eval(), which some models override to merge or rewrite their weights.
        if module.training:
            set_until_undone(module, "training", False, undo)
        # Or bitsandbytes repacks its weights in place, for a kernel that has no gradient.
        if vars(module).get("support_avx512bf16_for_cpu"):
            set_until_undone(module, "support_avx512bf16_for_cpu", False, undo)
        copies.append(_clone_buffers(module._buffers, undo) if module._buffers else {})
    attributes, held = [vars(module).copy() for module in modules], _list_state(modules)

    def forget() -> None:
        now = _list_state(modules)  # one comparison for all, since most passes store nothing
        if len(now) != len(held) or not all(map(operator.is_, now, held)):
            for each in zip(modules, attributes, copies, strict=True):
                _forget_tensors(*each)

    undo.callback(forget)


def track_only(parameters: Mapping[str, Tensor], tracked: Collection[str], undo: ExitStack) -> None:
    """Make only the `tracked` parameters require gradients, and silence the hooks on those."""
    wanted = set(tracked)
    before = [parameter.requires_grad for parameter in parameters.values()]

    def require(flags: Iterable[bool]) -> None:
        for parameter, flag in zip(parameters.values(), flags, strict=True):
            if parameter.requires_grad != flag:
                parameter.requires_grad = flag

    undo.callback(require, before)
    require(map(wanted.__contains__, parameters))
    for name in wanted & parameters.keys():
        if hooks := gradient_hooks(parameters[name]):  # they alter gradients, for training
            undo.callback(hooks.update, dict(hooks))
            hooks.clear()


def _clone_buffers(buffers: Any, undo: ExitStack) -> dict[str, Any]:
    """Replace a module's buffers by copies until `undo` closes, and return the copies."""
    copies = {name: None if value is None else value.clone() for name, value in buffers.items()}
    for name, copy in copies.items():
        undo.callback(buffers.__setitem__, name, buffers[name])
        buffers[name] = copy
    return copies


def _list_state(modules: list[nn.Module]) -> list[object]:
    """Return the values of all the modules' attributes and buffers."""
    state: list[object] = []
    for module in modules:
        state += vars(module).values()
        state += module._buffers.values()
    return state


def _forget_tensors(module: nn.Module, attributes: dict[str, Any], buffers: dict[str, Any]) -> None:
    """Undo a pass in which the module stored tensors on itself, as weight_norm and caches do.

    `attributes` and `buffers` are what it held before the pass. All its attributes go back
    together, since some may describe others, like a cache's length.
    """
    state = vars(module)
    changed = [value for name, value in state.items() if attributes.get(name) is not value]
    added = [name for name, _ in module._buffers.items() if name not in buffers]
    rebound = any(buffers.get(name) is not value for name, value in module._buffers.items())
    if rebound or tensor_leaves(changed):
        for name in added:
            delattr(module, name)
        for name in state.keys() - attributes.keys():
            del state[name]
        state.update(attributes)


def set_until_undone(owner: object, name: str, value: object, undo: ExitStack) -> None:
    """Set an attribute, and push the return of its old value onto `undo`."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def unfused_attention() -> Iterator[None]:
    """Use attention that has second derivatives."""
    with BORROWING, sdpa_kernel(SDPBackend.MATH):
        yield


@contextmanager
def raising_warning(message: str) -> Iterator[None]:
    """Turn the warning with this message into an error."""
    with BORROWING, warnings.catch_warnings():
        warnings.filterwarnings("error", message)
        yield


@contextmanager
def unchecked_distributions() -> Iterator[None]:
    """Turn off the argument checks of `torch.distributions`."""
    with BORROWING, ExitStack() as undo:
        set_until_undone(Distribution, "_validate_args", False, undo)
        yield
