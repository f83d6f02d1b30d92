"""Columns as network inputs, through scikit-learn transformers that JSON can rebuild."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from sublace.tables.column import Column, Floats
from sublace.tables.wording import counted, listed, quoted

MAX_CATEGORIES = 50


@dataclass(frozen=True)
class Number:
    name: str
    median: float
    flagged: bool
    """Whether a second input says that the value is missing."""

    @classmethod
    def fitted(cls, column: Column) -> "Number":
        imputer = SimpleImputer(strategy="median", keep_empty_features=True)
        median = imputer.fit(column.numbers[:, None]).statistics_[0]
        return cls(column.name, float(median), bool(column.absent.any()))

    @property
    def width(self) -> int:
        return 1 + self.flagged

    def transform(self, column: Column) -> Floats:
        imputer = SimpleImputer(strategy="median", add_indicator=self.flagged)
        imputer.fit([[self.median], [np.nan]])
        return np.asarray(imputer.transform(column.numbers[:, None]))

    def surprises(self, column: Column) -> list[str]:
        if not (count := int(column.absent.sum())):
            return []
        cells = counted(count, "missing value")
        return [f"Filled {cells} of {quoted(self.name)} with the training median, {self.median:g}."]


@dataclass(frozen=True)
class Category:
    name: str
    common: list[str]
    """Each has an input. A blank cell is the category ""."""
    rare: list[str]
    """Seen in training but, like unseen ones, zero in every input."""

    @classmethod
    def fitted(cls, column: Column) -> "Category":
        counts = (
            column.words.value_counts().sort_index().sort_values(ascending=False, kind="stable")
        )
        seen = list(counts.index)
        return cls(column.name, sorted(seen[:MAX_CATEGORIES]), sorted(seen[MAX_CATEGORIES:]))

    @property
    def width(self) -> int:
        return len(self.common)

    def transform(self, column: Column) -> Floats:
        encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        encoder.fit(np.array(self.common, dtype=object)[:, None])
        return np.asarray(encoder.transform(column.words.to_numpy()[:, None]))

    def surprises(self, column: Column) -> list[str]:
        unseen = column.cells[~column.words.isin(self.common + self.rare)]
        if unseen.empty:
            return []
        return [
            f"{quoted(self.name)} has categories not seen in training, in "
            f"{counted(len(unseen), 'row')}: {listed(unseen.unique())}. They count as none of the "
            "known ones."
        ]


Feature = Number | Category
KINDS: dict[str, type[Feature]] = {"number": Number, "category": Category}


def inputs(features: Sequence[Feature], columns: Sequence[Column]) -> Floats:
    """(row, input)"""
    return np.hstack([f.transform(column) for f, column in zip(features, columns, strict=True)])
