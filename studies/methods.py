"""Every method on the Snelson data with the middle held out: a table, and docs/inference.png."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

import sublace
from studies import function_priors, pages, snelson
from studies.results import stored
from sublace import plot
from sublace.graphical import BayesianNetwork

GRID = torch.linspace(-3, 3, 200)[:, None]
DROPOUT = 0.1
MEMBERS = 5


def single():
    return snelson.trained(0, True)


def members():
    return [snelson.trained(seed, True) for seed in range(MEMBERS)]


def with_dropout():
    return snelson.trained(0, True, DROPOUT)


def on_the_data(method: Callable, **options) -> Callable:
    return lambda model: method(model, snelson.points(True), "gaussian", **options)


def with_residual_noise(method: Callable) -> Callable:
    return lambda model: method(model, "gaussian", validation=snelson.points(True))


def in_the_trajectory(model) -> sublace.Posterior:
    subspace = on_the_data(sublace.trajectory_subspace, size=10)(model)
    return on_the_data(sublace.variational, subset=subspace, family="full")(model)


def flow_on_fifty(model) -> sublace.Posterior:
    subset = on_the_data(sublace.select, size=50)(model)
    return on_the_data(sublace.variational, subset=subset, family="flow")(model)


def tied(model) -> sublace.Posterior:
    copy, groups = on_the_data(sublace.tie_weights, sweeps=2)(model)
    return on_the_data(sublace.laplace, subset=groups)(copy)


def drifting(model) -> sublace.Posterior:
    x, y = snelson.points(True)
    first = sublace.laplace(model, (x[::2], y[::2]), "gaussian")
    return first.update((x[1::2], y[1::2]), drift=1e-4)


# Each has a way to get its model, and a way from there to a posterior.
METHODS = {
    "subnetwork (default)": (single, on_the_data(sublace.subnetwork)),
    "Laplace, last layer": (single, on_the_data(sublace.laplace, subset="last_layer")),
    "ensemble of five": (members, with_residual_noise(sublace.ensemble)),
    "Laplace, two halves with drift": (single, drifting),
    "dropout": (with_dropout, with_residual_noise(sublace.dropout)),
    "Masksembles": (single, on_the_data(sublace.masksembles, **function_priors.TRAINING)),
    "SWAG": (single, on_the_data(sublace.swag)),
    "snapshots": (single, on_the_data(sublace.snapshots)),
    "variational, mean field": (single, on_the_data(sublace.variational)),
    "mean field, by moments": (single, on_the_data(sublace.variational)),
    "variational, rank 1": (single, on_the_data(sublace.variational, family="rank_one")),
    "flow, 50 coordinates": (single, flow_on_fifty),
    "variational, SGD's subspace": (single, in_the_trajectory),
    "NUTS, last layer": (single, on_the_data(sublace.mcmc, subset="last_layer")),
    "SGHMC, last layer": (single, on_the_data(sublace.mcmc, subset="last_layer", sampler="sghmc")),
    "SMC, last layer": (single, on_the_data(sublace.smc)),
    "tied weights, Laplace": (single, tied),
    "noise-contrastive prior": (single, on_the_data(sublace.noise_contrastive)),
    "functional prior": (
        lambda: "tanh",
        partial(function_priors.under_prior, function_priors.fitted, seed=0),
    ),
    "Gaussian process, arcsine": (
        lambda: None,
        lambda _: sublace.gaussian_process(snelson.points(True)),
    ),
}
OPTIONS = {"mean field, by moments": {"method": "moments"}}


def measure(name: str) -> tuple[dict[str, float], sublace.Prediction]:
    build, infer = METHODS[name]
    model, start = build(), time.process_time()
    posterior, options = infer(model), OPTIONS.get(name, {})
    cost = {"fit": time.process_time() - start}
    scores = sublace.evaluate(posterior, snelson.held_out(), **options)
    start = time.process_time()
    prediction = posterior.predict(GRID, **options)
    cost["predict"] = time.process_time() - start
    return scores | posterior.diagnostics | cost, prediction


def measure_graph() -> tuple[dict[str, float], pd.DataFrame]:
    """A Bayesian network from x to y, which chooses and trains its own model."""
    train, gap = (
        pd.DataFrame(torch.cat(data, 1), columns=["x", "y"])
        for data in (snelson.points(True), snelson.held_out())
    )
    start = time.process_time()
    network = BayesianNetwork({"y": ["x"]}).fit(train)
    found = {"fit": time.process_time() - start}
    found["log_likelihood"] = network.log_prob(gap, by_column=True)["y"].mean()
    below = np.array([(network.sample(1000, do={"x": x})["y"] < y).mean() for x, y in gap.values])
    found["coverage"] = np.mean(abs(below - 0.5) < 0.45)
    return found, pd.concat(
        network.sample(5, do={"x": float(x)}, seed=n) for n, x in enumerate(GRID)
    )


def describe(name: str, found: dict[str, float]) -> dict[str, str]:
    return {
        "Method": name,
        "Log-likelihood": f"{found['log_likelihood']:.2f}",
        "Coverage": f"{found['coverage']:.0%}",
        "Fit, CPU seconds": f"{found['fit']:.1f}",
        "Prediction, ms": f"{1000 * found['predict']:.0f}" if "predict" in found else "",
        "R-hat": f"{found['r_hat']:.2f}" if "r_hat" in found else "",
    }


def report() -> None:
    torch.set_num_threads(1)
    figure, rows = Figure(figsize=(12, 17), layout="constrained"), []
    *axes, last = figure.subplots(7, 3, sharex=True, sharey=True).flat
    for ax in *axes, last:
        ax.scatter(*snelson.points(False), s=6, color="#d55e00", label="held out")
    for name, ax in zip(METHODS, axes, strict=True):
        found, prediction = stored(f"methods/{name}", partial(measure, name))
        plot.band(GRID, prediction, data=snelson.points(True), ax=ax)
        ax.set_title(name)
        rows.append(describe(name, found))
    found, draws = stored("methods/graph", measure_graph)
    last.scatter(draws["x"], draws["y"], s=4, alpha=0.4)
    last.scatter(*snelson.points(True), s=6, color="black")
    last.set(title="Bayesian network: draws", xlim=(-3, 3), ylim=(-3.5, 3.5))
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    pages.figure("inference", figure)
    pages.table("methods", [*rows, describe("Bayesian network", found)])
