"""A plot for each function of `sublace.diagnostics`. Each compares several named subsets."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from sublace.base.errors import SublaceError
from sublace.evaluation import diagnostics
from sublace.plot.axes import ensure_axes
from sublace.posteriors.posterior import Posterior
from sublace.subsets import Subset

Series = Mapping[str, Subset | Sequence[Subset]]


def wasserstein_distance(subsets: Series, posterior: Posterior, *, ax: Axes | None = None) -> Axes:
    """Plot how far each subset's posterior is from the full one, against the subset's size.

    The distance is `diagnostics.wasserstein_distance`.

    Args:
        subsets: A mapping from names, such as those of selection rules, to one subset or to
            several of different sizes, which a line joins.
        posterior: The Laplace posterior over all weights to compare with.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        SublaceError: If `subsets` is empty or not a mapping, or the diagnostic refuses it.

    Examples:
        >>> import torch, sublace
        >>> from matplotlib.figure import Figure
        >>> from sublace import plot
        >>> model, data = torch.nn.Linear(4, 1), (torch.randn(20, 4), torch.randn(20, 1))
        >>> small, large = (sublace.select(model, data, "gaussian", size=k) for k in (2, 4))
        >>> posterior = sublace.laplace(model, data, "gaussian")
        >>> subsets = {"predictive": [small, large]}
        >>> ax = plot.wasserstein_distance(subsets, posterior, ax=Figure().subplots())
        >>> ax.get_xlabel()
        'size of the subset'
    """
    ax = _plot_by_size(subsets, lambda s: diagnostics.wasserstein_distance(s, posterior), ax)
    ax.set_ylabel("Wasserstein distance to the full posterior")
    return ax


def kept_variance(
    subsets: Series, posterior: Posterior, inputs: Any, *, ax: Axes | None = None
) -> Axes:
    """Plot the share of the output variance that each subset keeps, against the subset's size.

    The share is `diagnostics.kept_variance`.

    Args:
        subsets: A mapping from names, such as those of selection rules, to one subset or to
            several of different sizes, which a line joins.
        posterior: The Laplace posterior over all weights to compare with.
        inputs: The inputs over which the variance is summed.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        SublaceError: If `subsets` is empty or not a mapping, or the diagnostic refuses it.

    Examples:
        >>> import torch, sublace
        >>> from matplotlib.figure import Figure
        >>> from sublace import plot
        >>> model, data = torch.nn.Linear(4, 1), (torch.randn(20, 4), torch.randn(20, 1))
        >>> small, large = (sublace.select(model, data, "gaussian", size=k) for k in (2, 4))
        >>> posterior = sublace.laplace(model, data, "gaussian")
        >>> subsets = {"predictive": [small, large]}
        >>> ax = plot.kept_variance(subsets, posterior, data[0], ax=Figure().subplots())
        >>> ax.get_ylabel()
        'share of the predictive variance kept'
    """
    ax = _plot_by_size(subsets, lambda s: diagnostics.kept_variance(s, posterior, inputs), ax)
    ax.set(ylabel="share of the predictive variance kept", ylim=(0, 1.02))
    return ax


def layer_spread(subsets: Mapping[str, Subset], *, ax: Axes | None = None) -> Axes:
    """Draw a bar for each subset, divided by the share of it that lies in each layer.

    The shares come from `diagnostics.layer_spread`.

    Args:
        subsets: A mapping from names to subsets of one model.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        SublaceError: If `subsets` is empty or not a mapping.

    Examples:
        >>> import torch, sublace
        >>> from matplotlib.figure import Figure
        >>> from sublace import plot
        >>> model, data = torch.nn.Linear(4, 1), (torch.randn(20, 4), torch.randn(20, 1))
        >>> small, large = (sublace.select(model, data, "gaussian", size=k) for k in (2, 4))
        >>> ax = plot.layer_spread({"small": small, "large": large}, ax=Figure().subplots())
        >>> len(ax.patches)
        2
    """
    _check_named(subsets)
    ax = ensure_axes(ax)
    spreads = [diagnostics.layer_spread(subset) for subset in subsets.values()]
    sizes, start = np.array([len(subset) for subset in subsets.values()]), np.zeros(len(subsets))
    parts = (part for subset in subsets.values() for part in subset.support.parts)
    for layer in dict.fromkeys(part.layer for part in sorted(parts, key=lambda p: p.offset)):
        shares = np.array([spread.get(layer, 0.0) for spread in spreads]) / sizes
        ax.barh(list(subsets), shares, left=start, label=layer or "model")
        start += shares
    ax.set(xlabel="share of the subset", xlim=(0, 1), ylim=(len(subsets) - 0.5, -0.5))
    ax.legend(title="layer", loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def overlap(subsets: Mapping[str, Subset], *, ax: Axes | None = None) -> Axes:
    """Draw a table of how much each pair of subsets has in common, from 0 to 1.

    An entry is `diagnostics.overlap`: the share of the smaller subset that lies in the other.

    Args:
        subsets: A mapping from names to subsets of one model.
        ax: The axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    Raises:
        SublaceError: If `subsets` is empty or not a mapping, or they are of different models.

    Examples:
        >>> import torch, sublace
        >>> from matplotlib.figure import Figure
        >>> from sublace import plot
        >>> model, data = torch.nn.Linear(4, 1), (torch.randn(20, 4), torch.randn(20, 1))
        >>> small, large = (sublace.select(model, data, "gaussian", size=k) for k in (2, 4))
        >>> ax = plot.overlap({"small": small, "large": large}, ax=Figure().subplots())
        >>> ax.images[0].get_array().shape
        (2, 2)
    """
    _check_named(subsets)
    ax, members = ensure_axes(ax), list(subsets.values())
    table = np.eye(len(members))
    for row, column in zip(*np.triu_indices(len(members), 1), strict=True):
        table[row, column] = table[column, row] = diagnostics.overlap(members[row], members[column])
    ax.imshow(table, vmin=0, vmax=1, cmap="Blues")
    for (row, column), value in np.ndenumerate(table):
        colour = "white" if value > 0.6 else "black"
        ax.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour, size="small")
    ax.set_xticks(range(len(members)), subsets, rotation=45, ha="right")
    ax.set_yticks(range(len(members)), subsets)
    ax.set_title("overlap")
    return ax


def _check_named(subsets: object) -> None:
    """Refuse `subsets` unless it is a mapping with at least one entry."""
    if not isinstance(subsets, Mapping) or not subsets:
        raise SublaceError('Pass the subsets by name, as in {"obd": subset}.')


def _plot_by_size(subsets: Series, measure: Callable[[Subset], float], ax: Axes | None) -> Axes:
    """Plot `measure` of each subset against its size on a log axis, with a line for each name."""
    _check_named(subsets)
    ax = ensure_axes(ax)
    for name, series in subsets.items():
        members = [series] if isinstance(series, Subset) else sorted(series, key=len)
        ax.plot(list(map(len, members)), list(map(measure, members)), marker="o", label=name)
    ax.set(xlabel="size of the subset", xscale="log")
    ax.legend()
    return ax
