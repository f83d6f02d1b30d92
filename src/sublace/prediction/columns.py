"""Builds a Gaussian over the outputs from the columns of a square root of its covariance."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from sublace.model.outputs import COUPLED_OUTPUTS, Outputs, centring_weights


def outputs_from_columns(
    mean: Tensor, groups: Tensor, columns: Iterable[Tensor], keep: bool
) -> Outputs:
    """Return outputs with this `mean`, whose covariance is the sum of b b^T over columns b.

    The `columns` come in (column, example, *output) blocks. They are summed as they come, within
    each of the (group, member) `groups`, and are held as the result's `root` only if `keep` is set.
    """
    outputs = Outputs(mean, mean, groups)
    grouped = outputs.grouped(mean)
    members, weights = groups.shape[1], centring_weights(grouped)
    small = members <= COUPLED_OUTPUTS
    # Each group's covariance if it is small, and otherwise its plain and centred variances.
    total = mean.new_zeros(*grouped.shape, members if small else 2)
    kept = []
    for block in columns:
        by_example = block.movedim(0, -1).reshape(len(mean), -1, len(block))[:, groups]
        if small:
            total += by_example @ by_example.mT
        else:
            total[..., 0] += by_example.square().sum(-1)
            total[..., 1] += (by_example - weights[:, :, None] @ by_example).square().sum(-1)
        if keep:
            kept.append(block.transpose(0, 1))
    if small:
        outputs = Outputs.from_blocks(mean, groups, total)
    else:
        var, centred_var = map(outputs.ungrouped, total.unbind(-1))
        outputs = replace(outputs, var=var, centred_var=centred_var)
    return replace(outputs, root=torch.cat(kept, dim=1)) if keep else outputs
