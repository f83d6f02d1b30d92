"""Reads the forms that a user's `prior_precision` may take."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sublace.base.errors import SublaceError, one_of, positive_number
from sublace.model.network import Network
from sublace.subsets import Subset
from sublace.subsets.flat import pick_weights
from sublace.subsets.naming import match_glob
from sublace.subsets.subset import Part

PriorPrecision = float | str | Tensor | Mapping[str, float | Tensor]

TUNED = ("auto", "evidence", "evidence_per_layer")


def is_automatic(precision: PriorPrecision) -> bool:
    """Say whether the user has left the prior's precision at "auto"."""
    return isinstance(precision, str) and precision == "auto"


def resolve_precisions(network: Network, subset: Subset, precision: PriorPrecision) -> list[Tensor]:
    """Return the precisions of each part of `subset`, from a user's `prior_precision`.

    Each is a float64 tensor on the CPU, which keeps any graph. It has no axis if the part's
    coordinates share it, and is otherwise (coordinate,). A way of tuning gives 1.
    """
    by_name = precisions_by_name(network, subset, precision)
    if subset.support is subset:
        return list(by_name.values())
    for name, values in by_name.items():
        if values.dim():
            raise SublaceError(
                f"prior_precision has a value for each weight of {name!r}, but the subset's "
                f"{subset.unit} mix the weights. Give one number for each layer, or choose single "
                "weights."
            )
    for first, *others in subset.members:
        if differing := [name for name in others if by_name[name] != by_name[first]]:
            raise SublaceError(
                f"The subset's coordinates mix {first!r} and {differing[0]!r}, which must then "
                "share a prior. Give them the same one, or pass this mapping when selecting."
            )
    return [_merge_equals([by_name[name] for name in names]) for names in subset.members]


def precisions_by_name(
    network: Network, subset: Subset, precision: PriorPrecision
) -> dict[str, Tensor]:
    """Return for each parameter that `subset` touches one precision, or its chosen weights'."""
    if isinstance(precision, str):
        one_of("prior_precision", precision, TUNED)
        precision = 1.0
    if isinstance(precision, Mapping):
        return _resolve_globs(network, subset, precision)
    values, parts = _check_positive("prior_precision", precision), subset.support.parts
    if not values.dim():
        return dict.fromkeys(subset.names, values)
    # Where two of these lengths are equal, so are their meanings.
    for owners in (subset.names, [part.layer for part in parts]):
        if values.shape == (len(distinct := dict.fromkeys(owners)),):
            by_owner = dict(zip(distinct, values, strict=True))
            return {name: by_owner[owner] for name, owner in zip(subset.names, owners, strict=True)}
    if values.dim() > 1:
        raise SublaceError(
            f"prior_precision has the shape {tuple(values.shape)}. Flatten it, or pass a mapping "
            "from each parameter's name to its tensor."
        )
    what = f"prior_precision is not one for each layer or each of {len(parts)} parameters, and"
    return subset.support.split(pick_weights(network, subset, values, what))


def _resolve_globs(
    network: Network, subset: Subset, globs: Mapping[str, float | Tensor]
) -> dict[str, Tensor]:
    """Return each parameter's precisions from the narrowest of the `globs` that matches it."""
    matches = {glob: match_glob(network, glob) for glob in globs}
    precisions: dict[str, Tensor] = {}
    for glob in sorted(globs, key=lambda glob: len(matches[glob])):  # the narrowest glob wins
        value = _check_positive(f"prior_precision[{glob!r}]", globs[glob])
        precisions = dict.fromkeys(matches[glob], value) | precisions
    for name in subset.names:
        if name not in precisions:
            raise SublaceError(
                f"prior_precision has no glob that matches {name!r}. Add one, or a default '*'."
            )
    return {part.name: _broadcast(precisions[part.name], part) for part in subset.support.parts}


def _broadcast(values: Tensor, part: Part) -> Tensor:
    """Return a single precision as it is, and any others as those of the part's chosen weights."""
    if not values.dim():
        return values
    try:
        return part.gather(values.expand(part.shape).flatten())
    except RuntimeError:
        raise SublaceError(
            f"prior_precision gives {part.name!r} a tensor of shape {tuple(values.shape)}. Give "
            f"one that broadcasts to {part.shape}, or a number."
        ) from None


def _check_positive(argument: str, value: object) -> Tensor:
    """Return positive, finite numbers in float64 on the CPU, with no axis if there is only one."""
    if not isinstance(value, Tensor) or value.is_complex() or value.dtype == torch.bool:
        return torch.tensor(positive_number(argument, value), dtype=torch.float64)
    values = value.cpu().double()
    if len(bad := values[~(values.isfinite() & (values > 0))]):
        raise SublaceError(f"{argument} must be positive and finite, not {bad[0].item()}.")
    return values.reshape(()) if values.numel() == 1 else values


def _merge_equals(values: list[Tensor]) -> Tensor:
    """Return exactly the value that all have, with its gradient shared evenly among them."""
    mean = torch.stack(values).mean()
    return values[0].detach() + (mean - mean.detach())
