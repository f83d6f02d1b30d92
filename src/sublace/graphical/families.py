"""The forms that a column's distribution may take, given a prediction from its parents.

Values have the shape (example, draw, width), in the units of their column.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.special import log_ndtr

from sublace.data.scaling import Scaling
from sublace.graphical.residuals import Mixture
from sublace.likelihoods import Likelihood
from sublace.prediction.prediction import Prediction

# The probability of a cell under so many deviations wide is its width times the density.
_NARROW_CELL = 1e-3
# A value is a level if it lies within this share of the least gap between levels.
_SAME_LEVEL = 1e-4

_FAMILIES: dict[str, type["Family"]] = {}


@dataclass(frozen=True)
class Family(ABC):
    """A likelihood's name, and the way between its targets and a column's values."""

    kind: ClassVar[str]
    """The name that stands for this family in a file. Setting it registers the class."""

    likelihood: str

    def __init_subclass__(cls) -> None:
        _FAMILIES[cls.kind] = cls

    def targets(self, values: Tensor) -> Tensor:
        """Return (example, width) values as the likelihood's targets."""
        return values

    @abstractmethod
    def constant(self, targets: Tensor) -> Tensor:
        """Return (output,) outputs that about fit the targets, for training to start from."""

    def shaped(self, likelihood: Likelihood, prediction: Prediction, targets: Tensor) -> Self:
        """Return the family with its noise's shape fitted to a prediction's residuals."""
        return self

    def penalty(self, count: int) -> float:
        """Return the nats that the noise's shape costs the evidence of so many examples."""
        return 0.0

    def with_varying_noise(self) -> Self | None:
        """Return the family whose noise depends on the parents, if there is one."""
        return None

    @abstractmethod
    def log_prob(self, likelihood: Likelihood, prediction: Prediction, values: Tensor) -> Tensor:
        """Return the (example, draw) log densities or log probabilities of values."""

    @abstractmethod
    def draw(
        self,
        likelihood: Likelihood,
        prediction: Prediction,
        count: int,
        random: np.random.Generator,
    ) -> Tensor:
        """Draw so many values for each example."""

    def describe(self) -> str:
        """Name the family in a few words."""
        return self.likelihood.replace("_", " ")

    def encode(self) -> dict[str, Any]:
        """Return the family's entry in a file."""
        return {"kind": self.kind, "settings": asdict(self)}

    @staticmethod
    def decode(saved: dict[str, Any]) -> "Family":
        """Rebuild a family from the entry that `encode` gave."""
        settings = dict(saved["settings"])
        if "mixture" in settings:
            settings["mixture"] = Mixture(**{k: tuple(v) for k, v in settings["mixture"].items()})
        return _FAMILIES[saved["kind"]](**settings)


@dataclass(frozen=True)
class Choice(Family):
    """One of a few values."""

    kind = "choice"

    levels: list[float]
    """The values, in ascending order."""

    def targets(self, values: Tensor) -> Tensor:
        return self._nearest(values)[0]

    def constant(self, targets: Tensor) -> Tensor:
        # A constant column gets a second logit, since a single one would stand for two classes.
        logits = (targets.bincount(minlength=2).double() + 0.5).log()
        return logits - logits.mean()

    def log_prob(self, likelihood: Likelihood, prediction: Prediction, values: Tensor) -> Tensor:
        index, known = self._nearest(values)
        return self._probs(prediction).gather(1, index).log().where(known, -math.inf)

    def draw(
        self,
        likelihood: Likelihood,
        prediction: Prediction,
        count: int,
        random: np.random.Generator,
    ) -> Tensor:
        edges = self._probs(prediction).cumsum(1)[:, :-1].contiguous()
        index = torch.searchsorted(edges, torch.from_numpy(random.random((len(edges), count))))
        return edges.new_tensor(self.levels)[index, None]

    def _probs(self, prediction: Prediction) -> Tensor:
        """Return the (example, level) probabilities."""
        probs = prediction.probs[:, : len(self.levels)]
        return probs / probs.sum(1, keepdim=True)

    def _nearest(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the number of each value's nearest level, and whether it is that level."""
        levels = values.new_tensor(self.levels)
        index = torch.bucketize(values[..., 0].contiguous(), levels[:-1] + levels.diff() / 2)
        gap = levels.diff().min() if len(levels) > 1 else levels.abs()[0] / 100
        return index, (values[..., 0] - levels[index]).abs() <= _SAME_LEVEL * gap


@dataclass(frozen=True)
class Tally(Family):
    """Counts of events."""

    kind = "tally"

    def constant(self, targets: Tensor) -> Tensor:
        return ((targets.sum(0) + 0.5) / len(targets)).log()

    def log_prob(self, likelihood: Likelihood, prediction: Prediction, values: Tensor) -> Tensor:
        counts = values.round().clamp(min=0)
        found = torch.stack([prediction.log_prob(each) for each in counts.unbind(1)], 1)
        return found.where((counts == values).all(2), -math.inf)

    def draw(
        self,
        likelihood: Likelihood,
        prediction: Prediction,
        count: int,
        random: np.random.Generator,
    ) -> Tensor:
        return prediction.sample(count, int(random.integers(2**62))).transpose(0, 1).double()


@dataclass(frozen=True)
class Continuous(Family):
    """A real number `m + s r`, for a predicted location m and scale s and a residual r.

    The location is Gaussian under the posterior and r is a mixture of normals, so the sum is one
    too. It is in standard units, of the value or of its logarithm.
    """

    kind = "continuous"

    centre: float = 0.0
    scale: float = 1.0
    logarithm: bool = False
    whole: bool = False
    """Whether the number is then rounded."""
    from_zero: bool = False
    """Whether a negative number then becomes zero."""
    depth: float = 0.0
    """How far below zero the fit puts the zeros."""
    mixture: Mixture = field(default_factory=Mixture)

    @classmethod
    def of(cls, likelihood: str, values: Tensor, logarithm: bool, **others: Any) -> Self:
        """Return the family in the standard units of some (example, 1) values."""
        scaling = Scaling.of(values.log() if logarithm else values)
        return cls(likelihood, float(scaling.centre), float(scaling.scale), logarithm, **others)

    def targets(self, values: Tensor) -> Tensor:
        # Zeros stand for all that lies below zero, so a heap of them is fitted down there.
        return self._standard(values.where(values != 0, -self.depth))

    def constant(self, targets: Tensor) -> Tensor:
        return targets.mean(0)

    def shaped(self, likelihood: Likelihood, prediction: Prediction, targets: Tensor) -> Self:
        if targets.shape[1] > 1:  # a code, whose entries stay normal
            return self
        noise: Any = likelihood.distribution(prediction.output_mean)
        residuals = (targets - noise.loc) / noise.scale
        return replace(self, mixture=Mixture.fit(residuals.flatten().numpy()))

    def penalty(self, count: int) -> float:
        return self.mixture.penalty(count)

    def with_varying_noise(self) -> Self:
        return replace(self, likelihood="heteroscedastic")

    def log_prob(self, likelihood: Likelihood, prediction: Prediction, values: Tensor) -> Tensor:
        means, deviations = self._components(likelihood, prediction)

        def standardised(points: Tensor) -> Tensor:
            return (self._standard(points)[..., None] - means) / deviations

        possible = values > 0 if self.logarithm else (values >= 0) | (not self.from_zero)
        stretch = math.log(self.scale) + (values.log()[..., None] if self.logarithm else 0)
        logs = -standardised(values).square() / 2 - (deviations * math.sqrt(2 * math.pi)).log()
        logs = logs - stretch  # (example, draw, width, component)
        if self.whole:
            possible = possible & (values == values.round())
            low, high = standardised(values - 0.5), standardised(values + 0.5)
            if self.logarithm:  # whose least value is one
                low = low.where(values[..., None] > 1, -math.inf)
            logs = _log_between(low, high).where(high - low > _NARROW_CELL, logs)
        if self.from_zero:
            below = log_ndtr(standardised(values + 0.5 * self.whole))
            logs = below.where(values[..., None] == 0, logs)
        mixed = (logs + logs.new_tensor(self.mixture.weights).log()).logsumexp(3)
        return mixed.where(possible, -math.inf).sum(2)

    def draw(
        self,
        likelihood: Likelihood,
        prediction: Prediction,
        count: int,
        random: np.random.Generator,
    ) -> Tensor:
        means, deviations = self._components(likelihood, prediction)
        shape = len(means), count, means.shape[2], 1
        chosen = torch.from_numpy(random.choice(means.shape[3], shape, p=self.mixture.weights))
        noise = torch.from_numpy(random.standard_normal(shape))
        drawn = means.take_along_dim(chosen, 3) + deviations.take_along_dim(chosen, 3) * noise
        values = self.centre + self.scale * drawn[..., 0]
        values = values.exp() if self.logarithm else values
        values = values.clamp(min=0) if self.from_zero else values
        return (
            values.round().clamp(min=1 if self.logarithm else -math.inf) if self.whole else values
        )

    def describe(self) -> str:
        count = len(self.mixture.weights)
        words = {
            "gaussian" if count == 1 else f"mixture of {count} gaussians": True,
            "varying noise": self.likelihood == "heteroscedastic",
            "in logarithms": self.logarithm,
            "rounded": self.whole,
            "from zero up": self.from_zero,
        }
        return ", ".join(word for word, holds in words.items() if holds)

    def _standard(self, values: Tensor) -> Tensor:
        """Return values in the units of the location."""
        values = values.clamp(min=0).log() if self.logarithm else values
        return (values - self.centre) / self.scale

    def _components(self, likelihood: Likelihood, prediction: Prediction) -> tuple[Tensor, Tensor]:
        """Return the (example, 1, width, component) means and standard deviations."""
        noise: Any = likelihood.distribution(prediction.output_mean)
        doubt = prediction.output_var[:, : noise.loc.shape[1]]
        location, scale, doubt = (
            each[:, None, :, None] for each in (noise.loc, noise.scale, doubt)
        )
        means, variances = map(scale.new_tensor, (self.mixture.means, self.mixture.variances))
        return location + scale * means, (scale.square() * variances + doubt).sqrt()


def _log_between(low: Tensor, high: Tensor) -> Tensor:
    """Return the log of a standard normal's probability between two points."""
    # The upper tail is mirrored into the lower one, where the difference does not cancel.
    near: Tensor = log_ndtr(torch.minimum(high, -low))
    far: Tensor = log_ndtr(torch.minimum(low, -high))
    return near + (-(far - near).expm1()).log()
