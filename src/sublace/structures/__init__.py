"""Ways to store a Gaussian over a subset's coordinates, one to a file.

To add one, subclass `Structure` in a new file and import it here. It then fits, saves and loads
under its `name`.
"""

from sublace.structures.base import STRUCTURES, Structure
from sublace.structures.diagonal import Diagonal
from sublace.structures.full import Full
from sublace.structures.implicit import Implicit
from sublace.structures.inf import Inf
from sublace.structures.kernel import Kernel
from sublace.structures.kronecker import Ekfac, Kfac, KfacReduce
from sublace.structures.low_rank import LowRank
from sublace.structures.remainder import Remainder
from sublace.structures.row_space import RowSpace

__all__ = [
    "STRUCTURES",
    "Diagonal",
    "Ekfac",
    "Full",
    "Implicit",
    "Inf",
    "Kernel",
    "Kfac",
    "KfacReduce",
    "LowRank",
    "Remainder",
    "RowSpace",
    "Structure",
]
