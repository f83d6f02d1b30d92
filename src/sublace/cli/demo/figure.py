"""The demo's figure: single digits on the left, and averages over all of them on the right."""

import math
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from sublace import Posterior
from sublace.cli.demo.comparison import ANGLES, METHODS, SHOWN_ANGLES, Comparison
from sublace.cli.demo.digits import CLASSES, rotate

_COLOURS = {"map": "#d55e00", "glm": "#0072b2"}
_GREY = "#555555"
_SHOWN_DIGITS = 3
_CAPTION: Any = {"xycoords": "axes fraction", "textcoords": "offset points", "ha": "center"}


def draw(posterior: Posterior, images: Tensor, labels: Tensor, scores: Comparison) -> Figure:
    """Return the whole figure, for the upright held-out images and their scores at each angle."""
    figure = Figure(figsize=(13.5, 5.4), layout=ConstrainedLayoutEngine(h_pad=0.07, w_pad=0.07))
    figure.suptitle(
        f"A CNN trained on upright digits, alone and with a posterior over its "
        f"{len(posterior.subset):,} weights (a core of {len(posterior.core):,})",
        fontsize=14,
        fontweight="bold",
    )
    grid = figure.add_gridspec(1, 2, width_ratios=(1, 2.1), wspace=0.03)
    left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    _draw_examples(left, posterior, images[:_SHOWN_DIGITS], labels[:_SHOWN_DIGITS])
    right.suptitle(f"All {len(labels)} held-out digits")
    nll, confidence = right.subplots(1, 2)
    _draw_nll(nll, scores)
    _draw_confidence(confidence, scores)
    for axes in (nll, confidence):
        axes.set(xlabel="rotation (degrees)", xticks=ANGLES)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
        axes.legend(frameon=False, fontsize=9)
    return figure


def _draw_examples(panel: SubFigure, posterior: Posterior, images: Tensor, labels: Tensor) -> None:
    """Draw each image at each shown angle, above both predictors' guess and confidence."""
    panel.suptitle(f"First {len(labels)} held-out digits: guess and confidence")
    grid = panel.subplots(len(labels), len(SHOWN_ANGLES))
    for column, angle in zip(grid.T, SHOWN_ANGLES, strict=True):
        turned = rotate(images, angle)
        column[0].set_title(f"{angle}°", fontsize=10)
        for axes, image in zip(column, turned, strict=True):
            axes.imshow(image[0].numpy(), cmap="gray_r", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set_color("#cccccc")
        for line, method in enumerate(METHODS):
            probs = posterior.predict(turned, method=method, progress=False).probs
            for axes, confidence, guess in zip(column, *probs.max(-1), strict=True):
                text, offset = f"{int(guess)} at {float(confidence):.0%}", (0, -13 * (line + 1))
                axes.annotate(text, (0.5, 0), offset, color=_COLOURS[method], **_CAPTION)
    for axes, label in zip(grid[:, 0], labels, strict=True):
        axes.set_ylabel(f"label {int(label)}")


def _draw_nll(axes: Axes, scores: Comparison) -> None:
    """Plot each predictor's negative log-likelihood against the angle, with a uniform guess's."""
    for method, name in METHODS.items():
        values = [scores[method][angle].nll for angle in ANGLES]
        axes.plot(ANGLES, values, "o-", color=_COLOURS[method], markersize=4, label=name)
    axes.axhline(math.log(CLASSES), color=_GREY, linestyle=":", label="uniform guess")
    axes.set(ylabel="negative log-likelihood (nats, lower is better)", ylim=(0, None))


def _draw_confidence(axes: Axes, scores: Comparison) -> None:
    """Plot each predictor's mean confidence, and their shared accuracy, against the angle."""
    for method, name in METHODS.items():
        rows, colour = [scores[method][angle] for angle in ANGLES], _COLOURS[method]
        confidence = [row.confidence for row in rows]
        axes.plot(ANGLES, confidence, "o-", color=colour, markersize=4, label=f"{name}: confidence")
    accuracy = [row.accuracy for row in scores["map"].values()]
    axes.plot(ANGLES, accuracy, "--", color=_GREY, linewidth=1, label="accuracy of both")
    axes.set(ylabel="mean confidence and accuracy (equal if calibrated)", ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
