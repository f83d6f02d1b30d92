"""Estimates the GGN from fewer backward passes than its rank."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sublace.curvature.kinds import Curvature
from sublace.likelihoods import Likelihood


class SketchedGgn(Curvature):
    """An unbiased GGN from `samples` sums of the exact cotangents, each with random signs.

    This is Hutchinson's (1989) estimate. Unlike a Monte Carlo Fisher, it loses little where a
    classifier is sure of itself.
    """

    def passes(self, likelihood: Likelihood, output: Tensor) -> int:
        return self.samples

    def cotangents(
        self,
        likelihood: Likelihood,
        output: Tensor,
        target: Tensor,
        passes: int,
        random: np.random.Generator,
    ) -> Iterator[Tensor]:
        # (example, sample, exact cotangent), drawn so that the size of the chunks does not matter
        draws = random.random((len(output), self.samples, likelihood.hessian_rank(output)))
        signs = torch.from_numpy(np.where(draws < 0.5, -1, 1) / self.samples**0.5).to(output)
        total = output.new_zeros(self.samples, *output.shape)
        for root in likelihood.hessian_root(output, target, passes):
            own, signs = signs.tensor_split([len(root)], dim=2)
            total += torch.einsum("nsp,pn...->sn...", own, root)
        yield from total.split(passes)
