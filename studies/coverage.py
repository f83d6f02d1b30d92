"""How often the default regressor's 90% intervals hold the test rows of the standard UCI splits."""

import argparse
import time

import numpy as np
from scipy.stats import norm, sem

from studies import data
from studies.results import markdown, remembered
from sublace.sklearn import SubnetworkRegressor


def splits_of(name: str) -> list[np.ndarray]:
    """The test rows of each."""
    with np.load(data.find(f"uci/{name}.splits.npz")) as splits:
        return [splits[f"test_{index}"] for index in range(len(splits))]


def measure(name: str, split: int) -> dict[str, float]:
    rows, held = data.table(name).numpy(), splits_of(name)[split]
    train, inputs, targets = np.delete(rows, held, axis=0), rows[held, :-1], rows[held, -1]
    start = time.perf_counter()
    regressor = SubnetworkRegressor().fit(train[:, :-1], train[:, -1])
    seconds = time.perf_counter() - start
    mean, deviation = regressor.predict(inputs, return_std=True)
    lower, upper = regressor.predict_interval(inputs)
    return {
        "coverage": np.mean((lower <= targets) & (targets <= upper)),
        "rmse": np.sqrt(np.mean((targets - mean) ** 2)),
        "log_likelihood": norm.logpdf(targets, mean, deviation).mean(),
        "seconds": seconds,
    }


def row(name: str, most_splits: int) -> dict[str, object]:
    count = min(most_splits, len(splits_of(name)))
    splits = [remembered(f"coverage/{name}-{each}", measure, name, each) for each in range(count)]

    def summary(key: str, style: str) -> str:
        values = [split[key] for split in splits]
        return f"{np.mean(values):{style}}" + (f" ± {sem(values):{style}}" if count > 1 else "")

    return {
        "Data": name,
        "Rows": f"{len(data.table(name)):,}",
        "Splits": count,
        "Coverage": summary("coverage", ".1%"),
        "RMSE": summary("rmse", ".3f"),
        "Log-likelihood": summary("log_likelihood", ".2f"),
        "Fit, seconds": summary("seconds", ".0f"),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m studies.coverage", description=__doc__)
    parser.add_argument("names", nargs="*", default=data.UCI)
    parser.add_argument("--splits", type=int, default=20, help="the most splits of each data set")
    arguments = parser.parse_args()
    print(markdown([row(name, arguments.splits) for name in arguments.names]))


if __name__ == "__main__":
    main()
