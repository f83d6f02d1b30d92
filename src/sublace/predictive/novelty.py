"""A score for how unfamiliar an input is to a Laplace posterior.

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
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from sublace import memory
from sublace.curvature.record import Fit
from sublace.errors import SublaceError
from sublace.likelihoods.base import COUPLED_OUTPUTS
from sublace.likelihoods.classification import Classification
from sublace.predictive.options import Options
from sublace.predictive.outputs import centring_weights
from sublace.predictive.spread import Spread, spreads
from sublace.progress import tracked
from sublace.reader import Reader
from sublace.structures import Implicit, Kfac, Remainder
from sublace.subspaces import Eigenbasis

_WEAKER = 100
_WEIGHT = 3
_PROBES = 8
_TINY = 1e-300


InUse = Callable[[int], AbstractContextManager[Fit]]


@dataclass(frozen=True, eq=False)
class LaterNovelty:
    """It costs about as much as the prediction, so it waits until it is asked for."""

    in_use: InUse
    inputs: Reader
    options: Options

    def __deepcopy__(self, memo: object) -> "LaterNovelty":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled prediction takes neither the model nor the inputs along."""
        return partial, (_left_behind,)

    def __call__(self) -> Tensor:
        inputs, before = self.inputs, self.inputs.digest
        with self.in_use(self.options.seed) as fit:
            runner = fit.linearisation.runner
            family = [fit.structure.without_core().with_prior_times(fit.calibration.anchor)]
            if not isinstance(fit.structure, Implicit):
                family.append(family[0].with_prior_times(1 / _WEAKER))
            outputs = runner.footprint(inputs.first).output.numel()
            probes = outputs if outputs <= COUPLED_OUTPUTS else _PROBES
            batches = tracked(inputs, "Novelty", inputs.examples, self.options.progress)
            budget = memory.budget(self.options.memory, runner.network.device)
            scores = [_score(fit, each) for each in spreads(fit, batches, family, probes, budget)]
        inputs.digest, after = before, inputs.digest
        if after != before:
            raise SublaceError(
                "novelty reads the inputs again, and they have changed since the prediction. Ask "
                "for it before changing them, and use a loader that repeats itself."
            )
        return torch.cat(scores)


def _left_behind() -> NoReturn:
    raise SublaceError("This prediction was pickled without its novelty. Read that first.")


def _score(fit: Fit, spread: Spread) -> Tensor:
    logs = spread.means.double().clamp(min=_TINY).log()  # (prior, example)
    own, weaker = logs[0], logs[-1]
    structure, usual = fit.structure, fit.calibration.usual_variance
    in_eigenbasis = isinstance(structure, Kfac) or (
        isinstance(structure, Remainder) and isinstance(structure.subset, Eigenbasis)
    )
    if not isinstance(fit.likelihood, Classification):
        return (own + _WEIGHT * in_eigenbasis * (weaker - own)).to(spread.output.dtype)
    logits = fit.likelihood.log_probs(spread.output)  # (example, *position, class)
    weights = centring_weights(logits)
    largest = logits.amax(-1) - (weights * logits.masked_fill(weights == 0, 0)).sum(-1)
    confidence, real = largest.log1p().reshape(len(logits), -1), spread.real
    real = real if real.shape == confidence.shape else torch.ones_like(confidence)
    confidence = (confidence * real).sum(1) / real.sum(1).clamp(min=1)
    score = weaker - 2 * confidence
    if usual is not None:
        score = weaker - own - confidence / 2 if in_eigenbasis else score
        score += _WEIGHT * (own - math.log(max(usual, _TINY))).clamp(min=0)
    return score.to(spread.output.dtype)
