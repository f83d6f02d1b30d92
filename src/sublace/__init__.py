"""Calibrated uncertainty for a trained PyTorch network, without retraining."""

import importlib

from sublace import diagnostics
from sublace.base.errors import SublaceError
from sublace.data.observed import Observed
from sublace.evaluation.metrics import evaluate
from sublace.likelihoods import (
    Bernoulli,
    Categorical,
    Gaussian,
    Heteroscedastic,
    Likelihood,
    NegativeBinomial,
    Poisson,
    Preference,
    StudentT,
)
from sublace.methods.calibrate import calibrate
from sublace.methods.derive import derive
from sublace.methods.ensemble import dropout, ensemble
from sublace.methods.functional_prior import functional_prior
from sublace.methods.gaussian_process import gaussian_process
from sublace.methods.laplace import laplace
from sublace.methods.masksembles import masksembles
from sublace.methods.mcmc import mcmc
from sublace.methods.mixed_effects import mixed_effects
from sublace.methods.noise_contrastive import noise_contrastive
from sublace.methods.prior import prior
from sublace.methods.prune import prune
from sublace.methods.smc import smc
from sublace.methods.snapshots import snapshots
from sublace.methods.subnetwork import select, subnetwork
from sublace.methods.subspaces import curve_subspace, trajectory_subspace
from sublace.methods.swag import SwagCollector, swag
from sublace.methods.train import train
from sublace.methods.tying import tie_weights
from sublace.methods.variational import variational
from sublace.moved import register_moved_names
from sublace.posteriors.posterior import Posterior, load
from sublace.prediction.prediction import Prediction
from sublace.prediction.quantity import Quantity
from sublace.selection.request import Request
from sublace.serving.module import ServedModel
from sublace.subsets import Subset

__version__ = "0.1.0"

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "NegativeBinomial",
    "Observed",
    "Poisson",
    "Posterior",
    "Prediction",
    "Preference",
    "Quantity",
    "Request",
    "ServedModel",
    "StudentT",
    "SublaceError",
    "Subset",
    "SwagCollector",
    "calibrate",
    "curve_subspace",
    "derive",
    "diagnostics",
    "dropout",
    "ensemble",
    "evaluate",
    "functional_prior",
    "gaussian_process",
    "laplace",
    "load",
    "masksembles",
    "mcmc",
    "mixed_effects",
    "noise_contrastive",
    "prior",
    "prune",
    "select",
    "smc",
    "snapshots",
    "subnetwork",
    "swag",
    "tie_weights",
    "train",
    "trajectory_subspace",
    "variational",
]


def __getattr__(name: str) -> object:
    """Import `sublace.graphical` when it is first used, since it loads pandas."""
    if name == "graphical":
        return importlib.import_module("sublace.graphical")
    raise AttributeError(f"module 'sublace' has no attribute {name!r}")


register_moved_names()
