"""How much of the exact all-weights predictive variance a core of 600 recovers, on gap splits."""

import math

import numpy as np
import torch

import sublace
from studies import data, models, pages
from studies.results import remembered

SIZE = 600
WIDTH = 50
WEIGHT_DECAY = 1e-3
RULES = ("predictive", "obd", "variance")
STEPS = 3000
MOST_TEST_ROWS = 2000


def measure(name: str, column: int, width: int, decay: float) -> dict[str, float]:
    split = data.gap_split(data.table(name), column)
    inputs = split.test[0][:: math.ceil(len(split.test[0]) / MOST_TEST_ROWS)]
    epochs = math.ceil(STEPS / math.ceil(len(split.train[0]) / 128))
    model = models.mlp(inputs.shape[1], width, seed=column)
    model = sublace.train(
        model, split.train, "gaussian", epochs=epochs, learning_rate=5e-3, weight_decay=decay
    )

    # Every posterior gets the prior and the noise that the evidence gives the exact one.
    exact = sublace.laplace(model, split.train, "gaussian", structure="full")
    truth = exact.predict(inputs).output_var
    shared = model, split.train, exact.likelihood
    prior = exact.prior_precision

    def error(posterior: sublace.Posterior) -> float:
        ratio = posterior.predict(inputs).output_var / truth
        return float(torch.maximum(ratio, 1 / ratio).median()) - 1

    result = {
        "ekfac": error(sublace.laplace(*shared, structure="ekfac", prior_precision=prior)),
        "remainder": error(
            sublace.subnetwork(*shared, size=SIZE, rule="predictive", prior_precision=prior)
        ),
    }
    for rule in RULES:
        core = sublace.subnetwork(
            *shared, size=SIZE, rule=rule, remainder=False, prior_precision=prior
        )
        result[rule] = float(core.predict(inputs).output_var.sum() / truth.sum())
    return result


def row(name: str, width: int, decay: float) -> dict[str, object]:
    splits = [
        remembered(f"fidelity/{name}-{width}-{decay}-{column}", measure, name, column, width, decay)
        for column in range(data.table(name).shape[1] - 1)
    ]
    values = {key: np.array([split[key] for split in splits]) for key in splits[0]}
    return {
        "Data": name,
        "Splits": len(splits),
        "Error, EKFAC": f"{np.median(values['ekfac']):.0%}",
        "Error, core and remainder": f"{np.median(values['remainder']):.1%}",
        "Its worst split": f"{values['remainder'].max():.1%}",
    } | {f"Kept by `{rule}`": f"{values[rule].mean():.2f}" for rule in RULES}


def report() -> None:
    pages.table("fidelity", [row(name, WIDTH, WEIGHT_DECAY) for name in data.UCI], "subnetworks.md")
