"""Columns of numbers and of labels: how each is read, written, and shown to its children.

A column reads its cells as an (example, width) float64 tensor, in which a missing cell is NaN.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.files import Contents
from sublace.data.scaling import Scaling
from sublace.graphical.families import Choice, Continuous, Family, Tally

KINDS = "continuous", "categorical", "poisson"
COLUMNS: dict[str, type["Column"]] = {}
"""The kinds of column, by the name that stands for each in a file."""

_MOST_LABELS = 200
# Numbers may be levels if there are no more than so many, each with about so many rows.
_FEW_VALUES = 10
# Larger whole numbers are seldom counts, and rounding a real number serves them as well.
_LARGEST_COUNT = 1000
# So large a share of zeros in a column that is never negative is a heap.
_HEAP = 0.02
_LARGEST_WHOLE = 2.0**52
_NUMERIC = "integer", "floating", "mixed-integer-float", "decimal"


@dataclass(frozen=True)
class Column(ABC):
    """What a fit has learnt of one column by itself."""

    kind: ClassVar[str]
    """The name that stands for this class in a file. Setting it registers the class."""
    uncertain: ClassVar[bool] = False
    """Whether the node's value is still random once the cell is known."""

    name: str

    def __init_subclass__(cls) -> None:
        COLUMNS[cls.kind] = cls

    @abstractmethod
    def read(self, cells: pd.Series) -> Tensor:
        """Check some cells, and return them as numbers."""

    @abstractmethod
    def write(self, values: Tensor, random: np.random.Generator) -> pd.Series:
        """Return cells for the node's (example, width) values."""

    @abstractmethod
    def features(self, values: Tensor) -> Tensor:
        """Return the node's (..., width) values as its children's (..., feature) inputs."""

    @abstractmethod
    def families(self, values: Tensor) -> list[Family]:
        """Return the families that may suit some training values, with the plainest first."""

    def propose(self, read: Tensor, count: int, random: np.random.Generator) -> Tensor:
        """Return the node's (example, 1 or count, width) values, given cells that were `read`."""
        return read[:, None]

    def log_factor(self, read: Tensor, values: Tensor) -> Tensor | float:
        """Return what turns the log density of proposed `values` into the cells' log weight."""
        return 0.0

    def unknown(self, read: Tensor) -> Tensor:
        """Mark the examples whose cell is present, but has no value to show the children."""
        return torch.zeros(len(read), dtype=torch.bool)

    def read_one(self, cell: Any) -> Tensor:
        """Check a value of `given` or `do`, and return it as one example."""
        read = self.read(as_cells([cell]))
        if read.isnan().all():
            raise SublaceError(f"The value for {self.name!r} is missing. Leave that column out.")
        return read

    def repeat(self, cell: Any, count: int) -> pd.Series:
        """Return a value of `given` or `do` as so many cells."""
        return self.write(self.read_one(cell).expand(count, -1), np.random.default_rng(0))

    def encode(self) -> Contents:
        """Return the column's entry in a file."""
        return asdict(self), {}

    @classmethod
    def decode(cls, contents: Contents) -> Self:
        """Rebuild a column from the entry that `encode` gave."""
        return cls(**contents[0])


@dataclass(frozen=True)
class Numbers(Column):
    """A column of real or whole numbers."""

    kind = "numbers"

    centre: float
    scale: float
    integers: bool
    """Whether its dtype was an integer's."""
    asked: str | None
    """The user's choice among the `KINDS`, if any."""

    @classmethod
    def of(cls, cells: pd.Series, asked: str | None) -> Self:
        """Measure a column that has some values."""
        values = _read_numbers(cells, cells.name)
        values = values[~values.isnan()]
        if asked == "poisson" and ((values < 0) | (values != values.round())).any():
            raise SublaceError(
                f"{cells.name!r} has values that are negative or not whole, so they are no counts. "
                "Leave it out of kinds."
            )
        scaling = Scaling.of(values)
        integers = pd.api.types.is_integer_dtype(cells.dtype)
        return cls(cells.name, float(scaling.centre), float(scaling.scale), integers, asked)

    def read(self, cells: pd.Series) -> Tensor:
        return _read_numbers(cells, self.name)

    def write(self, values: Tensor, random: np.random.Generator) -> pd.Series:
        whole = self.integers and self.asked != "continuous" and _are_whole(values)
        return pd.Series(values[:, 0].numpy().astype(np.int64 if whole else np.float64))

    def features(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.scale

    def families(self, values: Tensor) -> list[Family]:
        if self.asked == "poisson":
            return [Tally("poisson")]
        levels, free = values.unique(), self.asked is None
        whole, least = free and _are_whole(values), float(levels[0])
        few = free and len(levels) <= min(_FEW_VALUES, len(values) / _FEW_VALUES)
        choice = [Choice("categorical", levels.tolist())] if few else []
        if (free and len(levels) <= 2) or (few and not whole):
            return [Choice("categorical", levels.tolist())]
        from_zero = least >= 0 if whole else free and least == 0 and int((values == 0).sum()) > 1
        found = [
            Continuous.of(name, values, False, whole=whole, from_zero=from_zero)
            for name in ("gaussian", "student_t")
        ]
        if least > 0:
            found.append(Continuous.of("gaussian", values, True, whole=whole))
        if from_zero and (values == 0).double().mean() > _HEAP:
            depth = float(Scaling.of(values).scale)
            found.append(replace(found[0], depth=depth))
        counts = whole and least >= 0 and levels[-1] <= _LARGEST_COUNT
        tallies = [Tally("poisson"), Tally("negative_binomial")] if counts else []
        return [*tallies, *found, *choice]


@dataclass(frozen=True)
class Labels(Column):
    """A column of text, booleans or categories, whose values are the numbers of its levels."""

    kind = "labels"

    levels: list[Any]
    dtype: str
    categories: list[Any] | None
    """All those of a categorical dtype, of which the `levels` are the ones that occurred."""
    ordered: bool

    @classmethod
    def of(cls, cells: pd.Series) -> Self:
        """Find the levels of a column that has some values."""
        try:
            levels = _to_builtin(cells.dropna().unique())
        except TypeError:  # they cannot be hashed
            raise SublaceError(
                f"{cells.name!r} holds lists or arrays. Give it an Autoencoder or a PoissonProcess "
                "in kinds."
            ) from None
        if len(levels) > _MOST_LABELS:
            raise SublaceError(
                f"{cells.name!r} has {len(levels)} different labels, such as {levels[0]!r}, and "
                f"the most is {_MOST_LABELS}. Merge the rare ones, or if they are numbers, convert "
                "them with pandas.to_numeric."
            )
        if isinstance(cells.dtype, pd.CategoricalDtype):
            categories = _to_builtin(cells.cat.categories)
            return cls(cells.name, levels, "category", categories, bool(cells.cat.ordered))
        return cls(cells.name, levels, str(cells.dtype), None, False)

    def read(self, cells: pd.Series) -> Tensor:
        numbers = {level: number for number, level in enumerate(self.levels)}
        found = [
            math.nan if absent else numbers.get(cell, -1) if pd.api.types.is_hashable(cell) else -1
            for cell, absent in zip(cells.tolist(), cells.isna().tolist(), strict=True)
        ]
        return torch.tensor(found, dtype=torch.float64)[:, None]

    def unknown(self, read: Tensor) -> Tensor:
        return read[:, 0] < 0

    def read_one(self, cell: Any) -> Tensor:
        if self.unknown(read := super().read_one(cell)).any():
            raise SublaceError(
                f"{self.name!r} never had the value {cell!r} in the fit. Use one of "
                f"{', '.join(map(repr, self.levels))}."
            )
        return read

    def write(self, values: Tensor, random: np.random.Generator) -> pd.Series:
        dtype: Any = self.dtype
        if self.categories is not None:
            dtype = pd.CategoricalDtype(self.categories, self.ordered)
        levels = as_cells(self.levels).astype(dtype)
        return levels.take(values[:, 0].long().numpy()).reset_index(drop=True)

    def features(self, values: Tensor) -> Tensor:
        return (values == torch.arange(len(self.levels))).double()

    def families(self, values: Tensor) -> list[Family]:
        return [Choice("categorical", [float(number) for number in range(len(self.levels))])]

    def encode(self) -> Contents:
        for level in self.categories or self.levels:
            if not isinstance(level, str | int | float):
                raise SublaceError(
                    f"{self.name!r} has the label {level!r}, and a file holds only text, numbers "
                    "and booleans. Convert the column with astype(str), and fit again."
                )
        return super().encode()


def plain_column(cells: pd.Series, asked: str | None) -> Column:
    """Return the column of numbers or of labels that suits some cells, or that was `asked` for."""
    holds = pd.api.types.infer_dtype(cells, skipna=True)
    if asked == "categorical":
        return Labels.of(cells)
    if asked or holds in _NUMERIC:
        return Numbers.of(cells, asked)
    if holds.startswith(("date", "time", "period", "complex")):
        raise SublaceError(
            f"{cells.name!r} holds {holds} values. Convert them to real numbers, such as days "
            "since a start, or to labels, such as the month."
        )
    if holds == "string":
        numbers = pd.to_numeric(labels := cells.dropna().drop_duplicates(), errors="coerce")
        if numbers.notna().sum() > max(_FEW_VALUES, len(labels) / 2):
            raise SublaceError(
                f"{cells.name!r} holds numbers as text, such as {labels[numbers.notna()].iloc[0]!r}"
                '. Convert them with pandas.to_numeric(errors="coerce"), or name the column as '
                '"categorical" in kinds.'
            )
    if holds in ("mixed", "mixed-integer"):
        present = cells.dropna().tolist()
        texts = [cell for cell in present if isinstance(cell, str)]
        if 0 < len(texts) < sum(isinstance(cell, float) for cell in present):
            raise SublaceError(
                f"{cells.name!r} holds numbers and also text, such as {texts[0]!r}. Replace the "
                'text with NaN, or name the column as "categorical" in kinds.'
            )
    return Labels.of(cells)


def as_cells(items: list[Any]) -> pd.Series:
    """Return a column with one item in each cell, even where the items are arrays."""
    return pd.Series(np.fromiter(items, object, len(items)), dtype=object)


def read_arrays(cells: pd.Series, name: str) -> list[Any]:
    """Return each cell as a float64 array with at least one axis, or None if it is missing."""
    arrays: list[Any] = []
    for cell, absent in zip(cells.tolist(), cells.isna().tolist(), strict=True):
        if isinstance(cell, Tensor):
            cell = cell.detach().cpu().double().numpy()
        try:
            array = None if absent else np.array(cell, dtype=np.float64)
        except (TypeError, ValueError):
            array = np.array(math.inf)
        if array is not None and (not array.ndim or np.isinf(array).any()):
            raise SublaceError(
                f"Each cell of {name!r} must be a list or an array of finite numbers, and one is "
                f"{cell!r:.60}. Correct it, or make it None."
            )
        arrays.append(array)
    return arrays


def _read_numbers(cells: pd.Series, name: str) -> Tensor:
    """Return cells that hold finite numbers or nothing as an (example, 1) tensor."""
    if not pd.api.types.is_numeric_dtype(cells.dtype):
        cells = cells.astype(object).where(cells.notna(), math.nan)
        for cell in cells.tolist():
            if isinstance(cell, str) or np.ndim(cell) or not hasattr(cell, "__float__"):
                raise SublaceError(
                    f"{name!r} is a column of numbers, and {cell!r:.60} is not one. Give a number."
                )
    values = torch.from_numpy(cells.to_numpy(np.float64, copy=True, na_value=math.nan))
    if values.isinf().any():
        raise SublaceError(f"{name!r} has an infinite value. Correct it, or make it NaN.")
    return values[:, None]


def _are_whole(values: Tensor) -> bool:
    """Say whether all the values are whole numbers, and not just too large to have a fraction."""
    return bool(((values == values.round()) & (values.abs() < _LARGEST_WHOLE)).all())


def _to_builtin(labels: Any) -> list[Any]:
    """Return labels as a list in which NumPy's scalars are Python's."""
    return [each.item() if isinstance(each, np.generic) else each for each in labels]
