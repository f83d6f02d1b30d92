"""A first pass over the data, which finds the scales and shapes that a Gaussian process needs."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sublace.base import randomness
from sublace.data.batch import Batch, leaves
from sublace.data.reservoir import Reservoir
from sublace.data.scaling import Scaling
from sublace.inference.gp.columns import as_columns
from sublace.likelihoods import Likelihood
from sublace.likelihoods.shapes import finite_targets, target_shape
from sublace.problem import Problem

_SAMPLE = 10_000


@dataclass(frozen=True, eq=False)
class Survey:
    """What one pass over the data tells before a Gaussian process is fitted."""

    sample: Tensor
    """A random (example, column) sample of the kernel's inputs, standardised."""
    inputs: Scaling[Tensor]
    """The scaling that standardises the kernel's inputs."""
    outputs: Scaling[Tensor]
    """The scaling that standardises regression targets. For logits it changes nothing."""
    shape: tuple[int, ...]
    """The shape of one example's output."""
    dtype: torch.dtype
    """The dtype of predictions."""
    likelihood: Likelihood
    """The likelihood, with the settings that the data's shapes imply."""

    @classmethod
    def of(cls, problem: Problem, likelihood: Likelihood, deep: bool, least: int) -> Self:
        """Read the data once, and sample at `least` so many examples if there are that many.

        `deep` says that the kernel's inputs are a network's features, not the raw inputs.
        """
        first, runner = problem.data.first, problem.runner
        if len(shape := likelihood.latent_shape(first)) > 1 or len(target_shape(first)) > 1:
            raise first.error(
                f"each target has shape {target_shape(first)}, but a Gaussian process predicts one "
                "number or one row of them. Flatten the targets."
            )
        reservoir, widths = Reservoir(max(_SAMPLE, least), problem.seed), set[object]()
        for chunk in runner.forward_chunks(problem.data, problem.budget):
            columns = as_columns(runner(chunk))
            targets = as_columns(finite_targets(columns, chunk))
            shape = max(shape, likelihood.latent_shape(chunk))
            if len(widths := widths | {(columns.shape[1], targets.shape[1])}) > 1:
                raise chunk.error("the number of columns changes. Give every example the same.")
            keys = randomness.uniform(len(chunk), dtype=torch.float64).numpy()
            rows = Batch(columns, targets, chunk.origins, known=chunk.known)
            if (weight := chunk.known.weight) is not None:
                counted = (weight > 0).nonzero()[:, 0].tolist()
                rows, keys = rows[counted], keys[counted]
            if len(rows):
                reservoir.add(rows, keys)
        sample, device = reservoir.shuffled(), problem.network.device
        columns, targets = (t.to(device) for t in leaves((sample.inputs, sample.targets)))
        # A network's features share one scale, since a nearly dead one may wake in training.
        inputs, ones = Scaling.of(columns, pooled=deep), columns.new_ones(math.prod(shape))
        fitting = likelihood.given(sample.known).as_outputs(targets)
        outputs = Scaling(0 * ones, ones) if fitting is None else Scaling.of(fitting)
        dtype = problem.network.dtype if deep else _choose_dtype(first)
        settled = problem.with_typical_noise(likelihood.infer_settings(ones.view(1, *shape), first))
        return cls(inputs.standardised(columns), inputs, outputs, shape, dtype, settled)


def _choose_dtype(batch: Batch) -> torch.dtype:
    """Return float64 if any of a batch's inputs or targets has it, and otherwise float32."""
    dtypes = (getattr(leaf, "dtype", None) for leaf in leaves((batch.inputs, batch.targets)))
    return torch.float64 if torch.float64 in dtypes else torch.float32
