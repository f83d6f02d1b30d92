"""The last step of a calibration, which gives a prediction its guarantees."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sublace.calibration.step import Step
from sublace.likelihoods.predictive import NotOfferedError
from sublace.prediction.guarantees import Guarantees
from sublace.prediction.prediction import Prediction


@dataclass(frozen=True, eq=False)
class Conformal(Step, Guarantees):
    """Attaches the scores of held-out examples to each prediction, and changes nothing else."""

    name = "conformal"
    adaptive = True

    @classmethod
    def fit(
        cls,
        data: Iterable[tuple[Prediction, Tensor]],
        share: int,
        scored: bool,
        random: torch.Generator,
    ) -> Self:
        """Score calibrated predictions of examples that nothing was fitted to.

        The labels within an example are not independent, so each example gives one, drawn at
        random. Columns of a table have a threshold each. Unless the targets can be `scored`, only
        the novelty is kept.
        """
        novelties, tables = [], []
        drawn, guesses = [torch.zeros(0, 1)], [torch.zeros(2, 0)]
        for prediction, target in data:
            novelties.append(prediction.novelty.cpu())
            if not scored:
                continue
            predictive = prediction._predictive
            scores = predictive.nonconformity(target).cpu()  # (example, place), NaN where ignored
            keys = torch.rand(scores.shape, generator=random).masked_fill(scores.isnan(), -1)
            rows = (keys.amax(1) >= 0).nonzero()[:, 0]
            places = rows, keys.argmax(1)[rows]
            drawn.append(scores[places][:, None])
            if target.shape == scores.shape and not predictive.likelihood.shift_invariant:
                tables.append(scores)
            with suppress(NotOfferedError):  # a regression guesses no label
                confidence, wrong = (
                    prediction._average_confidence(),
                    predictive.judge_guesses(target),
                )
                guesses.append(torch.stack([confidence.cpu()[rows], wrong.cpu()[places]]))
        tabular = len(tables) == len(novelties) and len({table.shape[1] for table in tables}) == 1
        scores = torch.cat(tables if tabular else drawn).sort(0).values
        confidences, errors = torch.cat(guesses, 1)
        confidences, order = confidences.sort(descending=True)
        return cls(scores, torch.cat(novelties).sort().values, confidences, errors[order], share)

    def __call__(self, prediction: Prediction) -> Prediction:
        return replace(prediction, _guarantees=self)

    def describe(self) -> dict[str, str]:
        return {"guarantees": f"set on {len(self.novelties):,} other validation examples"}
