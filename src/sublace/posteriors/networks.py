"""Backends that predict by running the network itself, once for each draw."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from sublace.base import memory
from sublace.base.errors import SublaceError
from sublace.base.files import Contents
from sublace.data.batch import Batch
from sublace.likelihoods import Likelihood
from sublace.model.outputs import Outputs
from sublace.model.reader import Reader
from sublace.posteriors.base import LoadArguments, PosteriorBackend, Visit
from sublace.posteriors.summary import format_facts
from sublace.prediction import glm
from sublace.prediction.options import Options
from sublace.prediction.prediction import Prediction, apply_link
from sublace.prediction.predictor import Chunks
from sublace.prediction.sampled import outputs_from_draws

RunDraws = Callable[[Batch], Iterator[Tensor]]
"""A function that yields a chunk's (draw, example, *output) outputs, some draws at a time."""

# By default, the draws touch about this many bytes for an example.
_WORK = 2**26
_DRAWS = 30, 1000


@dataclass(frozen=True, eq=False)
class SampledNetworks(PosteriorBackend):
    """A posterior that predicts from the outputs of sampled networks, with no linearisation."""

    methods: ClassVar[tuple[str, ...]]
    """The values of `method=` that it offers, with the default first."""

    arity: int
    """How many positional arguments the model takes, as far as that is known."""

    @abstractmethod
    def prepare_draws(self, method: str, count: int, seed: int, budget: int) -> RunDraws:
        """Return a function that runs a chunk under up to `count` draws for this `method`.

        The draws are the same for every chunk, and run side by side within `budget` bytes.
        """

    def count_arguments(self) -> int:
        return self.arity

    def _predict(self, inputs: Any, options: Options, differentiable: bool) -> Prediction:
        if differentiable:
            self.refuse_missing("gradient in the inputs, so detach them")
        method = self._choose_method(options)
        with self.fitted.in_use(options.seed):
            reader = Reader(inputs, self.fitted.runner, self.arity)
            backend = self.infer_settings(reader.first)
            chunks = backend._run_chunks(reader, method, options, held=True)
            outputs = Outputs.concatenate([outputs for _, outputs in chunks])
            outputs = glm.with_root_covariance(outputs, options.covariance)
            return apply_link(method, outputs, backend.likelihood, options)

    def _predict_chunks(self, data: Any, options: Options, visit: Visit) -> None:
        method = self._choose_method(options)
        with self.fitted.in_use(options.seed):
            reader = Reader(data, self.fitted.runner)
            backend = self.infer_settings(reader.first)
            for batch, outputs in backend._run_chunks(reader, method, options, held=False):
                visit(batch, apply_link(method, outputs, backend.likelihood, options))

    def infer_settings(self, first: Batch) -> Self:
        few = self.fitted.runner.sample(first)
        if (kind := (few.signature(), len(few))) not in self._settled:
            output = self.fitted.runner(few, self.fitted.network.candidates)
            self._settled[kind] = self.likelihood.infer_settings(output, few)
        return replace(self, likelihood=self._settled[kind])

    @cached_property
    def _settled(self) -> dict[Hashable, Likelihood]:
        """The likelihood with its settings filled in, for each kind of batch that has been met."""
        return {}

    def _run_chunks(self, reader: Reader, method: str, options: Options, held: bool) -> Chunks:
        """Yield each chunk of the inputs with its outputs under the draws, and their moments.

        If the outputs of all the chunks will be `held` at once, memory must have room for them.
        """
        runner, network = self.fitted.runner, self.fitted.network
        footprint = runner.footprint(reader.first)
        work = footprint.activations + sum(p.numel() for p in network.parameters.values())
        count = (options.samples or int(np.clip(_WORK // work, *_DRAWS))) if method == "mc" else 1
        needed = 3 * count * footprint.output.nbytes * ((held and reader.expected_examples) or 1)
        what = f"Keeping {count} draws of the outputs"
        memory.require(needed, network.device, what, "Pass fewer inputs or samples.")
        budget = memory.budget(options.memory, network.device)
        run_draws = self.prepare_draws(method, count, options.seed, budget)
        for chunk in runner.forward_chunks(options.read(reader), budget, 4 * count):
            draws = torch.cat(list(run_draws(chunk))).to(network.dtype)
            options.show(chunk)
            groups = self.likelihood.output_groups(draws[0]).to(draws.device)
            yield chunk, outputs_from_draws(draws, groups, keep=options.covariance is not None)

    def _draws_at_once(self, chunk: Batch, budget: int) -> int:
        """Count the copies of a chunk that suit one pass. It is one if they cannot be joined."""
        runner = self.fitted.runner
        if not (chunk.joinable and runner.divisible(chunk)):
            return 1
        return runner.examples_that_fit(len(chunk) * runner.footprint(chunk).activations, budget)

    def _choose_method(self, options: Options) -> str:
        """Return the method that the options ask for, or raise an error if it is not offered."""
        if options.method not in ("auto", *self.methods):
            raise SublaceError(
                f'This {self.title} posterior has no method="{options.method}". Use one of '
                f"{', '.join(map(repr, self.methods))}."
            )
        return self.methods[0] if options.method == "auto" else options.method


@dataclass(frozen=True, eq=False)
class PointEstimate(SampledNetworks):
    """A network with no uncertainty of its own, as a member of an ensemble may be."""

    kind = "network"
    title = "one-network"
    methods = ("map", "mc")

    def prepare_draws(self, method: str, count: int, seed: int, budget: int) -> RunDraws:
        return lambda chunk: iter([self.fitted.runner(chunk)[None]])

    def summary(self) -> str:
        return format_facts("A network alone", {"likelihood": repr(self.likelihood)})

    def _encode(self) -> Contents:
        return self._common_header() | {"arity": self.arity}, {}

    @classmethod
    def decode(cls, contents: Contents, arguments: LoadArguments) -> Self:
        header = contents[0]
        likelihood = arguments.bind_likelihood(header)
        return cls(arguments.bind_model(header), likelihood, header["arity"])
