"""Reads the rows of a Hugging Face dataset as batches of the columns that a model takes."""

import sys
from collections.abc import Iterator
from inspect import signature
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from sublace.base.errors import SublaceError
from sublace.model.calling import innermost
from sublace.model.network import Network

_LABELS = "labels", "label"
_BATCH = 64


def is_hugging_face(data: object) -> bool:
    """Say whether the data are a dataset of the `datasets` package, and refuse several splits."""
    if (datasets := sys.modules.get("datasets")) is None or not hasattr(datasets, "DatasetDict"):
        return False
    if isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise SublaceError(f"The dataset has the splits {list(data)}. Pass one of them.")
    return isinstance(data, datasets.Dataset | datasets.IterableDataset)


class ColumnBatches:
    """The batches of a dataset's rows, in their order.

    The inputs are the columns of numbers that the model's `forward` names, or else the only one.
    A user's own `forward` gets them all. Rows of other lengths go in other batches, unpadded.
    """

    def __init__(self, dataset: Any, network: Network, labelled: bool) -> None:
        # A transform that is applied as rows are read is a format too, and must stay.
        transformed = getattr(dataset, "format", {}).get("type") in ("custom", "torch")
        self._dataset = dataset if transformed else dataset.with_format("torch")
        self._network, self._labelled = network, labelled

    def __iter__(self) -> Iterator[Any]:
        for _, alike in groupby(map(_keep_numbers, self._dataset), _shapes):
            while rows := list(islice(alike, _BATCH)):
                yield self._arrange(default_collate(rows))

    def _arrange(self, columns: dict[str, Tensor]) -> Any:
        """Return some columns as a batch in the form that the reader takes."""
        found = [columns.pop(name) for name in _LABELS if name in columns]
        if self._labelled and not found:
            raise SublaceError(
                'The dataset has no column of numbers named "labels" or "label". Rename the '
                "targets' column, and encode any text in it."
            )
        labels = {"labels": found[0]} if found else {}
        if self._network.forward is not None:
            return columns | labels
        names = signature(innermost(self._network.model).forward).parameters
        if taken := {name: column for name, column in columns.items() if name in names}:
            return taken | labels
        if len(columns) != 1:
            raise SublaceError(
                f"The model takes none of the dataset's columns of numbers, {list(columns)}. "
                "Tokenise any text first, keep one column of inputs, or pass forward=."
            )
        return (*columns.values(), *found[:1]) if self._labelled else (*columns.values(),)


def _keep_numbers(row: dict[str, Any]) -> dict[str, Tensor]:
    """Return the cells of a row that are numbers or regular arrays of them, as tensors."""
    cells = {name: _as_numbers(cell) for name, cell in row.items()}
    return {name: cell for name, cell in cells.items() if cell is not None}


def _as_numbers(cell: Any) -> Tensor | None:
    """Return a cell as a tensor, or None if it holds text, an image or ragged lists."""
    try:
        return torch.as_tensor(cell)
    except (TypeError, ValueError, RuntimeError):
        return None


def _shapes(row: dict[str, Tensor]) -> list[object]:
    """Return a key that is equal for rows that can be stacked."""
    return [(name, cell.shape) for name, cell in row.items()]
