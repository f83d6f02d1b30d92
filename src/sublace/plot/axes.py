"""The axes that a plot draws on."""

from matplotlib.axes import Axes


def given_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # which picks a backend, so only where it is needed

    return pyplot.subplots(layout="constrained")[1]
