"""Measures of how well chains have mixed, through ArviZ."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sublace.base.errors import import_extra
from sublace.inference.log_posterior import LogPosterior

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
    r_hat, ess = _find_worst_mixing(torch.cat(columns), chains)
    weight_r_hat, weight_ess = _find_worst_mixing(_thin_columns(changes), chains)
    return {"r_hat": r_hat, "ess": ess, "weight_r_hat": weight_r_hat, "weight_ess": weight_ess}


def to_inference_data(columns: Mapping[str, Tensor], chains: int) -> Any:
    """Return ArviZ's `InferenceData` for named (draw, ...) tensors that run chain after chain."""
    arrays = {key: t.cpu().numpy().reshape(chains, -1, *t.shape[1:]) for key, t in columns.items()}
    return import_arviz().from_dict(posterior=arrays)


def _find_worst_mixing(draws: Tensor, chains: int) -> tuple[float, float]:
    """Return the largest R-hat and least bulk effective sample size of (draw, quantity) draws."""
    varying = draws[:, (draws != draws[0]).any(0)]
    if not varying.numel():
        return np.inf, 1.0
    data = to_inference_data({"x": varying}, chains)
    # One chain is judged by its two halves.
    several = data if chains > 1 else to_inference_data({"x": varying[len(draws) % 2 :]}, 2)
    with np.errstate(divide="ignore", invalid="ignore"):  # for chains that never moved
        arviz = import_arviz()
        return float(arviz.rhat(several)["x"].max()), float(arviz.ess(data)["x"].min())


def _thin_columns(columns: Tensor) -> Tensor:
    """Return at most `_CHECKED` evenly spaced columns of a matrix."""
    count = columns.shape[1]
    return columns[:, torch.arange(min(count, _CHECKED)) * count // min(count, _CHECKED)]
