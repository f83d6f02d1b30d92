"""The `Posterior` that users hold, the backends behind it, and its file.

There is a backend for each way to predict, and not for each method. Importing one lets files of its
`kind` be opened.
"""

from sublace.posteriors import dropout, ensemble, gaussian_process, laplace, masks, weights

__all__ = ["dropout", "ensemble", "gaussian_process", "laplace", "masks", "weights"]
