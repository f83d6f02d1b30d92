"""Rows of a Jacobian that outlive their pass, each parameter's in the smaller of its two forms."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from sublace.jacobians.blocks import pad_side
from sublace.jacobians.factored import Factored, OuterProduct, ParameterJacobian, Rectangle
from sublace.jacobians.jacobian import Jacobian
from sublace.jacobians.sides import OneHot, Plain, Side


@dataclass(frozen=True, eq=False)
class Held:
    """The rows of some examples, as plain tensors that can be cut, joined and saved.

    Every tensor starts with the axes (pass, example), and a layer's inputs have one pass. A
    parameter has either `<name>/rows`, or `<name>/<use>/inputs` and `<name>/<use>/gradients` for
    each of its uses. An embedding's inputs are its (1, example, position) indices.
    """

    passes: int
    examples: int
    layouts: Mapping[str, Any]
    """For each parameter that was used, None if its rows are written out. Otherwise the rows and
    the columns of its matrix, and for each use whether its inputs belong to the rows."""
    tensors: Mapping[str, Tensor]

    @classmethod
    def of(cls, jacobian: Jacobian, dtype: torch.dtype | None = None) -> Self:
        """Take a Jacobian's rows, in `dtype` if one is given. They may share its memory."""
        layouts: dict[str, Any] = {}
        tensors, dtype = {}, dtype or jacobian.empty.dtype
        for name, piece in jacobian.pieces.items():
            if not (isinstance(piece, Factored) and _is_smaller_factored(piece)):
                layouts[name], tensors[f"{name}/rows"] = None, jacobian.of(name).to(dtype)
                continue
            layouts[name] = [*piece.shape, [term.input_on_left for term in piece.terms]]
            for use, term in enumerate(piece.terms):
                left = _to_tensor(pad_side(term.left, term.rows, piece.shape[0]), dtype)
                right = _to_tensor(pad_side(term.right, term.columns, piece.shape[1]), dtype)
                inputs, gradients = (left, right) if term.input_on_left else (right, left)
                tensors |= {f"{name}/{use}/inputs": inputs, f"{name}/{use}/gradients": gradients}
        return cls(jacobian.empty.shape[0], jacobian.empty.shape[1], layouts, tensors)

    @classmethod
    def join_passes(cls, blocks: Sequence[Self]) -> Self:
        """Join several passes' rows of the same examples, into memory of their own."""
        first = blocks[0]
        tensors = {
            key: torch.cat(
                [b.tensors[key] for b in ([first] if key.endswith("/inputs") else blocks)]
            )
            for key in first.tensors
        }
        return replace(first, passes=sum(block.passes for block in blocks), tensors=tensors)

    @classmethod
    def join_examples(cls, blocks: Iterable[Self]) -> tuple[Self, ...]:
        """Join the blocks that have one form, so that a product takes few steps."""
        alike: dict[str, list[Self]] = {}
        for block in blocks:
            shapes = [tensor.shape[2:] for tensor in block.tensors.values()]
            alike.setdefault(repr((block.passes, block.layouts, shapes)), []).append(block)
        return tuple(
            replace(
                some[0],
                examples=sum(block.examples for block in some),
                tensors={k: torch.cat([b.tensors[k] for b in some], 1) for k in some[0].tensors},
            )
            for some in alike.values()
        )

    def __len__(self) -> int:
        """Count the rows, which run over the passes and then the examples."""
        return self.passes * self.examples

    @property
    def row_entries(self) -> int:
        """The numbers that one example would hold if it had one pass."""
        return sum(tensor.shape[2:].numel() for tensor in self.tensors.values())

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return the rows with `function` applied to every tensor."""
        return replace(self, tensors={key: function(t) for key, t in self.tensors.items()})

    def take(self, examples: Sequence[int]) -> Self:
        """Return a copy of the rows of the examples with these numbers."""
        return replace(self.map(lambda t: t[:, list(examples)]), examples=len(examples))

    def piece(self, name: str) -> ParameterJacobian:
        """Return the named parameter's Jacobian. Factors are in float64, and other rows as held."""
        if self.layouts[name] is None:
            return self.tensors[f"{name}/rows"]
        height, width, uses = self.layouts[name]
        terms = []
        for use, on_left in enumerate(uses):
            held = self.tensors[f"{name}/{use}/inputs"]
            lookup = not held.is_floating_point()
            inputs = OneHot(held[0], height, torch.float64) if lookup else Plain(held.double())
            gradients = Plain(self.tensors[f"{name}/{use}/gradients"].double())
            left, right = (inputs, gradients) if on_left else (gradients, inputs)
            terms.append(OuterProduct(left, right, Rectangle(width, 0, 0, False), on_left))
        return Factored(tuple(terms), (height, width))


def _is_smaller_factored(piece: Factored) -> bool:
    """Say whether one row of a Jacobian takes less memory as factors than written out."""
    height, width = piece.shape
    entries = sum(
        term.positions * (width + (1 if isinstance(term.left, OneHot) else height))
        for term in piece.terms
    )
    return entries < height * width and all(term.groups == 1 for term in piece.terms)


def _to_tensor(side: Side, dtype: torch.dtype) -> Tensor:
    """Return a side's values in `dtype`, or if it is one-hot its indices, with a pass axis."""
    return side.indices[None].long() if isinstance(side, OneHot) else side.dense().to(dtype)
