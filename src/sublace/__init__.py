"""Calibrated uncertainty for a trained PyTorch network, without retraining."""

from sublace import diagnostics
from sublace.errors import SublaceError
from sublace.likelihoods import Bernoulli, Categorical, Gaussian, Heteroscedastic, Likelihood
from sublace.methods.laplace import laplace
from sublace.methods.prune import prune
from sublace.methods.subnetwork import select, subnetwork
from sublace.methods.train import train
from sublace.metrics import evaluate
from sublace.posterior import Posterior, load
from sublace.predictive.prediction import Prediction
from sublace.selection.request import Request
from sublace.subsets import Subset

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "Posterior",
    "Prediction",
    "Request",
    "SublaceError",
    "Subset",
    "diagnostics",
    "evaluate",
    "laplace",
    "load",
    "prune",
    "select",
    "subnetwork",
    "train",
]
