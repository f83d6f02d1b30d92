"""The backend of Masksembles: one set of weights, and a few fixed masks on the hidden units."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.files import Contents, add_prefix, select_prefix
from sublace.data.batch import Batch
from sublace.posteriors.base import LoadArguments, Weights
from sublace.posteriors.networks import RunDraws, SampledNetworks
from sublace.posteriors.summary import format_facts
from sublace.training.masks import mask_factors

_FIELDS = "weights", "masks", "statistics"


@dataclass(frozen=True, eq=False)
class MaskBackend(SampledNetworks):
    """A posterior whose draws are the subnetworks that its masks leave."""

    kind = "masksembles"
    title = "Masksembles"
    methods = ("mc", "mean", "map")

    weights: Weights
    """The trained parameters and buffers, which take the place of the model's own."""
    masks: dict[str, Tensor]
    """For each masked weight, the (mask, unit) booleans of the inputs that it still reads."""
    statistics: Weights
    """BatchNorm's buffers, with a row for each mask."""

    @property
    def _count(self) -> int:
        return len(next(iter(self.masks.values())))

    def prepare_draws(self, method: str, count: int, seed: int, budget: int) -> RunDraws:
        rows = range(min(count, self._count)) if method == "mc" else [None]

        def each(chunk: Batch) -> Iterator[Tensor]:
            return (self.fitted.runner(chunk, weights=self._member(row))[None] for row in rows)

        return each

    def sample(self, count: int, seed: int) -> Iterator[Weights]:
        if count > self._count:
            raise SublaceError(
                f"This {self.title} posterior has {self._count} masks, and {count} draws were "
                "asked for. Ask for fewer, or fit it with more masks."
            )
        return ({n: t.clone() for n, t in self._member(row).items()} for row in range(count))

    def mean(self) -> Weights:
        return {name: tensor.clone() for name, tensor in self._member(None).items()}

    def _member(self, row: int | None) -> Weights:
        """Return the weights under the mask in that `row`, or under none."""
        device = self.fitted.network.device
        own = {name: tensor.to(device) for name, tensor in self.weights.items()}
        for name, rows in self.statistics.items():
            own[name] = (rows.double().mean(0) if row is None else rows[row]).to(device, rows.dtype)
        if row is not None:
            own |= {n: own[n] * mask_factors(rows[row], own[n]) for n, rows in self.masks.items()}
        return own

    def summary(self) -> str:
        uses = [rows.sum(0).double() for rows in self.masks.values()]  # (unit,) counts of masks
        overlap = sum(float(r @ (r - 1) / r.sum()) for r in uses) / len(uses) / (self._count - 1)
        facts = {
            "masks": f"{self._count}, with an overlap of {overlap:.2f}",
            "masked": f"the inputs of {', '.join(sorted(self.masks))}",
            "likelihood": repr(self.likelihood),
        }
        return format_facts(f"{self.title} posterior", facts)

    def _encode(self) -> Contents:
        parts = (add_prefix(field, getattr(self, field)) for field in _FIELDS)
        tensors = {key: tensor for part in parts for key, tensor in part.items()}
        return self._common_header() | {"arity": self.arity}, tensors

    @classmethod
    def decode(cls, contents: Contents, arguments: LoadArguments) -> Self:
        header, tensors = contents
        fitted, likelihood = arguments.bind_model(header), arguments.bind_likelihood(header)
        weights, masks, statistics = (select_prefix(field, tensors) for field in _FIELDS)
        return cls(fitted, likelihood, header["arity"], weights, masks, statistics)
