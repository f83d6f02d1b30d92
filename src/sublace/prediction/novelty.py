"""How unfamiliar an input is to a Laplace posterior, measured only when it is asked for.

A calibration brings a score of its own. Without one, as under `calibration="scale"` and in files of
format 1, the score comes from the variances.

V is the outputs' mean variance under the evidence's prior, and V' under one a hundred times weaker.
In a Kronecker eigenbasis, V' / V is large where an input excites directions of a layer that the
training data left quiet. Under other structures that ratio misleads, so a core is set aside.

    classifier    log(V' / V) - log(1 + m) / 2 + 3 max(0, log(V / usual))     in an eigenbasis
                  log V' - 2 log(1 + m) + 3 max(0, log(V / usual))            otherwise
    regression    log V, and in an eigenbasis + 3 log(V' / V)

m is the largest centred logit. Far from the data it grows, and only the last term catches that.
So where no `usual` variance was measured, the second form serves, since m and V' cancel in it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from sublace.base import memory
from sublace.base.errors import SublaceError
from sublace.base.progress import track_examples
from sublace.data.batch import Batch
from sublace.model.outputs import COUPLED_OUTPUTS
from sublace.model.reader import Reader
from sublace.prediction.options import Options
from sublace.prediction.variances import OutputVariances, variances_under_priors
from sublace.structures.record import Fit

_WEAKER = 100
_WEIGHT = 3
_PROBES = 8
_TINY = 1e-300


InUse = Callable[[int], AbstractContextManager[Fit]]
"""A function of a seed, whose context checks the model and gives the fit on its device."""


@dataclass(frozen=True, eq=False)
class LazyNovelty:
    """A function that reads a prediction's inputs again and returns their (example,) novelty.

    The score costs about as much as the prediction, so it waits until it is asked for.
    """

    in_use: InUse
    inputs: Reader
    options: Options

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a function that only raises, so that neither model nor inputs go along."""
        return partial, (_left_behind,)

    def __call__(self) -> Tensor:
        inputs, before = self.inputs, self.inputs.digest
        with self.in_use(self.options.seed) as fit:
            batches = track_examples(inputs, "Novelty", inputs.examples, self.options.progress)
            budget = memory.budget(self.options.memory, fit.linearisation.runner.network.device)
            scores = list(_score_by_variances(fit, batches, budget, inputs.first))
        inputs.digest, after = before, inputs.digest
        if not after.matches(before):
            raise SublaceError(
                "novelty reads the inputs again, and they have changed since the prediction. Ask "
                "for it before changing them, and use a loader that repeats itself."
            )
        novelty = torch.cat(scores)  # in which a variance that overflowed is the largest
        return novelty.nan_to_num(torch.finfo(novelty.dtype).max)


def _left_behind() -> NoReturn:
    """Raise the error for asking a pickled prediction for its novelty. Pickles hold this name."""
    raise SublaceError("This prediction was pickled without its novelty. Read that first.")


def _score_by_variances(
    fit: Fit, batches: Iterable[Batch], budget: int, first: Batch
) -> Iterator[Tensor]:
    """Yield each chunk's novelty from its variances, given the `first` batch as a sample."""
    family = [fit.structure.without_core().with_prior_times(fit.novelty.anchor)]
    if not fit.structure.holds_draws:
        family.append(family[0].with_prior_times(1 / _WEAKER))
    outputs = fit.linearisation.runner.footprint(first).output.numel()
    probes = outputs if outputs <= COUPLED_OUTPUTS else _PROBES
    for chunk in variances_under_priors(fit, batches, family, probes, budget):
        yield _score_novelty(fit, chunk)


def _score_novelty(fit: Fit, chunk: OutputVariances) -> Tensor:
    """Return a chunk's (example,) novelty scores, by the formulas at the top of this module."""
    logs = chunk.means.double().clamp(min=_TINY).log()  # (prior, example)
    own, weaker = logs[0], logs[-1]
    usual, in_eigenbasis = fit.novelty.usual_variance, fit.structure.in_eigenbasis
    confidence, real = fit.likelihood.output_confidence(chunk.output), chunk.real
    if confidence is None:
        return (own + _WEIGHT * in_eigenbasis * (weaker - own)).to(chunk.output.dtype)
    real = real if real.shape == confidence.shape else torch.ones_like(confidence)
    confidence = (confidence * real).sum(1) / real.sum(1).clamp(min=1)
    score = weaker - 2 * confidence
    if usual is not None:
        score = weaker - own - confidence / 2 if in_eigenbasis else score
        score += _WEIGHT * (own - math.log(max(usual, _TINY))).clamp(min=0)
    return score.to(chunk.output.dtype)
