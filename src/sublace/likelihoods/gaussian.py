"""Gaussian noise of a constant level on real-valued targets."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from sublace.data.batch import Batch
from sublace.likelihoods.levels import Levels, NoiseLevels, show_levels
from sublace.likelihoods.regression import Regression
from sublace.likelihoods.residuals import Residuals
from sublace.likelihoods.shapes import diagonal_root, target_shape


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Gaussian(NoiseLevels, Regression, name="gaussian"):
    """The likelihood of real targets with constant noise: `target ~ N(output, noise^2)`.

    Its name in a call is `"gaussian"`. A fitted posterior's `likelihood.noise` is a float64 tensor
    of the levels that it uses.

    Args:
        noise: The standard deviation, one for all outputs or one for each column. Left out, it is
            estimated for each column from the residuals.
        dim: The axis of the columns. By default the channels (axis 1) of an image, a volume or a
            convolution's output, and otherwise the last axis.

    Raises:
        SublaceError: If a noise level is not positive and finite.

    Examples:
        >>> import torch, sublace
        >>> x, y = torch.randn(20, 2), torch.randn(20, 1)
        >>> posterior = sublace.laplace(torch.nn.Linear(2, 1), (x, y), sublace.Gaussian(noise=0.5))
        >>> posterior.predict(x[:1]).aleatoric
        tensor([[0.2500]])
    """

    in_target_units = True

    noise: Tensor | None
    """The standard deviations, one for all columns or one for each, or None until estimated."""
    dim: int | None

    def __init__(self, noise: Levels = None, dim: int | None = None) -> None:
        self._set_levels("Gaussian noise is a standard deviation and", noise, dim)

    def _describe(self) -> str:
        return "Gaussian()" if self.noise is None else f"Gaussian(noise={show_levels(self.noise)})"

    @property
    def takes_bars(self) -> bool:  # type: ignore[override]
        """A subclass with another distribution would not read them."""
        return self._is_normal

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return mean, variance, self._noise_like(mean).square()

    def output_units(self, output: Tensor) -> Tensor:
        return self._noise_like(output[:1]).square().reshape(1, -1)

    def start_residuals(self) -> Residuals:
        return Residuals(self)

    def latent_shape(self, batch: Batch) -> tuple[int, ...]:
        return target_shape(batch)

    @property
    def conjugate(self) -> bool:  # type: ignore[override]
        """A subclass may have another distribution, and so is not taken to be conjugate."""
        return type(self) is Gaussian

    def hessian_root(self, output: Tensor, target: Tensor, passes: int) -> Iterator[Tensor]:
        return diagonal_root(1 / self._noise_like(output), passes)
