"""Runs the studies of calibration under shift, and writes their tables."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from studies import images, pages, shift, shift_guarantees, shift_tables, shift_text
from studies.results import in_parallel, remembered
from studies.shift import BEST, ENSEMBLE, OURS, SCALED
from studies.shift_tasks import SEEDS, TASKS

PAGE = "under-shift.md"
RISKS = {TASKS[0]: 0.01, TASKS[2]: 0.2}
REGRESSION = "kin8nm"


def measure(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return a piece of the study, from disk if it is there."""
    words = [each.title if each in TASKS else str(each) for each in arguments]
    return remembered(
        "shift/" + "-".join([function.__module__, function.__name__, *words]), function, *arguments
    )


def run(job: tuple) -> None:
    measure(*job)


def report() -> None:
    seeded = shift.calibration, shift.held_out_classes
    jobs: list[tuple] = [(each, task, seed) for each in seeded for task in TASKS for seed in SEEDS]
    jobs += [(shift.ensemble, task) for task in TASKS] + [(shift_text.measure,)]
    jobs += [(shift.ablation, task) for task in TASKS]
    jobs += [(shift_guarantees.labels, *each) for each in RISKS.items()]
    jobs += [(shift_guarantees.values, REGRESSION)]
    jobs += [(shift_tables.measure, *case) for case in shift_tables.cases()]
    in_parallel(run, [(job,) for job in jobs])
    for write in (
        images_table,
        novelty_table,
        ablation_table,
        text_table,
        gaps_table,
        guarantees_table,
    ):
        pages.table(write.__name__.removesuffix("_table"), write(), PAGE)


def share_closed(methods: dict[str, dict], title: str) -> float:
    """Of the gap from temperature scaling to the best temperature, over the shifted sets."""
    scaled, best, own = (sum(methods[each]["nll"][1:]) for each in (SCALED, BEST, title))
    return (scaled - own) / (scaled - best)


def images_table() -> list[dict[str, object]]:
    rows = []
    for task in TASKS:
        seeds = [measure(shift.calibration, task, seed)["methods"] for seed in SEEDS]
        uniform = {"nll": [math.log(10)] * len(seeds[0][OURS]["nll"]), "accuracy": 0.1}
        others = {ENSEMBLE: measure(shift.ensemble, task), "uniform guess": uniform}
        seeds = [methods | others for methods in seeds]
        for title in (OURS, SCALED, "network alone", ENSEMBLE, images.PEER, "uniform guess", BEST):
            if title not in seeds[0]:
                continue
            nll, scaled = (np.array([s[each]["nll"] for s in seeds]) for each in (title, SCALED))
            closed = [share_closed(methods, title) for methods in seeds]
            rows.append(
                {
                    "Model": task.title,
                    "Method": title,
                    "Accuracy": f"{np.mean([s[title]['accuracy'] for s in seeds]):.2%}",
                    "Clean NLL": f"{nll[:, 0].mean():.3f}",
                    "Shifted NLL": f"{nll[:, 1:].mean():.2f}",
                    "Share closed": pages.estimate(closed, ".0%"),
                    "Most lost, clean": f"{(nll - scaled)[:, 0].max():+.3f}",
                    "Most lost, shifted": f"{(nll - scaled)[:, 1:].max():+.2f}",
                }
            )
    return rows


def novelty_table() -> list[dict[str, object]]:
    rows = []
    for task in TASKS:
        far = [measure(shift.calibration, task, seed)["far"] for seed in SEEDS]
        near = [measure(shift.held_out_classes, task, seed) for seed in SEEDS]
        for kind, seeds in (("Fashion-MNIST", far), ("held-out classes", near)):
            means = {name: f"{np.mean([each[name] for each in seeds]):.3f}" for name in seeds[0]}
            rows.append({"Model": task.title, "Unfamiliar inputs": kind} | means)
    return rows


def ablation_table() -> list[dict[str, object]]:
    found = {task.title: measure(shift.ablation, task) for task in TASKS}

    def cell(methods: dict[str, dict], title: str) -> str:
        lost = methods[title]["nll"][0] - methods[SCALED]["nll"][0]
        return f"{share_closed(methods, title):.0%} ({lost:+.3f})"

    titles = [
        title for title in found[TASKS[0].title] if title not in ("network alone", SCALED, BEST)
    ]
    return [
        {"Correction": title} | {name: cell(each, title) for name, each in found.items()}
        for title in titles
    ]


def text_table() -> list[dict[str, object]]:
    found = measure(shift_text.measure)
    lines = {f"NLL, {title}": scores["nll"] for title, scores in found["methods"].items()}
    lines["NLL, uniform guess"] = [math.log(2)] * len(shift_text.SETS)
    lines |= {"Coverage of `sets(0.9)`": found["coverage"], "AUROC of `novelty`": found["novelty"]}
    return [
        {"Score": title}
        | {name: f"{v:.3f}" for name, v in zip(shift_text.SETS, values, strict=True)}
        for title, values in lines.items()
    ]


def gaps_table() -> list[dict[str, object]]:
    groups: dict[tuple[str, str], list[dict[str, float]]] = {}
    for name, kind, number in shift_tables.cases():
        groups.setdefault((name, kind), []).append(
            measure(shift_tables.measure, name, kind, number)
        )
    rows = []
    for name in dict.fromkeys(name for name, _ in groups):
        gaps = {
            key: np.array([each[key] for each in groups[name, "gap"]])
            for key in groups[name, "gap"][0]
        }
        lost = [each["ours"] - each["scale"] for each in groups.get((name, "standard"), [])]
        rows.append(
            {
                "Data": name,
                "Gaps": len(gaps["ours"]),
                "NLL": f"{gaps['ours'].mean():.2f}",
                "Uncorrected": f"{gaps['scale'].mean():.2f}",
                "Marginal": f"{gaps['marginal'].mean():.2f}",
                "Most over the marginal": f"{(gaps['ours'] - gaps['marginal']).max():+.2f}",
                "The same, uncorrected": f"{(gaps['scale'] - gaps['marginal']).max():+.2f}",
                "Coverage": f"{gaps['coverage'].mean():.0%}",
                "Widest interval": f"{gaps['width'].max():.1f}",
                "Lost on standard splits": f"{np.mean(lost):+.3f}" if lost else "",
            }
        )
    return rows


def guarantees_table() -> list[dict[str, object]]:
    found = {
        task.title: measure(shift_guarantees.labels, task, risk) | {"risk": [risk]}
        for task, risk in RISKS.items()
    }
    found[REGRESSION] = measure(shift_guarantees.values, REGRESSION)
    columns = {
        "Coverage at 90%": ("coverage", ".2%"),
        "Set size": ("size", ".4f"),
        "MAPIE's": ("mapie", ".4f"),
        "`familiarity` ≤ 5%": ("unfamiliar", ".2%"),
    }
    plain = {
        "Risk": ("risk", ".0%"),
        "Accepted": ("accepted", ".0%"),
        "Within the risk": ("kept", ".1%"),
    }
    return [
        {"Model": name}
        | {
            t: pages.estimate(each[k], style) if k in each else ""
            for t, (k, style) in columns.items()
        }
        | {t: f"{np.mean(each[k]):{style}}" if k in each else "" for t, (k, style) in plain.items()}
        for name, each in found.items()
    ]
