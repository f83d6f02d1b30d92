"""Draws of the weights through the real network.

Their mean is not the trained network's prediction, and under a GGN posterior it often fits the
data badly (Immer et al. 2021).
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from sublace.data.batch import Batch
from sublace.jacobians.engine import Linearisation
from sublace.predictive.moments import from_columns
from sublace.predictive.outputs import Outputs


def sampled_networks(
    linearisation: Linearisation, chunk: Batch, draws: Iterable[Tensor], groups: Tensor, keep: bool
) -> Outputs:
    runner, subset = linearisation.runner, linearisation.subset
    weights = (
        subset.displaced(runner.network.parameters, step) for block in draws for step in block
    )
    outputs = torch.stack([runner(chunk, weights=each) for each in weights])
    return from_draws(outputs.to(runner.network.dtype), groups, keep)


def from_draws(outputs: Tensor, groups: Tensor, keep: bool) -> Outputs:
    """From (draw, example, *output), with a root of the covariance if that is to `keep`."""
    mean = outputs.mean(0)
    columns = (outputs - mean).nan_to_num(0) / len(outputs) ** 0.5  # a masked logit stays put
    return replace(from_columns(mean, groups, [columns], keep), draws=outputs.transpose(0, 1))
