"""The base class of the likelihoods with one output for each target, and their predictive."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sublace.base.memory import SLAB
from sublace.data.batch import Batch
from sublace.likelihoods import shapes
from sublace.likelihoods.base import Likelihood
from sublace.likelihoods.predictive import Predictive
from sublace.likelihoods.values import DrawMixture, ValuePredictive

# A probability's grid reaches this many standard deviations either way. Its step is this
# share of the narrower of the Gaussian and the likelihood, which leaves an error near 1e-7.
_REACH, _STEP, _MOST_STEPS = 7.0, 0.5, 512
# A density's grid has this step in asinh, and resolves a peak down to this share of the Gaussian.
_SINH_STEP, _NARROWEST, _MOST_HALVINGS = 0.1, 1e-15, 50


class Univariate(Likelihood, ABC):
    """A likelihood under which each target depends on one output alone.

    Its curvature is the Fisher information, as in a generalised linear model. Unlike the Hessian,
    that is never negative.
    """

    allows_infinite_outputs = False

    @abstractmethod
    def log_kernel(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the part of each target's log-density that depends on its output."""

    @abstractmethod
    def log_constant(self, target: Tensor) -> Tensor:
        """Return the rest of each target's log-density."""

    @abstractmethod
    def information(self, output: Tensor) -> Tensor:
        """Return the Fisher information about each output, in its shape."""

    @abstractmethod
    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the targets' mean, epistemic and aleatoric variance under Gaussian outputs."""

    @abstractmethod
    def _draw(self, output: Tensor, count: int, random: np.random.Generator) -> NDArray[np.float64]:
        """Draw (example, draw, *output) targets."""

    def log_densities(self, output: Tensor, target: Tensor) -> Tensor:
        """Return each target's log-density, in float64 since a large count's terms cancel."""
        target = target.double()
        return self.log_kernel(output.double(), target) + self.log_constant(target)

    def log_prob(self, output: Tensor, target: Tensor) -> Tensor:
        return shapes.sum_per_example(self.log_densities(output, target)).to(output.dtype)

    def mean_and_variance(self, output: Tensor) -> tuple[Tensor, Tensor]:
        mean, _, variance = self.moments(output, torch.zeros_like(output))
        return mean, variance  # torch's Student-t would not export

    def check_targets(self, output: Tensor, batch: Batch) -> Tensor:
        batch.refuse(output.isinf(), "the model's output is infinite. Check the inputs.")
        target = shapes.finite_targets(output, batch).to(output.dtype)
        return shapes.reshape_targets(target, output.shape, batch)

    def predictive_kind(self, sampled: bool) -> type[Predictive]:
        return DrawMixture if sampled else Quadrature

    def latent_shape(self, batch: Batch) -> tuple[int, ...]:
        return shapes.target_shape(batch)

    def hessian_root(self, output: Tensor, target: Tensor, passes: int) -> Iterator[Tensor]:
        return shapes.diagonal_root(self.information(output).sqrt(), passes)

    def simulate(
        self, output: Tensor, target: Tensor, count: int, random: np.random.Generator
    ) -> Tensor:
        return torch.from_numpy(self._draw(output, count, random)).to(output).transpose(0, 1)


def for_each_draw(values: Tensor, count: int) -> NDArray[np.float64]:
    """Return (example, *output) values as an (example, draw, *output) array for NumPy's draws."""
    return np.repeat(values.detach().double().cpu().numpy()[:, None], count, 1)


class Quadrature(ValuePredictive):
    """The predictive in which each target's likelihood is averaged over its own Gaussian output.

    The moments are in closed form. Densities and probabilities come from the trapezoidal rule,
    whose error falls exponentially for such integrands (Trefethen and Weideman 2014).
    """

    likelihood: Univariate

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.likelihood.moments(self.outputs.mean, self.outputs.var)

    def log_prob(self, target: Tensor) -> Tensor:
        """Integrate on a grid that is finest at the integrand's peak, and widens as a sinh.

        That peak may be far narrower than the Gaussian, or far out in its tail.
        """
        target = target.double()
        with torch.no_grad():
            centre, width = self._find_peak(target)
            reach = ((_REACH + centre.abs().clamp(max=_REACH)) / width).asinh()
        steps, sums = math.ceil(float(reach.nan_to_num(1, 1).max()) / _SINH_STEP), []
        for some in self._split(torch.arange(-steps, steps + 1).to(centre) * _SINH_STEP):
            nodes = centre + width * some.sinh()
            sums.append((self._log_integrand(nodes, target) + some.cosh().log()).logsumexp(0))
        densities = torch.stack(sums).logsumexp(0) + self.likelihood.log_constant(target)
        densities = densities + (width * _SINH_STEP / math.sqrt(2 * math.pi)).log()
        return shapes.sum_per_example(densities).to(self.outputs.mean.dtype)

    def cdf(self, value: Tensor) -> Tensor:
        mean, spread = self._gaussian
        with torch.no_grad():
            sharpest = self.likelihood.information(mean + 2 * spread).sqrt() * spread
        ratio = float(sharpest.nan_to_num(_MOST_STEPS, _MOST_STEPS).max())
        steps = min(math.ceil(_REACH / _STEP * math.hypot(1, ratio)), _MOST_STEPS)
        nodes = torch.linspace(-_REACH, _REACH, 2 * steps + 1, dtype=torch.float64).to(mean)
        blocks = zip(self._split(nodes), self._split((-nodes.square() / 2).softmax(0)), strict=True)
        sums = [
            (self._at(some, self.likelihood.cdf, value.double()) * w).sum(0) for some, w in blocks
        ]
        return torch.stack(sums).sum(0).to(self.outputs.mean.dtype)

    @property
    def _gaussian(self) -> tuple[Tensor, Tensor]:
        """The outputs' mean and standard deviation, in float64."""
        return self.outputs.mean.double(), self.outputs.var.double().clamp(min=1e-300).sqrt()

    def _find_peak(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return where the integrand peaks and its width there, in the Gaussian's deviations.

        The search narrows down the stretch from the mean to the output that fits each target.
        """
        (mean, spread), likelihood = self._gaussian, self.likelihood
        fitting = likelihood.as_outputs(target)
        assert fitting is not None
        gain = likelihood.log_kernel(fitting, target) - likelihood.log_kernel(mean, target)
        farthest = (2 * gain).clamp(min=0).sqrt()  # past which the Gaussian loses more than that
        half = ((fitting - mean) / spread).clamp(-farthest, farthest) / 2
        centre, offsets = half, torch.linspace(-1, 1, 5).to(mean).view(-1, *[1] * mean.dim())
        for _ in range(_MOST_HALVINGS):
            nodes = centre + half * offsets
            best = self._log_integrand(nodes, target).argmax(0, keepdim=True)
            centre, half = nodes.gather(0, best)[0], half / 2
            width = (1 + likelihood.information(mean + centre * spread) * spread.square()).rsqrt()
            if not (half.abs() > width).any():
                break
        return centre, width.clamp(min=_NARROWEST)

    def _log_integrand(self, nodes: Tensor, target: Tensor) -> Tensor:
        """Return the log of the likelihood times the Gaussian at some nodes, up to constants."""
        return self._at(nodes, self.likelihood.log_kernel, target) - nodes.square() / 2

    def _at(
        self, nodes: Tensor, function: Callable[[Tensor, Tensor], Tensor], value: Tensor
    ) -> Tensor:
        """Return (node, example, *output) `function(output, value)`, at nodes in deviations."""
        mean, spread = self._gaussian
        outputs = (mean + nodes * spread).flatten(0, 1)
        return function(outputs, shapes.repeat_rows(value, len(outputs))).view(-1, *mean.shape)

    def _split(self, nodes: Tensor) -> tuple[Tensor, ...]:
        """Cut (node,) values into blocks that fit a slab once they broadcast to the outputs."""
        mean = self.outputs.mean
        return tuple(nodes.view(-1, *[1] * mean.dim()).split(max(1, SLAB // mean.numel())))
