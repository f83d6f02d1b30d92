"""Every method on the Snelson data with the middle held out: a table, and docs/inference.png."""

import time
from collections.abc import Callable

import torch
from matplotlib.figure import Figure

import sublace
from studies import pages, snelson
from studies.results import remembered
from studies.settings import RESULTS
from sublace import plot

FOLDER = RESULTS / "methods"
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


# Each has a way to get its model, and a way from there to a posterior.
METHODS = {
    "subnetwork (default)": (single, on_the_data(sublace.subnetwork)),
    "Laplace, last layer": (single, on_the_data(sublace.laplace, subset="last_layer")),
    "ensemble of five": (members, with_residual_noise(sublace.ensemble)),
    "dropout": (with_dropout, with_residual_noise(sublace.dropout)),
    "SWAG": (single, on_the_data(sublace.swag)),
    "snapshots": (single, on_the_data(sublace.snapshots)),
    "variational, mean field": (single, on_the_data(sublace.variational)),
    "variational, SGD's subspace": (single, in_the_trajectory),
    "NUTS, last layer": (single, on_the_data(sublace.mcmc, subset="last_layer")),
    "SGHMC, last layer": (single, on_the_data(sublace.mcmc, subset="last_layer", sampler="sghmc")),
    "SMC, last layer": (single, on_the_data(sublace.smc)),
    "Gaussian process, arcsine": (
        lambda: None,
        lambda _: sublace.gaussian_process(snelson.points(True)),
    ),
}


def measure(name: str) -> dict[str, float]:
    build, infer = METHODS[name]
    model, start = build(), time.process_time()
    posterior = infer(model)
    seconds = time.process_time() - start
    FOLDER.mkdir(parents=True, exist_ok=True)
    posterior.save(FOLDER / f"{name}.safetensors")
    scores = sublace.evaluate(posterior, snelson.held_out())
    return scores | posterior.diagnostics | {"seconds": seconds}


def report() -> None:
    figure, rows = Figure(figsize=(14, 8.5), layout="constrained"), []
    grid = torch.linspace(-3, 3, 200)[:, None]
    for name, ax in zip(METHODS, figure.subplots(3, 4, sharex=True, sharey=True).flat, strict=True):
        found = remembered(f"methods/{name}", measure, name)
        posterior = sublace.load(FOLDER / f"{name}.safetensors", METHODS[name][0]())
        ax.scatter(*snelson.points(False), s=6, color="#d55e00", label="held out")
        plot.band(grid, posterior.predict(grid), data=snelson.points(True), ax=ax)
        ax.set(title=name, xlim=(-3, 3), ylim=(-3.5, 3.5))
        rows.append(
            {
                "Method": name,
                "Log-likelihood": f"{found['log_likelihood']:.2f}",
                "Coverage": f"{found['coverage']:.0%}",
                "CPU seconds": f"{found['seconds']:.1f}",
                "R-hat": f"{found['r_hat']:.2f}" if "r_hat" in found else "",
            }
        )
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    pages.figure("inference", figure)
    pages.table("methods", rows)
