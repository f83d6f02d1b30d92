"""An equal mixture of other posteriors, each with its own model."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from textwrap import indent
from typing import Any, Self

import torch
from torch import nn

from sublace import memory
from sublace.beliefs.base import Belief, Given, Visit
from sublace.data.batch import Batch
from sublace.errors import SublaceError
from sublace.files import Contents, into, under
from sublace.predictive.mixed import mixed
from sublace.predictive.options import Options
from sublace.predictive.prediction import Prediction
from sublace.reader import Reader


@dataclass(frozen=True, eq=False)
class Mixture(Belief):
    kind = "ensemble"
    title = "ensemble"

    members: tuple[Belief, ...]

    @classmethod
    def of(cls, members: list[Belief]) -> Self:
        return cls(members[0].pinned, members[0].likelihood, tuple(members))

    def predict(self, inputs: Any, options: Options, differentiable: bool) -> Prediction:
        if not isinstance(inputs, torch.Tensor | tuple | Mapping):
            self._check_repeatable(inputs, options.seed)
        return mixed([each.predict(inputs, options, differentiable) for each in self.members])

    def each_chunk(self, data: Any, options: Options, visit: Visit) -> None:
        runner = self.pinned.runner
        with self.pinned.in_use(options.seed):
            budget = memory.budget(options.memory, runner.network.device)
            settled = self.settled((reader := Reader(data, runner)).first)
            for chunk in runner.forward_chunks(reader, budget):
                inputs = chunk.positional if type(chunk.inputs) is list else chunk.inputs
                visit(chunk, settled.predict(inputs, options, False))

    def settled(self, first: Batch) -> Self:
        members = []
        for member in self.members:
            with member.pinned.in_use(0):
                members.append(member.settled(first))
        return self.of(members)

    def summary(self) -> str:
        texts = dict.fromkeys(indent(member.summary(), "  ") for member in self.members)
        return "\n\n".join([f"An ensemble of {len(self.members)}", *texts])

    def encoded(self) -> Contents:
        headers = []
        tensors: dict[str, torch.Tensor] = {}
        for number, member in enumerate(self.members):
            header, own = member.encoded()
            headers.append(header)
            tensors |= into(str(number), own)
        return {"method": self.kind, "members": headers}, tensors

    @classmethod
    def decoded(cls, contents: Contents, given: Given) -> Self:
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
            source = (
                f"Member {number} of the ensemble {given.source}, which takes a list of models,"
            )
            own = replace(given, model=model, source=source)
            members.append(own.belief((header, under(str(number), tensors))))
        return cls.of(members)

    def _check_repeatable(self, inputs: Any, seed: int) -> None:
        """Each member reads the inputs for itself, and all must see them in one order."""
        digests = set()
        for _ in range(2):
            with self.pinned.in_use(seed):
                deque(reader := Reader(inputs, self.pinned.runner, 1, digested=True), maxlen=0)
            digests.add(reader.digest)
        if len(digests) > 1:
            raise SublaceError(
                "The inputs differed between two passes, so the members' predictions would not "
                "line up. Pass a loader that does not shuffle."
            )
