"""The axes that a plot draws on."""

from matplotlib.axes import Axes


def ensure_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new pyplot figure if it is None."""
    if ax is not None:
        return ax
    from matplotlib import pyplot  # which picks a backend, so only where it is needed

    return pyplot.subplots(layout="constrained")[1]
