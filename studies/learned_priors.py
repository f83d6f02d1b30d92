"""Whether learning the priors and the noise during training beats a fixed weight decay."""

import math
import time

import numpy as np
import torch
from torch import nn

import sublace
from studies import data, pages
from studies.results import in_parallel, remembered

# The last is too wide for a full curvature during training.
CASES = ("yacht", 50), ("energy", 50), ("concrete", 50), ("wine-quality-red", 50), ("yacht", 150)
SPLITS = 5
TRAINING = {"epochs": 500, "learning_rate": 0.01}


def measure(name: str, width: int, number: int) -> dict[str, float]:
    split = data.split(data.table(name), data.standard_test_rows(name)[number])
    torch.manual_seed(number)
    model = nn.Sequential(nn.Linear(split.train[0].shape[1], width), nn.Tanh(), nn.Linear(width, 1))
    start = time.process_time()
    plain = sublace.train(model, split.train, "gaussian", **TRAINING)
    middle = time.process_time()
    trained = sublace.train(model, split.train, "gaussian", prior_precision="evidence", **TRAINING)
    found = {"time": (time.process_time() - middle) / (middle - start)}
    for label, posterior in {
        "plain": sublace.laplace(plain, split.train, "gaussian", prior_precision="evidence"),
        "learned": sublace.laplace(trained, split.train, **trained.learned),
    }.items():
        scores = sublace.evaluate(posterior, split.test)
        found[f"{label} nll"] = math.log(split.target_scale) - scores["log_likelihood"]
        found[f"{label} rmse"] = split.target_scale * scores["rmse"]
    return found


def run(name: str, width: int, number: int) -> dict[str, float]:
    return remembered(f"learned_priors/{name}-{width}-{number}", measure, name, width, number)


def report() -> None:
    found = in_parallel(run, [(*case, number) for case in CASES for number in range(SPLITS)])
    rows = []
    for name, width in CASES:
        splits = [found[name, width, number] for number in range(SPLITS)]
        own = {key: np.array([each[key] for each in splits]) for key in splits[0]}
        rows.append(
            {
                "Table": name,
                "Hidden units": width,
                "NLL, plain": f"{own['plain nll'].mean():.2f}",
                "Change": pages.estimate(own["learned nll"] - own["plain nll"], "+.2f"),
                "RMSE, plain": f"{own['plain rmse'].mean():.2f}",
                "RMSE, learned": f"{own['learned rmse'].mean():.2f}",
                "Training time": f"{np.median(own['time']):.1f} times",
            }
        )
    pages.table("learned priors", rows, "priors.md")
