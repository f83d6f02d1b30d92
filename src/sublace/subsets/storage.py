"""Writes and reads a subset's entry in a saved file."""

from typing import Any

from sublace.base.files import Contents, select_prefix
from sublace.subsets.directions import Eigenbasis, Subspace
from sublace.subsets.rank_one import RankOne
from sublace.subsets.subset import Part, Subset

_KINDS = {kind.kind: kind for kind in (Subset, Eigenbasis, Subspace, RankOne)}


def subset_header(subset: Subset) -> dict[str, Any]:
    """Return the JSON that describes a subset in a file's header. Its tensors are saved apart."""
    return {
        "origin": subset.origin,
        "kind": subset.kind,
        "settings": subset.settings(),
        "parts": [
            {"name": part.name, "shape": part.shape, "offset": part.offset}
            for part in subset.support.parts
        ],
    }


def decode_subset(contents: Contents) -> Subset:
    """Rebuild the subset that is saved in a file's header and tensors."""
    saved, tensors = contents[0]["subset"], select_prefix("subset", contents[1])
    kind = saved.get("kind", "weights")
    chosen = {} if kind == "eigenbasis" else tensors  # whose indices count rotated coordinates
    parts = tuple(
        Part(p["name"], tuple(p["shape"]), p["offset"], chosen.get(p["name"]))
        for p in saved["parts"]
    )
    support = Subset(parts, saved["origin"])
    return _KINDS[kind].restore(support, tensors, saved.get("settings"))
