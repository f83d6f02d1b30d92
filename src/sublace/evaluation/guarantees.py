"""Scores the guarantees of a calibrated posterior, and a classifier's abstention."""

from typing import Any

import torch
from torch import Tensor

from sublace.prediction.prediction import Prediction

_ANSWERED = (25, 50, 75, 90)


def score_regions(
    prediction: Prediction, target: Tensor, level: float, weight: Tensor
) -> dict[str, Tensor]:
    """Return, for each target, whether its conformal set or interval holds it, and its size.

    Both are multiplied by the (example,) `weight`. It is empty if the prediction has no guarantee
    at this `level`.
    """
    guarantees, predictive = prediction._guarantees, prediction._predictive
    if guarantees is None or not (guarantees.supports(level) and guarantees.suits(target.shape)):
        return {}
    scores, region = predictive.nonconformity(target), prediction._conformal_region(level)
    weights = weight.to(scores.device)[:, None] * ~scores.isnan()
    covered = (scores <= guarantees.threshold(level).to(scores)) * weights
    if isinstance(region, tuple):
        widths = (region[1] - region[0]).reshape(scores.shape)
        return {"conformal_coverage": covered, "conformal_width": widths * weights}
    likelihood: Any = predictive.likelihood
    sizes = likelihood.classes_last(region).sum(-1).reshape(scores.shape)
    return {"coverage": covered, "set_size": sizes * weights}


def rank_guesses(prediction: Prediction, target: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return (3, label) rows of each guess's confidence, of whether it is wrong, and its weight."""
    wrong = prediction._predictive.judge_guesses(target)
    weights = (
        torch.ones_like(wrong) if weight is None else weight.to(wrong)[:, None].expand_as(wrong)
    )
    rows = torch.stack([prediction._predictive.confidence, wrong, weights])
    return rows[:, ~wrong.isnan() & (weights > 0)].cpu()


def trace_risk_coverage(guesses: Tensor) -> tuple[Tensor, Tensor]:
    """Return the shares of the guesses answered, surest first, and the error rate at each.

    `guesses` is what `rank_guesses` returns (El-Yaniv and Wiener 2010).
    """
    _, wrong, weights = guesses[:, guesses[0].argsort(descending=True, stable=True)].double()
    answered = weights.cumsum(0)
    return answered / answered[-1], (wrong * weights).cumsum(0) / answered


def summarise_risk_coverage(guesses: Tensor) -> dict[str, float]:
    """Return the area under the risk-coverage curve, and its height at a few shares answered."""
    shares, risks = trace_risk_coverage(guesses)
    places = {share: int((shares < share / 100 - 1e-12).sum()) for share in _ANSWERED}
    heights = {f"risk_at_{share}": float(risks[place]) for share, place in places.items()}
    return {"aurc": float(risks @ shares.diff(prepend=shares.new_zeros(1)))} | heights
