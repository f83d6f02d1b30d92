"""Refuses a model that cannot be linearised as it stands, and says why."""

import warnings

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sublace.base.errors import SublaceError


def check_parameters(model: nn.Module) -> None:
    """Refuse parameters that are sharded, offloaded, on several devices, empty or not finite."""
    parameters = dict(model.named_parameters())
    offloaded = any(getattr(vars(m).get("_hf_hook"), "offload", False) for m in model.modules())
    if offloaded:
        raise SublaceError(
            "Some of the model's weights are offloaded to the CPU or to disk, as a device_map "
            "does. Load the whole model on one device."
        )
    for name, parameter in parameters.items():
        if hasattr(parameter, "full_tensor") or getattr(parameter, "_is_flat_param", False):
            raise SublaceError(
                f"The parameter {name!r} is sharded across ranks, as by FSDP. Load the full state "
                "dict into a plain model on each rank, and share the data through process_group=."
            )
        if getattr(getattr(parameter, "quant_state", None), "packing_format_for_cpu", False):
            raise SublaceError(
                f"bitsandbytes has repacked {name!r} for a CPU kernel that has no gradient, as it "
                "does on the first run in eval mode. Load the model afresh, and pass it as it is."
            )
        _check_usable(name, parameter)
    if len(devices := {str(parameter.device) for parameter in parameters.values()}) > 1:
        raise SublaceError(
            f"The model is spread over {' and '.join(sorted(devices))}, as by a device_map. Load "
            "the whole model on one device."
        )


def warn_of_custom_eval(modules: list[nn.Module]) -> None:
    """Warn of modules in train mode with their own `train` or `eval`, which is never called."""
    for kind in {type(module) for module in modules if module.training}:
        packages = {method.__module__.partition(".")[0] for method in (kind.train, kind.eval)}
        if packages - {"torch", "transformers", "peft"}:
            warnings.warn(
                f"{kind.__name__} is in train mode and has its own train() or eval(), which is not "
                "called, since it might change the model. If it matters, call model.eval() first.",
                stacklevel=1,
            )


def _check_usable(name: str, parameter: Tensor) -> None:
    """Refuse a parameter that has no values, was made in inference mode, or is not finite."""
    if is_lazy(parameter) or parameter.is_meta:
        raise SublaceError(f"The parameter {name!r} has no values yet. Pass a trained model.")
    if parameter.is_inference():
        raise SublaceError(
            f"The parameter {name!r} was created under torch.inference_mode() and cannot be "
            "differentiated. Build or load the model outside that block."
        )
    values = parameter.detach()
    # The sum is the quick test, but in half precision it can overflow by itself.
    if not values.sum().isfinite() and not values.isfinite().all():
        raise SublaceError(f"The parameter {name!r} holds NaN or infinity. Train it again.")
