"""Turns a likelihood's name in a call, or its entry in a file, into the likelihood."""

from typing import Any

from torch import nn

from sublace.base.errors import SublaceError, one_of
from sublace.likelihoods.base import LIKELIHOODS, Likelihood
from sublace.likelihoods.losses import from_loss

LikelihoodLike = str | Likelihood | nn.Module
"""What a `likelihood=` argument may be: a name, an instance, or one of torch's loss modules."""


def as_likelihood(likelihood: LikelihoodLike) -> Likelihood:
    """Return the likelihood that a `likelihood=` argument stands for."""
    if isinstance(likelihood, Likelihood):
        return likelihood
    if isinstance(likelihood, nn.Module):
        return from_loss(likelihood)
    return LIKELIHOODS[one_of("likelihood", likelihood, LIKELIHOODS)]()


def encode_likelihood(likelihood: Likelihood) -> dict[str, Any]:
    """Return a likelihood's entry in a file. Of a user's own class, it holds only the name."""
    kind, settings = type(likelihood), likelihood.saved_settings()
    if likelihood.temperature != 1:
        settings = settings | {"temperature": likelihood.temperature}
    if name := {each: name for name, each in LIKELIHOODS.items()}.get(kind):
        return {"name": name, "settings": settings}
    return {"name": "user", "class": kind.__name__, "settings": settings}


def decode_likelihood(saved: dict[str, Any], given: LikelihoodLike | None) -> Likelihood:
    """Rebuild a likelihood from its entry in a file, and check the one `given` to `load`."""
    if saved["name"] != "user":
        restored = as_likelihood(saved["name"]).with_saved(saved["settings"])
        if given is None or as_likelihood(given).could_become(restored):
            return restored
        raise SublaceError(
            f"The posterior was fitted with {restored!r}, not {given!r}. Leave likelihood= out."
        )
    if not isinstance(given, Likelihood) or type(given).__name__ != saved["class"]:
        raise SublaceError(
            f"The posterior was fitted with the likelihood {saved['class']}, which a file cannot "
            f"hold. Pass likelihood={saved['class']}(...) to load."
        )
    return given.with_saved(saved["settings"])
