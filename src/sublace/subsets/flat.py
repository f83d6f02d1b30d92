"""Reads a flat tensor that has a value for each weight."""

import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.model.network import Network
from sublace.subsets.subset import Subset


def pick_weights(network: Network, subset: Subset, values: Tensor, argument: str) -> Tensor:
    """Return the (..., weight) values of the weights that a subset touches, in its order.

    The last axis of `values` runs over those weights already, or over all the flattened trainable
    parameters. An error calls them `argument`.
    """
    support, sizes = subset.support, [each.numel() for each in network.candidates.values()]
    if values.shape[-1:] == (len(support),):
        return values
    trainable = set(support.names) <= network.candidates.keys()
    if trainable and values.shape[-1:] == (sum(sizes),):
        by_name = dict(zip(network.candidates, values.split(sizes, -1), strict=True))
        return torch.cat([part.gather(by_name[part.name]) for part in support.parts], -1)
    whole = f", or of the {sum(sizes):,} trainable ones" * (trainable and sum(sizes) > len(support))
    raise SublaceError(
        f"{argument} has the shape {tuple(values.shape)}. Give a flat tensor with a value for each "
        f"of the subset's {len(support):,} weights{whole}."
    )
