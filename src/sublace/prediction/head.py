"""The linearised predictive of an output layer alone, which needs no backward pass."""

from dataclasses import replace

import torch
from torch import Tensor

from sublace.jacobians.engine import Trace
from sublace.jacobians.head import find_head
from sublace.model.outputs import COUPLED_OUTPUTS, Outputs, centring_weights
from sublace.structures import Structure


def predict_from_head(trace: Trace, structure: Structure, groups: Tensor) -> Outputs | None:
    """Return a chunk's outputs and their variances in closed form, however many they are.

    The result is None unless the random weights are those of the output layer, the structure has a
    closed form for it, and each of the (group, member) `groups` is one output or all the outputs of
    one position.
    """
    head = find_head(trace)
    if head is None or (found := structure.head_variances(head)) is None:
        return None
    basis, variances = found
    mean, features = trace.output, variances.shape[2]
    outputs, members = Outputs(mean, mean, groups), groups.shape[1]
    if members == 1:
        var = (variances if basis is None else variances @ basis.square().T).flatten()[head.sources]
        return Outputs.from_blocks(mean, groups, outputs.grouped(var)[..., None])
    sources = outputs.grouped(head.sources)  # (example, group, member)
    position = sources[..., 0] // features
    in_order = position[..., None] * features + torch.arange(features, device=mean.device)
    if members != features or not torch.equal(sources, in_order):
        return None
    return spread_over_classes(mean, groups, basis, variances.flatten(0, 1)[position])


def spread_over_classes(
    mean: Tensor, groups: Tensor, basis: Tensor | None, variances: Tensor
) -> Outputs:
    """Return outputs whose groups have independent `variances` along the columns of a `basis`.

    `variances` is (example, group, direction), and `basis` is (member, direction) or the identity.
    """
    outputs = Outputs(mean, mean, groups)
    if groups.shape[1] <= COUPLED_OUTPUTS:
        if basis is None:
            return Outputs.from_blocks(mean, groups, variances.diag_embed())
        return Outputs.from_blocks(mean, groups, (basis * variances[..., None, :]) @ basis.T)
    var = variances if basis is None else variances @ basis.square().T
    centre = centring_weights(outputs.grouped(mean))
    centre = centre if basis is None else centre @ basis
    cross = variances * centre if basis is None else (variances * centre) @ basis.T
    centred = var - 2 * cross + (variances * centre.square()).sum(-1, keepdim=True)
    var, centred_var = outputs.ungrouped(var), outputs.ungrouped(centred.clamp(min=0))
    return replace(outputs, var=var, centred_var=centred_var)
