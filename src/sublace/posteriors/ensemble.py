"""The backend of an ensemble: an equal mixture of other posteriors, each with its own model."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from textwrap import indent
from typing import Any, Self

import torch
from torch import nn

from sublace.base import memory
from sublace.base.errors import SublaceError
from sublace.base.files import Contents, add_prefix, select_prefix
from sublace.data.batch import Batch
from sublace.likelihoods import Likelihood
from sublace.model.reader import Reader
from sublace.posteriors.base import LoadArguments, PosteriorBackend, Visit
from sublace.prediction.options import Options
from sublace.prediction.prediction import Prediction, mix_predictions


@dataclass(frozen=True, eq=False)
class EnsembleBackend(PosteriorBackend):
    """An equal mixture of the `members`. Its own model and likelihood are the first member's."""

    kind = "ensemble"
    title = "ensemble"

    def _is_default(self, method: str) -> bool:
        return all(member._is_default(method) for member in self.members)

    members: tuple[PosteriorBackend, ...]

    @classmethod
    def of(cls, members: list[PosteriorBackend]) -> Self:
        """Make an ensemble of these members, with no calibration of its own."""
        return cls(members[0].fitted, members[0].likelihood, tuple(members))

    def _predict(self, inputs: Any, options: Options, differentiable: bool) -> Prediction:
        if not isinstance(inputs, torch.Tensor | tuple | Mapping):
            self._check_repeatable(inputs, options.seed)
        first, *others = self.members  # of which only the first shows its inputs to the watchers
        unwatched = replace(options, watchers=())
        rest = (each.predict(inputs, unwatched, differentiable) for each in others)
        return mix_predictions([first.predict(inputs, options, differentiable), *rest])

    def _with_likelihood(self, likelihood: Likelihood) -> Self:
        members = [member._with_likelihood(likelihood) for member in self.members]
        return replace(self.of(members), steps=self.steps)

    def count_arguments(self) -> int:
        return self.members[0].count_arguments()

    def _predict_chunks(self, data: Any, options: Options, visit: Visit) -> None:
        runner = self.fitted.runner
        with self.fitted.checked(options.seed):
            budget = memory.budget(options.memory, runner.network.device)
            inferred = self.infer_settings((reader := Reader(data, runner)).first)
            for chunk in runner.forward_chunks(reader, budget):
                inputs = chunk.positional if type(chunk.inputs) is list else chunk.inputs
                visit(chunk, inferred._predict(inputs, options, False))

    def infer_settings(self, first: Batch) -> Self:
        members = []
        for member in self.members:
            with member.fitted.in_use(0):
                members.append(member.infer_settings(first))
        return replace(self.of(members), steps=self.steps)

    def summary(self) -> str:
        texts = dict.fromkeys(indent(member.summary(), "  ") for member in self.members)
        return "\n\n".join([f"An ensemble of {len(self.members)}", *texts])

    def _encode(self) -> Contents:
        headers, tensors = [], dict[str, torch.Tensor]()
        for number, member in enumerate(self.members):
            header, own = member.encode()
            headers.append(header)
            tensors |= add_prefix(str(number), own)
        return {"members": headers}, tensors

    @classmethod
    def decode(cls, contents: Contents, given: LoadArguments) -> Self:
        headers, tensors, models = contents[0]["members"], contents[1], given.model
        if not isinstance(models, list | tuple | nn.ModuleList):
            models = [models] * len(headers)  # posteriors of one model
        if len(models) != len(headers):
            raise SublaceError(
                f"{given.source} holds an ensemble of {len(headers)}, and {len(models)} models "
                "were given. Pass a list with each member's model, in their order."
            )
        members = []
        for number, (header, model) in enumerate(zip(headers, models, strict=True)):
            name = f"Member {number} of the ensemble {given.source}, which takes a list of models,"
            own = replace(given, model=model, source=name)
            members.append(own.decode((header, select_prefix(str(number), tensors))))
        return cls.of(members)

    def _check_repeatable(self, inputs: Any, seed: int) -> None:
        """Raise an error unless two passes over the inputs agree.

        Each member reads the inputs for itself, and all must see them in one order.
        """
        digests = []
        for _ in range(2):
            with self.fitted.in_use(seed):
                deque(reader := Reader(inputs, self.fitted.runner, 1, digested=True), maxlen=0)
            digests.append(reader.digest)
        if not digests[0].matches(digests[1]):
            raise SublaceError(
                "The inputs differed between two passes, so the members' predictions would not "
                "line up. Pass a loader that does not shuffle."
            )
