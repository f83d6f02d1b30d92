"""Makes points between inputs, which stand for the gaps in the data."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.data.batch import Batch, leaves, map_leaves
from sublace.model.probing import try_run
from sublace.model.runner import Runner


def interpolate_inputs(
    batches: Iterable[Batch], runner: Runner, budget: int, seed: int
) -> list[Batch]:
    """Return unlabelled batches with one point for each example, between it and a random other.

    Only the model's first input is mixed. A batch is left out if that input is not real-valued, if
    its examples cannot be separated, or if the model refuses the new points. `budget` is the memory
    in bytes for trying them.
    """
    random, found = np.random.default_rng(seed), []
    for chunk in runner.chunks(batches, lambda _: 2**31):
        first = next(leaves(chunk.inputs))
        real = isinstance(first, Tensor) and first.is_floating_point() and chunk.has_rows(first)
        if not (real and len(chunk) > 1 and runner.divisible(chunk)):
            continue
        # Sorted by their values, so that the pairs do not depend on the order of the data.
        flat = first.reshape(len(first), -1).double().cpu()
        chunk = chunk.rows((flat * torch.arange(1, flat.shape[1] + 1).sqrt()).sum(1).argsort())
        first = next(leaves(chunk.inputs))
        shares = torch.from_numpy(random.random(len(first))).to(first)
        others = first[random.permutation(len(first))]
        between = first.lerp(others, shares.view(-1, *[1] * (first.dim() - 1)))

        def swap(leaf: Any, first: Tensor = first, between: Tensor = between) -> Any:
            return between if leaf is first else leaf

        points = Batch(map_leaves(swap, chunk.inputs), None, chunk.origins)
        if all(_model_accepts(runner, some) for some in runner.forward_chunks([points], budget)):
            found.append(points)
    return found


def _model_accepts(runner: Runner, batch: Batch) -> bool:
    """Return whether the model runs on a batch. It may take only some values, such as integers."""
    try:
        return try_run(runner, batch) is not None
    except SublaceError:
        return False
