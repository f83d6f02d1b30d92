"""Chooses a predictive, and runs it over chunks of inputs."""

import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sublace import memory
from sublace.curvature.record import Fit
from sublace.data.batch import Batch
from sublace.errors import SublaceError
from sublace.jacobians.engine import Load, Trace
from sublace.jacobians.factored import SLAB
from sublace.likelihoods import Categorical
from sublace.likelihoods.base import COUPLED_OUTPUTS
from sublace.predictive import glm
from sublace.predictive.differentiable import in_inputs
from sublace.predictive.head import closed_form
from sublace.predictive.linearised import Directions, most_predictive, pushforwards
from sublace.predictive.linking import linked
from sublace.predictive.moments import from_columns
from sublace.predictive.novelty import InUse, LaterNovelty
from sublace.predictive.options import Options
from sublace.predictive.outputs import Outputs
from sublace.predictive.prediction import Prediction
from sublace.predictive.sampled import sampled_networks
from sublace.progress import tracked
from sublace.ranks import Ranks
from sublace.reader import Reader
from sublace.structures import Implicit

_WEIGHT_DRAWS = 100
# "auto" is the closed form up to this many outputs, or while their passes touch this many bytes.
_FEW_OUTPUTS = 128
_LITTLE_WORK = 2**28

Chunks = Iterator[tuple[Batch, Outputs]]


def predict(
    fit: Fit, inputs: Any, options: Options, differentiable: bool, in_use: InUse
) -> Prediction:
    """`in_use` gives the fit again later, if the prediction's novelty is asked for."""
    runner = fit.linearisation.runner

    def predictor(inputs: Any) -> Predictor:
        return Predictor(fit, Reader(inputs, runner, fit.record.arity, digested=True), options)

    if not differentiable:
        plain = predictor(inputs)
        return plain.linked(plain.outputs(), LaterNovelty(in_use, plain.inputs, options))
    if options.method not in ("auto", "glm", "map"):
        raise SublaceError(
            f'The inputs require a gradient, which method="{options.method}" does not give. Use '
            '"glm", or detach the inputs.'
        )
    options = replace(options, method="glm" if options.method == "auto" else options.method)
    borrowed = partial(runner.network.borrowed_for_second_order, fit.structure.subset.names)
    with sdpa_kernel(SDPBackend.MATH):
        outputs = in_inputs(lambda private: predictor(private).outputs(), inputs, borrowed)
    plain = predictor(inputs)
    deque(plain.inputs, maxlen=0)  # for their digest
    return plain.linked(outputs, LaterNovelty(in_use, plain.inputs, options))


@dataclass(frozen=True, eq=False)
class Predictor:
    fit: Fit
    inputs: Reader
    options: Options

    def outputs(self) -> Outputs:
        """Of all the inputs together."""
        covariance = self.options.covariance
        if covariance == "joint" and self.method == "glm":
            traces = list(self._traces())
            return glm.joint(traces, self.fit.structure, self._groups(traces[0].output))
        outputs = Outputs.concatenate([outputs for _, outputs in self.by_chunk()])
        if covariance is None or outputs.root is None:
            return outputs
        return glm.from_root(outputs, across_examples=covariance == "joint")

    def by_chunk(self) -> Chunks:
        run = {"map": self._map, "glm": self._glm, "mc": self._mc}.get(self.method, self._pushed)
        for batch, outputs in run():
            batch.refuse(
                ~outputs.var.isfinite(),
                "the variance is NaN or infinite: the model has no finite derivative at an input.",
            )
            yield batch, outputs

    def linked(self, outputs: Outputs, novelty: LaterNovelty | None = None) -> Prediction:
        if self.method == "map":
            return linked(self.method, outputs, self.fit.likelihood, self.options)
        scale = self.fit.calibration.scale
        return linked(self.method, outputs, self.fit.likelihood, self.options, scale, novelty)

    @cached_property
    def method(self) -> str:
        if self.options.method != "auto":  # the mean is the trained network
            return "map" if self.options.method == "mean" else self.options.method
        footprint = self.fit.linearisation.runner.footprint(self.inputs.first)
        outputs = footprint.output.numel()
        work = outputs * (footprint.activations + 4 * len(self.fit.structure.subset))
        return (
            "glm" if outputs <= _FEW_OUTPUTS or work <= _LITTLE_WORK or self._is_head else "mc_glm"
        )

    def _map(self) -> Chunks:
        runner = self.fit.linearisation.runner
        for chunk in runner.forward_chunks(self._batches(), self._budget):
            mean = runner(chunk).to(runner.network.dtype)
            zero = torch.zeros_like(mean)
            yield chunk, Outputs(mean, zero, self._groups(mean), centred_var=zero)

    def _glm(self) -> Chunks:
        structure = self.fit.structure
        for trace in self._traces():
            groups = self._groups(trace.output)
            outputs = closed_form(trace, structure, groups) if self._is_head else None
            if self.options.covariance is not None:
                outputs = glm.between_outputs(trace, structure, groups)
            elif outputs is None:
                outputs = glm.marginal(trace, structure, groups, self._budget, self._needs_blocks)
            yield trace.batch, outputs

    def _pushed(self) -> Chunks:
        directions = self._draws() if self.method == "mc_glm" else self._axes()
        scale = directions.count**-0.5 if self.method == "mc_glm" else 1.0
        if keep := self.options.covariance is not None or self._needs_blocks:
            self._require_columns(directions.count)
        chunks = pushforwards(
            self.fit.linearisation, self._batches(), self._sample, directions.count, self._budget
        )
        for batch, mean, push in chunks:
            step = max(1, SLAB // mean.numel())
            columns = (push(some) * scale for block in directions for some in block.split(step))
            yield batch, from_columns(mean, self._groups(mean), columns, keep)

    def _mc(self) -> Chunks:
        draws, linearisation = self._draws(), self.fit.linearisation
        self._require_columns(draws.count)
        keep, held = self.options.covariance is not None, 4 * draws.count
        for chunk in linearisation.runner.forward_chunks(self._batches(), self._budget, held):
            groups = self._groups(linearisation.runner.footprint(chunk).output)
            yield chunk, sampled_networks(linearisation, chunk, draws, groups, keep)

    def _draws(self) -> Directions:
        structure, count = self.fit.structure, self.options.samples or _WEIGHT_DRAWS
        if isinstance(structure, Implicit) and count > structure.columns:
            count = structure.columns
            if self.options.samples:
                warnings.warn(
                    f"This posterior holds only {count} draws, and all are used.", stacklevel=1
                )
        make = partial(structure.sample, count, self.options.seed)
        return Directions(make, count, self._direction_bytes, self._budget)

    def _axes(self) -> Directions:
        structure, options = self.fit.structure, self.options
        affordable = max(1, min(_WEIGHT_DRAWS, self._budget // (4 * self._direction_bytes)))
        count = min(options.rank or options.samples or affordable, structure.columns)
        if options.directions == "predictive":
            linearisation = self.fit.linearisation
            found = most_predictive(
                linearisation, structure, self.inputs, count, options.seed, self._budget, Ranks()
            )
            return Directions(lambda: iter([found]), count, 0, self._budget)
        make = partial(structure.principal_axes, count, options.directions == "covariance")
        return Directions(make, count, self._direction_bytes, self._budget)

    def _traces(self) -> Iterator[Trace]:
        def load(output: Tensor) -> Load:
            groups = self._groups(output)
            passes = 1 if self._is_head else min(groups.numel(), COUPLED_OUTPUTS)
            if self.options.covariance is not None:
                passes = groups.numel()
            elif self._needs_blocks:
                passes = max(passes, groups.shape[1])
            return Load(passes, self.fit.structure.reads_dense_rows, self.fit.structure.row_cost)

        return self.fit.linearisation.traces(self._batches(), load, self._budget)

    def _batches(self) -> Iterator[Batch]:
        return tracked(
            self.inputs, "Predicting", self.inputs.expected_examples, self.options.progress
        )

    def _groups(self, output: Tensor) -> Tensor:
        return self.fit.likelihood.coupled(output).to(output.device)

    def _require_columns(self, count: int) -> None:
        needed = 3 * count * self._sample.nbytes * (self.inputs.expected_examples or 1)
        remedy = 'Pass fewer inputs or samples, or use method="mc_glm" with its default link.'
        memory.require(needed, self._sample.device, f"Keeping {count} draws of the outputs", remedy)

    @cached_property
    @torch.no_grad()
    def _is_head(self) -> bool:
        """Whether there are many outputs, and a closed form that gives all that is asked for."""
        groups, linearisation = self._groups(self._sample), self.fit.linearisation
        wide_blocks = self._needs_blocks and groups.shape[1] > COUPLED_OUTPUTS
        if groups.numel() <= COUPLED_OUTPUTS or wide_blocks or self.options.covariance is not None:
            return False
        if len(linearisation.subset.parts) > 2:
            return False
        trace = linearisation.trace(linearisation.runner.sample(self.inputs.first))
        return closed_form(trace, self.fit.structure, groups) is not None

    @property
    def _sample(self) -> Tensor:
        return self.fit.linearisation.runner.footprint(self.inputs.first).output

    @property
    def _needs_blocks(self) -> bool:
        return self.options.link == "mc" and isinstance(self.fit.likelihood, Categorical)

    @property
    def _direction_bytes(self) -> int:
        return len(self.fit.structure.subset) * self.fit.structure.like.element_size()

    @property
    def _budget(self) -> int:
        return memory.budget(self.options.memory, self.fit.linearisation.runner.network.device)
