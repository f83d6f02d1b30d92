"""Bayesian optimisation with a network's posterior, a Gaussian process and random search.

The network and its prior were chosen on other functions: the six-hump camel, Hartmann-3 and
Styblinski-Tang in five dimensions.
"""

import time
import warnings

import numpy as np
import torch
from botorch import test_functions
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor, nn

import sublace
from studies import pages
from studies.results import in_parallel, remembered
from sublace.integrations.botorch import as_model

SEEDS = range(5)
# Each function, its first random points, and its evaluations in all.
PROBLEMS = {
    "Branin": (test_functions.Branin(), 5, 40),
    "Hartmann-6": (test_functions.Hartmann(6), 10, 80),
}
WIDTH, DEPTH, PRIOR, NOISE, STEPS = 16, 2, 10.0, 0.02, 200


class Centred(nn.Module):
    def forward(self, points: Tensor) -> Tensor:
        return 4 * points - 2


def network(x: Tensor, y: Tensor):
    """A full Laplace posterior at the MAP estimate of a newly drawn network."""
    model = nn.Sequential(Centred(), nn.Linear(x.shape[1], WIDTH), nn.Tanh())
    for _ in range(DEPTH - 1):
        model.extend([nn.Linear(WIDTH, WIDTH), nn.Tanh()])
    model = model.append(nn.Linear(WIDTH, 1)).double()
    search = torch.optim.LBFGS(
        model.parameters(), max_iter=STEPS, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        search.zero_grad()
        penalty = PRIOR * sum(each.square().sum() for each in model.parameters())
        total = (model(x) - y).square().sum() + NOISE**2 * penalty
        total.backward()
        return total

    search.step(loss)
    likelihood = sublace.Gaussian(NOISE)
    return as_model(
        sublace.laplace(model, (x, y), likelihood, structure="full", prior_precision=PRIOR)
    )


def process(x: Tensor, y: Tensor):
    model = SingleTaskGP(x, y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


METHODS = {"sublace": network, "Gaussian process": process, "Random search": None}


def optimise(function, first: int, total: int, method: str, seed: int) -> dict:
    """The regret after each evaluation. A seed gives all methods the same first points."""
    torch.manual_seed(seed)
    low, high = function.bounds
    cube = torch.stack([torch.zeros_like(low), torch.ones_like(low)])
    x = torch.rand(total, len(low), dtype=torch.float64)
    start = time.process_time()
    for count in range(first, total) if METHODS[method] else ():
        y = -function(low + (high - low) * x[:count])[:, None]
        y = (y - y.mean()) / y.std()
        with warnings.catch_warnings(action="ignore"):  # of line searches that end early
            gain = LogExpectedImprovement(METHODS[method](x[:count], y), y.max())
            x[count] = optimize_acqf(
                gain, cube, 1, 4, 512, {"maxiter": 30}, retry_on_optimization_warning=False
            )[0][0]
    regret = function(low + (high - low) * x).cummin(0).values - function.optimal_value
    return {"regret": regret.tolist(), "seconds": time.process_time() - start}


def run(name: str, method: str, seed: int) -> dict:
    return remembered(
        f"optimisation/{name}-{method}-{seed}", optimise, *PROBLEMS[name], method, seed
    )


def report() -> None:
    found = in_parallel(run, [(p, m, seed) for p in PROBLEMS for m in METHODS for seed in SEEDS])
    rows = []
    for name, (_, first, total) in PROBLEMS.items():
        for method in METHODS:
            runs = [found[name, method, seed] for seed in SEEDS]
            regret = np.array([each["regret"] for each in runs])
            seconds = np.mean([each["seconds"] for each in runs]) / (total - first)
            rows.append(
                {
                    "Function": f"{name}, {total} evaluations",
                    "Method": method,
                    "Regret halfway": pages.estimate(regret[:, total // 2 - 1], ".3f"),
                    "Final regret": pages.estimate(regret[:, -1], ".3f"),
                    "For each seed": ", ".join(f"{each:.2g}" for each in regret[:, -1]),
                    "CPU seconds a step": f"{seconds:.2f}",
                }
            )
    pages.table("optimisation", rows, "integrations.md")
