"""Chooses how a Laplace posterior predicts, and runs that method over chunks of the inputs."""

import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from sublace.base import memory
from sublace.base.errors import SublaceError
from sublace.base.memory import SLAB
from sublace.base.ranks import Ranks
from sublace.base.transfers import send
from sublace.data.batch import Batch
from sublace.jacobians.engine import RowDemand, Trace
from sublace.model.borrowing import unfused_attention
from sublace.model.outputs import COUPLED_OUTPUTS, Outputs
from sublace.model.reader import Reader
from sublace.prediction import glm
from sublace.prediction.columns import outputs_from_columns
from sublace.prediction.differentiable import differentiate_in_inputs
from sublace.prediction.head import predict_from_head
from sublace.prediction.linearised import Directions, find_predictive_directions, linearise_chunks
from sublace.prediction.moments.predictive import MomentPass
from sublace.prediction.novelty import InUse, LazyNovelty
from sublace.prediction.options import Options
from sublace.prediction.prediction import Prediction, apply_link
from sublace.prediction.sampled import Drift, is_linear, outputs_from_draws, run_sampled_networks
from sublace.prediction.top_classes import MOST_PROBES, ROWS, TopClasses
from sublace.structures import Diagonal
from sublace.structures.record import Fit

_WEIGHT_DRAWS = 100
# "auto" is the closed form up to this many outputs, or while their passes touch this many bytes.
_FEW_OUTPUTS = 128
_LITTLE_WORK = 2**28

Chunks = Iterator[tuple[Batch, Outputs]]


def predict(
    fit: Fit, inputs: Any, options: Options, differentiable: bool, in_use: InUse
) -> Prediction:
    """Predict all the inputs under a Laplace posterior's `fit`, before any calibration.

    If `differentiable` is set, the prediction has gradients in the inputs. `in_use` gives the fit
    again later, if the prediction's novelty is asked for.
    """
    runner = fit.linearisation.runner

    def predictor(inputs: Any) -> Predictor:
        reader = Reader(inputs, runner, fit.record.arity, digested=options.lazy_novelty)
        return Predictor(fit, reader, options)

    def finish(plain: Predictor, outputs: Outputs) -> Prediction:
        novelty = LazyNovelty(in_use, plain.inputs, replace(options, watchers=()))
        return plain.to_prediction(outputs, novelty if options.lazy_novelty else None)

    if not differentiable:
        plain = predictor(inputs)
        return finish(plain, plain.outputs())
    if options.method not in ("auto", "glm", "map"):
        raise SublaceError(
            f'The inputs require a gradient, which method="{options.method}" does not give. Use '
            '"glm", or detach the inputs.'
        )
    options = replace(options, method="glm" if options.method == "auto" else options.method)
    borrowed = partial(runner.network.borrowed_for_second_order, fit.structure.subset.names)
    with unfused_attention():
        outputs = differentiate_in_inputs(lambda x: predictor(x).outputs(), inputs, borrowed)
    plain = predictor(inputs)
    deque(plain.inputs, maxlen=0)  # for their digest
    return finish(plain, outputs)


@dataclass(frozen=True, eq=False)
class Predictor:
    """One call to predict: a Laplace posterior's fit, the inputs and the user's options."""

    fit: Fit
    inputs: Reader
    options: Options

    def outputs(self) -> Outputs:
        """Return the distribution of the outputs of all the inputs together."""
        covariance = self.options.covariance
        if covariance == "joint" and self.method == "glm":
            traces = []
            for trace in self._trace_chunks():
                self.options.show(trace.batch)
                traces.append(trace)
            return glm.predict_joint(traces, self.fit.structure, self._groups(traces[0].output))
        outputs = Outputs.concatenate([outputs for _, outputs in self.predict_chunks()])
        return glm.with_root_covariance(outputs, covariance)

    def predict_chunks(self) -> Chunks:
        """Yield each chunk of the inputs with the distribution of its outputs."""
        runs = {
            "map": self._run_map,
            "glm": self._run_glm,
            "top_glm": self._run_top_classes,
            "mc": self._run_mc,
            "moments": self._run_moments,
        }
        for batch, outputs in runs.get(self.method, self._run_directions)():
            batch.refuse(
                ~outputs.var.isfinite(),
                "the variance is NaN or infinite: the model has no finite derivative at an input.",
            )
            self.options.show(batch)
            yield batch, outputs

    def to_prediction(self, outputs: Outputs, novelty: LazyNovelty | None = None) -> Prediction:
        """Turn outputs into a prediction, which takes `novelty` unless the method is `"map"`."""
        prediction = apply_link(self.method, outputs, self.fit.likelihood, self.options)
        return prediction if self.method == "map" else replace(prediction, _novelty=novelty)

    @cached_property
    def method(self) -> str:
        """The method that runs. For `"auto"` it is `"glm"` where cheap, and else an estimate."""
        if self.options.method != "auto":  # the mean is the trained network
            return "map" if self.options.method == "mean" else self.options.method
        footprint = self.fit.linearisation.runner.footprint(self.inputs.first)
        outputs = footprint.output.numel()
        work = outputs * (footprint.activations + 4 * len(self.fit.structure.subset))
        cheap = outputs <= _FEW_OUTPUTS or work <= _LITTLE_WORK or self._is_head
        if cheap:
            return "glm"
        plain = self.options.link in ("auto", "shared_probit") and self.options.samples is None
        return "top_glm" if plain and self.fit.record.top_classes and self._suits_top else "mc_glm"

    def _run_map(self) -> Chunks:
        """Yield each chunk with the trained network's outputs, whose variance is zero."""
        runner = self.fit.linearisation.runner
        for chunk in runner.forward_chunks(self.options.read(self.inputs), self._budget):
            mean = runner(chunk).to(runner.network.dtype)
            zero = torch.zeros_like(mean)
            yield chunk, Outputs(mean, zero, self._groups(mean), centred_var=zero)

    def _run_glm(self) -> Chunks:
        """Yield each chunk with the linearised network's outputs, in closed form."""
        structure, keep_blocks = self.fit.structure, self._needs_blocks
        for trace in self._trace_chunks():
            groups = self._groups(trace.output)
            outputs = predict_from_head(trace, structure, groups) if self._is_head else None
            if self.options.covariance is not None:
                outputs = glm.predict_output_covariance(trace, structure, groups)
            elif outputs is None:
                outputs = glm.predict_marginal(trace, structure, groups, self._budget, keep_blocks)
            yield trace.batch, outputs

    def _run_top_classes(self) -> Chunks:
        """Yield each chunk with its top classes' own variances, and one that the others share."""
        if not self._suits_top:
            raise SublaceError(
                'method="top_glm" is for one softmax an example, over three classes or more, and '
                'gives neither a covariance nor link="mc". Use "glm" or "mc_glm".'
            )
        top = TopClasses(self.fit.structure, self.options.samples or MOST_PROBES, self.options.seed)
        for trace in self._trace_chunks():
            yield trace.batch, top.predict(trace, self._groups(trace.output))
        top.warn()

    def _run_directions(self) -> Chunks:
        """Yield each chunk with its outputs under `"mc_glm"` or `"lr_glm"`.

        Both push directions in weight space through the linearised network, and sum the squares.
        """
        directions = self._draw_weights() if self.method == "mc_glm" else self._find_axes()
        count, linearisation = directions.count, self.fit.linearisation
        scale = count**-0.5 if self.method == "mc_glm" else 1.0
        if keep := self.options.covariance is not None or self._needs_blocks:
            self._require_columns(count)
        batches = self.options.read(self.inputs)
        chunks = linearise_chunks(linearisation, batches, self._sample_output, count, self._budget)
        for batch, mean, push in chunks:
            step = max(1, SLAB // mean.numel())
            columns = (push(some) * scale for block in directions for some in block.split(step))
            yield batch, outputs_from_columns(mean, self._groups(mean), columns, keep)

    def _run_mc(self) -> Chunks:
        """Yield each chunk with the real network's outputs under draws of the weights."""
        draws, linearisation = self._draw_weights(), self.fit.linearisation
        runner, keep = linearisation.runner, self.options.covariance is not None
        self._require_columns(draws.count)
        linear, drift = is_linear(linearisation, runner.sample(self.inputs.first)), Drift()
        batches = self.options.read(self.inputs)
        for chunk in runner.forward_chunks(
            batches, self._budget // (4 if linear else 1), 4 * draws.count
        ):
            trained, sampled = run_sampled_networks(linearisation, chunk, draws, linear)
            drift.add(self.fit.likelihood, trained, sampled)
            yield chunk, outputs_from_draws(sampled, self._groups(trained), keep)
        if not linear:
            drift.warn()

    def _run_moments(self) -> Chunks:
        """Yield each chunk with the moments of its outputs, which are carried layer by layer.

        Correlated weights would lose their correlations on the way, and with them most of what the
        data have taught. Their share of the variance is that of the linearised network.
        """
        structure, runner = self.fit.structure, self.fit.linearisation.runner
        options = Options(seed=self.options.seed, memory=self.options.memory, progress=False)

        def linearised(chunk: Batch) -> Outputs:
            return Predictor(self.fit, Reader([chunk], runner, chunk.arity), options).outputs()

        moments = MomentPass(runner, self.fit.likelihood, correlated=linearised)
        if isinstance(structure, Diagonal) and structure.subset.support is structure.subset:
            independent = structure.subset, structure.variances()
            moments = MomentPass(runner, self.fit.likelihood, independent=independent)
        return moments.predict_chunks(self.inputs, self.options)

    def _draw_weights(self) -> Directions:
        """Draw changes of the weights from the posterior, the same for every chunk."""
        structure, count = self.fit.structure, self.options.samples or _WEIGHT_DRAWS
        if structure.holds_draws and count > structure.columns:
            count = structure.columns
            if self.options.samples:
                message = f"This posterior holds only {count} draws, and all are used."
                warnings.warn(message, stacklevel=1)
        make = partial(structure.sample, count, self.options.seed)
        return Directions(make, count, self._direction_bytes, self._budget)

    def _find_axes(self) -> Directions:
        """Find the directions for `"lr_glm"`, each scaled by its standard deviation."""
        structure, options = self.fit.structure, self.options
        affordable = max(1, min(_WEIGHT_DRAWS, self._budget // (4 * self._direction_bytes)))
        count = min(options.rank or options.samples or affordable, structure.columns)
        if options.directions == "predictive":
            linearisation = self.fit.linearisation
            found = find_predictive_directions(
                linearisation, structure, self.inputs, count, options.seed, self._budget, Ranks()
            )
            return Directions(lambda: iter([found]), count, 0, self._budget)
        make = partial(structure.principal_axes, count, options.directions == "covariance")
        return Directions(make, count, self._direction_bytes, self._budget)

    def _trace_chunks(self) -> Iterator[Trace]:
        """Record the forward pass of each chunk, sized for the Jacobian rows that it will need."""

        def demand(output: Tensor) -> RowDemand:
            groups, structure = self._groups(output), self.fit.structure
            passes = 1 if self._is_head else min(groups.numel(), COUPLED_OUTPUTS)
            if self.method == "top_glm":
                passes = ROWS
            elif self.options.covariance is not None:
                passes = groups.numel()
            elif self._needs_blocks:
                passes = max(passes, groups.shape[1])
            return RowDemand(passes, structure.reads_dense_rows, structure.row_cost)

        return self.fit.linearisation.traces(self.options.read(self.inputs), demand, self._budget)

    def _groups(self, output: Tensor) -> Tensor:
        """Return the likelihood's (group, member) indices of outputs, on the output's device."""
        return send(self.fit.likelihood.output_groups(output), output.device)

    def _require_columns(self, count: int) -> None:
        """Raise an error unless memory holds `count` draws of the outputs of all the inputs."""
        output = self._sample_output
        needed = 3 * count * output.nbytes * (self.inputs.expected_examples or 1)
        remedy = 'Pass fewer inputs or samples, or use method="mc_glm" with its default link.'
        memory.require(needed, output.device, f"Keeping {count} draws of the outputs", remedy)

    @cached_property
    @torch.no_grad()
    def _is_head(self) -> bool:
        """Whether the outputs are many, and an output layer's closed form serves the request."""
        groups, linearisation = self._groups(self._sample_output), self.fit.linearisation
        wide_blocks = self._needs_blocks and groups.shape[1] > COUPLED_OUTPUTS
        if groups.numel() <= COUPLED_OUTPUTS or wide_blocks or self.options.covariance is not None:
            return False
        if len(linearisation.subset.parts) > 2:  # more than a weight and its bias
            return False
        trace = linearisation.trace(linearisation.runner.sample(self.inputs.first))
        return predict_from_head(trace, self.fit.structure, groups) is not None

    @property
    def _suits_top(self) -> bool:
        """Whether the output is one softmax, of which no covariance is wanted."""
        groups, members = self._groups(self._sample_output).shape
        marginal = self.options.covariance is None and not self._needs_blocks
        return self.fit.likelihood.shift_invariant and groups == 1 and members > 2 and marginal

    @property
    def _sample_output(self) -> Tensor:
        """One example's output, which shows the shape, dtype and device of the others."""
        return self.fit.linearisation.runner.footprint(self.inputs.first).output

    @property
    def _needs_blocks(self) -> bool:
        """Whether the link needs each group's whole covariance, as sampling a softmax does."""
        return self.options.link == "mc" and self.fit.likelihood.shift_invariant

    @property
    def _direction_bytes(self) -> int:
        """The bytes that one direction in weight space takes."""
        return len(self.fit.structure.subset) * self.fit.structure.like.element_size()

    @property
    def _budget(self) -> int:
        """The bytes of working memory that the prediction may use."""
        return memory.budget(self.options.memory, self.fit.linearisation.runner.network.device)
