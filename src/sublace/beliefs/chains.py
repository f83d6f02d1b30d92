"""A sampler's draws as chains, for ArviZ."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from sublace.beliefs.base import Belief
from sublace.beliefs.weights import WeightBelief
from sublace.errors import extra
from sublace.predictive.options import Options


def arviz() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # a notice of its own plans
        return extra("arviz", "mcmc")


def to_arviz(belief: Belief, inputs: Any) -> Any:
    if not isinstance(belief, WeightBelief) or (changes := belief.changes.draws) is None:
        belief.lacks("chains")
    with belief.pinned.in_use(0):
        network = belief.pinned.network
        centre = belief.subset.to(network.device).gather(network.parameters)
    columns = {"weights": centre.to(changes) + changes}
    if inputs is not None:
        outputs = belief.predict(inputs, Options(samples=len(changes)), False).output_draws
        assert outputs is not None
        columns["outputs"] = outputs
    return inference_data(columns, belief.report.chains)


def inference_data(columns: Mapping[str, Tensor], chains: int) -> Any:
    """From (draw, ...) tensors that run chain after chain."""
    arrays = {
        name: t.cpu().numpy().reshape(chains, -1, *t.shape[1:]) for name, t in columns.items()
    }
    return arviz().from_dict(posterior=arrays)


def mixing(draws: Tensor, chains: int) -> tuple[float, float]:
    """The largest R-hat and the least bulk effective sample size among (draw, quantity) draws."""
    varying = draws[:, (draws != draws[0]).any(0)]
    if not varying.numel():
        return np.inf, 1.0
    data = inference_data({"x": varying}, chains)
    # One chain is judged by its two halves.
    several = data if chains > 1 else inference_data({"x": varying[len(draws) % 2 :]}, 2)
    with np.errstate(divide="ignore", invalid="ignore"):  # for chains that never moved
        return float(arviz().rhat(several)["x"].max()), float(arviz().ess(data)["x"].min())
