"""Measures of how well chains have mixed (Vehtari et al. 2021), and their export to ArviZ."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sublace.base.errors import import_extra
from sublace.inference.log_posterior import LogPosterior

MIXED = 1.05
"""Chains count as mixed below this R-hat."""
_CHECKED = 100


def import_arviz() -> Any:
    """Import ArviZ from the `mcmc` extra, without the notice that it gives of its own plans."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return import_extra("arviz", "mcmc")


def measure_mixing(log_posterior: LogPosterior, changes: Tensor, chains: int) -> dict[str, float]:
    """Return the worst R-hat and effective sample size of (draw, coordinate) `changes`.

    The draws run chain after chain. `r_hat` and `ess` are those of some predictions on training
    data. `weight_r_hat` and `weight_ess` are those of some weights, which the network's symmetries
    may keep apart even where the predictions agree.
    """
    batch, identify, columns = next(log_posterior.batches()), log_posterior.likelihood.identify, []
    for some in changes.split(log_posterior.points_at_once(batch)):
        outputs = log_posterior.outputs(some, batch, {}).flatten(0, 1)
        columns.append(_thin_columns(identify(outputs).reshape(len(some), -1)))
    r_hat, ess = find_worst_mixing(torch.cat(columns), chains)
    weight_r_hat, weight_ess = find_worst_mixing(_thin_columns(changes), chains)
    return {"r_hat": r_hat, "ess": ess, "weight_r_hat": weight_r_hat, "weight_ess": weight_ess}


def to_inference_data(columns: Mapping[str, Tensor], chains: int) -> Any:
    """Return ArviZ's `InferenceData` for named (draw, ...) tensors that run chain after chain."""
    arrays = {key: t.cpu().numpy().reshape(chains, -1, *t.shape[1:]) for key, t in columns.items()}
    return import_arviz().from_dict(posterior=arrays)


def find_worst_mixing(draws: Tensor, chains: int) -> tuple[float, float]:
    """Return the largest R-hat and least bulk effective sample size of (draw, quantity) draws.

    They come from the ranks of the chains' halves, as ArviZ's do, but need no extra.
    """
    varying = draws[:, (draws != draws[0]).any(0)].cpu().double()
    if not varying.numel():
        return math.inf, 1.0
    whole = varying.view(chains, -1, varying.shape[1])
    half = whole.shape[1] // 2
    halves = torch.cat([whole[:, :half], whole[:, -half:]])  # (chain, draw, quantity)
    median = halves.flatten(0, 1).quantile(0.5, dim=0)
    bulk, tails = _normalise_ranks(halves), _normalise_ranks((halves - median).abs())
    r_hat = torch.fmax(*(_pool_variance(x) / x.var(1).mean(0) for x in (bulk, tails))).sqrt()
    spectrum = torch.fft.rfft(bulk - bulk.mean(1, keepdim=True), 2 * half, dim=1)
    covariances = torch.fft.irfft(spectrum.abs().square(), dim=1)[:, :half].mean(0) / half
    correlations = 1 - (bulk.var(1).mean(0) - covariances) / _pool_variance(bulk)
    correlations[0] = 1
    # Sums of neighbouring lags are positive and fall (Geyer 1992), so any rise is noise.
    pairs = correlations[: half // 2 * 2].unflatten(0, (-1, 2)).sum(1).cummin(0).values.clamp(min=0)
    count = len(halves) * half
    time = (2 * pairs.sum(0) - 1).clamp(min=1 / math.log10(count))
    return float(r_hat.max()), count / float(time.max())


def _normalise_ranks(draws: Tensor) -> Tensor:
    """Replace (chain, draw, quantity) draws by the normal scores of their ranks over all chains."""
    from scipy.stats import rankdata  # slow to import

    ranks = torch.from_numpy(rankdata(draws.flatten(0, 1).numpy(), axis=0))
    scores: Tensor = torch.special.ndtri((ranks - 3 / 8) / (len(ranks) + 1 / 4))
    return scores.reshape(draws.shape)


def _pool_variance(draws: Tensor) -> Tensor:
    """Return the (quantity,) variance within (chain, draw, quantity) chains plus that between."""
    return draws.var(1, correction=0).mean(0) + draws.mean(1).var(0)


def _thin_columns(columns: Tensor) -> Tensor:
    """Return at most `_CHECKED` evenly spaced columns of a matrix."""
    count = columns.shape[1]
    return columns[:, torch.arange(min(count, _CHECKED)) * count // min(count, _CHECKED)]
