"""Calibrated uncertainty for a trained PyTorch network, without retraining."""

from sublace import diagnostics
from sublace.errors import SublaceError
from sublace.likelihoods import Bernoulli, Categorical, Gaussian, Heteroscedastic, Likelihood
from sublace.methods.ensemble import dropout, ensemble
from sublace.methods.gaussian_process import gaussian_process
from sublace.methods.laplace import laplace
from sublace.methods.mcmc import mcmc
from sublace.methods.prior import prior
from sublace.methods.prune import prune
from sublace.methods.smc import smc
from sublace.methods.snapshots import snapshots
from sublace.methods.subnetwork import select, subnetwork
from sublace.methods.subspaces import curve_subspace, trajectory_subspace
from sublace.methods.swag import SwagCollector, swag
from sublace.methods.train import train
from sublace.methods.variational import variational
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
    "SwagCollector",
    "curve_subspace",
    "diagnostics",
    "dropout",
    "ensemble",
    "evaluate",
    "gaussian_process",
    "laplace",
    "load",
    "mcmc",
    "prior",
    "prune",
    "select",
    "smc",
    "snapshots",
    "subnetwork",
    "swag",
    "train",
    "trajectory_subspace",
    "variational",
]
