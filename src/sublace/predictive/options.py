"""The options of a prediction, checked."""

from dataclasses import dataclass

from sublace.errors import SublaceError, one_of, positive_integer
from sublace.predictive.classification import LINKS
from sublace.predictive.linearised import DIRECTIONS

METHODS = ("auto", "glm", "mc_glm", "lr_glm", "mc", "mean", "map")


@dataclass(frozen=True)
class Options:
    """See `Posterior.predict`."""

    method: str = "auto"
    samples: int | None = None
    link: str = "auto"
    covariance: str | None = None
    rank: int | None = None
    directions: str = "predictive"
    seed: int = 0
    memory: float | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        one_of("method", self.method, METHODS)
        one_of("link", self.link, LINKS)
        one_of("directions", self.directions, DIRECTIONS)
        if self.samples is not None:
            positive_integer("samples", self.samples)
        if self.rank is not None:
            positive_integer("rank", self.rank)
        if self.method != "lr_glm" and (self.rank or self.directions != "predictive"):
            raise SublaceError('rank and directions are for method="lr_glm". Pass that too.')
        if self.covariance is not None:
            one_of("covariance", self.covariance, ["outputs", "joint"])
            if self.method in ("map", "mean"):
                raise SublaceError(f'method="{self.method}" is one network, and has no covariance.')
