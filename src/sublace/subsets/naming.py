"""The ways in which a user may name a subset, each checked against the network's parameters."""

from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np
import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.model.network import Network
from sublace.model.wrappers import bare_name
from sublace.subsets.directions import Subspace
from sublace.subsets.rank_one import RankOne
from sublace.subsets.subset import Part, Subset

SubsetLike = Subset | str | Sequence[str] | Sequence[int] | Tensor


def resolve_subset(
    network: Network, subset: SubsetLike, last_layer: Callable[[], set[str]] | None = None
) -> Subset:
    """Turn a user's `subset` argument into a `Subset` of this network.

    It may be "all", "last_layer", "rank_one", name globs, indices, a 2-D tensor of directions or a
    `Subset`. `last_layer` returns the names of the last layer's parameters, and is called only if
    needed.
    """
    if isinstance(subset, Subset):
        return bind_subset(network, subset)
    if isinstance(subset, str):
        if subset == "all":
            return _from_names(network, network.candidates, "all weights")
        if subset == "last_layer":
            if last_layer is None:
                raise SublaceError("Without data the last layer is not known. Give its name.")
            return _from_names(network, last_layer(), "the last layer")
        if subset == "rank_one" and not _find_matches(network, subset, bare_name):
            return RankOne.of(resolve_subset(network, "all"), network.parameters, network.dtype)
        subset = [subset]
    if isinstance(subset, np.ndarray) and subset.ndim == 2:
        subset = torch.from_numpy(subset.copy())
    if isinstance(subset, Tensor) and subset.dim() == 2 and subset.is_floating_point():
        vectors = subset.detach().to(network.device, network.dtype)
        weights = resolve_subset(network, "all")
        return Subspace.spanned_by(weights, vectors, network.dtype, "as given")
    if isinstance(subset, Tensor):
        return _from_indices(network, subset)
    if isinstance(subset, Sequence | np.ndarray):
        if all(isinstance(glob, str) for glob in subset):
            names = {name for glob in subset for name in match_glob(network, str(glob))}
            return _from_names(network, names, "by name")
        if (indices := np.array(subset)).dtype.kind in "biuf":
            return _from_indices(network, torch.from_numpy(indices))
    raise SublaceError(
        f'subset={subset!r} is not understood. Use "all", "last_layer", a list of name globs, '
        "a 1-D integer tensor of indices, a 2-D tensor of directions, or a sublace.Subset."
    )


def bind_subset(network: Network, subset: Subset) -> Subset:
    """Return a subset that was chosen earlier, checked against and placed in this network."""
    candidates = {part.name: part for part in _list_candidates(network, frozen=True)}
    parts = []
    for part in subset.support.parts:
        found = candidates.get(part.name)
        if found is None or found.shape != part.shape:
            raise SublaceError(
                f"The subset holds {part.name!r} of shape {part.shape}, which is no "
                "parameter of this model. Select the subset again for this model."
            )
        parts.append(Part(part.name, part.shape, found.offset, part.chosen))
    if subset.support is subset:
        parts.sort(key=lambda part: part.offset)
    support = _from_parts(network, parts, subset.origin)
    bound = subset.restore(support, subset.tensors(), subset.settings())
    return bound.to(network.device, network.dtype)


def _from_names(network: Network, names: Collection[str], origin: str) -> Subset:
    """Return the subset of every weight in the parameters with these `names`."""
    parts = _list_candidates(network, frozen=True)
    return _from_parts(network, [part for part in parts if part.name in names], origin)


def _from_indices(network: Network, indices: Tensor) -> Subset:
    """Return the subset at `indices` into the flattened candidates, refusing any that are bad."""
    candidates, origin = _list_candidates(network), "by index"
    total = sum(part.size for part in candidates)
    if indices.dim() != 1 or indices.is_floating_point() or indices.dtype == torch.bool:
        raise SublaceError(
            f"Subset indices must be a 1-D integer tensor, not {indices.dtype} of shape "
            f"{tuple(indices.shape)}. For a mask, pass mask.flatten().nonzero()[:, 0]."
        )
    indices = indices.cpu().long().sort().values
    if len(outside := indices[(indices < 0) | (indices >= total)]):
        raise SublaceError(
            f"The subset index {int(outside[0])} is out of range: the model has {total} "
            "candidate weights, those with requires_grad, counted from 0."
        )
    if len(repeated := indices[1:][indices[1:] == indices[:-1]]):
        raise SublaceError(f"The subset has the duplicate index {int(repeated[0])}. Give it once.")
    chosen = Subset(tuple(candidates), origin).take(indices, origin)
    return _from_parts(network, chosen.parts, origin)


def _list_candidates(network: Network, frozen: bool = False) -> list[Part]:
    """Return a whole `Part` for each non-empty candidate in order, and then any `frozen` ones."""
    parts, offset = [], 0
    for name, parameter in (
        network.candidates | (network.differentiable if frozen else {})
    ).items():
        if parameter.numel():
            parts.append(Part(name, tuple(parameter.shape), offset))
        offset += parameter.numel()
    return parts


def _from_parts(network: Network, parts: Iterable[Part], origin: str) -> Subset:
    """Return the subset of these `parts`, and refuse one that is empty or complex."""
    subset = Subset(tuple(parts), origin)
    if not subset.parts:
        raise SublaceError("The subset is empty. Choose at least one weight.")
    for name in subset.names:
        if network.parameters[name].is_complex():
            raise SublaceError(
                f"The parameter {name!r} is complex, and a posterior is over real weights. Leave "
                "it out of the subset, or store it as real pairs and use torch.view_as_complex."
            )
    return subset


def match_glob(network: Network, glob: str) -> set[str]:
    """Return the names of the candidate parameters that a glob matches, or raise if it has none.

    It may match any name of a tied parameter, or the name of a module that holds the parameter,
    with or without the parts that wrappers add. Where all parameters are frozen, it may match any.
    """
    found = _find_matches(network, glob, str) or _find_matches(network, glob, bare_name)
    if found & network.candidates.keys():
        return found & network.candidates.keys()
    if found and not any(parameter.requires_grad for parameter in network.model.parameters()):
        return found & network.differentiable.keys()
    if found:
        raise SublaceError(
            f"The glob {glob!r} matches only frozen parameters, such as {min(found)!r}. "
            "Set requires_grad on them to make them candidates."
        )
    names = list(network.candidates)
    shown = ", ".join(names if len(names) <= 8 else [*names[:4], "...", *names[-4:]])
    raise SublaceError(f"The glob {glob!r} matches no parameter. The candidates are {shown}.")


def _find_matches(network: Network, glob: str, spell: Callable[[str], str]) -> set[str]:
    """Return the names of the parameters that a glob matches, once both are spelt by `spell`."""
    patterns = spell(glob), f"{spell(glob)}.*"
    return {
        name
        for name, aliases in network.aliases().items()
        if any(fnmatchcase(spell(alias), pattern) for alias in aliases for pattern in patterns)
    }
