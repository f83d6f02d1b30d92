"""The inputs on which a rule judges predictive variance, and the rows of their Jacobian."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from sublace.curvature.passes import PASSES_AT_ONCE, Passes, Sum, Tally
from sublace.curvature.seeds import Curvature
from sublace.data.batch import Batch
from sublace.isolation import seeded
from sublace.jacobians.engine import Linearisation, Load
from sublace.predictive.glm import unit_seeds
from sublace.problem import Problem
from sublace.progress import tracked
from sublace.selection.mixing import mixed
from sublace.subsets import Subset


@dataclass(frozen=True, eq=False)
class Reference:
    problem: Problem
    inputs: Iterable[Batch]
    examples: int
    """On all ranks."""

    @classmethod
    def of(cls, problem: Problem) -> Reference:
        """The user's, or a sample of the validation and training inputs and points among them."""
        if (given := problem.reference) is not None:
            return cls(problem, given, problem.count(given))
        count, batches = problem.affordable_rows // 2, []
        if problem.validation is not None:
            batches = problem.sample(count // 2, problem.validation)
        batches += problem.sample(count - sum(map(len, batches)))
        batches = [Batch(batch.inputs, None, batch.origins) for batch in batches]
        batches += mixed(batches, problem.runner, problem.budget, problem.seed)
        return cls(problem, batches, sum(problem.ranks.gather(sum(map(len, batches)), "counting")))

    @property
    def probes(self) -> int:
        """The rows for each example: one for each output if that is affordable."""
        outputs = self.problem.sample_output.numel()
        return min(outputs, max(1, self.problem.affordable_rows // self.examples))

    def passes(self, subset: Subset) -> Passes:
        linearisation = Linearisation(self.problem.runner, subset)
        return _ReferencePasses(self.problem, linearisation, Curvature("ggn"), None, reference=self)


@dataclass(eq=False)
class _ReferencePasses(Passes):
    """Their rows' products sum to J^T J, or to an unbiased estimate of it (Hutchinson 1989)."""

    reference: Reference = field(kw_only=True)

    def run(self, *totals: Sum, extra: int = 0) -> None:
        problem, reference = self.problem, self.reference
        dense = any(total.reads_dense_rows for total in totals)
        load = Load(min(reference.probes, PASSES_AT_ONCE), dense, extra)
        inputs = tracked(reference.inputs, "Reference", reference.examples, problem.progress)
        self.tally, random = Tally(reference.examples), np.random.default_rng(problem.own_seed)
        with seeded(problem.network.device, problem.seed):
            for trace in self.linearisation.traces(inputs, lambda _: load, problem.budget):
                passes = min(trace.passes_that_fit(dense, problem.budget), PASSES_AT_ONCE)
                for seeds in self._seeds(trace.output, passes, random):
                    jacobian = trace.jacobian(seeds)
                    for total in totals:
                        total.add(jacobian)
                    del jacobian  # before the next one is made
        for total in totals:
            total.add_up(problem.ranks)

    def _seeds(self, output: Tensor, passes: int, random: np.random.Generator) -> Iterator[Tensor]:
        probes, outputs = self.reference.probes, output[0].numel()
        if outputs <= probes:
            yield from (unit_seeds(some, output) for some in torch.arange(outputs).split(passes))
            return
        uniform = torch.from_numpy(random.random((len(output), probes, *output.shape[1:])))
        signs = (uniform - 0.5).sign().transpose(0, 1).to(output)
        yield from (signs / probes**0.5).split(passes)
