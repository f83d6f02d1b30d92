"""The result of a fit."""

import math
from dataclasses import dataclass, field, replace

from sublace.curvature.seeds import Curvature
from sublace.errors import SublaceError
from sublace.jacobians.engine import Linearisation
from sublace.likelihoods import Likelihood
from sublace.structures import Structure


@dataclass(frozen=True)
class Record:
    """What a fit saw and chose. It holds nothing of any one example."""

    examples: int
    log_likelihood: float | None
    """None once data were added at other weights than the earlier data were seen at."""
    curvature: Curvature
    treatments: dict[str, str]
    """How each used parameter was differentiated."""
    reasons: dict[str, str]
    """Why the structure, the prior and the likelihood are what they are, where it was not given."""
    arity: int
    """How many positional arguments the model took."""
    notes: list[str] = field(default_factory=list)
    misfit: tuple[int, float] | None = None
    """For an estimated Gaussian noise: how many residuals, and their standardised squares' sum."""

    def known_log_likelihood(self) -> float:
        if self.log_likelihood is None:
            raise SublaceError(
                "This posterior was updated at other weights, so it has no evidence. Fit all the "
                "data at once to get one."
            )
        return self.log_likelihood

    def with_noise_times(self, factor: float) -> "Record":
        assert self.misfit is not None
        count, misfit = self.misfit
        change = misfit * (1 - factor**-2) / 2 - count * math.log(factor)
        return replace(self, log_likelihood=self.known_log_likelihood() + change, misfit=None)


@dataclass(frozen=True)
class Calibration:
    """What tuning on predictions found, besides the prior and a Gaussian's noise."""

    scale: float = 1.0
    """On the logits' mean, or on a noise that the network predicts."""
    anchor: float = 1.0
    """The factor on the prior's precision that leads back to the evidence's, for novelty."""
    usual_variance: float | None = None
    """Under that prior, the mean logit variance that few familiar examples exceed."""


@dataclass(frozen=True, eq=False)
class Fit:
    linearisation: Linearisation
    likelihood: Likelihood
    structure: Structure
    record: Record
    calibration: Calibration = field(default_factory=Calibration)
