"""Builds the module of a posterior from example inputs, and measures how close it comes."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice

import numpy as np
import torch
from torch import Tensor, nn

from sublace.base.errors import SublaceError
from sublace.calibration.distances import Distances, find_distances
from sublace.calibration.rows import count_rows, deal_rows
from sublace.calibration.shifts import REFUSALS, change_main_input, list_changes
from sublace.calibration.step import Step
from sublace.data.batch import Batch, tensor_leaves
from sublace.model.network import copy_model
from sublace.model.outputs import Outputs
from sublace.model.probing import nearly_equal
from sublace.model.wrappers import strip_wrappers
from sublace.prediction.guarantees import Guarantees
from sublace.prediction.options import Options
from sublace.prediction.prediction import Prediction
from sublace.problem import Problem
from sublace.serving.distilled import DistilledVariance, NoVariance
from sublace.serving.last_layer import LastLayer
from sublace.serving.module import Pass, Reading, ServedModel, Thresholds
from sublace.structures import Structure

_ROWS = 32, 1024
_HELD_OUT_SHARE = 5
_LEVEL = 0.9
# A distilled variance is too rough to gain from the usual number of draws of the logits.
_FEW_DRAWS = 32


@dataclass(frozen=True, eq=False)
class Teacher:
    """A posterior to be served, and a `problem` whose data are the example inputs."""

    problem: Problem
    predict: Callable[[Batch], Prediction]
    steps: Sequence[Step]
    weights: dict[str, Tensor]
    """The posterior's mean of each parameter or buffer, where that is not the model's own."""
    structure: Structure | None
    """A Laplace posterior's Gaussian."""
    certain: bool
    """Whether it is a network alone, whose outputs have no variance."""

    def build(self, level: float | None, risk: float | None) -> ServedModel:
        """Return its module, whose guarantees are at this `level` and `risk`."""
        runner, likelihood = self.problem.runner, self.problem.likelihood
        thresholds = self._set_thresholds(level, risk)
        held_out, fitted = self._divide()
        few, model = runner.sample(fitted[0]), self._copy_model()
        reading = self._plan_reading(few, find_distances(self.steps))
        if self.structure is not None and reading.distances is None:
            warnings.warn(
                "This posterior's novelty takes a backward pass, so the module's is only its "
                "entropy or variance. Fit with validation=, or use sublace.calibrate.",
                stacklevel=1,
            )
        spread: Callable[[Pass], Outputs]
        if exact := self.structure and LastLayer.find(runner, few, likelihood, self.structure):
            reading, spread, options = replace(reading, head=exact.weight), exact, Options()
        elif self.certain:
            spread, options = NoVariance(likelihood), Options(samples=2)
        else:
            reading, spread = self._distil(model, reading, fitted)
            options = Options(samples=_FEW_DRAWS)
        self._check_copy(model, reading, few)
        module = ServedModel(model, reading, spread, self.steps, options, thresholds)
        module.fidelity = self._compare(module, held_out or fitted)
        return module

    def _divide(self) -> tuple[list[Batch], list[Batch]]:
        """Return the example inputs that measure the module, and those that it may be fitted to."""
        problem, runner = self.problem, self.problem.runner
        if not runner.divisible(problem.data.first):
            raise SublaceError(
                "The model fails on a few rows of the example inputs. Leave out any targets, and "
                "see that the first axis of each input counts the examples."
            )
        rows = problem.draw_rows(problem.data, self._affordable)
        held_out, *others = deal_rows(rows, runner, _HELD_OUT_SHARE, problem.seed)
        fitted = list(chain(*others))
        parts = (held_out, fitted) if count_rows(fitted) > 1 else ([], rows)
        first, second = (list(runner.forward_chunks(part, problem.budget, 12)) for part in parts)
        return first, second

    @property
    def _affordable(self) -> int:
        """How many inputs the posterior may be asked to predict, and as many changed copies."""
        outputs = min(self.problem.sample_output.numel(), 16)
        return int(np.clip(2 * self.problem.affordable_rows // outputs, *_ROWS))

    def _copy_model(self) -> nn.Module:
        """Return a frozen copy of the model in eval mode, at the posterior's mean."""
        model = copy_model(strip_wrappers(self.problem.network.model))
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule):
                raise SublaceError("A module cannot see into TorchScript. Fit the plain model.")
            module.training = False
        model.requires_grad_(False)
        tensors = dict(chain(model.named_parameters(), model.named_buffers()))
        for name, value in self.weights.items():
            tensors[name].copy_(value)
        return model

    def _plan_reading(self, few: Batch, distances: Distances | None) -> Reading:
        """Return the way to run the copy on inputs like these `few`."""
        network, mask = self.problem.network, few.padding_mask
        keyed = few.inputs.items() if isinstance(few.inputs, Mapping) else ()
        places = chain(keyed, enumerate(tensor_leaves(few.inputs)))
        place = next((key for key, each in places if each is mask and mask is not None), None)
        axes, likelihood = self.problem.sample_output.dim(), self.problem.likelihood
        return Reading(network.caller, network.results, likelihood, axes, place, distances)

    def _distil(
        self, model: nn.Module, reading: Reading, batches: list[Batch]
    ) -> tuple[Reading, DistilledVariance]:
        """Fit a variance to the posterior's on some batches, and on changed copies of them."""
        runner, likelihood = self.problem.runner, self.problem.likelihood
        if (rows := count_rows(batches)) < _ROWS[0] // 2:
            warnings.warn(
                f"The module's variance is distilled from only {rows} inputs, and so is rough. "
                "Pass a few hundred that are like those to be predicted.",
                stacklevel=1,
            )
        if reading.distances is None:
            reading = replace(reading, distances=Distances.fit(runner, likelihood, batches, False))
        taught = chain(((b, self.predict(b)) for b in batches), self._predict_changes(batches))
        data = [(reading(model, runner.inputs(b)), p._predictive.outputs) for b, p in taught]
        return reading, DistilledVariance.fit(likelihood, data)

    def _predict_changes(self, batches: list[Batch]) -> Iterator[tuple[Batch, Prediction]]:
        """Yield changed copies of some of the inputs, each with the posterior's prediction."""
        problem, random = self.problem, torch.Generator().manual_seed(self.problem.seed)
        embeds = any(isinstance(m, nn.Embedding) for m in problem.network.model.modules())
        changes = list_changes(batches[0], False, embeds)
        each = max(2, self._affordable // max(1, len(changes)))
        pieces = [b[start : start + each] for b in batches for start in range(0, len(b), each)]
        count = max(len(changes), math.ceil(self._affordable / len(pieces[0])))
        for change, piece in islice(zip(cycle(changes), cycle(pieces)), count):
            with suppress(*REFUSALS):
                changed = change_main_input(change, piece, random)
                yield changed, self.predict(changed)

    def _set_thresholds(self, level: float | None, risk: float | None) -> Thresholds:
        """Return the thresholds that were asked for, and by default that of a level of 0.9."""
        guarantees = next((step for step in self.steps if isinstance(step, Guarantees)), None)
        if guarantees is None:
            if level or risk:
                raise SublaceError(
                    "This posterior has no guarantees, so level and risk mean nothing. Fit with "
                    "validation= or use sublace.calibrate."
                )
            return Thresholds()
        if risk and self.problem.likelihood.tunable != "logits":
            raise SublaceError("A regression has no error rate to keep under risk. Use level.")
        if self.structure is None and not self.certain:
            warnings.warn(
                "The module only imitates this posterior's sampled networks, so its guarantees are "
                "approximate. Those of a Laplace posterior or of one network are exact.",
                stacklevel=1,
            )
        level = level or (_LEVEL if guarantees.supports(_LEVEL) else None)
        return Thresholds(
            guarantees.threshold(level) if level else None,
            guarantees.least_confidence(risk) if risk else None,
        )

    def _check_copy(self, model: nn.Module, reading: Reading, few: Batch) -> None:
        """Refuse a copy of the model in which the module does not see what `predict` does."""
        runner = self.problem.runner
        seen, epsilon = (
            reading(model, runner.inputs(few)),
            torch.finfo(runner.network.input_dtype).eps,
        )
        same = nearly_equal(seen.output, runner(few, weights=self.weights).to(seen.output), epsilon)
        if reading.distances and seen.features is not None and not self.weights:
            features = reading.distances.observe(runner, reading.likelihood, few)
            same = same and nearly_equal(seen.features, features, epsilon)
        if not same or (reading.head and seen.head_input is None):
            raise SublaceError(
                "A copy of the model does not compute as the model does, as when forward= or a "
                "hook reaches the original through a closure. Reach its layers through self."
            )

    def _compare(self, module: ServedModel, batches: list[Batch]) -> dict[str, float]:
        """Return each field's mean relative gap from the posterior's."""
        pairs = defaultdict[str, list[Tensor]](list)
        for batch in batches:
            served, prediction = module(self.problem.runner.inputs(batch)), self.predict(batch)
            for name in {"probs", "mean", "total", "epistemic"} & served.keys():
                ours, own = served[name], getattr(prediction, name)
                both = torch.stack([(ours - own).abs(), ours.abs().maximum(own.abs())])
                pairs[name].append(both.reshape(2, len(batch), -1).mean(2))
        return {name: _relative_gap(*torch.cat(pairs[name], 1)) for name in sorted(pairs)}


def _relative_gap(gaps: Tensor, sizes: Tensor) -> float:
    """Return the mean of the examples' gaps, each over its own size or the mean size if larger."""
    return float((gaps / sizes.maximum(sizes.mean()).clamp(min=1e-30)).mean())
