"""Scores of a posterior's predictions on labelled data, summed a chunk at a time."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from sublace.base.errors import SublaceError, non_negative_integer, probability
from sublace.base.isolation import cpu_by_default
from sublace.curvature.passes import check_observed
from sublace.data.batch import Batch
from sublace.evaluation.guarantees import rank_guesses, score_regions, summarise_risk_coverage
from sublace.posteriors.posterior import Posterior
from sublace.prediction.options import Options
from sublace.prediction.prediction import Prediction


@cpu_by_default()
def evaluate(
    posterior: Posterior, data: Any, *, level: float = 0.9, seed: int = 0, **options: Any
) -> dict[str, float]:
    """Score a posterior's predictions on labelled data.

    For classification, the calibration error is the expected gap between confidence and accuracy
    (Naeini et al. 2015), over 15 bins of equal width as in Guo et al. (2017). For regression, it is
    the mean gap between an interval's level and its coverage over the levels 0.05 to 0.95.

    Args:
        posterior: The posterior to score.
        data: Labelled data, in any form that `laplace` takes. `Observed` weights count.
        level: The probability of the intervals whose coverage is reported.
        seed: Seeds any draws.
        **options: Passed to `Posterior.predict`. With `method="map"` the network alone is scored.

    Returns:
        The scores by name. They are `log_likelihood` (the mean over labels or regression examples)
            and `calibration_error`, beside `accuracy` and `brier` for classification, or `rmse` and
            `coverage` for regression. A calibrated classifier adds the `coverage` and `set_size` of
            its sets, the area `aurc` under its risk-coverage curve, and that curve's heights
            `risk_at_25` to `risk_at_90`. A calibrated regression adds `conformal_coverage` and
            `conformal_width`. Sets and intervals are left out if `level` is beyond their guarantee.

    Raises:
        SublaceError: If `posterior` is not a `Posterior`, another argument is invalid, or the data
            have no targets that suit the likelihood.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 3), torch.randn(30, 2)
        >>> data = x, torch.randint(3, (30,))
        >>> posterior = sublace.laplace(model, data, "categorical")
        >>> sorted(sublace.evaluate(posterior, data))
        ['accuracy', 'brier', 'calibration_error', 'log_likelihood']
    """
    if not isinstance(posterior, Posterior):
        raise SublaceError(
            f"evaluate takes a Posterior, not a {type(posterior).__name__}. To score a network "
            'alone, pass its posterior and method="map".'
        )
    seed = non_negative_integer("seed", seed)
    sums: Counter[str] = Counter()
    guesses: list[Tensor] = []
    gaps = torch.zeros((), dtype=torch.float64)

    def visit(batch: Batch, prediction: Prediction) -> None:
        nonlocal gaps
        predictive, likelihood = prediction._predictive, prediction._predictive.likelihood
        target = likelihood.check_targets(prediction.output_mean, batch)
        weight = batch.known.weight
        weight = (torch.ones(len(target)).double() if weight is None else weight).to(target.device)
        terms, chunk_gaps = predictive.score_terms(target, level, weight)
        terms |= score_regions(prediction, target, probability("level", level), weight)
        if prediction._guarantees is not None and likelihood.tunable == "logits":
            guesses.append(rank_guesses(prediction, target, weight))
        terms["log_likelihood"] = (predictive.log_prob(target) * weight).where(weight > 0, 0)
        if (ignored := likelihood.ignored_mask(target)) is None:
            terms["observations"] = weight * likelihood.count_observations(target) / len(target)
        else:
            terms["observations"] = weight * (~ignored).sum(1)
        sums.update({name: float(term.double().sum()) for name, term in terms.items()})
        gaps = gaps + chunk_gaps.cpu()

    posterior._backend.predict_chunks(data, Options(seed=seed, **options), visit)
    check_observed(observations := sums.pop("observations", 0))
    count = sums.pop("count")
    metrics = {"log_likelihood": sums.pop("log_likelihood") / observations}
    metrics |= {name: (s / count) ** (0.5 if name == "rmse" else 1) for name, s in sums.items()}
    metrics["calibration_error"] = float(gaps.abs().sum()) / count
    return metrics | (summarise_risk_coverage(torch.cat(guesses, 1)) if guesses else {})
