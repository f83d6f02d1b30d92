"""The outputs' variances under several priors at once, from one Jacobian."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sublace.curvature.passes import PASSES_AT_ONCE
from sublace.data.batch import Batch
from sublace.jacobians.engine import RowDemand, Trace
from sublace.likelihoods import Likelihood
from sublace.model.outputs import Outputs, centring_weights
from sublace.prediction.glm import probe_cotangents
from sublace.structures import Structure
from sublace.structures.record import Fit


@dataclass(frozen=True, eq=False)
class OutputVariances:
    """A chunk of data, the network's output for it, and its variances under several priors."""

    batch: Batch
    output: Tensor
    variances: Tensor
    """The (prior, example, output) variances, which are of centred logits under a softmax.

    With more outputs than probes they all share an estimate of their mean (Hutchinson 1989), or for
    a Gaussian that mean in units of each column's noise.
    """
    means: Tensor
    """The (prior, example) mean variances over the outputs that are not padding."""
    real: Tensor
    """An (example, group) mask: one for a group of outputs that is not padding, and else zero."""


def variances_under_priors(
    fit: Fit, batches: Iterable[Batch], family: Sequence[Structure], probes: int, budget: int
) -> Iterator[OutputVariances]:
    """Yield each chunk's output variances under several priors, from one Jacobian.

    Args:
        fit: The Laplace posterior's fit.
        batches: The data, with or without targets.
        family: The fit's structure under each of the priors.
        probes: The most backward passes for an example. With more outputs, variances are estimated.
        budget: The bytes of working memory.
    """
    structure = fit.structure
    dense = structure.reads_dense_rows

    def demand(output: Tensor) -> RowDemand:
        return RowDemand(min(output.numel(), probes, PASSES_AT_ONCE), dense, structure.row_cost)

    for trace in fit.linearisation.traces(batches, demand, budget):
        output, outputs = trace.output, trace.output[0].numel()
        layout = Outputs(output, output, fit.likelihood.output_groups(output).to(output.device))
        real = _unpadded_mask(fit.likelihood, trace, layout)
        counted = layout.ungrouped(real[..., None].expand(-1, *layout.groups.shape))
        units = fit.likelihood.output_units(output) if outputs > probes else output.new_ones(1, 1)
        weights = counted * units.rsqrt().expand(1, outputs).view_as(output[:1])
        passes = min(trace.passes_that_fit(dense, budget), PASSES_AT_ONCE)
        blocks = _centred_probes(fit, layout, probes, passes)
        covariances = (structure.covariances(trace.jacobian(v * weights), family) for v in blocks)
        variances = torch.cat([c.diagonal(dim1=2, dim2=3) for c in covariances], dim=2).clamp(min=0)
        count = counted.reshape(len(output), -1).sum(1).clamp(min=1)
        means = variances.sum(2) / count
        if outputs > probes:
            variances = means[..., None] * units
            means = variances.mean(2)
        yield OutputVariances(trace.batch, output, variances, means, real)


def _unpadded_mask(likelihood: Likelihood, trace: Trace, layout: Outputs) -> Tensor:
    """Return an (example, group) mask that is zero for padding, and one elsewhere.

    Padding is known from ignored targets, or without targets from an `attention_mask` input.
    """
    batch, output, shape = trace.batch, trace.output, (len(trace), len(layout.groups))
    if batch.targets is not None:
        ignored = likelihood.ignored_mask(likelihood.check_targets(output, batch))
        mask = None if ignored is None else ~ignored
    else:
        mask = batch.attention_mask
    if mask is not None and mask.shape == shape and shape[1] > 1:
        return (mask != 0).to(output)
    return output.new_ones(shape)


def _centred_probes(fit: Fit, layout: Outputs, probes: int, passes: int) -> Iterator[Tensor]:
    """Yield the blocks of `probe_cotangents`, centred within each group under a softmax."""
    output, random = layout.mean, np.random.default_rng(0)
    for cotangents in probe_cotangents(output, probes, passes, random, shared=True):
        if fit.likelihood.shift_invariant:
            weights = centring_weights(layout.grouped(output))
            flat = cotangents.reshape(*cotangents.shape[:2], -1)
            grouped = flat[..., layout.groups] * (weights > 0)
            cotangents = layout.ungrouped(grouped - grouped.sum(-1, keepdim=True) * weights)
        yield cotangents
