"""Suits a file's contents to the present format, and to the wrappers of the present model."""

from typing import Any

from torch import nn

from sublace.base.files import Contents
from sublace.model.wrappers import bare_name


def upgrade_header(header: dict[str, Any]) -> dict[str, Any]:
    """Return a posterior's header in the present format.

    Format 1 kept a scale and the novelty's baseline together, under `"calibration"`. A header
    inside another has no version of its own, so that key is what marks the old format.
    """
    if "calibration" not in header:
        return header
    novelty = dict(header["calibration"])
    scale = novelty.pop("scale", 1.0)
    steps = [] if scale == 1 else [{"name": "scale", "settings": {"factor": scale}}]
    return header | {"novelty": novelty, "steps": steps}


def respell_names(contents: Contents, model: Any) -> Contents:
    """Return a file's contents with its parameters named as in `model`, if only wrappers differ."""
    header, tensors = contents
    if not isinstance(model, nn.Module) or "fingerprint" not in header:
        return contents
    present = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    if list(map(bare_name, header["fingerprint"])) != list(map(bare_name, present)):
        return contents
    names = dict(zip(header["fingerprint"], present, strict=True))

    def respell(value: Any) -> Any:
        if isinstance(value, dict):  # whose keys are either all names or none
            keys = names if value.keys() <= names.keys() else {}
            return {keys.get(key, key): respell(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(respell, value))
        return names.get(value, value) if isinstance(value, str) else value

    paths = ("/".join(respell(path.split("/"))) for path in tensors)
    return respell(header), dict(zip(paths, tensors.values(), strict=True))
