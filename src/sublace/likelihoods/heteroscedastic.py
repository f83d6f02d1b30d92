"""Gaussian noise whose level the network predicts for each input."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.likelihoods.regression import Regression
from sublace.likelihoods.shapes import diagonal_root
from sublace.model.outputs import Outputs


@dataclass(frozen=True, repr=False)
class Heteroscedastic(Regression, name="heteroscedastic"):
    """The likelihood of real targets whose noise the network predicts: `target ~ N(m, exp(s))`.

    The last axis of the output holds the means m and then the log-variances s, or the model returns
    a pair `(mean, variance)`. The Hessian in m and s is indefinite, so the curvature uses its
    expectation, the Fisher `diag(exp(-s), 1 / 2)`. Its name in a call is `"heteroscedastic"`.

    Examples:
        >>> import torch, sublace
        >>> data = torch.randn(20, 3), torch.randn(20, 1)
        >>> posterior = sublace.laplace(torch.nn.Linear(3, 2), data, sublace.Heteroscedastic())
        >>> posterior.predict(torch.randn(5, 3)).aleatoric.shape
        torch.Size([5, 1])
    """

    tunable = "predicted noise"
    output_forms = ("variance",)

    def _describe(self) -> str:
        return f"{type(self).__name__}()"

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if mean.dim() < 2 or mean.shape[-1] % 2:
            raise SublaceError(
                "A heteroscedastic output holds means and then log-variances on its last axis, so "
                f"that axis must have an even length. The output has shape {tuple(mean.shape)}."
            )
        (location, log_noise), (epistemic, log_noise_var) = mean.chunk(2, -1), variance.chunk(2, -1)
        return location, epistemic, (log_noise + log_noise_var / 2).exp()

    def scale_outputs(self, output: Tensor, factor: float) -> Tensor:
        location, log_noise = output.chunk(2, -1)
        return torch.cat([location, log_noise + 2 * math.log(factor)], -1)

    def bound_noise(self, outputs: Outputs, most: Tensor) -> Outputs:
        location, log_noise = outputs.mean.chunk(2, -1)
        bounded = outputs.moved_to(torch.cat([location, log_noise.minimum(most.log())], -1))
        # The noise's mean grows as exp(variance / 2) in the variance of its logarithm.
        variance = outputs.var.chunk(2, -1)[1].reshape(location.shape[0], -1).amax(1)
        return bounded.narrowed(1 / variance.clamp(min=1))

    def hessian_root(self, output: Tensor, target: Tensor, passes: int) -> Iterator[Tensor]:
        log_noise = output.chunk(2, -1)[1]
        scales = (-log_noise / 2).exp(), torch.full_like(log_noise, math.sqrt(0.5))
        return diagonal_root(torch.cat(scales, -1), passes)
