"""Runs any model once, and keeps the moments of each tensor that depends on an uncertain one."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sublace.base.errors import SublaceError
from sublace.base.torch_internals import intercept_operations, versions
from sublace.data.batch import map_leaves, tensor_leaves
from sublace.prediction.moments.rules import RULES, Call, Moments

# These read only a tensor's shape and dtype.
_BLIND = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_OVERWRITTEN = "change in place of a tensor that has views"


class Propagation(TorchFunctionMode):
    """While it is active, torch's functions compute means, and it notes the other moments.

    An operation without a rule is an error only if the result that is asked for depends on it. So a
    model may end in a softmax, since a likelihood takes the logits that went into that.
    """

    def __init__(self, sources: Iterable[Moments]) -> None:
        super().__init__()
        self._known: Any = WeakIdKeyDictionary()
        """For each uncertain tensor, its version then and its moments or why they were lost."""
        self._watching = True
        """Whether operations are intercepted now, which they are not while one is being run."""
        for source in sources:
            self._note(source.mean, source)

    def moments_of(self, tensor: Tensor) -> Moments:
        """Return the moments of a tensor that the pass computed."""
        if isinstance(found := self._look_up(tensor), str):
            raise SublaceError(
                f'method="moments" cannot carry a variance through the model\'s {found}. Use '
                '"mc", and draw any uncertain inputs yourself.'
            )
        return found or Moments(tensor, torch.zeros_like(tensor))

    def run(self, model: Callable[[], Tensor]) -> Tensor:
        """Return the result of a pass, whose tensors' moments are then known."""
        with self, intercept_operations(self._run_compiled):
            return model()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with intercept_operations(None) if self._watching else nullcontext():
            return self._carry(func, args, kwargs or {})

    def _run_compiled(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operation that no Python function called, and note the moments that it loses."""
        self._watching = False
        result = operation(*args, **kwargs)
        if any(map(self._look_up, tensor_leaves((args, kwargs)))):
            self._lose(result, "TorchScript or compiled extension")
        self._watching = True
        return result

    def _carry(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a torch function, and note the moments of its result."""
        found = {id(t): m for t in tensor_leaves((args, kwargs)) if (m := self._look_up(t))}
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        if not found or name in _BLIND:
            return func(*args, **kwargs)
        rule = RULES.get(name.strip("_"))
        lost = next((each for each in found.values() if isinstance(each, str)), None)
        in_place = kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__"))
        if args and (in_place or name == "__setitem__"):
            self._lose(getattr(args[0], "_base", None), _OVERWRITTEN)
        if lost or rule is None:
            result = func(*args, **kwargs)
            self._lose(args[0] if name == "__setitem__" else result, lost or f"{name}()")
            return result

        def apply(*args: Any, **kwargs: Any) -> Any:
            return func(args[0].clone(), *args[1:], **kwargs) if in_place else func(*args, **kwargs)

        def at(*values: Tensor) -> Any:
            given = dict(zip(found, values, strict=True))
            own, named = map_leaves(lambda leaf: given.get(id(leaf), leaf), (args, kwargs))
            return apply(*own, **named)

        uncertain: Any = list(found.values())
        call = Call(apply, args, kwargs, uncertain, at)
        if name in ("chunk", "split", "unbind"):
            parts = range(len(func(*args, **kwargs)))
            calls = (replace(call, at=lambda *values, n=n: at(*values)[n]) for n in parts)
            return tuple(self._note(each.mean, each) for each in map(rule, calls))
        moments = rule(call)
        return self._note(args[0].copy_(moments.mean) if in_place else moments.mean, moments)

    def _note(self, tensor: Tensor, moments: Moments | str) -> Tensor:
        """Record and return a tensor. The record does not hold it, and so ends with it."""
        spread = moments if isinstance(moments, str) else (moments.var, moments.root)
        self._known[tensor] = versions([tensor]), spread
        return tensor

    def _lose(self, tensors: Any, cause: str) -> None:
        """Record that the moments of any real tensors in a result are not known."""
        for tensor in tensor_leaves(tensors):
            if tensor.is_floating_point():
                self._note(tensor, cause)

    def _look_up(self, tensor: Tensor) -> Moments | str | None:
        """Return a tensor's moments, the operation that lost them, or None if it is certain."""
        if tensor not in self._known:  # though it may view what has since become uncertain
            return (
                _OVERWRITTEN if tensor._base is not None and tensor._base in self._known else None
            )
        version, spread = self._known[tensor]
        if version != versions([tensor]):
            return _OVERWRITTEN
        return spread if isinstance(spread, str) else Moments(tensor, *spread)
