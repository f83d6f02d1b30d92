"""Ways to store a Gaussian over a subset's coordinates."""

from sublace.structures.base import Structure
from sublace.structures.diagonal import Diagonal
from sublace.structures.full import Full
from sublace.structures.implicit import Implicit
from sublace.structures.inf import Inf
from sublace.structures.kronecker import Ekfac, Kfac
from sublace.structures.low_rank import LowRank
from sublace.structures.remainder import Remainder

__all__ = [
    "BY_NAME",
    "Diagonal",
    "Ekfac",
    "Full",
    "Implicit",
    "Inf",
    "Kfac",
    "LowRank",
    "Remainder",
    "Structure",
]

_KINDS: list[type[Structure]] = [Full, Diagonal, Kfac, Ekfac, Inf, LowRank, Implicit, Remainder]
BY_NAME = {kind.name: kind for kind in _KINDS}
