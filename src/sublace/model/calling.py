"""Calls a model for which the user has given no `forward`."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import signature
from typing import Any

from torch import nn

from sublace.model.wrappers import name_wrapped


def plan_call(model: nn.Module) -> Callable[[Any, Any], Any]:
    """Return a function that calls this model, or a copy of it, on some inputs.

    A Hugging Face model is told to keep no cache, as in training. With one, some overwrite tensors
    that the backward pass needs, and some drop their causal mask.
    """
    return partial(_call, {"use_cache": False} if _keeps_cache(model) else {})


def _call(defaults: dict[str, Any], model: nn.Module, inputs: Any) -> Any:
    """Call a model with the inputs as its keywords, its arguments or its one argument."""
    if isinstance(inputs, Mapping):
        return model(**inputs) if "past_key_values" in inputs else model(**defaults | dict(inputs))
    return (
        model(*inputs, **defaults) if type(inputs) in (tuple, list) else model(inputs, **defaults)
    )


def innermost(model: Any) -> Any:
    """Return the model that is inside any of torch's wrappers and any PEFT model."""
    while name := name_wrapped(model):
        model = getattr(model, name)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _keeps_cache(model: Any) -> bool:
    """Say whether a Hugging Face model, inside any wrappers, keeps a cache unless told not to."""
    model = innermost(model)
    caches = getattr(getattr(model, "config", None), "use_cache", False) is True
    return caches and "use_cache" in signature(model.forward).parameters
