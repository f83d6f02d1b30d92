"""Writes the report of a fit as one HTML file, which runs no script and fetches nothing."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sublace.base import files
from sublace.cli.tables import figures
from sublace.cli.tables.scoring import Outcomes, tabulate_scores

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white; max-width: 56rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem; border-bottom: 2px solid #222 }
table { border-collapse: collapse; width: 100%; table-layout: fixed }
th, td { padding: .3rem .8rem .3rem 0; border-bottom: 1px solid #ddd; text-align: left;
  vertical-align: top }
.scores td { font-variant-numeric: tabular-nums }
.scores td:nth-child(2) { font-weight: bold }
.scores th:first-child { width: 22% }
.scores th:last-child { width: 40% }
.scores td:last-child { color: #666 }
.columns th:first-child { width: 30% }
img { width: 26rem; max-width: 100% }
</style>"""
_MEANINGS = {
    "RMSE": "The typical error, in the target's units",
    "R2": "The share of the variance explained",
    "90% interval coverage": "Should be near 90%",
    "90% interval width": "Narrower is better, at the same coverage",
    "accuracy": "How often the likeliest class is right",
    "log-likelihood": "For each row, in nats. Higher is better",
    "calibration error": "The curve's mean gap from the diagonal",
}
_REGRESSION = (
    "The baselines are Bayesian ridge regression on the same inputs, and the training mean and "
    "standard deviation.",
    "A calibrated model lies on the diagonal. Below it the intervals are too narrow, and above it "
    "they are too wide.",
)
_CLASSIFICATION = (
    "The baselines are logistic regression on the same inputs, and the classes' frequencies.",
    "A calibrated model lies on the diagonal. Below it the model is too sure, and above it too "
    "timid. A larger marker rests on more rows.",
)


@dataclass(frozen=True)
class Section:
    """What the report says about one target."""

    target: str
    task: str
    holding_out: str
    """How the held-out rows were chosen, in words."""
    outcomes: dict[str, Outcomes]
    columns: list[tuple[str, str]]
    """Each column's name, and what was done with it."""


def write_report(path: Path, table: str, sections: Sequence[Section], notes: Sequence[str]) -> None:
    """Write to `path` the report on the file named `table`, with a section for each target."""
    title = f"sublace fit: {table}"
    parts = [_HEAD, _tag("title", title), _tag("h1", title)]
    for section in sections:
        parts += _describe(section)
    if notes:
        parts += [_tag("h2", "Notes"), "<ul>", *(_tag("li", note) for note in notes), "</ul>"]
    with files.atomic_write(path) as draft:
        draft.write_text("\n".join([*parts, "</html>\n"]), "utf-8", errors="backslashreplace")


def _describe(section: Section) -> list[str]:
    """Return the elements of one target's section."""
    own, scores = section.outcomes["sublace"], tabulate_scores(section.outcomes)
    baselines, reading = _REGRESSION if own.is_regression else _CLASSIFICATION
    scores = scores.assign(meaning=scores.index.map(_MEANINGS)).reset_index(names="score")
    images = [_draw("Reliability diagram", partial(figures.draw_calibration, section.outcomes))]
    if own.is_regression:
        images.append(_draw("Observed against predicted", partial(figures.draw_predictions, own)))
    return [
        _tag("h2", section.target),
        _tag("p", f"The task is {section.task}. The saved model was fitted to every row."),
        _tag("h3", "Held-out scores"),
        _tag("p", f"They rest on {section.holding_out}. {baselines}"),
        _tabulate(scores, "scores"),
        _tag("h3", "Calibration"),
        _tag("p", reading),
        *images,
        _tag("h3", "Columns"),
        _tabulate(pd.DataFrame(section.columns, columns=["column", "treatment"]), "columns"),
    ]


def _tag(name: str, text: str) -> str:
    """Return an element that holds the text, and nothing that a browser would read as markup."""
    return f"<{name}>{escape(text)}</{name}>"


def _tabulate(frame: pd.DataFrame, style: str) -> str:
    """Return a table of the frame's text, with the CSS class `style`."""
    return str(frame.to_html(index=False, border=0, classes=style, escape=True))


def _draw(description: str, draw: Callable[[Axes], None]) -> str:
    """Return an image element that holds what `draw` draws. No text from the table is in it."""
    figure, image = Figure(figsize=(4.4, 4.4), layout="constrained"), io.BytesIO()
    draw(figure.subplots())
    figure.savefig(image, format="png", dpi=180)
    data = base64.b64encode(image.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/png;base64,{data}">'
