"""A sparse variational Gaussian process for each output, in float64 (Hensman et al. 2013)."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ApproximateGP
from gpytorch.variational import NaturalVariationalDistribution, VariationalStrategy
from torch import Tensor

from sublace.inference.gp.kernels import make_kernel

_JITTER = 1e-6


class Process(ApproximateGP):  # type: ignore[misc]
    """Independent Gaussian processes with zero prior means, one for each of the `outputs`.

    They have the same (point, column) inducing `points` and the same kind of `kernel`. If `shared`,
    they have the same hyperparameters too.
    """

    def __init__(self, kernel: str, points: Tensor, outputs: int, shared: bool) -> None:
        values = NaturalVariationalDistribution(len(points), torch.Size([outputs]))
        strategy = VariationalStrategy(self, points, values, jitter_val=_JITTER)
        # The values are whitened and so start at the prior. GPyTorch would add random noise.
        strategy.variational_params_initialized.fill_(1)
        super().__init__(strategy)
        self.kernel = make_kernel(kernel, points.shape[1], torch.Size([] if shared else [outputs]))
        self.to(points.device, torch.float64)

    @classmethod
    def restored(cls, kernel: str, tensors: Mapping[str, Tensor]) -> Self:
        """Rebuild a trained process for prediction, from its kernel's name and its `tensors`."""
        outputs, shared = len(tensors["natural_vector"]), not tensors["log_scale"].dim()
        process = cls(kernel, tensors["points"], outputs, shared)
        for name, parameter in process.tensors().items():
            parameter.requires_grad_(False).copy_(tensors[name])
        process.eval()
        return process

    def tensors(self) -> dict[str, Tensor]:
        """Return all that is learnt, under names that do not depend on GPyTorch's."""
        vector, matrix = self.variational_parameters()
        (columns,) = self.kernel.base_kernel.parameters()
        return {
            "points": self.variational_strategy.inducing_points,
            "natural_vector": vector,
            "natural_matrix": matrix,
            "log_scale": self.kernel.raw_outputscale,
            "log_columns": columns,
        }

    def forward(self, points: Tensor) -> Any:
        """Return the prior distribution at (example, column) points, as GPyTorch requires."""
        covariance = self.kernel(points)
        return MultivariateNormal(points.new_zeros(covariance.shape[:-1]), covariance)

    def marginals(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior's (example, output) means and variances at the points."""
        values = self(points)
        variances = values.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)
        return values.mean.T, variances.clamp(min=_JITTER).T

    def covariance(self, points: Tensor) -> Tensor:
        """Return the posterior's (output, example, example) covariance between the points."""
        covariance: Tensor = self(points).covariance_matrix
        return covariance

    def kl_divergence(self) -> Tensor:
        """Return the KL divergence from the prior of the inducing values in the latest call."""
        divergences: Tensor = self.variational_strategy.kl_divergence()
        return divergences.sum()
