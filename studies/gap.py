"""Every rule on the Snelson data, with the middle of the inputs held out."""

from typing import Any

import torch
from torch import nn

import sublace
from studies import contenders, data, models, snelson
from studies.contenders import Case, Contender
from studies.results import in_parallel, remembered
from studies.settings import QUICK

SEEDS = (42,) if QUICK else (42, 9, 999)
WIDTH = 16 if QUICK else 50
SIZES = (10, 30) if QUICK else (30, 300, 1200)
CHAINS = {"draws": 10, "warmup": 10, "tree_depth": 3} if QUICK else {"chains": 2, "thinning": 1}
GRID = torch.linspace(-2.5, 2.5, 200)[:, None]
LEVEL = 0.9

NUTS = "NUTS"
CONTENDERS = contenders.LAPLACE | contenders.FULL | contenders.subnetworks(SIZES)


def nuts(case: Case) -> sublace.Posterior:
    """On all weights, under the prior and the noise of the full Laplace posterior."""
    full = contenders.FULL["full Laplace"](case)
    prior = full.prior_precision
    return sublace.mcmc(case.model, case.train, full.likelihood, prior_precision=prior, **CHAINS)


def prepared(seed: int) -> Case:
    train, validation = data.with_validation(snelson.points(True), 0.2, seed)

    def learn(*_: object) -> nn.Module:
        model = models.mlp(1, WIDTH, seed)
        return sublace.train(model, train, "gaussian", epochs=1500, learning_rate=0.01, seed=seed)

    return Case(f"gap/{seed}", train, validation, "gaussian", learn)


def assess(contender: Contender, case: Case) -> dict[str, Any]:
    posterior, (inputs, targets) = contender(case), snelson.held_out()
    on_grid = posterior.predict(GRID)
    return posterior.diagnostics | {
        "nll": -float(posterior.predict(inputs).log_prob(targets).mean()),
        "band": [each.flatten().tolist() for each in (on_grid.mean, *on_grid.interval(LEVEL))],
    }


def measure(seed: int) -> dict[str, Any]:
    case = prepared(seed)
    methods = CONTENDERS | ({NUTS: nuts} if seed == SEEDS[0] else {})
    return {
        title: remembered(f"{case.name}/{title}", assess, contender, case)
        for title, contender in methods.items()
    }


def measured() -> dict[tuple, dict[str, Any]]:
    return in_parallel(measure, [(seed,) for seed in SEEDS])
