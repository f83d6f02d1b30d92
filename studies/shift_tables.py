"""The calibration of regressions, on every UCI gap split and on the Snelson data's gap."""

import math

import torch

import sublace
from studies import data, gap, models, snelson, uci

STANDARD_SPLITS = 3
MOST_ROWS, MOST_TEST_ROWS = 2000, 1000
SNELSON = "Snelson"


def cases() -> list[tuple[str, str, int]]:
    """Each data set's name, kind of split and number of split."""
    found = [(SNELSON, "gap", seed) for seed in gap.SEEDS]
    for name in data.UCI:
        found += [(name, "gap", column) for column in range(uci.table(name).shape[1] - 1)]
        found += [(name, "standard", number) for number in range(STANDARD_SPLITS)]
    return found


def measure(name: str, kind: str, number: int) -> dict[str, float]:
    """The standardised NLL of the default call, of that before calibration, and of the marginal."""
    if name == SNELSON:
        case = gap.prepared(number)
        model, train, validation, test = case.model, case.train, case.validation, snelson.held_out()
    else:
        rows = uci.table(name)
        if kind == "gap":
            split = data.gap_split(rows, number)
        else:
            split = data.split(rows, data.standard_test_rows(name)[number])
        train, validation = data.with_validation(split.train, 0.15, number, MOST_ROWS)
        test = data.with_validation(split.test, 0, number, MOST_TEST_ROWS)[0]
        options = {"epochs": 300, "batch_size": 256, "learning_rate": 0.01, "seed": number}
        model = models.mlp(rows.shape[1] - 1, 50, number)
        model = sublace.train(model, train, "gaussian", validation=validation, **options)
    posterior = sublace.subnetwork(model, train, "gaussian", validation=validation)
    inputs, targets = test
    marginal = torch.distributions.Normal(train[1].mean(), train[1].std())
    prediction = posterior.predict(inputs)
    low, high = prediction.interval(0.9)
    return {
        "ours": -float(prediction.log_prob(targets).mean()),
        # A link of one's own leaves the correction out, and a regression has no use for the link.
        "scale": -float(posterior.predict(inputs, link="mc").log_prob(targets).mean()),
        "marginal": -float(marginal.log_prob(targets).mean()),
        "coverage": float(((low <= targets) & (targets <= high)).double().mean()),
        "width": float((high - low).max() / math.sqrt(marginal.variance)),
    }
