"""Fits the steps of a calibration, each on the rows that it may see.

The training data give the reference for `Distances`. Half of the validation data fit the
correction, and the other half, which nothing has been fitted to, set the guarantees. Without
training data, the validation data are cut in three.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sublace.base.progress import track_steps
from sublace.calibration.conformal import Conformal
from sublace.calibration.distances import Distances
from sublace.calibration.labels import LabelRows, Soften
from sublace.calibration.rows import count_rows, deal_rows, deal_thinly, thin_rows
from sublace.calibration.scale import Scale
from sublace.calibration.shifts import (
    REFUSALS,
    Change,
    Shift,
    apply_own_shift,
    change_main_input,
    list_changes,
)
from sublace.calibration.step import Step, apply_steps
from sublace.calibration.values import Hedge, Labelled, can_hedge
from sublace.data.batch import Batch, map_leaves, tensor_leaves
from sublace.data.pairs import unpair
from sublace.prediction.guarantees import MOST_VALIDATION_ROWS
from sublace.prediction.prediction import Prediction
from sublace.problem import Problem

_MOST_REFERENCE_ROWS = 5000
# The class probabilities that the correction of a classifier is fitted to, over all the copies.
_MOST_ENTRIES = 2**24
_FEWEST_ROWS = 2
_ALWAYS_AFFORDABLE = 8
_REWARD_SCALES = np.geomspace(1 / 32, 32, 101)

Predict = Callable[[list[Batch], bool], list[tuple[Batch, Prediction]]]
"""Predicts labelled batches in chunks, uncalibrated. The flag says if the variance is needed."""


@dataclass(frozen=True, eq=False)
class Calibrator:
    """The data of a `problem`, and the posterior whose predictions are to be corrected."""

    problem: Problem
    predict: Predict
    from_mean: bool
    """Whether the mean of the outputs is the network's own, and needs no variance to find."""
    random: torch.Generator

    def fit(self, shifts: list[Shift | str], has_data: bool, scale_noise: bool) -> list[Step]:
        """Return the steps, or none if the validation data are too few to divide.

        Args:
            shifts: The user's own functions, and `"auto"` for the built-in changes.
            has_data: Whether the problem's `data` are training data, and not the validation data.
            scale_noise: Whether a regression's noise is still to be tuned.
        """
        problem = self.problem
        held_out, tuning, reference = self._divide(has_data)
        if min(map(count_rows, (held_out, tuning, reference))) < _FEWEST_ROWS:
            return []
        if problem.likelihood.of_single_inputs is not None:
            return self._fit_rewards(held_out, tuning, reference, has_data, scale_noise)
        predicted = self.predict(tuning, not self._classifies)
        first, prediction = predicted[0]
        logits = self._classifies and problem.runner(first).shape == prediction.output_mean.shape
        distances = Distances.fit(
            problem.runner, problem.likelihood, self._chunk(reference), logits
        )
        clean = self._observe(distances, predicted)
        distances = distances.with_usual(torch.cat([_features(each) for each, _ in clean]))
        steps: list[Step] = [distances]
        if self._classifies:
            steps += self._fit_labels(distances, clean, tuning, shifts)
        elif can_hedge(*clean[0]):
            copies = self._predict_own_shifts(distances, tuning, shifts)
            bends = self._measure_bends(tuning)
            steps.append(Hedge.fit(clean, list(chain(*copies)), bends, scale_noise))
        calibrated = (
            (apply_steps(steps, prediction), target)
            for chunk in self._chunk(held_out)
            for prediction, target in self._observe(distances, self.predict([chunk], False))
        )
        share = 2 if has_data else 3
        return [*steps, Conformal.fit(calibrated, share, len(steps) > 1, self.random)]

    @property
    def _classifies(self) -> bool:
        """Whether the targets are labels."""
        return self.problem.likelihood.tunable == "logits"

    def _divide(self, has_data: bool) -> list[list[Batch]]:
        """Return the rows that set the guarantees, fit the correction, and are the reference."""
        problem, runner = self.problem, self.problem.runner
        assert problem.validation is not None
        rows = _drop_weightless(
            problem.draw_rows(problem.validation, MOST_VALIDATION_ROWS), problem
        )
        parts = deal_rows(rows, runner, 2 if has_data else 3, problem.seed)
        if has_data:
            count = int(np.clip(8 * problem.affordable_rows, 1024, _MOST_REFERENCE_ROWS))
            parts += deal_rows(problem.draw_rows(problem.data, count), runner, 1, problem.seed)
        # The second part's predictions are all held at once, and a regression's need variances.
        most = min(
            problem.budget // (32 * problem.sample_output.nbytes),
            MOST_VALIDATION_ROWS if self._classifies else problem.affordable_rows,
        )
        parts[1] = parts[1] and thin_rows(parts[1], problem, max(most, _ALWAYS_AFFORDABLE))
        return parts

    def _fit_rewards(
        self,
        held_out: list[Batch],
        tuning: list[Batch],
        reference: list[Batch],
        has_data: bool,
        rescale: bool,
    ) -> list[Step]:
        """Fit a reward's scale to pairs, and its novelty and familiarity to single inputs.

        A reward is never observed, so its intervals can have no guarantee.
        """
        runner, likelihood, steps = self.problem.runner, self.problem.likelihood, list[Step]()
        if rescale:
            found = [
                (p._predictive, likelihood.check_targets(p.output_mean, chunk))
                for chunk, p in self.predict(tuning, True)
            ]
            smoothing = 1 / (count_rows(tuning) + 2)

            def loss(scale: float) -> float:
                return sum(float(p.scaled(scale).loss(t, smoothing).sum()) for p, t in found)

            steps.append(Scale(float(min(_REWARD_SCALES, key=loss))))
        distances = _fit_distances(self.problem, reference, tuning)
        single, novelties = likelihood.of_single_inputs, []
        assert single is not None
        for chunk in self._chunk(list(map(unpair, held_out))):
            novelties.append(
                distances.score_novelty(distances.observe(runner, single, chunk)).cpu()
            )
        both = torch.cat(novelties).view(-1, 2)  # the two sides of a pair are not independent
        one = both.gather(1, torch.randint(2, (len(both), 1), generator=self.random))[:, 0]
        none, share = torch.zeros(0), 2 if has_data else 3
        return [*steps, distances, Conformal(none.view(0, 1), one.sort().values, none, none, share)]

    def _fit_labels(
        self, distances: Distances, clean: Labelled, tuning: list[Batch], shifts: list[Shift | str]
    ) -> list[Step]:
        """Fit a classifier's correction, unless every label among the `tuning` rows is ignored."""
        examples, output = count_rows(tuning), clean[0][0].output_mean
        *positions, classes = self.problem.likelihood.class_scores(output).shape[1:]
        changes = []
        if "auto" in shifts and self.problem.runner.divisible(tuning[0]):
            embeds = any(isinstance(m, nn.Embedding) for m in self.problem.network.model.modules())
            changes = list_changes(tuning[0], len(positions) > 1, embeds)

        def gather(data: Labelled, entries: int) -> LabelRows:
            each = min(entries // classes, 16 * examples) / sum(len(target) for _, target in data)
            return LabelRows.join(
                [
                    LabelRows.of(p, t, self.from_mean, math.ceil(each * len(t)), self.random)
                    for p, t in data
                ]
            )

        rows = gather(clean, _MOST_ENTRIES // 2)
        if not len(rows.truth):
            return []
        own = self._predict_own_shifts(distances, tuning, shifts)
        copies = chain(own, self._predict_changes(distances, tuning, changes))
        entries = _MOST_ENTRIES // 2 // max(1, len(changes) + len(shifts))
        step = Soften.fit(rows, [gather(c, entries) for c in copies], examples, self.from_mean)
        return [step.with_usual_entropy(rows) if math.prod(positions) == 1 else step]

    def _predict_own_shifts(
        self, distances: Distances, batches: list[Batch], shifts: list[Shift | str]
    ) -> Iterator[Labelled]:
        """Yield the predictions of all the rows under each of the user's own shifts."""
        for shift in filter(callable, shifts):
            changed = [apply_own_shift(shift, batch, self.problem.runner) for batch in batches]
            yield self._observe(distances, self.predict(changed, not self._classifies))

    def _predict_changes(
        self, distances: Distances, batches: list[Batch], changes: Sequence[Change]
    ) -> Iterator[Labelled]:
        """Yield the predictions of some rows, fewer for a costly model, under each built-in change.

        A change that the model refuses, say for a value out of its range, is left out.
        """
        most = max(1024, 3 * self.problem.affordable_rows) / max(1, len(changes))
        parts = cycle(deal_thinly(batches, self.problem, most))
        for number in track_steps(len(changes), "Calibrating", self.problem.progress):
            changed = [change_main_input(changes[number], b, self.random) for b in next(parts)]
            try:
                predicted = self.predict(changed, False)
            except REFUSALS:
                continue
            yield self._observe(distances, predicted)

    def _measure_bends(self, batches: list[Batch]) -> list[Tensor]:
        """Return the outputs midway between pairs of inputs, less the mean of those at the ends.

        Integer inputs stay as they are, unless there are no others and the model takes fractions.
        """
        batch = max(batches, key=len)
        tensors = [t for t in tensor_leaves(batch.inputs) if t.dim() and t.layout == torch.strided]
        moving = [t for t in tensors if t.is_floating_point()] or tensors[:1]

        def predict_between(share: float) -> Tensor:
            def move(leaf: Any) -> Any:
                if not any(leaf is each for each in moving):
                    return leaf
                real = leaf if leaf.is_floating_point() else leaf.float()
                return real.lerp(real.roll(1, 0), share)

            moved = replace(batch, inputs=map_leaves(move, batch.inputs))
            return torch.cat([each.output_mean for _, each in self.predict([moved], False)])

        with suppress(*REFUSALS):
            first, middle, last = map(predict_between, (0.0, 0.5, 1.0))
            return [middle - (first + last) / 2] if moving and len(batch) > 1 else []
        return []

    def _observe(self, distances: Distances, found: Iterable[tuple[Batch, Prediction]]) -> Labelled:
        """Give each chunk's prediction its distances, and pair it with the checked targets."""
        runner, likelihood = self.problem.runner, self.problem.likelihood
        return [
            (
                replace(
                    p,
                    _features=distances.observe(runner, likelihood, chunk),
                    _masks=(chunk.padding_mask,),
                ),
                likelihood.check_targets(p.output_mean, chunk),
            )
            for chunk, p in found
        ]

    def _chunk(self, batches: list[Batch]) -> list[Batch]:
        """Cut batches into chunks that one forward pass has room for."""
        return list(self.problem.runner.forward_chunks(batches, self.problem.budget, outputs=12))


def fit_novelty(problem: Problem) -> list[Step]:
    """Fit the novelty alone, for want of validation data, to two parts of the training sample."""
    sample = problem.ranks.gather(problem.sample(_MOST_REFERENCE_ROWS), "sharing the sample")[0]
    usual, *others = deal_rows(sample, problem.runner, 4, problem.seed)
    if count_rows(usual) < _FEWEST_ROWS or not any(others):
        return []
    return [_fit_distances(problem, list(chain(*others)), usual)]


def _fit_distances(problem: Problem, reference: list[Batch], usual: list[Batch]) -> Distances:
    """Fit the distances from some `reference` rows, and note their size on other, `usual` ones."""
    runner, likelihood = problem.runner, problem.likelihood
    if (single := likelihood.of_single_inputs) is not None:
        likelihood, reference, usual = single, [*map(unpair, reference)], [*map(unpair, usual)]
    distances = Distances.fit(
        runner, likelihood, list(runner.forward_chunks(reference, problem.budget)), logits=True
    )
    chunks = runner.forward_chunks(usual, problem.budget)
    return distances.with_usual(
        torch.cat([distances.observe(runner, likelihood, c) for c in chunks])
    )


def _drop_weightless(batches: list[Batch], problem: Problem) -> list[Batch]:
    """Leave out the examples of weight zero. A calibration counts each of the others once."""
    kept = (
        batch
        if batch.known.weight is None or not problem.runner.divisible(batch)
        else batch.rows(batch.known.weight.nonzero()[:, 0].cpu())
        for batch in batches
    )
    return list(filter(len, kept))


def _features(prediction: Prediction) -> Tensor:
    """Return the distances that were measured for a prediction's inputs."""
    assert prediction._features is not None
    return prediction._features
