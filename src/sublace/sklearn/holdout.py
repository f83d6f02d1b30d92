"""Which rows are kept out of training, to stop it and to calibrate the posterior."""

import numpy as np
from numpy.typing import NDArray

from sublace.errors import SublaceError, positive_number

# They are scored after every epoch, and more would tell nothing new.
_MOST_ROWS = 20_000


def held_out(strata: NDArray[np.intp], fraction: float | str, seed: int) -> NDArray[np.bool_]:
    """(row,): a mask with about that fraction of each stratum, and never a stratum's last row.

    Unlike `train_test_split`, it accepts strata of one row, and more strata than held-out rows.
    """
    if fraction == "auto":  # a tenth of a small table is too few rows to calibrate on
        fraction = min(max(200 / len(strata), 0.1), 0.2)
    if isinstance(fraction, str) or positive_number("validation_fraction", fraction) >= 1:
        raise SublaceError(
            f'validation_fraction must be "auto" or lie between 0 and 1, not {fraction!r}.'
        )
    random = np.random.default_rng(seed)
    order = np.lexsort((random.random(len(strata)), strata))
    spare = order[1:][np.diff(strata[order]) == 0]
    count = min(max(round(fraction * len(strata)), 2), len(spare), _MOST_ROWS)
    mask = np.zeros(len(strata), dtype=bool)
    evenly = (np.arange(count) + random.random()) / count
    mask[spare[(evenly * len(spare)).astype(int)]] = True
    return mask
