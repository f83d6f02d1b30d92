"""The options of a prediction, and their checks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sublace.base.errors import SublaceError, one_of, positive_integer
from sublace.base.progress import track_examples
from sublace.data.batch import Batch, as_tensor
from sublace.likelihoods.links import LINKS
from sublace.model.reader import Reader
from sublace.prediction.linearised import DIRECTIONS

METHODS = ("auto", "glm", "top_glm", "mc_glm", "lr_glm", "mc", "moments", "mean", "map")


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `Posterior.predict`, which describes them. They are checked here."""

    method: str = "auto"
    samples: int | None = None
    link: str = "auto"
    covariance: str | None = None
    rank: int | None = None
    directions: str = "predictive"
    seed: int = 0
    memory: float | None = None
    progress: bool | None = None
    input_var: Tensor | None = None
    watchers: tuple[Callable[[Batch], None], ...] = ()
    """Functions that are shown each chunk of the inputs once it has been predicted."""
    lazy_novelty: bool = True
    """Whether a Laplace prediction keeps its inputs, to find their novelty if that is read."""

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
        if self.method == "moments" and (self.covariance or self.link == "mc"):
            raise SublaceError('method="moments" gives neither a covariance nor link="mc".')
        if self.method != "moments" and self.input_var is not None:
            raise SublaceError('input_var is for method="moments". Pass that too.')
        if self.input_var is not None:
            object.__setattr__(self, "input_var", _read_variances(self.input_var))

    def read(self, inputs: Reader) -> Iterator[Batch]:
        """Iterate over the inputs to predict, with any progress bar."""
        return track_examples(inputs, "Predicting", inputs.expected_examples, self.progress)

    def show(self, chunk: Batch) -> None:
        """Show the watchers a chunk that has just been predicted."""
        for watch in self.watchers:
            watch(chunk)


def _read_variances(input_var: Any) -> Tensor:
    """Return a user's `input_var` as a float64 tensor, or refuse it."""
    try:
        variances = torch.as_tensor(as_tensor(input_var), dtype=torch.float64).detach()
    except (TypeError, ValueError) as error:
        raise SublaceError(f"input_var must be a number or an array of them: {error}") from error
    if not (variances.isfinite() & (variances >= 0)).all():
        raise SublaceError("input_var holds variances, which must be finite and not negative.")
    return variances
