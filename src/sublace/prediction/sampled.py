"""The predictive that runs the real network under draws of the weights.

The mean of those runs is not the trained network's prediction. Under a generalised Gauss-Newton
posterior it often fits the data badly (Immer et al. 2021).
"""

import warnings
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.data.batch import Batch
from sublace.jacobians.engine import Linearisation
from sublace.jacobians.tangents import Tangents
from sublace.likelihoods import Likelihood
from sublace.model.outputs import Outputs
from sublace.model.probing import nearly_equal
from sublace.prediction.columns import outputs_from_columns

_LONG_STEP = 10
_FEWEST_DRAWS = 10
_MOST_DEPARTED = 0.02


def run_sampled_networks(
    linearisation: Linearisation, chunk: Batch, draws: Iterable[Tensor], linear: bool
) -> tuple[Tensor, Tensor]:
    """Return a chunk's trained output, and its (draw, example, *output) outputs under the draws.

    `draws` are (draw, coordinate) blocks of changes to the trained weights. If the outputs are
    `linear` in those, as in a last layer's, the network runs only once.
    """
    runner, subset = linearisation.runner, linearisation.subset
    steps, dtype = (step for block in draws for step in block), runner.network.dtype
    if linear:
        tangents = Tangents(runner, subset, chunk)
        changes = torch.stack([tangents.push(step.to(dtype)) for step in steps])
        return tangents.output, tangents.output + changes
    weights = (subset.displaced(runner.network.parameters, step) for step in steps)
    sampled = torch.stack([runner(chunk, weights=each) for each in weights])
    return runner(chunk).to(dtype), sampled.to(dtype)


def is_linear(linearisation: Linearisation, few: Batch) -> bool:
    """Say whether one layer's outputs follow their tangent, even for a long step of its weights."""
    runner, subset = linearisation.runner, linearisation.subset
    if len(subset.names) > 2:  # more than a weight and its bias
        return False
    step = _LONG_STEP * torch.randn(1, len(subset), generator=torch.Generator().manual_seed(0))
    step = step.to(runner.network.device, runner.network.dtype)
    try:
        tangent, real = (
            run_sampled_networks(linearisation, few, [step], way)[1] for way in (True, False)
        )
    except SublaceError:  # the step overflowed
        return False
    return nearly_equal(real, tangent, torch.finfo(runner.network.input_dtype).eps ** 1.5)


class Drift:
    """Counts the examples on which the sampled networks depart from the trained one."""

    def __init__(self) -> None:
        self._departed, self._examples = 0.0, 0

    def add(self, likelihood: Likelihood, trained: Tensor, sampled: Tensor) -> None:
        """Add a chunk's trained output and its (draw, example, *output) sampled outputs."""
        if len(sampled) >= _FEWEST_DRAWS:
            departed = likelihood.departs(trained, sampled).reshape(len(trained), -1)
            self._departed += float(departed.float().mean(1).sum())
            self._examples += len(trained)

    def warn(self) -> None:
        """Warn if the draws would change the network's own answer for many of the examples."""
        if self._departed > _MOST_DEPARTED * self._examples:
            warnings.warn(
                f'Under method="mc" the sampled networks depart from the trained one on '
                f"{self._departed / self._examples:.0%} of these inputs. The prior suits the "
                'linearised network, and is too wide for the real one. Use method="glm", or narrow '
                "the prior with with_prior.",
                stacklevel=1,
            )


def outputs_from_draws(outputs: Tensor, groups: Tensor, keep: bool) -> Outputs:
    """Return (draw, example, *output) draws of the outputs together with their moments.

    The covariance is taken within each of the (group, member) `groups`. If `keep` is set, the
    result also holds a square root of the whole covariance.
    """
    mean = outputs.mean(0)
    columns = (outputs - mean).nan_to_num(0) / len(outputs) ** 0.5  # a masked logit stays put
    moments = outputs_from_columns(mean, groups, [columns], keep)
    return replace(moments, draws=outputs.transpose(0, 1))
