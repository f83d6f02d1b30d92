"""The `Subset`, which says which of a network's weights are random."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sublace.base.errors import SublaceError


@dataclass(frozen=True, eq=False)
class Part:
    """The chosen weights of one parameter, or the chosen coordinates of one set of directions."""

    name: str
    shape: tuple[int, ...]
    offset: int
    """Where the parameter starts among the flattened candidates."""
    chosen: Tensor | None = None
    """Ascending indices into the flattened parameter, or None for all of it."""

    @property
    def size(self) -> int:
        """The number of chosen weights."""
        return math.prod(self.shape) if self.chosen is None else len(self.chosen)

    @property
    def indices(self) -> Tensor:
        """The ascending indices of the chosen weights in the flattened parameter."""
        return torch.arange(self.size) if self.chosen is None else self.chosen

    @property
    def layer(self) -> str:
        """The name of the module that the parameter belongs to."""
        return layer_of(self.name)

    def scatter(self, values: Tensor) -> Tensor:
        """Place (..., chosen weight) values in zeros of shape (..., *the parameter's shape)."""
        leading = values.shape[:-1]
        if self.chosen is not None:
            zeros = values.new_zeros(*leading, math.prod(self.shape))
            values = zeros.index_copy_(-1, self.chosen.to(values.device), values)
        return values.view((*leading, *self.shape))

    def gather(self, values: Tensor) -> Tensor:
        """Pick the (..., chosen weight) values out of (..., flattened parameter) ones."""
        return values if self.chosen is None else values[..., self.chosen.to(values.device)]


@dataclass(frozen=True, eq=False, repr=False)
class Subset:
    """The coordinates that a posterior is over.

    They are single weights in the order of the model's parameters, coordinates in a Kronecker
    eigenbasis, or any directions. In each case the coordinates `z` stand for the weights
    `trained + Q z`, where the matrix `Q` has orthonormal columns.

    `select`, `prune` and the subspace functions return one, and every `subset` argument takes it.
    `len(subset)` is the number of coordinates.

    Examples:
        >>> import torch, sublace
        >>> model, data = torch.nn.Linear(3, 1), (torch.randn(8, 3), torch.randn(8, 1))
        >>> subset = sublace.laplace(model, data, sublace.Gaussian(), subset=[0, 3]).subset
        >>> len(subset), subset.names, subset.indices
        (2, ['weight', 'bias'], tensor([0, 3]))
        >>> subset.gather(model.state_dict()).shape
        torch.Size([2])
        >>> subset.lift(torch.zeros(5, 2)).shape
        torch.Size([5, 2])
    """

    kind: ClassVar[str] = "weights"
    """The name of this class of subset in a saved file."""
    unit: ClassVar[str] = "weights"
    """What a summary calls the coordinates."""

    parts: tuple[Part, ...]
    """The coordinates in consecutive runs: one for each parameter, block or subspace."""
    origin: str
    """How the subset was chosen, in words."""

    def __len__(self) -> int:
        return sum(self.sizes)

    def __repr__(self) -> str:
        return f"Subset({len(self):,} {self.unit} in {len(self.names)} parameters, {self.origin})"

    @property
    def support(self) -> Subset:
        """The single weights that the coordinates may change, as a subset."""
        return self

    @property
    def names(self) -> list[str]:
        """The names of the parameters that the subset touches."""
        return [part.name for part in self.support.parts]

    @property
    def sizes(self) -> list[int]:
        """The number of coordinates in each part."""
        return [part.size for part in self.parts]

    @property
    def members(self) -> list[list[str]]:
        """The names of the parameters that each part changes."""
        return [[part.name] for part in self.parts]

    @property
    def indices(self) -> Tensor:
        """The weights' ascending indices among the flattened trainable parameters.

        They are counted as in laplace-torch.

        Raises:
            SublaceError: If the coordinates are directions, and not single weights.
        """
        return torch.cat([torch.arange(0), *(part.offset + part.indices for part in self.parts)])

    @cached_property
    def spans(self) -> dict[str, slice]:
        """The slice of the coordinates that each part takes up, by the part's name."""
        stops = accumulate(self.sizes)
        parts = zip(self.parts, stops, strict=True)
        return {part.name: slice(stop - part.size, stop) for part, stop in parts}

    def lift(self, coordinates: Tensor) -> Tensor:
        """Turn coordinates `z` into the changes `Q z` of the weights.

        Args:
            coordinates: Values with shape `(..., coordinate)`.

        Returns:
            The changes of the weights in `support`, with shape `(..., weight)`.
        """
        return coordinates

    def project(self, weights: Tensor) -> Tensor:
        """Project (..., weight) values of the `support` onto the (..., coordinate) directions.

        This is the transpose of `lift`.
        """
        return weights

    def take(self, indices: Tensor, origin: str) -> Subset:
        """Return the subset of the coordinates at ascending `indices`, described as `origin`."""
        return Subset(tuple(self._parts_at(indices)), origin)

    def split(self, values: Tensor) -> dict[str, Tensor]:
        """Split (..., coordinate) values into a view for each part, by the part's name."""
        return {name: values[..., span] for name, span in self.spans.items()}

    def among_parts(self, indices: Tensor) -> Iterator[tuple[Part, Tensor]]:
        """Yield each part that holds some of the ascending `indices`, and their places in it."""
        indices, starts = indices.cpu(), [span.start for span in self.spans.values()]
        by_part = indices.tensor_split(torch.searchsorted(indices, torch.tensor(starts))[1:])
        found = zip(self.parts, by_part, starts, strict=True)
        return ((part, own - start) for part, own, start in found if len(own))

    def parameters_of(self, model: nn.Module) -> dict[str, Tensor]:
        """Return another model's parameters by name, after checking that they hold the subset."""
        parameters: dict[str, Tensor] = {}
        if isinstance(model, nn.Module):
            parameters.update(model.named_parameters(remove_duplicate=False))
        for part in self.support.parts:
            if part.name not in parameters or parameters[part.name].shape != part.shape:
                raise SublaceError(
                    f"The {type(model).__name__} has no parameter {part.name!r} of shape "
                    f"{part.shape}. Pass a model of the same architecture."
                )
        return parameters

    def gather(self, weights: Mapping[str, Tensor]) -> Tensor:
        """Return the coordinates `Q^T w` of a set of weights `w`.

        Args:
            weights: Parameters by name, such as a state dict or a draw from a posterior.

        Returns:
            A vector with shape `(coordinate,)`, in at least float32.
        """
        flat = torch.cat([p.gather(weights[p.name].flatten()) for p in self.support.parts])
        return self.project(flat.to(torch.promote_types(flat.dtype, torch.float32)))

    def displaced(self, weights: Mapping[str, Tensor], change: Tensor) -> dict[str, Tensor]:
        """Return the subset's parameters, with a (coordinate,) `change` added to `weights`."""
        result, support = {}, self.support
        for part, step in zip(support.parts, self.lift(change).split(support.sizes), strict=True):
            weight = weights[part.name].detach()
            result[part.name] = weight + part.scatter(step.to(weight))
        return result

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors that a file must hold to rebuild the subset, by key."""
        return {part.name: part.chosen for part in self.parts if part.chosen is not None}

    def settings(self) -> Any:
        """Return, as JSON, what a file must hold besides the tensors and the support's parts."""
        return None

    @classmethod
    def restore(cls, support: Subset, tensors: Mapping[str, Tensor], settings: Any) -> Subset:
        """Rebuild a subset from its `support` and what its `tensors` and `settings` returned."""
        return support

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> Subset:
        """Return the subset with any bases on `device` and in `dtype`. Indices stay on the CPU."""
        tensors = self.tensors()
        moved = {n: t.to(device, dtype) if t.is_floating_point() else t for n, t in tensors.items()}
        if all(moved[name] is tensor for name, tensor in tensors.items()):
            return self
        return self.restore(self.support, moved, self.settings())

    def _parts_at(self, indices: Tensor) -> Iterator[Part]:
        """Yield the parts, cut down to the coordinates at ascending `indices`."""
        for part, own in self.among_parts(indices):
            chosen = own if part.chosen is None else part.chosen[own]
            yield part if len(own) == part.size else replace(part, chosen=chosen)


def layer_of(name: str) -> str:
    """Return the name of the module that owns a parameter, looking through any parametrisation."""
    owner, parametrised, _ = f".{name}".partition(".parametrizations.")
    return owner[1:] if parametrised else name.rpartition(".")[0]
