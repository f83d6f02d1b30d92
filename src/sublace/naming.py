"""The ways in which a user may name a subset."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sublace import subsets
from sublace.data.batch import Batch
from sublace.errors import SublaceError
from sublace.jacobians.last_layer import last_layer
from sublace.runner import Runner
from sublace.subsets import Subset
from sublace.subspaces import Subspace

SubsetLike = Subset | str | Sequence[str] | Sequence[int] | Tensor


def named_subset(runner: Runner, first: Batch | None, subset: SubsetLike) -> Subset:
    network = runner.network
    if isinstance(subset, Subset):
        return subsets.rebound(network, subset)
    if isinstance(subset, str):
        if subset == "all":
            return subsets.whole(network, network.candidates, "all weights")
        if subset == "last_layer":
            if first is None:
                raise SublaceError("Without data the last layer is not known. Give its name.")
            names = last_layer(runner, first)
            return subsets.whole(network, names, "the last layer")
        subset = [subset]
    if isinstance(subset, np.ndarray) and subset.ndim == 2:
        subset = torch.from_numpy(subset.copy())
    if isinstance(subset, Tensor) and subset.dim() == 2 and subset.is_floating_point():
        vectors = subset.detach().to(network.device, network.dtype)
        return Subspace.spanned_by(
            named_subset(runner, first, "all"), vectors, network.dtype, "as given"
        )
    if isinstance(subset, Tensor):
        return subsets.from_indices(network, subset, "by index")
    if isinstance(subset, Sequence | np.ndarray):
        if all(isinstance(glob, str) for glob in subset):
            names = {name for glob in subset for name in subsets.matching(network, str(glob))}
            return subsets.whole(network, names, "by name")
        if (indices := np.array(subset)).dtype.kind in "biuf":
            return subsets.from_indices(network, torch.from_numpy(indices), "by index")
    raise SublaceError(
        f'subset={subset!r} is not understood. Use "all", "last_layer", a list of name globs, '
        "a 1-D integer tensor of indices, a 2-D tensor of directions, or a sublace.Subset."
    )
