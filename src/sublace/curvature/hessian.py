"""The Hessian of the negative log-likelihood in the weights, by differentiating twice."""

import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.randomness import seeded
from sublace.curvature.passes import DataPasses, Tally, check_finite
from sublace.jacobians.tangents import Tangents


def hessian_matvec(passes: DataPasses, vectors: Tensor) -> Tensor:
    """Multiply each row of (vector, coordinate) `vectors` by the Hessian of the training data.

    It takes one pass over the data, with a second backward pass for each vector.
    """
    problem, likelihood = passes.problem, passes.likelihood
    tally, total = Tally(), vectors.new_zeros(vectors.shape)
    with seeded(problem.seed):
        # The two graphs and their gradients take about four times the activations.
        for chunk in problem.runner.forward_chunks(passes.batches("Hessian"), problem.budget // 4):
            tangents = Tangents(problem.runner, passes.subset, chunk)
            tangents.graph.require_second_derivatives("The Hessian", 'use curvature="ggn"')
            term = tally.observe(likelihood, tangents.output, chunk)[1]
            tally.treatments |= dict.fromkeys(tangents.graph.leaves, "differentiated twice")
            if not tangents.graph.leaves:
                continue
            with torch.enable_grad():
                output = tangents.graph.output
                loss = -term.log_probs(output.to(tangents.output.dtype)).sum()
                (slope,) = torch.autograd.grad(loss, output, create_graph=True)
            try:
                first = tangents.gradients(slope, differentiable=True)
                products = tangents.second_derivatives(first, vectors)
                for row, product in zip(total, products, strict=True):
                    row += product
            except RuntimeError as error:
                raise SublaceError(
                    f'curvature="hessian" needs second derivatives ({error}). Use "ggn".'
                ) from error
    problem.ranks.sum_over_ranks(total)
    passes.finish(tally)
    check_finite(total)
    return total


def clamp_negative(passes: DataPasses, eigenvalues: Tensor) -> Tensor:
    """Set negative eigenvalues to zero, so that those directions keep their prior.

    If a Hessian has any beyond rounding, a note for the user is added to `passes`.
    """
    rounding = torch.finfo(passes.problem.network.dtype).eps ** 0.75 * eigenvalues.abs().max()
    if passes.curvature.kind == "hessian" and (count := int((eigenvalues < -rounding).sum())):
        passes.notes.append(
            f"The Hessian has {count:,} negative eigenvalues, down to {eigenvalues.min():.3g}. "
            "They are set to zero, so those directions keep their prior."
        )
    return eigenvalues.clamp(min=0)
