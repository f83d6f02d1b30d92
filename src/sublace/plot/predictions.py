"""Plots of predictions."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from numpy.typing import NDArray
from torch import Tensor

from sublace.base.errors import SublaceError, one_of
from sublace.base.isolation import cpu_by_default
from sublace.data.batch import as_tensor
from sublace.data.observed import Observed
from sublace.evaluation.guarantees import rank_guesses, trace_risk_coverage
from sublace.evaluation.metrics import evaluate
from sublace.plot.axes import ensure_axes
from sublace.posteriors.posterior import Posterior
from sublace.prediction.prediction import Prediction

_FIELDS = ("epistemic", "aleatoric", "total", "novelty")


@cpu_by_default()
def band(
    x: Any,
    prediction: Prediction,
    *,
    level: float = 0.9,
    data: tuple[Any, Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a regression's mean against one input, with two intervals around it.

    The outer interval holds a target with probability `level`. The inner one holds the mean with
    that probability, if the mean is taken to be Gaussian.

    Args:
        x: The position of each example on the horizontal axis, in any order.
        prediction: A regression's prediction, with one output for each example.
        level: The probability of both intervals.
        data: A pair (x, y) of points to show, such as the training data.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        SublaceError: If `x`, the prediction or `data` has other than one number an example.

    Examples:
        >>> import torch, sublace
        >>> from matplotlib.figure import Figure
        >>> from sublace import plot
        >>> x, y = torch.randn(20, 1), torch.randn(20, 1)
        >>> posterior = sublace.laplace(torch.nn.Linear(1, 1), (x, y), "gaussian")
        >>> ax = plot.band(x, posterior.predict(x), data=(x, y), ax=Figure().subplots())
        >>> ax.get_legend_handles_labels()[1]
        ['mean', '90% of targets', '90% for the mean', 'data']
    """
    lower, upper = prediction.interval(level)
    width = torch.special.ndtri(torch.tensor((1 + level) / 2)) * prediction.epistemic.sqrt()
    mean, count = prediction.mean, len(prediction.mean)
    x = _to_column(x, count)
    order = x.argsort()

    def curve(values: Tensor) -> NDArray[Any]:
        return np.asarray(_to_column(values, count)[order])

    ax = ensure_axes(ax)
    (line,) = ax.plot(x[order], curve(mean), label="mean")
    shade = partial(ax.fill_between, x[order], color=line.get_color())
    shade(curve(lower), curve(upper), alpha=0.15, label=f"{level:.0%} of targets")
    shade(curve(mean - width), curve(mean + width), alpha=0.3, label=f"{level:.0%} for the mean")
    if data is not None:
        across, up = (_to_column(values, len(data[0])) for values in data)
        ax.scatter(across, up, s=6, color="black", label="data")
    return ax


@cpu_by_default()
def reliability(prediction: Prediction, targets: Any, *, ax: Axes | None = None) -> Axes:
    """Plot accuracy against confidence, or for regression an interval's coverage against its level.

    A calibrated prediction lies on the diagonal. For classification, a marker grows with the number
    of examples in its bin of confidence.

    Args:
        prediction: The prediction for some examples, ideally held-out ones.
        targets: The true target of each example.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        SublaceError: If the targets do not fit the prediction.

    Examples:
        >>> import torch, sublace
        >>> from matplotlib.figure import Figure
        >>> from sublace import plot
        >>> x, y = torch.randn(20, 1), torch.randn(20, 1)
        >>> posterior = sublace.laplace(torch.nn.Linear(1, 1), (x, y), "gaussian")
        >>> ax = plot.reliability(posterior.predict(x), y, ax=Figure().subplots())
        >>> len(ax.collections)
        1
    """
    target, ax = prediction._check_targets(targets), ensure_axes(ax)
    claimed, found, counts, labels = prediction._predictive.reliability(target)
    # A bin of few examples says little, so its marker is small.
    sizes = 20 if counts is None else 8 + 120 * (counts / counts.max()).sqrt()
    (line,) = ax.plot(claimed, found)
    ax.scatter(claimed, found, s=sizes, color=line.get_color(), clip_on=False)
    ax.axline((0, 0), slope=1, color="grey", linestyle=":", zorder=0)
    ax.set(xlabel=labels[0], ylabel=labels[1], xlim=(0, 1), ylim=(0, 1), aspect="equal")
    return ax


@cpu_by_default()
def risk_coverage(prediction: Prediction, targets: Any, *, ax: Axes | None = None) -> Axes:
    """Draw a classifier's error rate against the share of the labels that it answers, surest first.

    This is the risk-coverage curve of El-Yaniv and Wiener (2010). A lower curve is better, and its
    right end is the error rate with no abstention.

    Args:
        prediction: A classifier's prediction.
        targets: The labels of its examples.
        ax: The axes to draw on. By default new ones are made.

    Returns:
        The axes.

    Raises:
        SublaceError: If the prediction is not of labels, or the targets do not fit it.

    Examples:
        >>> import torch, sublace, sublace.plot
        >>> x, y = torch.randn(30, 2), torch.randint(3, (30,))
        >>> posterior = sublace.laplace(torch.nn.Linear(2, 3), (x, y), "categorical")
        >>> sublace.plot.risk_coverage(posterior.predict(x), y).get_ylabel()
        'error rate among those'
    """
    guesses = rank_guesses(prediction, prediction._check_targets(targets))
    ax = ensure_axes(ax)
    ax.plot(*trace_risk_coverage(guesses))
    ax.set(xlabel="share answered", ylabel="error rate among those", xlim=(0, 1), ylim=(0, None))
    return ax


def shift(
    posteriors: Posterior | Mapping[str, Posterior],
    data: Mapping[Any, Any],
    *,
    score: str = "log_likelihood",
    ax: Axes | None = None,
) -> Axes:
    """Plot a score against how far the data are shifted from those of the training.

    Args:
        posteriors: One posterior, which is shown beside its network alone, or a mapping from
            names to posteriors, which gives a line for each.
        data: Labelled data for each amount of shift, as in `{0: clean, 30: rotated}`.
        score: The name of a score that `sublace.evaluate` returns.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        SublaceError: If `data` is not a mapping, or there is no such score.

    Examples:
        >>> import torch, sublace
        >>> from matplotlib.figure import Figure
        >>> from sublace import plot
        >>> x, y = torch.randn(20, 1), torch.randn(20, 1)
        >>> posterior = sublace.laplace(torch.nn.Linear(1, 1), (x, y), "gaussian")
        >>> ax = plot.shift(posterior, {0: (x, y), 3: (x + 3, y)}, ax=Figure().subplots())
        >>> [line.get_label() for line in ax.lines]
        ['network alone', 'posterior']
    """
    if not isinstance(data, Mapping):
        raise SublaceError("Pass the data by their shift, as in {0: clean, 30: rotated}.")
    if isinstance(posteriors, Posterior):
        lines = {"network alone": (posteriors, "map"), "posterior": (posteriors, "auto")}
    else:
        lines = {name: (posterior, "auto") for name, posterior in posteriors.items()}
    ax = ensure_axes(ax)
    for name, (posterior, method) in lines.items():
        found = (evaluate(posterior, each, method=method) for each in data.values())
        values = [scores[one_of("score", score, scores)] for scores in found]
        ax.plot(list(data), values, marker="o", label=name)
    ax.set(xlabel="shift", ylabel=score.replace("_", " "))
    ax.legend()
    return ax


def uncertainty_map(
    posterior: Posterior,
    inputs: Any,
    *,
    field: str = "epistemic",
    margin: float = 0.5,
    resolution: int = 100,
    ax: Axes | None = None,
) -> Axes:
    """Draw the uncertainty over a plane of inputs or an image's pixels, with a colour bar.

    Where there are several outputs or channels, the map shows their mean.

    Args:
        posterior: The posterior that predicts.
        inputs: Points of two features, which are drawn on a map of the plane. Or one image, in a
            batch of one, and then the map is of the output's pixels.
        field: The field of `Prediction` to show: `"epistemic"`, `"aleatoric"`, `"total"` or
            `"novelty"`.
        margin: How far the plane reaches past the points, as a share of their range.
        resolution: The number of grid points along each side of the plane.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        SublaceError: If the field is unknown, or the inputs are neither points of two features
            nor one image with a value of the field for each pixel.

    Examples:
        >>> import torch, sublace
        >>> from matplotlib.figure import Figure
        >>> from sublace import plot
        >>> x, y = torch.randn(20, 2), torch.randn(20, 1)
        >>> posterior = sublace.laplace(torch.nn.Linear(2, 1), (x, y), "gaussian")
        >>> ax = plot.uncertainty_map(posterior, x, resolution=8, ax=Figure().subplots())
        >>> ax.collections[0].get_array().size
        64
    """
    inputs, field = torch.as_tensor(as_tensor(inputs)), one_of("field", field, _FIELDS)
    if inputs.dim() == 2 and inputs.shape[1] == 2:
        points = inputs.detach().cpu().float()
        low, high = points.amin(0), points.amax(0)
        reach = margin * torch.where(high > low, high - low, 1)
        xs, ys = map(torch.linspace, low - reach, high + reach, [resolution] * 2)
        values = getattr(posterior.predict(torch.cartesian_prod(xs, ys)), field)
        values, ax = values.reshape(resolution, resolution, -1).mean(2).T, ensure_axes(ax)
        image: Any = ax.pcolormesh(xs.numpy(), ys.numpy(), values.cpu().numpy(), rasterized=True)
        across, up = points.T
        ax.scatter(across, up, s=5, color="white", edgecolors="black", linewidths=0.3)
    else:
        values = getattr(posterior.predict(inputs.detach()), field)
        if len(values) != 1 or values.dim() < 3:
            raise SublaceError(
                f"A map needs points of two features, or one image with a {field} for each pixel. "
                f"The inputs have shape {tuple(inputs.shape)}, and it has {tuple(values.shape)}."
            )
        ax = ensure_axes(ax)
        image = ax.imshow(values.reshape(-1, *values.shape[-2:]).mean(0).cpu().numpy())
    ax.figure.colorbar(image, ax=ax, label=field)
    return ax


def _to_column(values: Any, count: int) -> NDArray[Any]:
    """Return the values as a flat float64 array, refusing any but `count` numbers."""
    if isinstance(values, Observed):
        raise SublaceError("A band's data are plain numbers. Pass the values of the Observed.")
    column = torch.as_tensor(as_tensor(values)).detach().cpu().double()
    if column.numel() != count:
        raise SublaceError(
            f"A band needs one number for each of the {count} examples, not the shape "
            f"{tuple(column.shape)}. Pick one input column, and one output with forward=."
        )
    return column.flatten().numpy()
