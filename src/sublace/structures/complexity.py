"""The curvature's term in the evidence, under a prior with the same precision d everywhere.

For the curvature G and the prior variance t = 1 / d, that term is log det(I + t G). Its derivative
in log t counts the directions that the data determine. One eigendecomposition makes both cheap for
every t.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Complexity = Callable[[float], tuple[float, float] | None]
"""A function from t to log det(I + t G) and its derivative in log t.

It returns None where only a factorisation would be accurate.
"""

MANY = 2**18
"""The number of coordinates past which the evidence is tuned more coarsely, for speed."""
# An eigenvalue's rounding is relative to the largest one. A Cholesky factor's is only relative to
# its own row, which matters for unscaled inputs or a tiny noise.
_LARGEST_CONDITION = 1e12


def limit_to_accurate(complexity: Complexity, eigenvalues: Tensor) -> Complexity:
    """Wrap `complexity` to return None where the rounding of the `eigenvalues` would show."""
    bound = float(eigenvalues.norm())
    return lambda t: complexity(t) if t * bound < _LARGEST_CONDITION else None


def spectral_complexity(spectrum: Tensor) -> Callable[[float], tuple[float, float]]:
    """Return the `Complexity` function of a curvature whose eigenvalues are `spectrum`."""
    values, counts = _bin_spectrum(spectrum)

    def complexity(t: float) -> tuple[float, float]:
        ratio = values * t
        return float(counts @ ratio.log1p()), float(counts @ (ratio / (1 + ratio)))

    return complexity


def _bin_spectrum(spectrum: Tensor) -> tuple[Tensor, Tensor]:
    """Return eigenvalues and a count for each, in float64.

    If there are more than `MANY`, those within 1% of each other are replaced by their mean.
    """
    if len(spectrum) <= MANY:
        return spectrum.double(), torch.ones_like(spectrum, dtype=torch.float64)
    counts, sums = torch.zeros(2, 2**15, dtype=torch.float64)
    for slab in spectrum.cpu().split(2**22):
        bins = slab.abs().bfloat16().view(torch.int16)  # the exponent and seven more bits
        counts += bins.bincount(minlength=len(counts))
        sums += bins.bincount(slab.double(), minlength=len(counts))
    return (sums / counts)[counts > 0], counts[counts > 0]
