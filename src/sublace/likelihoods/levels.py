"""The base class of the likelihoods that have a level of noise for each column of the targets."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.transfers import send
from sublace.data.batch import Batch, Known
from sublace.likelihoods.base import Likelihood
from sublace.likelihoods.shapes import for_each_output, output_axis

Levels = float | Sequence[float] | Tensor | None
"""One level for all the columns, one for each, or None to have them estimated."""


class NoiseLevels(Likelihood):
    """A likelihood whose noise is given, or else estimated and then tuned on validation data."""

    holds_noise = True
    takes_bars: ClassVar[bool] = True
    """Whether each example's own standard deviation can take the place of the noise."""

    noise: Tensor | None
    """The levels, one for all columns or one for each, or None until they are estimated."""
    dim: int | None
    bars: Tensor | None = None
    """The error bars of the examples that it was `given`."""

    def _set_levels(self, name: str, levels: Levels, dim: int | None) -> None:
        """Check and keep a constructor's arguments. An error calls the levels `name`."""
        if levels is not None:
            levels = torch.as_tensor(levels, dtype=torch.float64).detach().cpu().flatten().clone()
            if not len(levels) or not (levels.isfinite() & (levels > 0)).all():
                raise SublaceError(
                    f"{name} must be positive and finite, not {levels.tolist()}. Leave it out to "
                    "have it estimated."
                )
        vars(self).update(noise=levels, dim=dim)

    def infer_settings(self, output: Tensor, batch: Batch) -> Likelihood:
        # Three axes are (example, step, column), unless a convolution made them.
        convolved = output.grad_fn is not None and "Convolution" in output.grad_fn.name()
        return self.with_settings(dim=1) if convolved and self.dim is None else self

    def given(self, known: Known) -> Self:
        if known.noise is None or not self.takes_bars:
            return super().given(known)
        return super().given(known._replace(noise=None)).with_settings(bars=known.noise)

    def with_typical_noise(self, noise: Tensor) -> Self:
        if self.noise is not None:
            return self
        return self.with_settings(noise=noise)

    @property
    def tunable(self) -> str | None:  # type: ignore[override]
        """The noise is tunable unless it was given."""
        return "noise" if self.needs_noise else None

    def scale_noise(self, factor: float) -> Self:
        noise, bars = (None if each is None else each * factor for each in (self.noise, self.bars))
        return self.with_settings(noise=noise, bars=bars)

    @property
    def needs_noise(self) -> bool:
        return self.noise is None and self.bars is None

    def count_noise_levels(self, output: Tensor) -> int:
        return self.by_column(output).shape[1]

    def saved_settings(self) -> dict[str, Any]:
        return {} if self.noise is None else {"noise": self.noise.tolist(), "dim": self.dim}

    def with_saved(self, settings: dict[str, Any]) -> Self:
        restored = self.with_settings(**settings)
        restored._set_levels("The saved noise", settings.get("noise"), settings.get("dim"))
        return restored

    def could_become(self, fitted: Likelihood) -> bool:
        if self.noise is None or not isinstance(fitted, NoiseLevels):
            return super().could_become(fitted)
        expected = self.with_settings(dim=self.dim or fitted.dim)  # the fit may have found the axis
        return type(self) is type(fitted) and expected.saved_settings() == fitted.saved_settings()

    def column_axis(self, output: Tensor) -> int:
        """Return the axis of the output along which the noise level may differ."""
        if self.dim is None:
            return 1 if output.dim() >= 4 else output.dim() - 1
        return output_axis(self.dim, output)

    def _noise_like(self, output: Tensor) -> Tensor:
        """Return the noise levels expanded to the output's shape, or ones if they are unknown."""
        if self.bars is not None:
            return for_each_output(self.bars, output)
        noise = output.new_ones(1) if self.noise is None else self.noise
        if len(noise) > 1:
            if output.dim() == 1 or output.shape[self.column_axis(output)] != len(noise):
                raise SublaceError(
                    f"The likelihood has {len(noise)} noise levels, which do not match outputs of "
                    f"shape {tuple(output.shape[1:])}. Give one level, or the axis as dim=."
                )
            noise = noise.view(-1, *[1] * (output.dim() - 1 - self.column_axis(output)))
        return send(noise, output.device, output.dtype).expand_as(output)


def show_levels(levels: Tensor) -> str:
    """Write one level as a number, and several as a list of the first few."""
    shown = ", ".join(f"{value:.4g}" for value in levels[:8].tolist())
    return shown if len(levels) == 1 else f"[{shown}{', ...' if len(levels) > 8 else ''}]"
