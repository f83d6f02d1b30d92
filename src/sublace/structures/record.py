"""The result of a Laplace fit, and the record of how it came about."""

import math
from dataclasses import dataclass, field, replace

from sublace.base.errors import SublaceError
from sublace.curvature.kinds import Curvature
from sublace.jacobians.engine import Linearisation
from sublace.likelihoods import Likelihood
from sublace.structures.base import Structure


@dataclass(frozen=True)
class Record:
    """What a fit saw and chose. It holds nothing of any one example."""

    examples: int
    """The number of training examples."""
    log_likelihood: float | None
    """That of the training data, or None once more data were added at other weights."""
    curvature: Curvature
    """The kind of curvature that was summed."""
    treatments: dict[str, str]
    """For each parameter that the model used, how it was differentiated."""
    reasons: dict[str, str]
    """Why the structure, the prior and the likelihood were chosen, where the user left it open."""
    arity: int
    """How many positional arguments the model took."""
    notes: list[str] = field(default_factory=list)
    misfit: tuple[float, float] | None = None
    """For a Gaussian's noise, the number of residuals and their standardised squares' sum."""
    top_classes: bool = False
    """Whether many classes are predicted by `"top_glm"`, which no file of format 1 does."""

    def known_log_likelihood(self) -> float:
        """Return the training data's log-likelihood, or raise an error if an update has lost it."""
        if self.log_likelihood is None:
            raise SublaceError(
                "This posterior was updated at other weights or after a drift, so it has no "
                "evidence. Fit all the data at once to get one."
            )
        return self.log_likelihood

    def with_noise_times(self, factor: float) -> "Record":
        """Return the record with the log-likelihood under `factor` times the estimated noise."""
        assert self.misfit is not None
        count, misfit = self.misfit
        change = misfit * (1 - factor**-2) / 2 - count * math.log(factor)
        log_likelihood = self.known_log_likelihood() + change
        return replace(self, log_likelihood=log_likelihood, misfit=(count, misfit / factor**2))


@dataclass(frozen=True)
class NoveltyBaseline:
    """What the novelty score compares an input's variance with."""

    anchor: float = 1.0
    """The factor on the prior's precision that leads back to the evidence's, for novelty."""
    usual_variance: float | None = None
    """The mean logit variance, under the evidence's prior, that few familiar examples exceed."""


@dataclass(frozen=True, eq=False)
class Fit:
    """A Laplace posterior's parts: the linearised model, the likelihood and the Gaussian."""

    linearisation: Linearisation
    likelihood: Likelihood
    structure: Structure
    record: Record
    novelty: NoveltyBaseline = field(default_factory=NoveltyBaseline)
