"""Counts of events, whose mean is the exponential of the output."""

from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributions
from torch.nn.functional import softplus

from sublace.data.batch import Batch, Known
from sublace.likelihoods.levels import Levels, NoiseLevels, show_levels
from sublace.likelihoods.residuals import Profile
from sublace.likelihoods.shapes import for_each_output
from sublace.likelihoods.univariate import Univariate, for_each_draw

# The samplers' counts overflow for a much larger log-mean.
_LARGEST_LOG = 36.0


class Counts(Univariate):
    """A likelihood of counts with mean `m = exposure exp(output)` and variance `m + a m^2`."""

    counts = True
    exposure: Tensor | None = None
    """The exposures of the examples that it was `given`."""

    def _dispersion_like(self, output: Tensor) -> Tensor | float:
        """Return the dispersion a of each output."""
        return 0.0

    def _log_mean(self, output: Tensor) -> Tensor:
        """Return the logarithm of each count's mean."""
        if self.exposure is None:
            return output
        return output + for_each_output(self.exposure.log(), output)

    def _bounded_mean(self, output: Tensor) -> Tensor:
        """Return each count's mean, held to what a sampler can take."""
        return self._log_mean(output).clamp(max=_LARGEST_LOG).exp()

    def given(self, known: Known) -> Self:
        own = super().given(known._replace(exposure=None))
        return own if known.exposure is None else own.with_settings(exposure=known.exposure)

    def check_targets(self, output: Tensor, batch: Batch) -> Tensor:
        target = super().check_targets(output, batch)
        batch.refuse(
            (target < 0) | (target != target.round()),
            "a count is negative or not a whole number. For a rate, pass the counts as "
            "Observed(counts, exposure=...).",
        )
        return target

    def information(self, output: Tensor) -> Tensor:
        return 1 / ((-self._log_mean(output)).exp() + self._dispersion_like(output))

    def moments(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rate = (self._log_mean(mean) + variance / 2).exp()  # the mean of a log-normal
        epistemic = variance.expm1() * rate.square()
        excess = self._dispersion_like(mean) * (epistemic + rate.square())
        return rate, epistemic, rate + excess.nan_to_num(0, torch.inf)

    def as_outputs(self, target: Tensor) -> Tensor:
        return (target + 0.5).log() - self._log_mean(torch.zeros_like(target))

    def best_constant(self, output: Tensor, target: Tensor) -> Tensor:
        exposure = self._log_mean(torch.zeros_like(output)).exp()
        return ((target.sum(0) + 0.5) / exposure.sum(0)).log().expand_as(output)


class Poisson(Counts, name="poisson"):
    """The likelihood of counts whose variance is their mean: `count ~ Poisson(exp(output))`.

    Its name in a call is `"poisson"`. For counts over unequal times or areas, pass the targets as
    `Observed(counts, exposure=...)`.

    Examples:
        >>> import torch, sublace
        >>> x, counts = torch.randn(20, 2), torch.randint(3, (20,))
        >>> posterior = sublace.laplace(torch.nn.Linear(2, 1), (x, counts), sublace.Poisson())
        >>> lower, upper = posterior.predict(x[:3]).interval(0.9)
        >>> bool((upper == upper.round()).all())
        True
    """

    def _describe(self) -> str:
        return f"{type(self).__name__}()"

    def distribution(self, output: Tensor) -> distributions.Distribution:
        return distributions.Poisson(self._bounded_mean(output), validate_args=False)

    def log_kernel(self, output: Tensor, target: Tensor) -> Tensor:
        log_mean = self._log_mean(output)
        return target * log_mean - log_mean.exp()

    def log_constant(self, target: Tensor) -> Tensor:
        return -(target + 1).lgamma()

    def cdf(self, output: Tensor, value: Tensor) -> Tensor:
        mean, count = self._bounded_mean(output.double()), value.double().floor()
        below: Tensor = torch.special.gammaincc(count.clamp(min=0) + 1, mean)
        return below.where(count >= 0, 0).to(output.dtype)

    def _draw(self, output: Tensor, count: int, random: np.random.Generator) -> Any:
        return random.poisson(for_each_draw(self._bounded_mean(output), count))


class NegativeBinomial(NoiseLevels, Counts, name="negative_binomial"):
    """The likelihood of counts with mean `m = exp(output)` and variance `m + dispersion m^2`.

    It suits counts that vary more than a Poisson's (the NB2 model of Cameron and Trivedi 1986).
    Its name in a call is `"negative_binomial"`, and it takes exposures as `Poisson` does.

    Args:
        dispersion: One for all outputs or one for each column. Left out, it is the maximum
            likelihood estimate, which validation data then tune.
        dim: The axis of the columns, as for `Gaussian`.

    Raises:
        SublaceError: If a dispersion is not positive and finite.

    Examples:
        >>> import torch, sublace
        >>> x, counts = torch.randn(20, 2), torch.randint(3, (20,))
        >>> likelihood = sublace.NegativeBinomial(dispersion=0.5)
        >>> sublace.laplace(torch.nn.Linear(2, 1), (x, counts), likelihood).likelihood
        NegativeBinomial(dispersion=0.5)
    """

    noise_first = True
    takes_bars = noise_scales_curvature = False

    def __init__(self, dispersion: Levels = None, dim: int | None = None) -> None:
        self._set_levels("A negative binomial's dispersion", dispersion, dim)
        # The noise is the relative standard deviation of the rates that the counts scatter around.
        self.noise = None if self.noise is None else self.noise.sqrt()

    @property
    def dispersion(self) -> Tensor | None:
        """The dispersions, one for all columns or one for each, or None until estimated."""
        return None if self.noise is None else self.noise.square()

    def _describe(self) -> str:
        given = "" if self.dispersion is None else f"dispersion={show_levels(self.dispersion)}"
        return f"{type(self).__name__}({given})"

    def _dispersion_like(self, output: Tensor) -> Tensor:
        return self._noise_like(output).square()

    def start_residuals(self) -> Profile | None:
        return Profile(self, 1e-3, 1e2) if self.needs_noise else None

    def distribution(self, output: Tensor) -> distributions.Distribution:
        dispersion = self._dispersion_like(output)
        logits = self._log_mean(output).clamp(max=_LARGEST_LOG) + dispersion.log()
        return distributions.NegativeBinomial(1 / dispersion, logits=logits, validate_args=False)

    def log_kernel(self, output: Tensor, target: Tensor) -> Tensor:
        dispersion = self._dispersion_like(output)
        logits = self._log_mean(output) + dispersion.log()
        return target * logits - (target + 1 / dispersion) * softplus(logits, threshold=40)

    def log_constant(self, target: Tensor) -> Tensor:
        shape = 1 / self._dispersion_like(target)
        return (target + shape).lgamma() - shape.lgamma() - (target + 1).lgamma()

    def cdf(self, output: Tensor, value: Tensor) -> Tensor:
        from scipy.special import betainc  # which torch lacks

        shape, count = 1 / self._dispersion_like(output.double()), value.double().floor()
        success = shape / (shape + self._bounded_mean(output.double()))
        arrays = (each.detach().cpu().numpy() for each in (shape, count.clamp(min=0) + 1, success))
        return torch.from_numpy(betainc(*arrays)).to(output).where(count >= 0, 0)

    def _draw(self, output: Tensor, count: int, random: np.random.Generator) -> NDArray[Any]:
        shape = for_each_draw(1 / self._dispersion_like(output), count)
        mean = for_each_draw(self._bounded_mean(output), count)
        return np.asarray(random.negative_binomial(shape, shape / (shape + mean)))
