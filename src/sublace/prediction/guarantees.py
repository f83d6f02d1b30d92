"""Thresholds that hold for data like the held-out rows which set them, whatever the model.

Sets, intervals and p-values are those of split conformal prediction (Vovk et al. 2005; Bates et al.
2023). Abstention bounds the binomial tail of the error rate (Geifman and El-Yaniv 2017).
"""

import math
import warnings
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from sublace.base.errors import SublaceError

MOST_VALIDATION_ROWS = 10_000
_CONFIDENCE = 0.9
_MOST_CANDIDATES = 8
# Equal inputs tie, but for rounding that differs with the batch. Every comparison allows for it.
_ROUNDING = 1e-5


@dataclass(frozen=True, eq=False)
class Guarantees:
    """What some held-out examples scored, none of which tuned anything that the scores rest on."""

    scores: Tensor
    """The (example, column or 1) nonconformity of their targets, ascending in each column."""
    novelties: Tensor
    """Their (example,) novelty, ascending."""
    confidences: Tensor
    """A classifier's (example,) confidence in them, descending."""
    errors: Tensor
    """In that order, one where its guess was wrong."""
    share: int
    """One in so many validation examples is among them."""

    def suits(self, shape: torch.Size) -> bool:
        """Say whether targets of this `shape` have the columns that there are thresholds for."""
        return self.scores.shape[1] == 1 or shape[1:] == self.scores.shape[1:]

    def supports(self, level: float) -> bool:
        """Say whether there are enough examples for sets or intervals at this `level`."""
        return self._rank(level) <= len(self.scores)

    def threshold(self, level: float) -> Tensor:
        """Return the (column or 1,) score that a new target stays within with chance `level`."""
        if not self.supports(level):
            self._refuse(f"level={level}", math.ceil(level / (1 - level) - 1e-9), len(self.scores))
        return self.scores[self._rank(level) - 1] * (1 + _ROUNDING) + _ROUNDING / 50

    def p_values(self, novelty: Tensor) -> Tensor:
        """Return for each novelty the share of examples, itself included, that are as novel."""
        known, novelty = self.novelties.to(novelty), novelty - 100 * _ROUNDING * (1 + novelty.abs())
        exporting = torch.compiler.is_compiling()  # and ONNX has no search
        below = (
            (~(known >= novelty[:, None])).sum(1)
            if exporting
            else torch.searchsorted(known, novelty)
        )
        return (len(known) + 1 - below).to(novelty) / (len(known) + 1)

    def least_confidence(self, risk: float) -> float:
        """Return the confidence above which the error rate is at most `risk`, or infinity.

        A few numbers of answers are tried, and share the chance of failure between them.
        """
        from scipy.stats import binom  # slow to import

        count, needed = len(self.errors), math.ceil(math.log1p(-_CONFIDENCE) / math.log1p(-risk))
        if count < needed:
            self._refuse(f"risk={risk}", needed, count)
        tried = int(np.clip(count // (2 * needed), 1, _MOST_CANDIDATES))
        for step in range(tried, 0, -1):
            least = -math.inf
            if step < tried:
                least = float(self.confidences[count * step // tried]) * (1 + _ROUNDING) + _ROUNDING
            errors = self.errors[self.confidences > least]
            if binom.cdf(float(errors.sum()), len(errors), risk) <= (1 - _CONFIDENCE) / tried:
                return least
        warnings.warn(
            f"On {count:,} held-out examples, no confidence keeps the error rate under {risk} for "
            "certain, so nothing is accepted. Allow more risk, or pass more validation data.",
            stacklevel=3,
        )
        return math.inf

    def _rank(self, level: float) -> int:
        """Return the place, from one, of the score that is the threshold for `level`."""
        return max(1, math.ceil((len(self.scores) + 1) * level - 1e-9))

    def _refuse(self, what: str, needed: int, held: int) -> NoReturn:
        """Raise the error that `what` needs more held-out examples, and say how many."""
        remedy = (
            f"Calibrate with at least {needed * self.share:,} validation examples, and with four "
            "times their size as memory=, or ask for less."
        )
        if needed * self.share > MOST_VALIDATION_ROWS:
            remedy = f"At most {MOST_VALIDATION_ROWS // self.share:,} are used, so ask for less."
        raise SublaceError(
            f"{what} needs {needed:,} held-out examples, and there are {held:,}. {remedy}"
        )
