"""The Hessian of the negative log-likelihood in the weights, by differentiating twice."""

import torch
from torch import Tensor

from sublace.curvature.passes import Passes, Tally, check_finite
from sublace.errors import SublaceError
from sublace.isolation import seeded
from sublace.jacobians.tangents import Tangents


def hessian_times(passes: Passes, vectors: Tensor) -> Tensor:
    """For each (vector, coordinate) row, one second backward pass over all the data."""
    problem, likelihood = passes.problem, passes.likelihood
    tally, total = Tally(), vectors.new_zeros(vectors.shape)
    with seeded(problem.network.device, problem.seed):
        # The two graphs and their gradients take about four times the activations.
        for chunk in problem.runner.forward_chunks(passes.batches("Hessian"), problem.budget // 4):
            tangents = Tangents(problem.runner, passes.subset, chunk)
            tangents.graph.require_second_derivatives("The Hessian", 'use curvature="ggn"')
            target = tally.observe(likelihood, tangents.output, chunk)
            tally.treatments |= dict.fromkeys(tangents.graph.leaves, "differentiated twice")
            if not tangents.graph.leaves:
                continue
            with torch.enable_grad():
                output = tangents.graph.output
                loss = -likelihood.log_prob(output.to(tangents.output.dtype), target).sum()
                (slope,) = torch.autograd.grad(loss, output, create_graph=True)
            try:
                first = tangents.gradients(slope, differentiable=True)
                for row, product in zip(
                    total, tangents.second_derivatives(first, vectors), strict=True
                ):
                    row += product
            except RuntimeError as error:
                raise SublaceError(
                    f'curvature="hessian" needs second derivatives ({error}). Use "ggn".'
                ) from error
    problem.ranks.add_up(total)
    passes.finish(tally)
    check_finite(total)
    return total


def without_negative(passes: Passes, eigenvalues: Tensor) -> Tensor:
    """A direction of negative curvature gets none, and so keeps its prior."""
    rounding = torch.finfo(passes.problem.network.dtype).eps ** 0.75 * eigenvalues.abs().max()
    if passes.curvature.kind == "hessian" and (count := int((eigenvalues < -rounding).sum())):
        passes.notes.append(
            f"The Hessian has {count:,} negative eigenvalues, down to {eigenvalues.min():.3g}. "
            "They are set to zero, so those directions keep their prior."
        )
    return eigenvalues.clamp(min=0)
