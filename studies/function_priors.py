"""What the priors on functions do in the Snelson gap: a table, and docs/function_priors.png."""

import time
from functools import cache, partial

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from torch import nn

import sublace
from studies import pages, snelson
from studies.results import remembered

SEEDS = 3
GRID = torch.linspace(-3, 3, 200)[:, None]
TRAINING = {"epochs": 600, "learning_rate": 0.01}
PROCESS = "Gaussian process, RBF"


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()


def network(units: str, seed: int) -> nn.Module:
    if units == "tanh":
        return snelson.network(seed)
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(1, 50), Sine(), nn.Linear(50, 1))


@cache
def process() -> GaussianProcessRegressor:
    """The exact process, whose kernel and noise maximise the training data's evidence."""
    x, y = snelson.points(True)
    kernel = ConstantKernel() * RBF() + WhiteKernel()
    return GaussianProcessRegressor(kernel).fit(x.double(), y[:, 0].double())


def noise() -> sublace.Gaussian:
    return sublace.Gaussian(process().kernel_.k2.noise_level ** 0.5)


def unit(units: str, seed: int) -> float:
    return 1.0


@cache
def fitted(units: str, seed: int) -> dict[str, float]:
    return sublace.functional_prior(network(units, seed), GRID, process().kernel_.k1, seed=seed)


def under_prior(choose, units: str, seed: int) -> sublace.Posterior:
    """Train from a draw of the prior, and fit a Laplace posterior there."""
    model, prior = network(units, seed), {"prior_precision": choose(units, seed)}
    model.load_state_dict(next(sublace.prior(model, noise(), **prior).sample(1, seed=seed)))
    model = sublace.train(model, snelson.points(True), noise(), seed=seed, **prior, **TRAINING)
    return sublace.laplace(model, snelson.points(True), noise(), **prior)


def on_the_trained(method, seed: int, **options) -> sublace.Posterior:
    return method(
        snelson.trained(seed, True), snelson.points(True), "gaussian", seed=seed, **options
    )


METHODS = {
    "Last layer, plain prior": partial(on_the_trained, sublace.laplace, subset="last_layer"),
    "Noise-contrastive": partial(on_the_trained, sublace.noise_contrastive),
    "Noise-contrastive, `strength=0.1`": partial(
        on_the_trained, sublace.noise_contrastive, strength=0.1
    ),
    "Tanh, unit prior": partial(under_prior, unit, "tanh"),
    "Tanh, functional prior": partial(under_prior, fitted, "tanh"),
    "Sine, unit prior": partial(under_prior, unit, "sine"),
    "Sine, functional prior": partial(under_prior, fitted, "sine"),
}


def measure(name: str, seed: int) -> dict:
    if name != PROCESS:
        snelson.trained(seed, True)  # which is not timed
    start = time.process_time()
    posterior = process() if name == PROCESS else METHODS[name](seed)
    found = {"seconds": time.process_time() - start}

    def predict(x):
        if name == PROCESS:
            mean, total = posterior.predict(x.double(), return_std=True)
            return mean, (total**2 - posterior.kernel_.k2.noise_level) ** 0.5, total
        prediction = posterior.predict(x)
        fields = prediction.mean, prediction.epistemic.sqrt(), prediction.total.sqrt()
        return [each[:, 0].numpy() for each in fields]

    for place, (x, y) in {"gap": snelson.held_out(), "data": snelson.points(True)}.items():
        mean, spread, total = predict(x)
        found[f"{place} spread"] = float(spread.mean())
        found[f"{place} nll"] = float(-norm.logpdf(y[:, 0], mean, total).mean())
    return found | {"curves": [each.tolist() for each in predict(GRID)]}


def draw_functions(choose, units: str) -> list:
    prior = sublace.prior(network(units, 0), noise(), prior_precision=choose(units, 0))
    return prior.predict(GRID, samples=5).output_draws[..., 0].tolist()


def report() -> None:
    figure, rows = Figure(figsize=(14, 8.5), layout="constrained"), []
    axes = figure.subplots(3, 4, sharex=True)
    for name, ax in zip([PROCESS, *METHODS], axes[1:].flat, strict=True):
        seeds = range(1 if name == PROCESS else SEEDS)
        runs = [remembered(f"function_priors/{name}-{seed}", measure, name, seed) for seed in seeds]
        own = {key: [run[key] for run in runs] for key in runs[0]}
        mean, spread, _ = np.array(runs[0]["curves"])
        ax.fill_between(
            GRID[:, 0], mean - 2 * spread, mean + 2 * spread, alpha=0.3, label="2 spreads"
        )
        ax.plot(GRID, mean, label="mean")
        ax.scatter(*snelson.points(True), s=6, color="black", label="training")
        ax.scatter(*snelson.held_out(), s=6, color="#d55e00", label="held out")
        ax.set(title=pages.plain(name), xlim=(-3, 3), ylim=(-4, 4))
        rows.append(
            {
                "Method": name,
                "Spread, data": f"{np.mean(own['data spread']):.2f}",
                "Spread, gap": pages.estimate(own["gap spread"]),
                "NLL, training": f"{np.mean(own['data nll']):.2f}",
                "NLL, gap": pages.estimate(own["gap nll"]),
                "CPU seconds": f"{np.median(own['seconds']):.1f}",
            }
        )
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    covariance, random = process().kernel_.k1(GRID.double()), np.random.default_rng(0)
    draws = {"the process": random.multivariate_normal(np.zeros(len(GRID)), covariance, 5)}
    for name, arguments in {
        "tanh, unit prior": (unit, "tanh"),
        "tanh, functional prior": (fitted, "tanh"),
        "sine, functional prior": (fitted, "sine"),
    }.items():
        draws[name] = remembered(f"function_priors/draws-{name}", draw_functions, *arguments)
    for (name, functions), ax in zip(draws.items(), axes[0], strict=True):
        ax.plot(GRID, np.transpose(functions), linewidth=1)
        ax.set_title(f"Prior draws: {name}")
    pages.figure("function_priors", figure)
    pages.table("function priors", rows, "priors.md")
