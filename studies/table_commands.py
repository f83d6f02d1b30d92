"""How often the intervals of the command line cover. It writes a table of docs/tables.md."""

import re
import shlex
from contextlib import chdir
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from typer.testing import CliRunner

from studies import data, pages
from sublace.cli import app

MISSING = -200  # how the air quality table marks a gap


def run(command: str) -> str:
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    if result.exit_code:
        raise SystemExit(result.output)
    return result.stdout


def held_out(arguments: str) -> tuple[int, float]:
    """Fit a model, and return the number of held-out rows and the coverage that it reports."""
    output = run(f"fit {arguments} --out model.safetensors")
    count = re.search(r"Held-out scores on \D*([\d,]+)", output)[1]
    coverage = re.search(r"interval coverage +([\d.]+)%", output)[1]
    return int(count.replace(",", "")), float(coverage) / 100


def houses() -> pd.DataFrame:
    """The example of docs/file-format.md."""
    random = np.random.default_rng(0)
    table = pd.DataFrame({"area": random.uniform(40, 200, 80), "side": ["north", "south"] * 40})
    return table.assign(price=10 * table.area + random.normal(0, 50, 80))


def air_quality(path: str) -> dict[str, tuple[int, float]]:
    """Fit the months before August 2004, and predict all that follow."""
    table = pd.read_csv(path, sep=";", decimal=",").dropna(how="all").dropna(how="all", axis=1)
    early = pd.to_datetime(table.Date, dayfirst=True) < "2004-08-01"
    later = table[~early & (table["CO(GT)"] != MISSING)]
    table[early].to_csv("early.csv", index=False)
    later.to_csv("later.csv", index=False)
    latest = held_out(f"early.csv --target 'CO(GT)' --time Date --time Time --missing {MISSING}")
    run("predict model.safetensors later.csv --out predictions.csv")
    found, truth = pd.read_csv("predictions.csv"), later["CO(GT)"].to_numpy()
    inside = (found.lower <= truth) & (truth <= found.upper)
    blind = inside[later["PT08.S1(CO)"].to_numpy() == MISSING]
    return {
        "UCI Air Quality with `--time`, the latest fifth of March to July 2004": latest,
        "The same model on the next eight months": (len(inside), inside.mean()),
        "Those of them whose sensors are all missing": (len(blind), blind.mean()),
    }


def report() -> None:
    cars, air = (
        str(data.find(f"messy/{name}").resolve()) for name in ("auto-mpg.data", "AirQualityUCI.csv")
    )
    with TemporaryDirectory() as folder, chdir(folder):
        houses().to_csv("houses.csv", index=False)
        scores = {
            "[This example](file-format.md#table-models), in five folds": held_out(
                "houses.csv --target price"
            ),
            "UCI auto-mpg, in five folds": held_out(
                f"{shlex.quote(cars)} --sep whitespace --no-header --target 1"
            ),
            **air_quality(air),
        }
    rows = [
        {"Table": title, "Rows scored": f"{count:,}", "90% coverage": f"{coverage:.0%}"}
        for title, (count, coverage) in scores.items()
    ]
    pages.table("coverage", rows, "tables.md")
