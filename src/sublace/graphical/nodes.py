"""A node: the posterior predictive distribution of one column, given its parents."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from sublace.base.files import Contents, add_prefix, select_prefix
from sublace.base.randomness import own_draws
from sublace.data.scaling import Scaling
from sublace.graphical.columns import COLUMNS, Column
from sublace.graphical.families import Family
from sublace.posteriors.base import LoadArguments
from sublace.posteriors.posterior import Posterior
from sublace.prediction.prediction import Prediction

# A feature is skewed if its upper decile is so many times as far from the median as its lower one.
_SKEWED = 3.0


class Mechanism(nn.Module):
    """A linear map from the parents' features, plus a layer of `hidden` tanh units if any.

    The linear map reaches only the first `lines` outputs, so that any log-variances after them stay
    bounded far from the data.
    """

    squashing: Tensor
    """The (4, feature) centres and scales of the features, before and after their arcsinh."""

    def __init__(self, features: int, lines: int, outputs: int, hidden: int) -> None:
        super().__init__()
        self.sizes, self.hidden = [features, lines, outputs, hidden], hidden
        with own_draws():
            self.line = nn.Linear(features, lines, dtype=torch.float64)
            if hidden:
                self.units = nn.Linear(features, hidden, dtype=torch.float64)
                self.head = nn.Linear(hidden, outputs, dtype=torch.float64)
                self.register_buffer("squashing", torch.ones(4, features, dtype=torch.float64))

    def forward(self, features: Tensor) -> Tensor:
        output: Tensor = self.line(features)
        if not self.hidden:
            return output
        bends: Tensor = self.head(self.units(self._squash(features)).tanh())
        return bends + nn.functional.pad(output, (0, bends.shape[1] - output.shape[1]))

    def measure(self, features: Tensor) -> None:
        """Set the units to see the bulk of some (example, feature) features, with tails drawn in.

        A feature with a long upper tail is measured from its lower end, like a logarithm.
        """
        places = (len(features) - 1) * features.new_tensor([0.001, 0.02, 0.1, 0.5, 0.9])
        end, near, low, median, high = features.sort(0).values[places.round().long()]
        skewed = (high - median > _SKEWED * (median - low)) & (near > end)
        spread = ((high - low) / 2).where(high > low, 1)
        centre, scale = end.where(skewed, median), (near - end).where(skewed, spread)
        after = Scaling.of(((features - centre) / scale).asinh())
        self.squashing = torch.stack([centre, scale, after.centre, after.scale.clamp(min=0.75)])

    def _squash(self, features: Tensor) -> Tensor:
        """Return the features as the units see them."""
        before, after = (Scaling(*each) for each in self.squashing.split(2))
        squashed: Tensor = after.standardised(before.standardised(features).asinh())
        return squashed


@dataclass(frozen=True)
class Node:
    """A column, and a posterior over the mechanism that gives its distribution.

    Its methods take (row, particle, feature) features. They and the values may have one particle,
    which then stands for all.
    """

    column: Column
    family: Family
    mechanism: Mechanism
    posterior: Posterior
    rows: int
    """The number of rows that it was fitted to."""

    def log_prob(self, features: Tensor, values: Tensor) -> Tensor:
        """Return the (row, particle) log predictive densities of (row, particle, width) values."""
        if features.shape[1] > 1:
            values = values.expand(-1, features.shape[1], -1).flatten(0, 1)[:, None]
        found = self.family.log_prob(self.posterior.likelihood, self._predict(features), values)
        return found.reshape(len(features), -1)

    def draw(self, features: Tensor, count: int, random: np.random.Generator) -> Tensor:
        """Draw (row, count, width) values from the predictive distribution."""
        likelihood, each = self.posterior.likelihood, count // features.shape[1]
        values = self.family.draw(likelihood, self._predict(features), each, random)
        return values.reshape(len(features), count, -1)

    def _predict(self, features: Tensor) -> Prediction:
        """Return the prediction for each particle of each row."""
        return self.posterior.predict(features.flatten(0, 1), method="glm", progress=False)

    def encode(self) -> Contents:
        """Return the node's entry in a file."""
        column, tensors = self.column.encode()
        posterior, own = self.posterior._backend.encode()
        header = {
            "column": {"kind": self.column.kind, "settings": column},
            "family": self.family.encode(),
            "mechanism": self.mechanism.sizes,
            "posterior": posterior,
            "rows": self.rows,
        }
        tensors = add_prefix("column", tensors) | add_prefix("posterior", own)
        return header, tensors | add_prefix("mechanism", self.mechanism.state_dict())

    @classmethod
    def decode(cls, contents: Contents) -> Self:
        """Rebuild a node from the entry that `encode` gave."""
        header, tensors = contents
        saved = header["column"]
        column = COLUMNS[saved["kind"]].decode(
            (saved["settings"], select_prefix("column", tensors))
        )
        mechanism = Mechanism(*header["mechanism"]).eval()
        mechanism.load_state_dict(select_prefix("mechanism", tensors))
        own = header["posterior"], select_prefix("posterior", tensors)
        posterior = Posterior(LoadArguments(f"The node {column.name!r}", mechanism).decode(own))
        return cls(column, Family.decode(header["family"]), mechanism, posterior, header["rows"])


def join_features(parents: list[Column], values: Mapping[str, Tensor], rows: int) -> Tensor:
    """Return the (row, particle, feature) features of some parents. A root has a single zero."""
    parts = [parent.features(values[parent.name]) for parent in parents]
    parts = parts or [torch.zeros(rows, 1, 1, dtype=torch.float64)]
    particles = max(part.shape[1] for part in parts)
    return torch.cat([part.expand(-1, particles, -1) for part in parts], 2)
