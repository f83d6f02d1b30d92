"""Draws a table model's held-out calibration and predictions."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sublace.base import files
from sublace.cli.tables.scoring import Outcomes

_COLOURS = {"sublace": "tab:blue", "linear": "tab:orange", "constant": "darkgrey"}
_MOST_POINTS = 2000


def save_calibration(outcomes: dict[str, dict[str, Outcomes]], path: Path) -> None:
    """Save to `path` a reliability diagram for each target, given its models' outcomes by name."""
    figure = Figure(figsize=(5 * len(outcomes), 5), layout="constrained")
    panels = figure.subplots(1, len(outcomes), squeeze=False)[0]
    for axes, (target, models) in zip(panels, outcomes.items(), strict=True):
        draw_calibration(models, axes)
        title = f"Calibration on {len(models['sublace'].rows):,} held-out rows"
        # Dollar signs in a column's name are no formula.
        axes.set_title(f"{target}\n{title}" if len(outcomes) > 1 else title, parse_math=False)
    with files.atomic_write(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=150)


def draw_calibration(models: dict[str, Outcomes], axes: Axes) -> None:
    """Draw each model's coverage against the level, or its accuracy against its confidence."""
    for depth, (name, outcomes) in enumerate(models.items()):
        curve = outcomes.trace_calibration()
        style: dict[str, Any] = {"color": _COLOURS[name], "zorder": 5 - depth}
        axes.plot(curve.claimed, curve.found, label=name, linewidth=1 if depth else 2, **style)
        # A bin of few rows says little, so its marker is small.
        axes.scatter(
            curve.claimed, curve.found, s=4 + 80 * curve.share**0.5, clip_on=False, **style
        )
    regression = models["sublace"].is_regression
    across, up = ("level of the interval", "coverage") if regression else ("confidence", "accuracy")
    axes.axline((0, 0), slope=1, color="grey", linestyle=":", zorder=0)
    axes.set(xlabel=across, ylabel=up, xlim=(0, 1), ylim=(0, 1), aspect="equal")
    axes.legend(frameon=False, loc="upper left")


def draw_predictions(outcomes: Outcomes, axes: Axes) -> None:
    """Draw a regression's targets against its predictions, marking those outside the interval."""
    rows = outcomes.rows.sample(min(len(outcomes.rows), _MOST_POINTS), random_state=0)
    kinds = {"inside": (rows[rows[0.9]], "tab:blue"), "outside": (rows[~rows[0.9]], "tab:red")}
    for place, (part, colour) in kinds.items():
        label = f"{place} the 90% interval"
        axes.scatter(part.prediction, part.truth, s=9, alpha=0.6, lw=0, color=colour, label=label)
    axes.axline((rows.truth.median(),) * 2, slope=1, color="grey", linestyle=":", zorder=0)
    axes.set(xlabel="predicted", ylabel="observed", box_aspect=1)
    axes.legend(loc="upper left", markerscale=2)
