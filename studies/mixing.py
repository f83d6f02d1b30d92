"""The samplers and the variational families with their defaults, on the Snelson network."""

import re
import time
import warnings

import torch

import sublace
from studies import pages, snelson
from studies.results import remembered

SAMPLERS = "nuts", "sghmc", "sgld", "metropolis"
FAMILIES = [
    ("50 selected", "mean_field"),
    ("50 selected", "full"),
    ("50 selected", "flow"),
    ("all", "mean_field"),
    ("all", "rank_one"),
]


def measure(method: str, subset: str, **options: str) -> dict[str, object]:
    problem = snelson.trained(0, True), snelson.points(True), "gaussian"
    over = sublace.select(*problem, size=50) if subset == "50 selected" else subset
    start = time.process_time()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        posterior = getattr(sublace, method)(*problem, subset=over, **options)
    seconds = time.process_time() - start
    x, y = problem[1]
    prediction = posterior.predict(x, samples=1000)
    return posterior.diagnostics | {
        "seconds": seconds,
        "warning": " ".join(str(w.message) for w in caught if w.category is UserWarning),
        "error": float((prediction.mean - y).square().mean().sqrt()),
        "spread": float(torch.median(prediction.epistemic.sqrt())),
        "gap": sublace.evaluate(posterior, snelson.held_out(), samples=1000)["log_likelihood"],
    }


def found(method: str, subset: str, **options: str) -> dict:
    name = f"mixing/{subset}-{'-'.join(options.values())}"
    return remembered(name, lambda: measure(method, subset, **options))


def shared_columns(result: dict) -> dict[str, str]:
    named = re.findall(r'(\w+=(?:"\w+"|\d+))', result["warning"].partition("Pass ")[2])
    return {
        "Training RMSE": f"{result['error']:.3f}",
        "Spread": f"{result['spread']:.3f}",
        "Log-likelihood in the gap": f"{result['gap']:.2f}",
        "CPU seconds": f"{result['seconds']:.0f}",
        "Warning": ", ".join(f"`{each}`" for each in named) or "Yes" * bool(result["warning"]),
    }


def report() -> None:
    rows = []
    for subset in ("last_layer", "50 selected"):
        for sampler in SAMPLERS:
            result = found("mcmc", subset, sampler=sampler)
            row = {"Subset": subset.replace("_", " "), "`sampler`": sampler}
            row |= {"R-hat": f"{result['r_hat']:.3f}", "ESS": f"{result['ess']:.0f}"}
            rows.append(row | shared_columns(result))
    pages.table("mixing", rows, "inference.md")
    rows = []
    for subset, family in FAMILIES:
        result = found("variational", subset, family=family)
        row = {"Subset": subset, "`family`": family, "ELBO": f"{result['elbo']:.1f}"}
        rows.append(row | shared_columns(result))
    pages.table("families", rows, "inference.md")
