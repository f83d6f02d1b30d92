"""The linearised network's predictive in closed form: N(f(x), J P^-1 J^T) (Immer et al. 2021).

f is the network, J its Jacobian in the random weights at the input x, and P the posterior's
precision. This is the generalised linear model (GLM) predictive. It costs one backward pass for
each output. A cotangent is the vector, shaped like the output, from which such a pass starts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sublace.base import memory
from sublace.base.memory import SLAB
from sublace.jacobians.engine import Trace
from sublace.jacobians.jacobian import Jacobian
from sublace.model.outputs import COUPLED_OUTPUTS, Outputs, centring_weights
from sublace.structures import Structure


def predict_marginal(
    trace: Trace, structure: Structure, groups: Tensor, budget: int, keep_blocks: bool
) -> Outputs:
    """Return a chunk's outputs with their variances, and the covariance within small groups.

    Args:
        trace: The recorded forward pass of the chunk.
        structure: The posterior's precision.
        groups: The (group, member) indices of the flattened outputs that belong together.
        budget: The bytes of working memory.
        keep_blocks: Whether to keep the covariance within each group even if it is large.
    """
    output, members = trace.output, groups.shape[1]
    passes = min(trace.passes_that_fit(structure.reads_dense_rows, budget), COUPLED_OUTPUTS)
    outputs = Outputs(output, output, groups)
    if members > COUPLED_OUTPUTS and not keep_blocks:
        return _predict_wide(trace, structure, outputs, max(1, passes - 1))
    _require_covariance(len(output) * groups.numel() * members, output)
    blocks = []
    for some in groups.split(max(1, passes // members)):
        covariance = structure.covariance(trace.jacobian(unit_cotangents(some.flatten(), output)))
        by_group = covariance.reshape(-1, *some.shape, *some.shape)
        blocks.append(by_group.diagonal(dim1=1, dim2=3).movedim(-1, 1))
    return Outputs.from_blocks(output, groups, torch.cat(blocks, dim=1))


def _predict_wide(trace: Trace, structure: Structure, outputs: Outputs, passes: int) -> Outputs:
    """Return `outputs` with plain and centred variances, for groups too wide for a covariance.

    It takes `passes` classes at a time, each time with one more row for the mean of the logits.
    """
    output = outputs.mean
    weights = centring_weights(outputs.grouped(output))  # (example, group, member)
    variances, centred = [], []
    for number, group in enumerate(outputs.groups):
        centre = output.new_zeros(len(output), output[0].numel())
        centre[:, group] = weights[:, number]
        for some in group.split(passes):
            cotangents = torch.cat([unit_cotangents(some, output), centre.view(1, *output.shape)])
            covariance = structure.covariance(trace.jacobian(cotangents))
            variance = covariance.diagonal(dim1=1, dim2=2)
            variances.append(variance[:, :-1])
            centred.append((variance - 2 * covariance[:, -1] + variance[:, -1:])[:, :-1])
    joined = (torch.cat(each, dim=1).view_as(weights).clamp(min=0) for each in (variances, centred))
    var, centred_var = map(outputs.ungrouped, joined)
    return replace(outputs, var=var, centred_var=centred_var)


def predict_output_covariance(trace: Trace, structure: Structure, groups: Tensor) -> Outputs:
    """Return a chunk's outputs with each example's whole (output, output) covariance."""
    output = trace.output
    _require_covariance(output.numel() * groups.numel(), output)
    return Outputs.from_covariance(output, groups, structure.covariance(full_jacobian(trace)))


def predict_joint(traces: Sequence[Trace], structure: Structure, groups: Tensor) -> Outputs:
    """Return the outputs of all the chunks, with one covariance across their examples.

    The rows of that covariance run over examples and then outputs.
    """
    output = Outputs.concatenate([Outputs(t.output, t.output, groups) for t in traces]).mean
    rows = output.numel()
    _require_covariance(2 * rows**2, output)
    jacobians = [full_jacobian(trace) for trace in traces]
    if (covariance := structure.joint_covariance(jacobians)) is None:
        entries = max(1024, 4 * SLAB // rows)
        covariance = output.new_zeros(rows, rows)
        for slabs in _align_slabs([structure.whiten_jacobian(j, entries) for j in jacobians]):
            whitened = torch.cat(slabs, dim=1).transpose(0, 1).flatten(0, 1)
            covariance = covariance + (whitened @ whitened.T).to(output.dtype)
    by_example = covariance.view(len(output), -1, len(output), groups.numel())
    own = by_example.diagonal(dim1=0, dim2=2).movedim(-1, 0)
    return replace(Outputs.from_covariance(output, groups, own), cov=covariance)


def with_root_covariance(outputs: Outputs, covariance: str | None) -> Outputs:
    """Return the outputs with the `covariance` that was asked for, computed from their `root`.

    It is `"outputs"` for a matrix an example, or `"joint"` for one across the examples. If it is
    None, or the outputs have no root, they are returned as they are.
    """
    if covariance is None or outputs.root is None:
        return outputs
    columns = outputs.root.reshape(*outputs.root.shape[:2], -1).mT  # (example, output, column)
    columns = columns.flatten(0, 1) if covariance == "joint" else columns
    _require_covariance(columns.shape[:-1].numel() * columns.shape[-2], columns)
    return replace(outputs, cov=columns @ columns.mT)


def unit_cotangents(outputs: Tensor, like: Tensor) -> Tensor:
    """Return (pass, example, *output) one-hot cotangents, for an output shaped as `like` is.

    Each pass picks one of the `outputs`, which are indices into an example's flattened output.
    """
    units = outputs[:, None] == torch.arange(like[0].numel(), device=outputs.device)
    return units.to(like).view(-1, 1, *like.shape[1:]).expand(-1, *like.shape)


def probe_cotangents(
    output: Tensor, probes: int, passes: int, random: np.random.Generator, shared: bool = False
) -> Iterator[Tensor]:
    """Yield up to `probes` cotangents v for which the sum of v v^T is the identity.

    They come in (pass, example, *output) blocks of at most `passes`. With more outputs than probes
    they are random signs, and the sum holds on average (Hutchinson 1989). If the examples have
    `shared` signs, none depends on its batch.
    """
    outputs = output[0].numel()
    if outputs <= probes:
        yield from (unit_cotangents(some, output) for some in torch.arange(outputs).split(passes))
        return
    uniform = random.random((1 if shared else len(output), probes, *output.shape[1:]))
    signs = torch.from_numpy(np.sign(uniform - 0.5)).transpose(0, 1).to(output) / probes**0.5
    yield from signs.expand(-1, *output.shape).split(passes)


def full_jacobian(trace: Trace) -> Jacobian:
    """Return the Jacobian of all the outputs of a chunk, with one row for each output."""
    return trace.jacobian(unit_cotangents(torch.arange(trace.output[0].numel()), trace.output))


def _align_slabs(streams: list[Iterator[Tensor]]) -> Iterator[list[Tensor]]:
    """Yield one slab from each stream at a time, cut so that all cover the same columns."""
    heads = [next(stream) for stream in streams]
    while width := min(head.shape[-1] for head in heads):
        yield [head[..., :width] for head in heads]
        heads = [
            head[..., width:] if head.shape[-1] > width else next(stream, head[..., :0])
            for head, stream in zip(heads, streams, strict=True)
        ]


def _require_covariance(entries: int, like: Tensor) -> None:
    """Raise an error unless memory holds a covariance of so many `entries`, like that tensor's."""
    memory.require(
        2 * entries * like.element_size(),
        like.device,
        "The covariance of these outputs",
        'Pass fewer inputs, pick fewer outputs with forward=, or drop covariance= and link="mc".',
    )
