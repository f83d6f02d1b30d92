"""The public data sets, from the folder that `SUBLACE_DATA` names."""

import gzip
import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

UCI = ("yacht", "energy", "concrete", "wine-quality-red", "kin8nm", "power-plant", "protein")

Labelled = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Split:
    """Standardised by the training rows."""

    train: Labelled
    test: Labelled
    target_scale: float


def find(name: str) -> Path:
    path = Path(os.environ.get("SUBLACE_DATA", "data"), name)
    if not path.exists():
        raise SystemExit(f"{path} is missing. docs/studies.md says where to get it.")
    return path


def table(name: str) -> Tensor:
    """(row, column), with the target last."""
    rows = np.loadtxt(find(f"uci/{name}.csv"), delimiter=",", skiprows=1, dtype=np.float32)
    return torch.from_numpy(rows)


def gap_split(rows: Tensor, column: int) -> Split:
    """The middle third of the rows, sorted by that column, is the test set (Foong et al. 2019)."""
    order = rows[:, column].argsort(stable=True)
    return split(rows, order[len(rows) // 3 : 2 * len(rows) // 3])


def standard_test_rows(name: str) -> list[Tensor]:
    """Of each split of Hernandez-Lobato and Adams (2015)."""
    with np.load(find(f"uci/{name}.splits.npz")) as splits:
        return [torch.from_numpy(splits[f"test_{index}"]).long() for index in range(len(splits))]


def with_validation(
    rows: Labelled, share: float, seed: int, most: float = math.inf
) -> tuple[Labelled, Labelled]:
    """Of at `most` so many random rows, those for training and the `share` for validation."""
    order = torch.randperm(len(rows[0]), generator=torch.Generator().manual_seed(seed))
    order = order[: min(len(order), most)]
    held = round(share * len(order))
    return tuple((rows[0][part], rows[1][part]) for part in (order[held:], order[:held]))


def split(rows: Tensor, test_rows: Tensor) -> Split:
    in_test = torch.zeros(len(rows), dtype=torch.bool).index_fill_(0, test_rows, True)
    scale = rows[~in_test].std(0).clamp(min=1e-6)
    rows = (rows - rows[~in_test].mean(0)) / scale
    train, test = ((part[:, :-1], part[:, -1:]) for part in (rows[~in_test], rows[in_test]))
    return Split(train, test, float(scale[-1]))


def images(folder: str, part: str) -> Labelled:
    """MNIST or Fashion-MNIST in [0, 1]. `part` is "train" or "t10k"."""
    pixels = _idx(f"{folder}/{part}-images-idx3-ubyte.gz", header=16).view(-1, 1, 28, 28)
    return pixels / 255, _idx(f"{folder}/{part}-labels-idx1-ubyte.gz", header=8).long()


def cifar10(part: str) -> Labelled:
    """In [0, 1]. `part` is "train" or "test"."""
    with np.load(find(f"cifar10/{part}.npz")) as arrays:
        pixels = torch.from_numpy(arrays["images"]).permute(0, 3, 1, 2).contiguous()
        return pixels / 255, torch.from_numpy(arrays["labels"])


def rotated(batch: Tensor, degrees: float) -> Tensor:
    turned = ndimage.rotate(batch.numpy(), degrees, axes=(2, 3), reshape=False, order=1)
    return torch.from_numpy(turned)


def _idx(name: str, header: int) -> Tensor:
    content = gzip.decompress(find(name).read_bytes())
    return torch.frombuffer(bytearray(content[header:]), dtype=torch.uint8)


def lack_copies(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Mark the rows that are equal to none of the `others`."""
    known = set(map(tuple, others))
    return np.array([tuple(row) not in known for row in rows])
