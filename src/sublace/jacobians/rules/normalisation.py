"""The rules for the scale and shift of normalisation layers.

The scale multiplies the normalised input, which is computed again from what the node saved.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sublace.base.torch_internals import Node, saved
from sublace.jacobians.rules.elementwise import broadcast, per_channel
from sublace.jacobians.tracing.site import ParameterUse, Site, SiteRule


def _redo_layer_norm(node: Node) -> Tensor:
    """Return a layer normalisation's normalised input, before its scale and shift."""
    inputs: Tensor = saved(node, "input")
    rows = inputs.flatten(-len(saved(node, "normalized_shape")))
    return _standardise(rows, saved(node, "result1"), saved(node, "result2")).view(inputs.shape)


def _redo_rms_norm(node: Node) -> Tensor:
    """Return an RMS normalisation's normalised input, before its scale."""
    inputs: Tensor = saved(node, "input")
    rows = inputs.flatten(-len(saved(node, "normalized_shape")))
    return _standardise(rows, None, saved(node, "result1")).view(inputs.shape)


def _redo_group_norm(node: Node) -> Tensor:
    """Return a group normalisation's normalised input, before its scale and shift."""
    inputs: Tensor = saved(node, "input")
    groups = inputs.reshape(len(inputs), saved(node, "group"), -1)
    return _standardise(groups, saved(node, "result1"), saved(node, "result2")).view(inputs.shape)


def _standardise(rows: Tensor, mean: Tensor | None, inverse_deviation: Tensor) -> Tensor:
    """Standardise `rows` along the last axis with saved statistics. With no mean, only rescale."""
    inverse_deviation = inverse_deviation.detach().view(*rows.shape[:-1], 1)
    if not (torch.is_grad_enabled() and rows.requires_grad):
        centred = rows if mean is None else rows - mean.view_as(inverse_deviation)
        return centred * inverse_deviation
    # Saved statistics have no derivative in the inputs, so recompute them with the same epsilon.
    rows = rows if mean is None else rows - rows.mean(-1, keepdim=True)
    variance = rows.square().mean(-1, keepdim=True)
    return rows * (inverse_deviation**-2 + variance - variance.detach()).rsqrt()


def _redo_batch_norm(node: Node) -> Tensor:
    """Return a batch normalisation's normalised input, before its scale and shift."""
    inputs: Tensor = saved(node, "input")
    epsilon = saved(node, "eps" if node.name().startswith("Native") else "epsilon")
    if saved(node, "training"):
        mean, inverse_deviation = saved(node, "result1"), saved(node, "result2")
    else:
        mean, variance = saved(node, "running_mean"), saved(node, "running_var")
        inverse_deviation = (variance + epsilon) ** -0.5
    channels = (-1,) + (1,) * (inputs.dim() - 2)
    normalised: Tensor = (inputs - mean.view(channels)) * inverse_deviation.view(channels)
    return normalised


def _make_rule(
    normalise: Callable[[Node], Tensor], place: Callable[[ParameterUse, Tensor | None], Site | None]
) -> SiteRule:
    """Make the rule for an operation whose arguments are an input, a scale and a shift.

    `normalise` returns what the scale multiplies, and `place` builds the site from that.
    """

    def recognise(use: ParameterUse) -> Site | None:
        if use.slot == 0:
            return None
        return place(use, normalise(use.node) if use.slot == 1 else None)

    return recognise


RULES: dict[str, SiteRule] = {
    "NativeLayerNormBackward0": _make_rule(_redo_layer_norm, broadcast),
    "FusedRmsNormBackward0": _make_rule(_redo_rms_norm, broadcast),
    "NativeGroupNormBackward0": _make_rule(_redo_group_norm, per_channel),
    "NativeBatchNormBackward0": _make_rule(_redo_batch_norm, per_channel),
    "CudnnBatchNormBackward0": _make_rule(_redo_batch_norm, per_channel),
    "MiopenBatchNormBackward0": _make_rule(_redo_batch_norm, per_channel),
}
