"""The regressors that a scientist with a table would try beside ours.

Each takes standardised rows and a seed, and returns a function that predicts new rows as an equal
mixture of Gaussians. docs/table-study.md gives the settings in words.
"""

import copy
import math
from collections.abc import Callable

import gpytorch
import torch
from scipy.optimize import minimize
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from studies.data import Labelled, with_validation
from studies.settings import QUICK

Predictor = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From inputs to the means and the standard deviations, each (component, row)."""

SMALL, LARGE = 1500, 10_000
"""The numbers of training rows above which the rivals economise."""


class Process(gpytorch.models.ExactGP):
    def __init__(self, inputs: Tensor, targets: Tensor) -> None:
        floor = gpytorch.constraints.GreaterThan(1e-6)
        likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=floor)
        super().__init__(inputs, targets, likelihood)
        columns = inputs.shape[1]
        # Without bounds, a line search can step to a matrix that has no Cholesky factor.
        lengths, variances = (gpytorch.constraints.Interval(1e-2, most) for most in (1e3, 1e4))
        matern = gpytorch.kernels.MaternKernel(
            2.5, ard_num_dims=columns, lengthscale_constraint=lengths
        )
        self.constant = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(matern, outputscale_constraint=variances)
        self.double()
        matern.lengthscale, self.kernel.outputscale, likelihood.noise = math.sqrt(columns), 1.0, 0.1

    def forward(self, inputs: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.constant(inputs), self.kernel(inputs))


def gaussian_process(rows: Labelled, seed: int) -> Predictor:
    """Learn the kernel on at most `SMALL` rows, and then condition on them all."""
    inputs, targets = rows
    subset, _ = with_validation(rows, 0, seed, most=SMALL)
    process = Process(*subset)
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(process.likelihood, process)
    parameters = list(process.parameters())

    def objective(values):
        vector_to_parameters(torch.tensor(values), parameters)
        with gpytorch.settings.fast_computations(False, False, False):
            loss = -evidence(process(subset[0]), subset[1])
        return loss.item(), parameters_to_vector(torch.autograd.grad(loss, parameters)).numpy()

    start = parameters_to_vector(parameters).detach().numpy()
    options = {"maxfun": 5 if QUICK else 60, "ftol": 1e-5}
    found = minimize(objective, start, jac=True, method="L-BFGS-B", options=options)
    vector_to_parameters(torch.tensor(found.x), parameters)
    if len(inputs) > LARGE:
        inducing = subset[0].unique(dim=0)
        process.kernel = gpytorch.kernels.InducingPointKernel(
            process.kernel, inducing, process.likelihood
        )
    process.set_train_data(inputs, targets, strict=False)
    process.eval()

    @torch.no_grad()
    def predict(new: Tensor) -> tuple[Tensor, Tensor]:
        with gpytorch.settings.fast_computations(False, False, False):
            predictive = process.likelihood(process(new))
            return predictive.mean[None], predictive.stddev[None]

    predict(inputs[:1])  # factorises the matrix, which belongs to the time of the fit
    return predict


def natural_boosting(rows: Labelled, seed: int) -> Predictor:
    """Choose the number of stages on a fifth of the rows, and refit on all (Duan et al. 2020)."""
    from ngboost import NGBRegressor  # only the studies install it

    count = len(rows[0])
    rate, drawn = (
        (0.01, count) if count <= SMALL else (0.05, 2000) if count <= LARGE else (0.1, 4000)
    )

    def model(stages: int) -> NGBRegressor:
        return NGBRegressor(
            n_estimators=stages,
            learning_rate=rate,
            minibatch_frac=min(drawn / count, 1.0),
            random_state=seed,
            verbose=False,
        )

    train, validation = with_validation(rows, 0.2, seed)
    arrays = (each.numpy() for each in (*train, *validation))
    trial = model(20 if QUICK else 2000).fit(*arrays, early_stopping_rounds=50)
    final = model(trial.best_val_loss_itr + 1).fit(*(each.numpy() for each in rows))

    def predict(new: Tensor) -> tuple[Tensor, Tensor]:
        normal = final.pred_dist(new.numpy())
        return torch.tensor(normal.loc)[None], torch.tensor(normal.scale)[None]

    return predict


def ensemble(rows: Labelled, seed: int) -> Predictor:
    """Five networks with a mean and a variance each (Lakshminarayanan et al. 2017)."""
    rows = rows[0].float(), rows[1].float()
    members = [_member(rows, 5 * seed + index) for index in range(5)]

    @torch.no_grad()
    def predict(new: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = _moments(torch.stack([member(new.float()) for member in members]))
        return mean.double(), variance.double().sqrt()

    return predict


def _member(rows: Labelled, seed: int) -> nn.Module:
    """Train one network, stopping early on a tenth of the rows that it draws for itself."""
    (inputs, targets), validation = with_validation(rows, 0.1, seed)
    count = len(rows[0])
    width, batch, epochs = (
        (64, 64, 1000) if count <= SMALL else (128, 128, 200) if count <= LARGE else (128, 256, 100)
    )
    torch.manual_seed(seed)
    network = nn.Sequential(
        nn.Linear(inputs.shape[1], width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, 2),
    )
    optimiser = torch.optim.Adam(network.parameters(), lr=5e-3, fused=True)
    # At least 150 steps without progress halve the rate, and three times as many end the training.
    patience = max(5, math.ceil(150 / math.ceil(len(inputs) / batch)))
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimiser, factor=0.5, patience=patience, threshold=0
    )
    lowest, best_epoch, best = math.inf, 0, network
    for epoch in range(3 if QUICK else epochs):
        for part in torch.randperm(len(inputs)).split(batch):
            optimiser.zero_grad()
            _loss(network, inputs[part], targets[part]).backward()
            optimiser.step()
        with torch.no_grad():
            loss = _loss(network, *validation).item()
        schedule.step(loss)
        if loss < lowest:
            lowest, best_epoch, best = loss, epoch, copy.deepcopy(network)
        elif epoch - best_epoch >= 3 * patience:
            break
    return best


def _moments(outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, raw = outputs.unbind(-1)
    return mean, nn.functional.softplus(raw) + 1e-6


def _loss(network: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    mean, variance = _moments(network(inputs))
    return (variance.log() + (targets - mean).square() / variance).mean() / 2
