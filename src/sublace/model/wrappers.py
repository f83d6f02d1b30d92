"""The wrappers around a model that change how it runs, and not what it computes.

They are `torch.compile`, `DataParallel`, `DistributedDataParallel` and the adapters of PEFT.
"""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

_COMPILED = "_orig_mod"
_PARALLEL = "module"


class Unwrapped(nn.Module):
    """Stands in for a wrapper: it holds the model under the same name, and only calls it."""

    def __init__(self, name: str, model: nn.Module) -> None:
        super().__init__()
        self._modules[name] = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return next(self.children())(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "_modules" not in vars(self):
                raise
            return getattr(next(self.children()), name)


def name_wrapped(module: nn.Module) -> str | None:
    """Return the name under which a wrapper holds its model, or None for any other module."""
    if _COMPILED in module._modules:
        return _COMPILED
    if not isinstance(module, DataParallel | DistributedDataParallel):
        return None
    plain = type(module).forward in (DataParallel.forward, DistributedDataParallel.forward)
    return _PARALLEL if plain else None


def strip_wrappers(model: nn.Module) -> nn.Module:
    """Return the model itself, with an `Unwrapped` in the place of each wrapper around it."""
    name = name_wrapped(model)
    return model if name is None else Unwrapped(name, strip_wrappers(getattr(model, name)))


def bare_name(name: str) -> str:
    """Return a parameter's or a module's name without the parts that wrappers add to it."""
    parts = [part for part in name.split(".") if part != _COMPILED]
    while len(parts) > 1 and parts[0] == _PARALLEL:
        parts.pop(0)
    return ".".join(parts)


def find_frozen_adapter(model: nn.Module) -> set[str]:
    """Name the trained parameters of a model's active adapters, if PEFT has frozen the model."""
    owner: Any = next((m for m in model.modules() if getattr(m, "peft_config", None)), None)
    if owner is None or "peft" not in sys.modules:
        return set()
    while (name := name_wrapped(owner)) is not None:  # which passes its model's attributes on
        owner = getattr(owner, name)
    # PEFT leaves the backbone of a shadow adapter trainable, even when it loads one for inference.
    loaded = all(config.inference_mode for config in owner.peft_config.values())
    trainable = (name for name, parameter in model.named_parameters() if parameter.requires_grad)
    if not all(loaded and ".shadow_backbone." in name for name in trainable):
        return set()
    active, save = owner.active_adapters, sys.modules["peft"].get_peft_model_state_dict
    saved = {
        tensor.data_ptr()
        for adapter in (active() if callable(active) else active)
        for tensor in save(owner, adapter_name=adapter, save_embedding_layers=False).values()
    }
    # A prompt is saved as the embeddings that its encoder gives.
    prompts = getattr(owner, "prompt_encoder", nn.Module())
    saved |= {parameter.data_ptr() for parameter in prompts.parameters()}
    names = (name for name, parameter in model.named_parameters() if parameter.data_ptr() in saved)
    return {name for name in names if not name.endswith(".frozen_embedding")}  # of a cartridge


def find_replaced_heads(model: nn.Module) -> Iterator[str]:
    """Yield the name of each module that PEFT keeps unused, beside the copy of it that it trains.

    A classifier's head is one, and gets new random weights each time that the model is loaded.
    """
    for name, module in model.named_modules() if "peft" in sys.modules else ():
        copies: Any = dict(module.named_children()).get("modules_to_save")
        if copies and not module.disable_adapters and module.active_adapters[0] in copies:
            yield f"{name}.original_module."
