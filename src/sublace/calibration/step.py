"""The base class of calibration steps, and how a file holds a list of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import ClassVar

from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.files import Contents, add_prefix, select_prefix
from sublace.data.batch import Batch, Known
from sublace.likelihoods import Likelihood
from sublace.likelihoods.predictive import Predictive
from sublace.model.runner import Runner
from sublace.prediction.prediction import Prediction

STEPS: dict[str, type[Step]] = {}
"""Every kind of step by its name. A subclass of `Step` enters it by setting `name`."""


@dataclass(frozen=True, eq=False)
class Step(ABC):
    """One step of a calibration: a map from a prediction to a corrected prediction.

    A file holds its fields under their names, so each must be a tensor, a list of tensors or
    something that JSON can hold, and must keep its name.
    """

    name: ClassVar[str]
    """The name that stands for this kind of step in a file."""

    adaptive: ClassVar[bool] = False
    """Whether it was fitted to the default predictive of one model, and so suits no other."""
    reads_inputs: ClassVar[bool] = False
    """Whether it needs `observe` to be called on the inputs of each prediction."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            STEPS[cls.name] = cls

    @abstractmethod
    def __call__(self, prediction: Prediction) -> Prediction:
        """Return the corrected prediction, with the raw outputs' moments left as they are."""

    def observe(self, runner: Runner, likelihood: Likelihood, batch: Batch) -> Tensor:
        """Return (example, feature) numbers, which this step and later ones find in `_features`."""
        raise NotImplementedError

    @property
    def watched_layers(self) -> list[str] | None:
        """The layers that `observe` summarises, which the prediction's own pass then records."""
        return None

    def describe(self) -> dict[str, str]:
        """Return its lines in the posterior's summary, by their labels."""
        return {}


def encode_steps(steps: Sequence[Step]) -> Contents:
    """Return the part of a file's header and of its tensors that holds these steps."""
    entries, tensors = [], dict[str, Tensor]()
    for number, step in enumerate(steps):
        values = {field.name: getattr(step, field.name) for field in fields(step)}
        own = {key: values.pop(key) for key in list(values) if isinstance(values[key], Tensor)}
        for key, value in values.items():
            if isinstance(value, list) and value and isinstance(value[0], Tensor):
                own |= {f"{key}/{place}": tensor for place, tensor in enumerate(value)}
                values[key] = []
        entries.append({"name": step.name, "settings": values})
        tensors |= add_prefix(f"steps/{number}", own)
    return {"steps": entries}, tensors


def decode_steps(contents: Contents) -> Iterator[Step]:
    """Rebuild the steps that `encode_steps` stored."""
    for number, entry in enumerate(contents[0].get("steps", ())):
        if entry["name"] not in STEPS:
            raise SublaceError(f"The file's step {entry['name']!r} is not known. Upgrade sublace.")
        values = dict(entry["settings"])
        for path, tensor in select_prefix(f"steps/{number}", contents[1]).items():
            key, listed, _ = path.partition("/")
            values[key] = [*values[key], tensor] if listed else tensor  # a file keeps their order
        yield STEPS[entry["name"]](**values)


def apply_steps(steps: Sequence[Step], prediction: Prediction) -> Prediction:
    """Pass a prediction through each step in turn."""
    before = prediction
    for step in steps:
        prediction = step(prediction)
    return replace(prediction, _rebuild=partial(_apply_given, steps, before))


def _apply_given(steps: Sequence[Step], before: Prediction, known: Known) -> Predictive:
    """Return what the steps make of a prediction, given error bars or exposures."""
    return apply_steps(steps, before._given(known))._predictive
