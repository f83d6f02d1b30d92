"""A distribution over functions, which predicts through its inducing points."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from sublace import memory
from sublace.beliefs import storage
from sublace.beliefs.base import Belief, Given, Visit
from sublace.beliefs.summary import table_of_facts
from sublace.data.batch import Batch
from sublace.errors import SublaceError, extra
from sublace.files import Contents, into, under
from sublace.gp.columns import RawInputs, Units
from sublace.likelihoods.base import COUPLED_OUTPUTS
from sublace.predictive.linking import linked
from sublace.predictive.options import Options
from sublace.predictive.outputs import Outputs
from sublace.predictive.prediction import Prediction
from sublace.progress import tracked
from sublace.reader import Reader

if TYPE_CHECKING:
    from sublace.gp.process import Process

_METHOD = "gp"


@dataclass(frozen=True, eq=False)
class ProcessBelief(Belief):
    kind = "gaussian_process"
    title = "Gaussian process"

    kernel: str
    learnt: Mapping[str, Tensor]
    """See `Process.tensors`."""
    features: Mapping[str, Tensor]
    """Trained parameters and buffers, which take the place of the model's own."""
    inputs: Units
    outputs: Units
    shape: tuple[int, ...]
    dtype: torch.dtype
    arity: int
    examples: int
    elbo: float

    @property
    def diagnostics(self) -> dict[str, float]:
        return {"elbo": self.elbo}

    def log_evidence(self) -> float:
        """A lower bound."""
        return self.elbo

    def predict(self, inputs: Any, options: Options, differentiable: bool) -> Prediction:
        if differentiable:
            self.lacks("gradient in the inputs, so detach them")
        with self.pinned.in_use(options.seed):
            process = self._process(options)
            reader = Reader(inputs, self.pinned.runner, self.arity)
            chunks, seen = [], []
            for _, points in self._points(reader, options):
                chunks.append(self._marginal(process, points, options))
                seen += [points] if options.covariance == "joint" else []
            outputs = Outputs.concatenate(chunks)
            if seen:
                outputs = replace(outputs, cov=self._joint(process, torch.cat(seen)))
            return linked(_METHOD, outputs, self.likelihood, options)

    def each_chunk(self, data: Any, options: Options, visit: Visit) -> None:
        with self.pinned.in_use(options.seed):
            process = self._process(options)
            for batch, points in self._points(Reader(data, self.pinned.runner), options):
                outputs = self._marginal(process, points, options)
                visit(batch, linked(_METHOD, outputs, self.likelihood, options))

    def summary(self) -> str:
        count, width = self.learnt["points"].shape
        trained = "features of a network trained with it" if self._deep else "input columns"
        facts = {
            "kernel": f"{self.kernel}, on standardised {trained} ({width:,})",
            "inducing": f"{count:,} learnt points, for {self.examples:,} examples",
            "likelihood": repr(self.likelihood),
            "ELBO": f"{self.elbo:.1f}, a lower bound on the log evidence",
        }
        return table_of_facts(f"{self.title} posterior", facts)

    def encoded(self) -> Contents:
        header = storage.common_header(self) | {
            "kernel": self.kernel,
            "needs_features": self._deep,
            "shape": self.shape,
            "dtype": str(self.dtype).removeprefix("torch."),
            "arity": self.arity,
            "examples": self.examples,
            "elbo": self.elbo,
        }
        tensors = into("process", self.learnt) | into("features", self.features)
        tensors |= into("inputs", vars(self.inputs)) | into("outputs", vars(self.outputs))
        return header, tensors

    @classmethod
    def decoded(cls, contents: Contents, given: Given) -> Self:
        extra("gpytorch", "gp")
        header, tensors = contents
        if header["needs_features"] == (given.model is None):
            raise SublaceError(
                f"{given.source} was fitted with features=. Pass that network to load."
                if given.model is None
                else f"{given.source} was fitted without features=. Pass None as its model."
            )
        if given.model is None:
            given = replace(given, model=RawInputs(), forward=None)
        return cls(
            given.pinned(header),
            storage.likelihood_from(header, given.likelihood),
            header["kernel"],
            under("process", tensors),
            under("features", tensors),
            Units(**under("inputs", tensors)),
            Units(**under("outputs", tensors)),
            tuple(header["shape"]),
            {"float32": torch.float32, "float64": torch.float64}[header["dtype"]],
            header["arity"],
            header["examples"],
            header["elbo"],
        )

    @property
    def _deep(self) -> bool:
        return not isinstance(self.pinned.network.model, RawInputs)

    def _process(self, options: Options) -> Process:
        """A new one for each call, since GPyTorch keeps caches on it."""
        from sublace.gp.process import Process

        if options.method != "auto":
            raise SublaceError(
                f'A Gaussian process has no method="{options.method}". Leave method= out.'
            )
        return Process.restored(self.kernel, self._on_device(self.learnt))

    def _points(self, reader: Reader, options: Options) -> Iterator[tuple[Batch, Tensor]]:
        """Chunks, and what the kernel sees of them."""
        runner, weights = self.pinned.runner, self._on_device(self.features)
        units = Units(**self._on_device(vars(self.inputs)))
        budget = memory.budget(options.memory, runner.network.device)
        work = 64 * math.prod(self.shape) * sum(self.learnt["points"].shape)

        def size(batch: Batch) -> int:
            return runner.examples_that_fit(runner.footprint(batch).activations + work, budget)

        batches = tracked(reader, "Predicting", reader.expected_examples, options.progress)
        for chunk in runner.chunks(batches, size):
            yield chunk, units.standardised(runner(chunk, weights=weights))

    def _marginal(self, process: Process, points: Tensor, options: Options) -> Outputs:
        moments = Units(**self._on_device(vars(self.outputs))).restored(*process.marginals(points))
        mean, var = (each.to(self.dtype).reshape(len(points), *self.shape) for each in moments)
        groups = self.likelihood.coupled(mean).to(mean.device)
        if options.covariance is not None:
            return Outputs.from_covariance(mean, groups, var.reshape(len(var), -1).diag_embed())
        outputs, members = Outputs(mean, var, groups), groups.shape[1]
        if members <= COUPLED_OUTPUTS:
            return replace(outputs, blocks=outputs.grouped(var).diag_embed())
        centred = var * (1 - 2 / members) + var.mean(1, keepdim=True) / members
        return replace(outputs, centred_var=centred)

    def _joint(self, process: Process, points: Tensor) -> Tensor:
        """Its rows run over examples and then outputs."""
        rows, what = len(points) * math.prod(self.shape), "The joint covariance"
        memory.require(
            16 * rows * (rows + 2 * len(points)), points.device, what, "Pass fewer inputs."
        )
        between = process.covariance(points).permute(1, 2, 0)  # (example, example, output)
        scaled = (between * self.outputs.scale.to(between).square()).to(self.dtype)
        return scaled.diag_embed(dim1=1, dim2=3).reshape(rows, rows)

    def _on_device(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: t.to(self.pinned.network.device, copy=True) for name, t in tensors.items()}
