"""The backend of a deep mixed model, whose last layer has random effects for each group."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from sublace.base import memory
from sublace.base.errors import SublaceError
from sublace.base.files import Contents, add_prefix, select_prefix
from sublace.data.batch import Batch
from sublace.inference.mixed import Design, Effects
from sublace.jacobians.engine import Linearisation, RowDemand
from sublace.model.groups import Label, WithoutGroups, split_groups
from sublace.model.outputs import Outputs
from sublace.model.reader import Reader
from sublace.posteriors.base import LoadArguments, PosteriorBackend, Visit, Weights
from sublace.posteriors.summary import describe_subset, format_facts
from sublace.posteriors.weights import Report
from sublace.prediction.glm import full_jacobian
from sublace.prediction.options import Options
from sublace.prediction.prediction import Prediction, apply_link
from sublace.subsets import Subset
from sublace.subsets.storage import decode_subset, subset_header


def read_rows(
    linearisation: Linearisation, batches: Iterable[Batch], budget: int
) -> Iterator[tuple[Batch, Tensor, Tensor, list[Label]]]:
    """Yield each chunk with its output, its (example, output, weight) Jacobian and its groups."""

    def demand(output: Tensor) -> RowDemand:
        return RowDemand(output.numel(), True, 8 * len(linearisation.subset))

    for trace in linearisation.traces(batches, demand, budget):
        if len(labels := split_groups(trace.batch.inputs)[1]) != len(trace):
            raise trace.batch.error(f"there are {len(labels)} groups for {len(trace)} outputs.")
        yield trace.batch, trace.output, full_jacobian(trace).dense().transpose(0, 1), labels


@dataclass(frozen=True, eq=False)
class MixedBackend(PosteriorBackend):
    """A Gaussian over a last layer, and over the effects of the groups with these `labels`."""

    kind = "mixed_effects"
    title = "mixed-effects"

    arity: int
    """How many positional inputs there are, the groups included."""
    layer: Subset
    labels: list[Label]
    slopes: Tensor
    """The indices of the layer's weights that have an effect for each group."""
    effects: Effects
    report: Report

    @property
    def subset(self) -> Subset:
        return self.layer

    @property
    def prior_precision(self) -> float | dict[str, float] | Tensor:
        return self.report.prior_precision or self.refuse_missing("prior precision")

    @property
    def diagnostics(self) -> dict[str, float]:
        return dict(self.report.diagnostics)

    def log_evidence(self) -> float:
        return self.report.diagnostics["log_evidence"]

    def mean(self) -> Weights:
        with self.fitted.in_use(0):
            network = self.fitted.network
            shift = self.effects.shift.to(network.device, network.dtype)
            return self.layer.to(network.device).displaced(network.parameters, shift)

    def count_arguments(self) -> int:
        return self.arity

    def _predict(self, inputs: Any, options: Options, differentiable: bool) -> Prediction:
        if differentiable:
            self.refuse_missing("gradient in the inputs, so detach them")
        with self.fitted.in_use(options.seed):
            chunks, roots, labels = [], [], []
            reader = Reader(inputs, self.fitted.runner, self.arity)
            for _, outputs, own_roots, own_labels in self._run_chunks(reader, options):
                chunks.append(outputs)
                roots += [own_roots] if options.covariance == "joint" else []
                labels += own_labels
            outputs = Outputs.concatenate(chunks)
            if roots:
                outputs = replace(outputs, cov=_join_examples(roots, labels).to(outputs.mean))
            return self._apply_link(outputs, options)

    def _predict_chunks(self, data: Any, options: Options, visit: Visit) -> None:
        with self.fitted.in_use(options.seed):
            for batch, outputs, *_ in self._run_chunks(Reader(data, self.fitted.runner), options):
                visit(batch, self._apply_link(outputs, options))

    def _apply_link(self, outputs: Outputs, options: Options) -> Prediction:
        """Turn the distribution of the outputs into a prediction."""
        method = "glm" if options.method == "auto" else options.method
        return apply_link(method, outputs, self.likelihood, options)

    def _run_chunks(
        self, reader: Reader, options: Options
    ) -> Iterator[tuple[Batch, Outputs, tuple[Tensor, Tensor], list[Label]]]:
        """Yield each chunk with its outputs, the two roots of their covariance, and its groups."""
        if options.method not in ("auto", "glm", "map"):
            raise SublaceError(
                f'A mixed-effects posterior has no method="{options.method}". Use "glm" or "map".'
            )
        device = self.fitted.network.device
        effects = Effects(**{name: each.to(device) for name, each in vars(self.effects).items()})
        budget = memory.budget(options.memory, device)
        for batch, output, rows, labels in read_rows(self._engine, options.read(reader), budget):
            if type(labels[0]) is not type(self.labels[0]):
                raise batch.error(
                    f"a group is {labels[0]!r}, but those of the fit were like {self.labels[0]!r}, "
                    "so none would be known. Use integers in both, or text in both."
                )
            numbers = torch.tensor([self._numbers.get(each, len(self.labels)) for each in labels])
            flat = output.reshape(len(output), -1).double()
            design = Design(flat, rows.double(), self.slopes.to(device), numbers.to(device))
            shared, own = effects.whiten(design)
            change = design.change(effects.shift, effects.modes)
            weight = options.method != "map"
            mean = (flat + weight * change).to(output).view_as(output)
            covariance = weight * (shared @ shared.mT + own @ own.mT).to(output)
            groups = self.likelihood.output_groups(output).to(device)
            outputs = Outputs.from_covariance(mean, groups, covariance)
            outputs = outputs if options.covariance else replace(outputs, cov=None)
            options.show(batch)
            yield batch, outputs, (shared, own), labels

    @cached_property
    def _numbers(self) -> dict[Label, int]:
        """The number of each group that the fit saw, by its label."""
        return {label: number for number, label in enumerate(self.labels)}

    @cached_property
    def _engine(self) -> Linearisation:
        """The source of the layer's Jacobians, which keeps what it has verified between calls."""
        return Linearisation(self.fitted.runner, self.layer)

    def summary(self) -> str:
        facts = {"subset": describe_subset(self.layer, self.fitted.network)}
        facts |= {"likelihood": repr(self.likelihood)} | self.report.facts
        return format_facts("Mixed-effects posterior", facts)

    def _encode(self) -> Contents:
        header = self._common_header() | {
            "needs_forward": self.fitted.network.forward != WithoutGroups(None),
            "arity": self.arity,
            "subset": subset_header(self.layer),
            "labels": self.labels,
            "report": asdict(self.report),
        }
        return header, add_prefix("effects", vars(self.effects)) | {"slopes": self.slopes}

    @classmethod
    def decode(cls, contents: Contents, arguments: LoadArguments) -> Self:
        header, tensors = contents
        arguments.bind_model(header)  # which checks the user's own forward against the file
        grouped = replace(arguments, forward=WithoutGroups(arguments.forward))
        return cls(
            grouped.bind_model(header | {"needs_forward": True}),
            arguments.bind_likelihood(header),
            header["arity"],
            decode_subset(contents),
            header["labels"],
            tensors["slopes"],
            Effects(**select_prefix("effects", tensors)),
            Report(**header["report"]),
        )


def _join_examples(roots: list[tuple[Tensor, Tensor]], labels: list[Label]) -> Tensor:
    """Return the covariance across examples, in which two groups share the weights alone."""
    shared, own = (torch.cat(each).flatten(0, 1) for each in zip(*roots, strict=True))
    memory.require(32 * len(own) ** 2, own.device, "The joint covariance", "Pass fewer inputs.")
    numbers = {label: number for number, label in enumerate(labels)}
    groups = torch.tensor([numbers[label] for label in labels], device=own.device)
    groups = groups.repeat_interleave(len(own) // len(labels))
    return shared @ shared.T + (own @ own.T) * (groups[:, None] == groups)
