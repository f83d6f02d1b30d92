"""The kinds of curvature: the generalised Gauss-Newton matrix (GGN), two Fishers, the Hessian.

All but the Hessian are a sum of (J^T v)(J^T v)^T, where J is an example's Jacobian and the
cotangents v are vectors in the space of its outputs. The kinds differ only in those vectors.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sublace.base.errors import one_of, positive_integer
from sublace.likelihoods import Likelihood
from sublace.problem import Problem

# Beyond this many outputs an example, "auto" gives up the exact GGN.
_MANY_OUTPUTS = 256
# The inverse of a Fisher from r rows in k coordinates is too large by r / (r - k), and each entry
# of its diagonal has a relative error of sqrt(2 / r).
_ROWS_PER_COORDINATE = 16
_FEWEST_ROWS = 256
# The bytes that the rows may touch, which is a minute or two on one core.
_MOST_WORK = 2**36


@dataclass(frozen=True)
class Curvature:
    """A kind of curvature, which supplies the cotangents to backpropagate for each example."""

    kind: str
    samples: int = 1
    """The number of targets simulated for each example, for the Monte Carlo Fisher."""

    @classmethod
    def choose(cls, kind: str, samples: int, problem: Problem, dense: int) -> Self:
        """Check the user's arguments, and resolve "auto" for a fit of `dense` coupled weights.

        With many outputs it simulates enough targets to pin those down, as far as that is
        affordable. Where the exact GGN would take no more passes than that, it is used.
        """
        one_of("curvature", kind, ["auto", "ggn", "mc_fisher", "empirical_fisher", "hessian"])
        samples, output = positive_integer("fisher_samples", samples), problem.sample_output
        if kind != "auto" or output[0].numel() <= _MANY_OUTPUTS:
            return cls("ggn" if kind == "auto" else kind, samples)
        examples = problem.count(problem.data)
        work = problem.runner.footprint(problem.data.first).activations + dense
        affordable = max(_MOST_WORK // work, _FEWEST_ROWS)
        rows = min(max(_ROWS_PER_COORDINATE * dense, _FEWEST_ROWS), affordable)
        samples = max(samples, math.ceil(rows / examples))
        exact = samples >= problem.likelihood.hessian_rank(output)
        return cls("ggn") if exact else cls("mc_fisher", samples)

    def __str__(self) -> str:
        return {
            "ggn": "exact GGN",
            "mc_fisher": f"Monte Carlo Fisher, fisher_samples={self.samples}",
            "empirical_fisher": "empirical Fisher",
            "hessian": "Hessian",
        }[self.kind]

    @property
    def noise_power(self) -> int:
        """The power k for which this curvature is proportional to a Gaussian's noise to the -k."""
        return 4 if self.kind == "empirical_fisher" else 2

    def passes(self, likelihood: Likelihood, output: Tensor) -> int:
        """Count the cotangents, and so the backward passes, that one example needs."""
        if self.kind == "ggn":
            return likelihood.hessian_rank(output)
        return self.samples if self.kind == "mc_fisher" else 1

    def cotangents(
        self,
        likelihood: Likelihood,
        output: Tensor,
        target: Tensor,
        passes: int,
        random: np.random.Generator,
    ) -> Iterator[Tensor]:
        """Yield a chunk's cotangents, in (pass, example, *output) blocks of at most `passes`."""
        if self.kind == "ggn":
            yield from likelihood.hessian_root(output, target, passes)
        elif self.kind == "empirical_fisher":
            yield likelihood.score(output, target)[None]
        else:
            for draws in likelihood.simulate(output, target, self.samples, random).split(passes):
                scores = [likelihood.score(output, draw) for draw in draws]
                yield torch.stack(scores) / self.samples**0.5
