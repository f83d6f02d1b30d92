"""Heavy-tailed noise on real-valued targets."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions

from sublace.base.errors import SublaceError, positive_number
from sublace.likelihoods.base import Likelihood
from sublace.likelihoods.levels import Levels, NoiseLevels, show_levels
from sublace.likelihoods.residuals import Profile
from sublace.likelihoods.univariate import Univariate, for_each_draw


class StudentT(NoiseLevels, Univariate, name="student_t"):
    """The likelihood of real targets with outliers: `target = output + scale t`.

    The noise t has Student's distribution (Lange et al. 1989). Its name in a call is `"student_t"`.

    Args:
        df: The degrees of freedom, above 1. Fewer give heavier tails, and up to 2 the noise's
            variance is infinite.
        scale: One for all outputs or one for each column. Left out, it is the maximum likelihood
            estimate, which validation data then tune.
        dim: The axis of the columns, as for `Gaussian`.

    Raises:
        SublaceError: If `df` is not above 1, or a scale is not positive and finite.

    Examples:
        >>> import torch, sublace
        >>> x, y = torch.randn(20, 2), torch.randn(20, 1)
        >>> posterior = sublace.laplace(torch.nn.Linear(2, 1), (x, y), sublace.StudentT(4, 0.5))
        >>> posterior.predict(x[:1]).aleatoric
        tensor([[0.5000]])
    """

    in_target_units = noise_first = True

    def __init__(self, df: float = 4, scale: Levels = None, dim: int | None = None) -> None:
        self.df = positive_number("df", df)
        if self.df <= 1:
            raise SublaceError(f"df must be above 1, so that the targets have a mean, not {df!r}.")
        self._set_levels("A Student-t's scale", scale, dim)

    @property
    def scale(self) -> Tensor | None:
        """The scales, one for all columns or one for each, or None until estimated."""
        return self.noise

    def _describe(self) -> str:
        scale = "" if self.scale is None else f", scale={show_levels(self.scale)}"
        return f"{type(self).__name__}(df={self.df:g}{scale})"

    def saved_settings(self) -> dict[str, Any]:
        return super().saved_settings() | {"df": self.df}

    def could_become(self, fitted: Likelihood) -> bool:
        return super().could_become(fitted) and fitted.saved_settings()["df"] == self.df

    def start_residuals(self) -> Profile | None:
        return Profile(self, 1e-9, 1e9) if self.needs_noise else None

    def distribution(self, output: Tensor) -> distributions.Distribution:
        scale = self._noise_like(output)
        return distributions.StudentT(self.df, output, scale, validate_args=False)

    def log_kernel(self, output: Tensor, target: Tensor) -> Tensor:
        standardised = (target - output) / self._noise_like(output)
        return -(self.df + 1) / 2 * (standardised.square() / self.df).log1p()

    def log_constant(self, target: Tensor) -> Tensor:
        df = self.df
        peak = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
        return peak - self._noise_like(target).log()

    def cdf(self, output: Tensor, value: Tensor) -> Tensor:
        from scipy.special import stdtr  # which torch lacks

        gap, scale = value - output, self._noise_like(output)
        below = torch.from_numpy(stdtr(self.df, (gap / scale).detach().cpu().numpy())).to(output)
        if gap.requires_grad:
            density = self.log_densities(output, value).exp().detach().to(gap)
            below = below + (gap - gap.detach()) * density
        return below

    def information(self, output: Tensor) -> Tensor:
        return (self.df + 1) / (self.df + 3) / self._noise_like(output).square()

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        widening = self.df / (self.df - 2) if self.df > 2 else math.inf
        return mean, variance, widening * self._noise_like(mean).square()

    def output_units(self, output: Tensor) -> Tensor:
        return self._noise_like(output[:1]).square().reshape(1, -1)

    def _draw(self, output: Tensor, count: int, random: np.random.Generator) -> Any:
        centre, scale = (for_each_draw(each, count) for each in (output, self._noise_like(output)))
        return centre + scale * random.standard_t(self.df, centre.shape)
