"""The outputs' variances under several priors at once, from one Jacobian."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sublace.curvature.passes import PASSES_AT_ONCE
from sublace.curvature.record import Fit
from sublace.data.batch import Batch
from sublace.jacobians.engine import Load, Trace
from sublace.likelihoods import Categorical
from sublace.predictive.glm import unit_seeds
from sublace.predictive.outputs import Outputs, centring_weights
from sublace.structures import Structure


@dataclass(frozen=True, eq=False)
class Spread:
    batch: Batch
    output: Tensor
    variances: Tensor
    """(prior, example, output), of centred logits under a softmax. With more outputs than probes
    the last axis has one entry, an estimate of their mean (Hutchinson 1989)."""


def spreads(
    fit: Fit, batches: Iterable[Batch], family: Sequence[Structure], probes: int, budget: int
) -> Iterator[Spread]:
    """For a `family` of the fit's structure under other priors, at up to `probes` passes."""
    structure = fit.structure
    dense = structure.reads_dense_rows

    def load(output: Tensor) -> Load:
        return Load(min(output.numel(), probes, PASSES_AT_ONCE), dense, structure.row_cost)

    for trace in fit.linearisation.traces(batches, load, budget):
        passes = min(trace.passes_that_fit(dense, budget), PASSES_AT_ONCE)
        rows = [
            structure.covariances(trace.jacobian(seeds), family).diagonal(dim1=2, dim2=3)
            for seeds in _seeds(fit, trace, probes, passes)
        ]
        variances, outputs = torch.cat(rows, dim=2).clamp(min=0), trace.output[0].numel()
        if outputs > probes:
            variances = variances.mean(2, keepdim=True) / outputs
        yield Spread(trace.batch, trace.output, variances)


def _seeds(fit: Fit, trace: Trace, probes: int, passes: int) -> Iterator[Tensor]:
    output, outputs = trace.output, trace.output[0].numel()
    random = np.random.default_rng(0)  # the same for all, so no example depends on its batch
    layout = Outputs(output, output, fit.likelihood.coupled(output).to(output.device))
    for some in torch.arange(min(outputs, probes)).split(passes):
        if outputs <= probes:
            seeds = unit_seeds(some, output)
        else:
            signs = np.sign(random.random((len(some), 1, *output.shape[1:])) - 0.5)
            seeds = torch.from_numpy(signs).to(output).expand(-1, *output.shape)
        if isinstance(fit.likelihood, Categorical):
            weights = centring_weights(layout.grouped(output))
            grouped = seeds.reshape(*seeds.shape[:2], -1)[..., layout.groups] * (weights > 0)
            seeds = layout.ungrouped(grouped - grouped.sum(-1, keepdim=True) * weights)
        yield seeds
