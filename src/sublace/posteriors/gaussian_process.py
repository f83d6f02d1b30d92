"""The backend of a Gaussian process, which predicts through its inducing points."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from sublace.base import memory
from sublace.base.errors import SublaceError, import_extra
from sublace.base.files import Contents, add_prefix, select_prefix
from sublace.data.batch import Batch
from sublace.data.scaling import Scaling
from sublace.inference.gp.columns import RawInputs, restore_moments, standardise_inputs
from sublace.model.outputs import COUPLED_OUTPUTS, Outputs
from sublace.model.reader import Reader
from sublace.posteriors.base import LoadArguments, PosteriorBackend, Visit
from sublace.posteriors.summary import format_facts
from sublace.prediction.options import Options
from sublace.prediction.prediction import Prediction, apply_link

if TYPE_CHECKING:
    from sublace.inference.gp.process import Process

_METHOD = "gp"
# The fields that a file's header holds as they are, under their own names.
_HEADER_FIELDS = "kernel", "arity", "examples", "elbo"


@dataclass(frozen=True, eq=False)
class ProcessBackend(PosteriorBackend):
    """A sparse variational Gaussian process, on raw inputs or on the features of a network."""

    kind = "gaussian_process"
    title = "Gaussian process"

    kernel: str
    learnt: Mapping[str, Tensor]
    """The inducing points and all else that the process learnt, from `Process.tensors`."""
    features: Mapping[str, Tensor]
    """Trained parameters and buffers, which take the place of the model's own."""
    inputs: Scaling[Tensor]
    """The standardisation of what the kernel sees."""
    outputs: Scaling[Tensor]
    """The standardisation of the outputs, which a prediction undoes."""
    shape: tuple[int, ...]
    """The shape of one example's output."""
    dtype: torch.dtype
    arity: int
    """How many positional arguments the network of features takes."""
    examples: int
    elbo: float
    """The evidence lower bound at the end of the fit."""

    @property
    def diagnostics(self) -> dict[str, float]:
        return {"elbo": self.elbo}

    def log_evidence(self) -> float:
        """Return the evidence lower bound, in place of the log marginal likelihood itself."""
        return self.elbo

    def count_arguments(self) -> int:
        return self.arity

    def _predict(self, inputs: Any, options: Options, differentiable: bool) -> Prediction:
        if differentiable:
            self.refuse_missing("gradient in the inputs, so detach them")
        with self.fitted.in_use(options.seed):
            process = self._restore_process(options)
            reader = Reader(inputs, self.fitted.runner, self.arity)
            chunks, seen = [], []
            for _, points in self._read_points(reader, options):
                chunks.append(self._predict_marginal(process, points, options))
                seen += [points] if options.covariance == "joint" else []
            outputs = Outputs.concatenate(chunks)
            if seen:
                outputs = replace(outputs, cov=self._joint_covariance(process, torch.cat(seen)))
            return apply_link(_METHOD, outputs, self.likelihood, options)

    def _predict_chunks(self, data: Any, options: Options, visit: Visit) -> None:
        with self.fitted.in_use(options.seed):
            process = self._restore_process(options)
            for batch, points in self._read_points(Reader(data, self.fitted.runner), options):
                outputs = self._predict_marginal(process, points, options)
                visit(batch, apply_link(_METHOD, outputs, self.likelihood, options))

    def summary(self) -> str:
        count, width = self.learnt["points"].shape
        trained = "features of a network trained with it" if self._has_features else "input columns"
        facts = {
            "kernel": f"{self.kernel}, on standardised {trained} ({width:,})",
            "inducing": f"{count:,} learnt points, for {self.examples:,} examples",
            "likelihood": repr(self.likelihood),
            "ELBO": f"{self.elbo:.1f}, a lower bound on the log evidence",
        }
        return format_facts(f"{self.title} posterior", facts)

    def _encode(self) -> Contents:
        header = self._common_header() | {name: getattr(self, name) for name in _HEADER_FIELDS}
        dtype = str(self.dtype).removeprefix("torch.")
        header |= {"needs_features": self._has_features, "shape": self.shape, "dtype": dtype}
        tensors = add_prefix("process", self.learnt) | add_prefix("features", self.features)
        tensors |= add_prefix("inputs", vars(self.inputs))
        return header, tensors | add_prefix("outputs", vars(self.outputs))

    @classmethod
    def decode(cls, contents: Contents, given: LoadArguments) -> Self:
        import_extra("gpytorch", "gp")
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
            given.bind_model(header),
            given.bind_likelihood(header),
            learnt=select_prefix("process", tensors),
            features=select_prefix("features", tensors),
            inputs=Scaling(**select_prefix("inputs", tensors)),
            outputs=Scaling(**select_prefix("outputs", tensors)),
            shape=tuple(header["shape"]),
            dtype={"float32": torch.float32, "float64": torch.float64}[header["dtype"]],
            **{name: header[name] for name in _HEADER_FIELDS},
        )

    @property
    def _has_features(self) -> bool:
        """Whether the kernel sees a network's features, and not the raw inputs."""
        return not isinstance(self.fitted.network.model, RawInputs)

    def _restore_process(self, options: Options) -> Process:
        """Check the options, and build the GPyTorch process from the learnt tensors.

        Each call needs a new one, since GPyTorch keeps caches on it.
        """
        from sublace.inference.gp.process import Process

        if options.method != "auto":
            raise SublaceError(
                f'A Gaussian process has no method="{options.method}". Leave method= out.'
            )
        return Process.restored(self.kernel, self._copy_to_device(self.learnt))

    def _read_points(self, reader: Reader, options: Options) -> Iterator[tuple[Batch, Tensor]]:
        """Yield each chunk of the inputs with the standardised points that the kernel sees."""
        runner, weights = self.fitted.runner, self._copy_to_device(self.features)
        units = Scaling(**self._copy_to_device(vars(self.inputs)))
        budget = memory.budget(options.memory, runner.network.device)
        work = 64 * math.prod(self.shape) * sum(self.learnt["points"].shape)

        def size(batch: Batch) -> int:
            return runner.examples_that_fit(runner.footprint(batch).activations + work, budget)

        for chunk in runner.chunks(options.read(reader), size):
            options.show(chunk)
            yield chunk, standardise_inputs(runner(chunk, weights=weights), units)

    def _predict_marginal(self, process: Process, points: Tensor, options: Options) -> Outputs:
        """Return the distribution of the outputs at these points, with no terms across examples."""
        units = Scaling(**self._copy_to_device(vars(self.outputs)))
        moments = restore_moments(units, *process.marginals(points))
        mean, var = (each.to(self.dtype).reshape(len(points), *self.shape) for each in moments)
        groups = self.likelihood.output_groups(mean).to(mean.device)
        if options.covariance is not None:
            return Outputs.from_covariance(mean, groups, var.reshape(len(var), -1).diag_embed())
        outputs, members = Outputs(mean, var, groups), groups.shape[1]
        if members <= COUPLED_OUTPUTS:
            return replace(outputs, blocks=outputs.grouped(var).diag_embed())
        centred = var * (1 - 2 / members) + var.mean(1, keepdim=True) / members
        return replace(outputs, centred_var=centred)

    def _joint_covariance(self, process: Process, points: Tensor) -> Tensor:
        """Return the covariance of all outputs at the points, by example and then by output."""
        rows = len(points) * math.prod(self.shape)
        needed = 16 * rows * (rows + 2 * len(points))
        memory.require(needed, points.device, "The joint covariance", "Pass fewer inputs.")
        between = process.covariance(points).permute(1, 2, 0)  # (example, example, output)
        scaled = (between * self.outputs.scale.to(between).square()).to(self.dtype)
        return scaled.diag_embed(dim1=1, dim2=3).reshape(rows, rows)

    def _copy_to_device(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Copy named tensors to the model's device."""
        return {name: t.to(self.fitted.network.device, copy=True) for name, t in tensors.items()}
