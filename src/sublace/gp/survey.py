"""What one pass over the data tells before a Gaussian process is fitted."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sublace.data.batch import Batch, leaves
from sublace.gp.columns import Units, as_columns
from sublace.likelihoods import Categorical, Gaussian, Likelihood
from sublace.likelihoods.base import finite_targets
from sublace.problem import Problem

_SAMPLE = 10_000
_MOST_CLASSES = 100_000


@dataclass(frozen=True, eq=False)
class Survey:
    sample: Tensor
    """(example, column): a random sample of the kernel's inputs, standardised."""
    inputs: Units
    outputs: Units
    shape: tuple[int, ...]
    """Of one example's output."""
    dtype: torch.dtype
    """Of predictions."""
    likelihood: Likelihood

    @classmethod
    def of(cls, problem: Problem, likelihood: Likelihood, deep: bool, least: int) -> Survey:
        """From a sample of at `least` so many examples, if there are that many."""
        first, classes = problem.data.first, 2
        assert first.targets is not None
        shape = tuple(first.targets.shape[1:])
        if len(shape) > 1:
            raise first.error(
                f"each target has shape {shape}, but a Gaussian process predicts one number or "
                "one row of them. Flatten the targets."
            )
        labels = isinstance(likelihood, Categorical) and math.prod(shape) == 1
        kept: list[Tensor] = []
        for chunk in problem.runner.forward_chunks(problem.data, problem.budget):
            columns = as_columns(problem.runner(chunk))
            targets = as_columns(finite_targets(columns, chunk))
            if isinstance(likelihood, Categorical) and labels:
                known = targets.masked_fill(targets == likelihood.ignore_index, 0)
                chunk.refuse(known >= _MOST_CLASSES, "a label is huge. Number the classes from 0.")
                classes = max(classes, int(known.max()) + 1)
            new = [torch.rand(len(chunk), dtype=torch.float64), columns, targets]
            if kept and [t.shape[1:] for t in kept] != [t.shape[1:] for t in new]:
                raise chunk.error("the number of columns changes. Give every example the same.")
            kept = list(map(torch.cat, zip(kept, new, strict=True))) if kept else new
            rows = kept[0].argsort()[: max(_SAMPLE, least)]
            kept = [each[rows] for each in kept]
        _, columns, targets = kept
        shape = (classes,) if labels else shape
        # A network's features share one scale, since a nearly dead one may wake in training.
        inputs, ones = Units.of(columns, pooled=deep), columns.new_ones(math.prod(shape))
        outputs = Units.of(targets) if isinstance(likelihood, Gaussian) else Units(0 * ones, ones)
        dtype = problem.network.dtype if deep else _widest(first)
        settled = likelihood.settled(ones.view(1, *shape), first)
        return cls(inputs.standardised(columns), inputs, outputs, shape, dtype, settled)


def _widest(batch: Batch) -> torch.dtype:
    dtypes = (getattr(leaf, "dtype", None) for leaf in leaves((batch.inputs, batch.targets)))
    return torch.float64 if torch.float64 in dtypes else torch.float32
