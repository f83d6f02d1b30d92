"""The inputs on which a rule judges predictive variance, and the rows of their Jacobian."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from torch import Tensor

from sublace.base.progress import track_examples
from sublace.curvature.kinds import Curvature
from sublace.curvature.passes import DataPasses, RowSum, Tally
from sublace.data.batch import Batch
from sublace.jacobians.engine import Linearisation, Trace
from sublace.prediction.glm import probe_cotangents
from sublace.problem import Problem
from sublace.selection.interpolation import interpolate_inputs
from sublace.subsets import Subset


@dataclass(frozen=True, eq=False)
class Reference:
    """The unlabelled inputs on which a selection rule judges predictive variance."""

    problem: Problem
    inputs: Iterable[Batch]
    examples: int
    """The number of inputs, summed over all processes."""

    @classmethod
    def of(cls, problem: Problem) -> Self:
        """Return the user's reference inputs, or make some if there are none.

        Those are a sample of the validation and training inputs, and points between them.
        """
        if problem.reference is not None:
            return cls(problem, problem.reference, problem.count(problem.reference))
        count, batches = problem.affordable_rows // 2, []
        if problem.validation is not None:
            batches = problem.sample(count // 2, problem.validation)
        batches += problem.sample(count - sum(map(len, batches)))
        batches = [Batch(batch.inputs, None, batch.origins) for batch in batches]
        batches += interpolate_inputs(batches, problem.runner, problem.budget, problem.seed)
        return cls(problem, batches, sum(problem.ranks.gather(sum(map(len, batches)), "counting")))

    @property
    def probes(self) -> int:
        """The number of Jacobian rows an example gets, which is one an output if affordable."""
        outputs = self.problem.sample_output.numel()
        return min(outputs, max(1, self.problem.affordable_rows // self.examples))

    def passes(self, subset: Subset) -> DataPasses:
        """Return passes over these inputs, whose rows are the outputs' Jacobian in `subset`."""
        linearisation = Linearisation(self.problem.runner, subset)
        return _ReferencePasses(self.problem, linearisation, Curvature("ggn"), None, reference=self)


@dataclass(eq=False)
class _ReferencePasses(DataPasses):
    """Passes over the reference inputs, with no likelihood to weigh the outputs.

    The products of their rows sum to J^T J for the outputs' Jacobian J, or to an unbiased estimate
    of it (Hutchinson 1989).
    """

    reference: Reference = field(kw_only=True)

    def run(self, *totals: RowSum, extra: int = 0) -> None:
        """Add the reference's rows to the `totals`, which need `extra` numbers for each row."""
        reference, probes = self.reference, self.reference.probes

        def cotangents(trace: Trace, passes: int, random: np.random.Generator) -> Iterable[Tensor]:
            return probe_cotangents(trace.output, probes, passes, random)

        self.tally = Tally(reference.examples)
        progress = self.problem.progress
        inputs = track_examples(reference.inputs, "Reference", reference.examples, progress)
        self.sweep(inputs, lambda _: probes, cotangents, totals, extra)
