"""NUTS on a selected 100-weight subnetwork for the Snelson data, with and without whitening."""

import time

import arviz
import torch

import sublace
from studies import pages, snelson
from studies.results import remembered


def measure(whiten: bool, draws: int) -> dict[str, float]:
    problem = snelson.trained(0, False), snelson.points(False), "gaussian"
    subset = sublace.select(*problem, size=100)
    start = time.process_time()
    posterior = sublace.mcmc(*problem, subset=subset, whiten=whiten, draws=draws)
    seconds = time.process_time() - start
    inputs = problem[1][0]
    chains = posterior.to_arviz(torch.linspace(inputs.min(), inputs.max(), 50)[:, None])
    ess = arviz.ess(chains, var_names="outputs")["outputs"]
    return posterior.diagnostics | {
        "seconds": seconds,
        "grid_r_hat": float(arviz.rhat(chains, var_names="outputs")["outputs"].max()),
        "least_ess": float(ess.min()),
        "median_ess": float(ess.median()),
    }


def row(whiten: bool, draws: int) -> dict[str, object]:
    found = remembered(f"whitening/{whiten}-{draws}", measure, whiten, draws)
    return {
        "Whitened": "Yes" if whiten else "No",
        "Draws a chain": draws,
        "CPU seconds": f"{found['seconds']:.0f}",
        "Largest R-hat": f"{found['grid_r_hat']:.3f}",
        "Least ESS": f"{found['least_ess']:.0f}",
        "Least ESS a second": f"{found['least_ess'] / found['seconds']:.2f}",
        "Median ESS a second": f"{found['median_ess'] / found['seconds']:.2f}",
        "Divergences": f"{found['divergences']:.0f}",
        "Largest R-hat of the weights": f"{found['weight_r_hat']:.2f}",
    }


def report() -> None:
    pages.table("whitening", [row(False, 250), row(True, 250), row(True, 1000)])
