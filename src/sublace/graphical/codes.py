"""A column of raw data, whose value in the graph is an autoencoder's uncertain code."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Normal

from sublace.base.errors import SublaceError
from sublace.base.files import Contents
from sublace.graphical.autoencoders import Autoencoder, Coder, train_coder
from sublace.graphical.columns import Column, as_cells, read_arrays
from sublace.graphical.families import Continuous, Family

# The most codes that are decoded to estimate a cell's own density.
_DECODED = 32


@dataclass(frozen=True)
class Codes(Column):
    """A column of arrays. It reads them flat, and its values are codes in standard units."""

    kind = "codes"
    uncertain = True

    shape: tuple[int, ...]
    coder: Coder

    @classmethod
    def of(cls, cells: pd.Series, settings: Autoencoder) -> Self:
        """Train the autoencoder on a column that has some values."""
        shape = read_arrays(cells.dropna()[:1], cells.name)[0].shape
        raw = _read_flat(cells, cells.name, shape)
        if not (present := ~raw.isnan().all(1)).any():
            raise SublaceError(f"The arrays of {cells.name!r} hold no number. Leave it out.")
        return cls(cells.name, shape, train_coder(raw[present], settings))

    def read(self, cells: pd.Series) -> Tensor:
        return _read_flat(cells, self.name, self.shape)

    def write(self, values: Tensor, random: np.random.Generator) -> pd.Series:
        return as_cells(list(self.coder.decode(values).view(-1, *self.shape).numpy()))

    def repeat(self, cell: Any, count: int) -> pd.Series:
        return as_cells(read_arrays(as_cells([cell] * count), self.name))

    def features(self, values: Tensor) -> Tensor:
        return values

    def families(self, values: Tensor) -> list[Family]:
        return [Continuous("gaussian")]

    def propose(self, read: Tensor, count: int, random: np.random.Generator) -> Tensor:
        mean, spread = self.coder.encode(read)
        noise = torch.from_numpy(random.standard_normal((len(read), count, mean.shape[1])))
        return mean[:, None] + spread[:, None] * noise

    def log_factor(self, read: Tensor, values: Tensor) -> Tensor:
        # The encoder's q(z | x) stands for p(z) p(x | z) / p(x), with p(z) a standard normal. So a
        # code from it has the weight p(z | parents) p(x) / p(z), and p(x) is a mean over the codes.
        coder, few = self.coder, values[:, :_DECODED]  # (example, draw, code)
        mean, spread = coder.encode(read)
        prior: Tensor = -(values.square() + math.log(2 * math.pi)).sum(2) / 2
        proposal = Normal(mean[:, None], spread[:, None]).log_prob(few).sum(2)
        decoded = Normal(coder.decode(few), coder.noise * coder.scale, validate_args=False)
        ratios = decoded.log_prob(read[:, None]).nansum(2) + prior[:, :_DECODED] - proposal
        density: Tensor = ratios.logsumexp(1, keepdim=True) - math.log(few.shape[1])
        return density - prior

    def encode(self) -> Contents:
        return {"name": self.name, "shape": list(self.shape)}, dict(self.coder.state_dict())

    @classmethod
    def decode(cls, contents: Contents) -> Self:
        header, tensors = contents
        coder = Coder(len(tensors["centre"]), *tensors["decoder.0.weight"].shape)
        coder.load_state_dict(tensors)
        return cls(header["name"], tuple(header["shape"]), coder.requires_grad_(False).eval())


def _read_flat(cells: pd.Series, name: str, shape: tuple[int, ...]) -> Tensor:
    """Return cells that hold arrays of one shape, or nothing, as an (example, entry) tensor."""
    flat = np.full((len(cells), math.prod(shape)), math.nan)
    for row, array in enumerate(read_arrays(cells, name)):
        if array is None:
            continue
        if array.shape != shape:
            raise SublaceError(
                f"The arrays of {name!r} have the shape {shape}, and one has {array.shape}. "
                "Resize it."
            )
        flat[row] = array.ravel()
    return torch.from_numpy(flat)
