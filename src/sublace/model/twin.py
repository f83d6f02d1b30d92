"""A twin of the user's model, which shares its memory and none of its state.

The twin has modules and parameters of its own, over the same tensors. So it can be put in eval
mode, be given gradients or take other weights while another thread uses the model.
"""

import copy
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sublace.data.batch import map_leaves, tensor_leaves
from sublace.model.wrappers import Unwrapped, name_wrapped

_CONTAINERS = list, tuple, set, frozenset, dict
# A pass may add to these, so the twin has its own.
_REGISTERS = (
    "_modules",
    "_parameters",
    "_non_persistent_buffers_set",
    "_forward_hooks",
    "_forward_pre_hooks",
)
# How many references to follow from a module's attribute, in search of the model.
_REACH = 4


def alias_parameters(model: nn.Module) -> dict[Tensor, Tensor]:
    """Return for each parameter another over the same memory."""
    aliases: dict[Tensor, Tensor] = {}
    for parameter in model.parameters():
        alias = share(parameter)
        if type(alias) is not type(parameter):
            alias = alias.as_subclass(type(parameter))
        vars(alias).update(vars(parameter))
        aliases[parameter] = alias.requires_grad_(parameter.requires_grad)
    return aliases


def share(tensor: Tensor) -> Tensor:
    """Return a tensor's data, as a copy on the CPU if it is on Apple's MPS, which lacks float64."""
    return tensor.data.cpu() if tensor.is_mps else tensor.data


def make_twin(model: nn.Module, aliases: dict[Tensor, Tensor]) -> nn.Module:
    """Return the model's twin in eval mode, with these parameters and without its wrappers."""
    twins: dict[int, Any] = {id(parameter): alias for parameter, alias in aliases.items()}
    modules = list(model.modules())
    for module in modules:
        twins[id(module)] = object.__new__(Unwrapped if name_wrapped(module) else type(module))
    for module in modules:
        state = vars(twins[id(module)])
        if name := name_wrapped(module):
            state.update(vars(Unwrapped(name, nn.Identity())))
            state["_modules"][name] = twins[id(getattr(module, name))]
        else:
            state.update({key: _repoint(value, twins) for key, value in vars(module).items()})
            state.update({key: state[key].copy() for key in _REGISTERS})
            state["_buffers"] = {
                k: b if b is None else share(b) for k, b in module._buffers.items()
            }
            state.pop("_compiled_call_impl", None)
        state["training"] = False
    twin: nn.Module = twins[id(model)]
    return twin


def _repoint(value: Any, twins: dict[int, Any], depth: int = 3) -> Any:
    """Return an attribute with its modules and parameters replaced, or itself if it has none."""
    if id(value) in twins:
        return twins[id(value)]
    if isinstance(value, MethodType) and id(value.__self__) in twins:
        return MethodType(value.__func__, twins[id(value.__self__)])
    if type(value) is partial:
        parts = value.func, value.args, value.keywords
        moved = _repoint(parts, twins, depth)
        return value if moved is parts else partial(moved[0], *moved[1], **moved[2])
    if not (isinstance(value, _CONTAINERS) and value and depth):
        return value
    items = [*value, *value.values()] if isinstance(value, dict) else value
    moved = [_repoint(item, twins, depth - 1) for item in items]
    if all(new is old for new, old in zip(moved, items, strict=True)):
        return value
    if not isinstance(value, dict):
        return type(value)(moved) if type(value) in _CONTAINERS else value
    mapping = copy.copy(value)
    mapping.clear()
    mapping.update(zip(moved[: len(value)], moved[len(value) :], strict=True))
    return mapping


class Watch(TorchFunctionMode):
    """Watches a trial run of the twin for any use of the model itself, as through a closure.

    Each of the model's parameters is replaced by one that needs a gradient, so an output that rests
    on them needs one too. Its buffers are replaced by copies.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._parameters = {id(p) for p in model.parameters() if p.is_floating_point()}
        self._buffers = set(map(id, model.buffers()))
        self.read_buffers = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def stand_in(leaf: Any) -> Any:
            if id(leaf) in self._buffers:
                self.read_buffers = True
                return leaf.clone()
            return leaf.detach().requires_grad_() if id(leaf) in self._parameters else leaf

        arguments = args, kwargs or {}
        if any(
            id(t) in self._parameters or id(t) in self._buffers for t in tensor_leaves(arguments)
        ):
            arguments = map_leaves(stand_in, arguments)
        return func(*arguments[0], **arguments[1])


@contextmanager
def catch_stored_tensors(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Undo a block's storing of tensors on the model's modules, and yield a list of those."""
    before, changed = {module: dict(vars(module)) for module in model.modules()}, list[nn.Module]()
    try:
        yield changed
    finally:
        for module, attributes in before.items():
            state = vars(module)
            if tensor_leaves([v for key, v in state.items() if attributes.get(key) is not v]):
                changed.append(module)
                state.clear()
                state.update(attributes)


def can_have_twin(model: nn.Module) -> bool:
    """Say whether each module keeps its state in Python, and frees none of it when deleted."""
    return not any(
        isinstance(module, torch.jit.ScriptModule) or hasattr(type(module), "__del__")
        for module in model.modules()
    )


def reaches_model(twin: nn.Module, model: nn.Module) -> bool:
    """Say whether a hook or another attribute of the twin still refers to a module of the model.

    Through it the twin might read the model's mode, or mistake its own layers for others.
    """
    originals = set(map(id, model.modules()))
    states = (vars(module).items() for module in twin.modules())
    found = [value for state in states for key, value in state if "state_dict" not in key]
    for _ in range(_REACH):
        found = list({id(each): each for value in found for each in _referents(value)}.values())
        if not originals.isdisjoint(map(id, found)):
            return True
    return False


def _referents(value: Any) -> list[Any]:
    """Return what a container or an object holds, or the data that a function names."""
    if isinstance(value, FunctionType):
        data = [*gc.get_referents(*value.__closure__ or ()), *(value.__defaults__ or ())]
        data += map(value.__globals__.get, value.__code__.co_names)
        return [each for each in data if not isinstance(each, FunctionType)]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, _CONTAINERS):
        return [*value, *value.values()] if isinstance(value, dict) else [*value]
    opaque = isinstance(value, nn.Module | Tensor | type | ModuleType)
    return [] if opaque else list(getattr(value, "__dict__", {}).values())
