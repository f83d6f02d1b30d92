"""The Gaussian process's kernels. Hyperparameters are logarithms, so that steps are relative."""

import math
from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel, ScaleKernel
from torch import Tensor, nn

# The arcsine has no derivative at one, to which far inputs round.
_BELOW_ONE = 1 - 1e-15


class ArcsineKernel(Kernel):  # type: ignore[misc]
    """The covariance of an infinitely wide layer of erf units (Williams 1997).

    k(x, y) = (2 / pi) arcsin(2 x^T C y / sqrt((1 + 2 x^T C x) (1 + 2 y^T C y)))

    A 1 is prepended to x and y, and the diagonal C is the prior covariance of a unit's bias and
    weights.
    """

    def __init__(self, width: int, **options: Any) -> None:
        super().__init__(**options)
        start = torch.full((*self.batch_shape, 1, 1 + width), -math.log(width), dtype=torch.float64)
        start[..., 0] = 0
        self.log_variances = nn.Parameter(start)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        """Return the kernel between all rows of `x1` and `x2`, or under `diag` matching rows."""
        left, right = self._normalise(x1), self._normalise(x2)
        products = (left * right).sum(-1) if diag else left @ right.mT
        return 2 / math.pi * products.clamp(-_BELOW_ONE, _BELOW_ONE).asin()

    def _normalise(self, points: Tensor) -> Tensor:
        """Return `sqrt(2 C) x / sqrt(1 + 2 x^T C x)` for each point x, with a 1 prepended.

        C is the diagonal prior covariance. The kernel is the arcsine of these vectors' products.
        """
        scaled = nn.functional.pad(points, (1, 0), value=1) * (2 * self.log_variances.exp()).sqrt()
        return scaled * (1 + scaled.square().sum(-1, keepdim=True)).rsqrt()


def make_kernel(name: str, width: int, batch: torch.Size) -> Any:
    """Build the named kernel with an output scale, started to suit `width` standardised columns.

    `batch` is (output,) to give each output its own hyperparameters, or empty to share them.
    """
    if name == "arcsine":
        base = ArcsineKernel(width, batch_shape=batch)
    else:
        kind = {"rbf": RBFKernel, "matern": MaternKernel}[name]
        base = kind(ard_num_dims=width, batch_shape=batch, lengthscale_constraint=_log_constraint())
        nn.init.constant_(base.double().raw_lengthscale, math.log(width / 4) / 2)
    return ScaleKernel(base, batch_shape=batch, outputscale_constraint=_log_constraint()).double()


def _log_constraint() -> Any:
    """Return a GPyTorch constraint that holds a positive hyperparameter as its logarithm."""
    return Positive(transform=torch.exp, inv_transform=torch.log)
