"""The two Kronecker factors of each layer's curvature.

The gradient factor is summed over examples, outputs and positions, and the input factor is the
mean over examples and real positions (Martens and Grosse 2015; Grosse and Martens 2016).
The reduce variant first sums an example's gradients over its positions, and averages its inputs
over them (Eschenhagen et al. 2023).
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sublace.base.errors import SublaceError
from sublace.base.memory import SLAB
from sublace.base.ranks import Ranks
from sublace.base.transfers import send
from sublace.curvature.gram import add_lower_gram
from sublace.curvature.padding import Padding
from sublace.curvature.passes import DataPasses, RowSum, check_finite
from sublace.curvature.pixels import PixelSums
from sublace.data.batch import Batch
from sublace.jacobians.blocks import block_around, block_matrices, block_terms
from sublace.jacobians.factored import Factored, OuterProduct
from sublace.jacobians.jacobian import Jacobian
from sublace.jacobians.sides import OneHot, Patches, Plain, Side, sum_positions
from sublace.priors import Prior
from sublace.subsets import Block, Part, layer_of

LARGEST_FACTOR = 8193
"""The largest dense factor. A larger one, such as a vocabulary's, is kept as its diagonal."""
SMALL_FACTOR = 512
"""Up to this size a vector has a dense block, and a factor may be taken in float64."""
_PRODUCTS_PER_SUM = 32


class Factor:
    """One Kronecker factor: for each group, a sum of outer products of `size` features.

    Unless it is `dense`, only the diagonal is kept. If it is `precise` and small, the products are
    taken in float64. A large float32 factor is summed as it is, and moved into float64 every so
    many products, so that its error does not grow with their number.
    """

    def __init__(
        self, passes: DataPasses, groups: int, size: int, dense: bool, precise: bool
    ) -> None:
        self.size, self.dense = size, dense and size > 1
        self._precise = precise and size <= SMALL_FACTOR
        dtype = passes.problem.network.dtype if size > SMALL_FACTOR else torch.float64
        zeros = passes.zeros
        self._total = zeros(groups, size, size, dtype=dtype) if self.dense else zeros(groups, size)
        self._earlier: Tensor | None = None
        self._products = 0
        self._pixels: PixelSums | None = None

    def add(self, side: Side, kept: Tensor | None = None) -> None:
        """Add the outer products of a side's features, where the (example, position) mask is true.

        If the side is one feature short, the last feature is a constant one, for the bias.
        """
        if isinstance(side, OneHot) and not self.dense:
            counts = torch.ones_like(side.indices) if kept is None else kept
            self._total[0].index_add_(0, side.indices.flatten(), counts.flatten().double())
            return
        if isinstance(side, Patches) and kept is None and (pixels := self._pixels_for(side)):
            pixels.add(side, self._precise)
            return
        passes, examples, positions, features = side.shape
        # A few examples at a time, though never so few rows that adding to the total dominates.
        step = max(1, max(SLAB // features, features) // (passes * positions))
        if not (self._precise or isinstance(side, Patches)):
            step = examples  # nothing would be copied
        for span in (slice(start, start + step) for start in range(0, examples, step)):
            values = side.examples(span).dense()
            if kept is None:
                self._add_products(values)
            elif kept.is_cuda:  # where picking the rows would wait for their number
                masked = values.where(kept[span, :, None], 0)
                self._add_products(masked, passes * kept[span].sum())
            else:
                self._add_products(values[:, kept[span]])

    def add_weighted(self, side: Side, weights: Tensor) -> None:
        """Add a side's outer products as `add` does, but times (example, position) weights."""
        if isinstance(side, OneHot) and not self.dense:
            return self.add(side, weights)
        step = max(1, SLAB // math.prod(side.shape[2:]))
        for span in (slice(start, start + step) for start in range(0, side.shape[1], step)):
            values = side.examples(span).dense().to(self._total.dtype)
            values = torch.unflatten(values, -1, (len(self._total), -1))
            values = pad(values, (0, self.size - values.shape[-1]), value=1)  # for the bias
            self._add_products(values.flatten(-2) * weights[span, :, None].sqrt().to(values))

    def _pixels_for(self, patches: Patches) -> PixelSums | None:
        """Return the sums that take these patches at less cost. One shape of image has them."""
        if (
            self._pixels is None
            and self.dense
            and len(self._total) == 1
            and PixelSums.pays(patches)
        ):
            self._pixels = PixelSums(patches)
        return self._pixels if self._pixels and self._pixels.takes(patches) else None

    def _add_products(self, values: Tensor, count: Tensor | None = None) -> None:
        """Add the outer product of each vector in a (..., feature) tensor with itself.

        `count` is the number of vectors, if there are others that have been set to zero.
        """
        values = values.double() if self._precise else values
        values = torch.unflatten(values, -1, (len(self._total), -1))
        features = values.shape[-1]
        if not self.dense:
            self._total += values.square().flatten(0, -3).sum(0)
        elif values.dim() == 5 and values.stride(2) == 1 and values.shape[2] >= 4 * features:
            # Many places and few channels: image by image, no copy is needed.
            images = values.permute(1, 0, 3, 4, 2).flatten(0, 1)  # (image, group, feature, place)
            self._total[:, :features, :features] += (images @ images.mT).sum(0)
        elif len(self._total) > 1:
            rows = values.flatten(0, -3).transpose(0, 1)
            self._total[:, :features, :features] += rows.mT @ rows
        else:
            add_lower_gram(self._total[0], values.reshape(-1, features))
        if features < self.size:
            self._total[:, -1, :-1] += values.flatten(0, -3).sum(0)
            self._total[:, -1, -1] += values.shape[:-2].numel() if count is None else count
        self._products += 1
        if self._total.dtype != torch.float64 and self._products % _PRODUCTS_PER_SUM == 0:
            earlier, recent = self._earlier, self._total
            self._earlier = recent.double() if earlier is None else earlier.add_(recent)
            recent.zero_()

    def finish(self) -> None:
        """Add in what is still held as pixels, at the end of the pass."""
        if self._pixels is not None:
            self._pixels.add_to(self._total[0])
            self._pixels = None

    def sum_over_ranks(self, ranks: Ranks) -> None:
        """Add in the other processes' sums of this factor."""
        if self._earlier is not None:
            self._total, self._earlier = self._earlier.add_(self._total).to(self._total.dtype), None
        ranks.sum_over_ranks(self._total)

    def result(self) -> Tensor:
        """Return the (group, feature) diagonal, or (group, feature, feature) lower triangles."""
        total = self._total if self._earlier is None else self._earlier + self._total
        check_finite(total)
        return total


@dataclass(eq=False)
class FactorPair:
    """The Kronecker factors of one way in which a weight is used.

    That use's curvature is about kron(left, right) / count.
    """

    left: Factor
    right: Factor
    count: Any = 0.0
    """A number once the pass has ended. Until then it may be a tensor, which is not read."""


@dataclass(eq=False)
class LayerFactors:
    """A layer's block, with a pair of Kronecker factors for each way in which it is used."""

    block: Block
    dense: tuple[bool, bool]
    """Whether the left and the right factor are more than a diagonal."""
    uses: dict[Hashable, FactorPair] = field(default_factory=dict)


class FactorSum(RowSum):
    """Sums the Kronecker factors of every layer, as KFAC needs them.

    It gives each parameter its block when it is first used, since some models route examples.
    With `reduce`, each example's positions are pooled into one before any product is taken.
    """

    # Its products gain nothing from more, and the chunks can be the larger.
    most_passes = 3

    def __init__(self, passes: DataPasses, prior: Prior, precise: bool, reduce: bool) -> None:
        self._passes, self._precise, self._reduce = passes, precise, reduce
        self._priors = dict(zip(passes.subset.names, prior.precisions, strict=True))
        self._unplanned = {part.name: part for part in passes.subset.parts}
        self._layers: list[LayerFactors] = []
        # The inputs wait for the end of the chunk, when it is known where any pass had a gradient.
        self._waiting: dict[Hashable, tuple[FactorPair, Factor, Side, Tensor | None]] = {}
        self._active: dict[Hashable, Tensor] = {}

    def layers(self) -> list[LayerFactors]:
        """Return every layer's factors, in the subset's order. An unused parameter's are empty."""
        unused = [Block(p.name, None, (1, 1, p.size)) for p in self._unplanned.values()]
        layers = self._layers + [LayerFactors(block, (False, False)) for block in unused]
        return sorted(layers, key=lambda layer: self._passes.subset.spans[layer.block.weight].start)

    def begin_chunk(self, batch: Batch, ignored: Tensor | None) -> None:
        self._padding = Padding(self._passes.problem.network.model, batch, ignored)
        self._weight = batch.known.weight

    def add_rows(self, jacobian: Jacobian) -> None:
        self._plan_new_layers(jacobian)
        for layer in self._layers:
            piece = jacobian.pieces.get(layer.block.weight)
            if isinstance(piece, Factored) and (terms := block_terms(layer.block, jacobian)):
                for number, (raw, term) in enumerate(zip(piece.terms, terms, strict=True)):
                    kind = raw.rectangle.row, raw.rectangle.column, raw.input_on_left
                    self._add_gradients(self._get_pair(layer, kind), term, (layer, number))
            elif any(name in jacobian.pieces for name in layer.block.names):
                use = self._get_pair(layer, None)
                self._add_matrices(use, block_matrices(layer.block, jacobian))

    def end_chunk(self) -> None:
        """Add the chunk's inputs to their factors, now that its padding can be told apart."""
        for key, (use, factor, inputs, kept) in self._waiting.items():
            if key in self._active:
                real = self._padding.real(self._active[key])
                kept = real if kept is None else kept & real
            if self._reduce:
                inputs, kept = _average_positions(inputs, _unless_all(kept))
            if self._weight is None:
                factor.add(inputs, _unless_all(kept))
            else:
                weights = send(self._weight, inputs.stored.device)[:, None].expand(
                    inputs.shape[1:3]
                )
                factor.add_weighted(inputs, kept := weights if kept is None else weights * kept)
            use.count += inputs.shape[1] * inputs.shape[2] if kept is None else kept.sum().double()
        self._waiting, self._active = {}, {}

    def sum_over_ranks(self, ranks: Ranks) -> None:
        """Finish the factors, and add in those of processes that may have met other uses."""
        for use in (use for layer in self._layers for use in layer.uses.values()):
            use.count = float(use.count)
            use.left.finish()
            use.right.finish()
        if ranks.size == 1:
            return
        plans = [
            (layer.block.settings(), layer.dense, {k: use.count for k, use in layer.uses.items()})
            for layer in self._layers
        ]
        own = {layer.block.weight: layer for layer in self._layers}
        counts: dict[FactorPair, float] = defaultdict(float)
        for settings, dense, uses in chain(*ranks.gather(plans, "planning blocks")):
            block = Block.restore(settings, {})
            layer = own.setdefault(block.weight, LayerFactors(block, dense))
            if (layer.block.settings(), layer.dense) != (settings, dense):
                raise SublaceError(
                    f"The model uses {settings['weight']!r} in different ways on different ranks' "
                    'data. Shuffle the examples before sharding them, or use structure="diag".'
                )
            for kind, count in uses.items():
                counts[self._get_pair(layer, kind)] += count
        for use, count in counts.items():
            use.count = count
            use.left.sum_over_ranks(ranks)
            use.right.sum_over_ranks(ranks)
        self._layers = list(own.values())
        for name in (name for layer in self._layers for name in layer.block.names):
            self._unplanned.pop(name, None)

    def _add_gradients(self, use: FactorPair, term: OuterProduct, key: Hashable) -> None:
        """Add a term's gradients to their factor, and keep its inputs for `end_chunk`."""
        of_inputs = use.left if term.input_on_left else use.right
        of_gradients = use.right if term.input_on_left else use.left
        self._waiting[key] = use, of_inputs, term.inputs, term.present
        active = None
        if self._padding.possible:
            active = term.gradients.dense().any(dim=(0, 3))
            self._active[key] = active | self._active.get(key, active)
        if self._reduce:
            of_gradients.add(Plain(sum_positions(term.gradients)))
        else:
            on_gpu = term.gradients.stored.is_cuda
            of_gradients.add(term.gradients, None if on_gpu else _unless_all(active))

    def _add_matrices(self, use: FactorPair, matrices: Tensor) -> None:
        """Add a Jacobian that is not factored, given as (pass, example, group, row, column).

        For matrices J, the sums of J J^T and J^T J stand in for the two factors, and their
        Kronecker product is divided by the sum of |J|^2. Up to that scale, it is the square of
        Shampoo's approximation (Gupta et al. 2018), as in Morwani et al. (2025). Like KFAC, this is
        exact where the curvature is a Kronecker product, and for a vector.
        """
        use.left.add(Plain(matrices.permute(0, 1, 4, 2, 3).flatten(3)))
        use.right.add(Plain(matrices.transpose(2, 3).flatten(3)))
        use.count += matrices.square().sum(dtype=torch.float64) / matrices.shape[2]

    def _get_pair(self, layer: LayerFactors, kind: Hashable) -> FactorPair:
        """Return the factors for one kind of use of a layer, creating them at its first use."""
        if kind not in layer.uses:
            groups, *sizes = layer.block.shape
            left, right = (
                Factor(self._passes, groups, size, dense, self._precise)
                for size, dense in zip(sizes, layer.dense, strict=True)
            )
            layer.uses[kind] = FactorPair(left, right)
        return layer.uses[kind]

    def _plan_new_layers(self, jacobian: Jacobian) -> None:
        """Give a block to each parameter in this Jacobian that has none yet."""
        # Weights first, so that they can take their biases.
        for name in [*jacobian.biases, *jacobian.pieces] if self._unplanned else ():
            if name in self._unplanned:
                layer = self._plan_layer(self._unplanned[name], jacobian)
                self._layers.append(layer)
                for planned in layer.block.names:
                    del self._unplanned[planned]

    def _plan_layer(self, part: Part, jacobian: Jacobian) -> LayerFactors:
        """Choose a parameter's block, whether its bias joins it, and which factors are dense."""
        piece, lookup = jacobian.pieces[part.name], False
        if isinstance(piece, Factored):
            lookup = any(isinstance(term.left, OneHot) for term in piece.terms)
            first, rows = piece.terms[0], piece.shape[0]
            block = block_around(part.name, jacobian.biases.get(part.name), first, rows)
            if not self._may_join_bias(block):
                block = block_around(part.name, None, first, rows)
        elif part.size <= SMALL_FACTOR or len(sizes := [s for s in part.shape if s > 1]) < 2:
            vector = Block(part.name, None, (1, 1, part.size))
            return LayerFactors(vector, (False, part.size <= SMALL_FACTOR))
        else:
            block = Block(part.name, None, (1, sizes[0], part.size // sizes[0]))
        _, rows, columns = block.shape
        dense = rows <= LARGEST_FACTOR and not lookup, columns <= LARGEST_FACTOR
        return LayerFactors(block, dense)

    def _may_join_bias(self, block: Block) -> bool:
        """Say whether a block's bias may share the block with its weight.

        A block has one prior, also after one is tuned for each layer. So the bias must be of the
        same layer, have the same prior and no block yet, and leave the factor small enough.
        """
        return (
            block.bias in self._unplanned
            and layer_of(block.bias) == layer_of(block.weight)
            and self._priors[block.bias] == self._priors[block.weight]
            and block.shape[2] <= LARGEST_FACTOR
        )


def _average_positions(inputs: Side, kept: Tensor | None) -> tuple[Side, Tensor | None]:
    """Average each example's inputs over its `kept` positions, and mark those that have any."""
    sums = sum_positions(inputs, kept)
    if kept is None:
        return Plain(sums / inputs.shape[2]), None
    counts = kept.sum(1, keepdim=True)
    return Plain(sums / counts.clamp(min=1)[..., None]), counts > 0


def _unless_all(mask: Tensor | None) -> Tensor | None:
    """Return a mask, or None if it is known without a wait to be true everywhere."""
    return None if mask is None or (not mask.is_cuda and mask.all()) else mask
