"""How far a linearised language model's logits vary at the generated tokens.

A change d of a position's logits moves the log-probability of token y by d_y - p.d, for the
probabilities p. To second order, the mutual information between the token and the weights is half
the variance of that, averaged over y under p. Both are sums over independent parts of the change,
so no draw needs a softmax or has to be kept.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from sublace.integrations.answers import Chosen
from sublace.jacobians.engine import Trace
from sublace.jacobians.head import find_head
from sublace.jacobians.rules.embedding import Lookup
from sublace.jacobians.tangents import Tangents
from sublace.model.outputs import centring_weights
from sublace.prediction.linearised import Directions
from sublace.structures import Kfac, Structure
from sublace.subsets import Subset


class Spread:
    """The (answer, token) sums of squares of the changes to some (answer, token, class) `logits`.

    Attributes:
        own: The variance of each token's log-probability.
        expected: Its mean over the tokens that could have come, under their probabilities.
        shared: The mean variance of the centred logits, which the default link reads.
    """

    def __init__(self, logits: Tensor, chosen: Chosen) -> None:
        self._chosen, self._probs, self._even = chosen, logits.softmax(-1), centring_weights(logits)
        self.own, self.expected, self.shared = logits.new_zeros(3, *logits.shape[:2])

    def find_slopes(self) -> Tensor:
        """Return the (answer, token, class) gradient of each log-probability in its logits."""
        tokens, mask = self._chosen.tokens[..., None], self._chosen.mask[..., None]
        return (-self._probs * mask).scatter_add_(2, tokens, mask.to(self._probs))

    def add_column(self, change: Tensor, weight: float) -> None:
        """Add one (answer, token, class) change of the logits, whose square has this `weight`."""
        change = change - _dot(self._probs, change)[..., None]
        squares = change.square()
        self.own += weight * self._chosen.pick(squares)
        self.expected += weight * _dot(self._probs, squares)
        self.shared += weight * (_dot(self._even, squares) - _dot(self._even, change).square())

    def add_independent(self, basis: Tensor | None, variances: Tensor) -> None:
        """Add (answer, token, direction) `variances` along a (class, direction) `basis`, if any."""

        def along(vectors: Tensor) -> Tensor:
            return _dot(variances, (vectors if basis is None else vectors @ basis).square())

        each = variances if basis is None else variances @ basis.square().T
        self.own += along(self.find_slopes())
        self.expected += _dot(self._probs, each) - along(self._probs)
        self.shared += _dot(self._even, each) - along(self._even)


@dataclass(frozen=True, eq=False)
class LogitChanges:
    """Finds the spread of chunks under a `structure`, by up to `samples` draws where it must."""

    structure: Structure
    samples: int
    seed: int
    budget: int

    def measure(self, trace: Trace, chosen: Chosen) -> tuple[Spread, Tensor]:
        """Return a chunk's spread, and the exact variance of each answer's log-probability."""
        spread = Spread(chosen.at(trace.output), chosen)
        slopes = spread.find_slopes()
        places = chosen.places[..., None].expand_as(slopes)
        cotangent = torch.zeros_like(trace.output).scatter_add_(1, places, slopes)
        whole = self.structure.covariance(trace.jacobian(cotangent[None]))[:, 0, 0]
        if found := self._find_head_variances(trace, chosen):
            spread.add_independent(*found)
        elif not self._add_tied_head(spread, trace, chosen):
            subset, columns = self.structure.subset, self.structure.columns
            self._add_pushed(spread, trace, chosen, subset, self._directions, columns)
        return spread, whole

    def _find_head_variances(
        self, trace: Trace, chosen: Chosen
    ) -> tuple[Tensor | None, Tensor] | None:
        """Return the arguments of `add_independent`, if an output layer has a closed form."""
        head = find_head(trace) if len(self.structure.subset.parts) <= 2 else None
        if head is None or (found := self.structure.head_variances(head)) is None:
            return None
        basis, variances = found
        if not torch.equal(
            head.sources.flatten(), torch.arange(variances.numel()).to(head.sources)
        ):
            return None
        return basis, chosen.at(variances.view_as(trace.output))

    def _add_tied_head(self, spread: Spread, trace: Trace, chosen: Chosen) -> bool:
        """Add the spread of an output layer that is also the embedding, and say if it was one.

        A draw of a whole table is dear. Where its rows are independent, those that the texts do not
        look up act through the output layer alone, in closed form, and only the rest are drawn.
        """
        structure, (part, *others) = self.structure, self.structure.subset.parts
        plan = trace.plans.get(part.name)
        if others or not isinstance(structure, Kfac) or not isinstance(plan, list):
            return False
        lookups = [site for site, _ in plan if isinstance(site, Lookup)]
        rest = [placed for placed in plan if not isinstance(placed[0], Lookup)]
        layer = structure.layers[0]
        whole_rows = all(site.entries == part.shape[0] for site in lookups)
        if not (lookups and rest and whole_rows) or layer.left is not None:
            return False
        found = self._find_head_variances(replace(trace, plans={part.name: rest}), chosen)
        if found is None or layer.shape != (1, trace.output.shape[2], part.shape[1]):
            return False
        rows = torch.cat([site.inputs for site in lookups]).unique()
        spread.add_independent(None, found[1].index_fill_(2, rows, 0))
        deviations = structure._variances[0][0, rows].sqrt()
        entries = torch.arange(part.shape[1], device=rows.device) + part.shape[1] * rows[:, None]
        subset = Subset((replace(part, chosen=entries.flatten()),), structure.subset.origin)
        if (columns := deviations.numel()) <= self.samples:
            noise = torch.eye(columns)
        else:
            generator = torch.Generator().manual_seed(self.seed)
            noise = torch.randn(self.samples, columns, generator=generator)
        draws = layer.unrotate(noise.to(deviations).view(-1, 1, *deviations.shape) * deviations)
        self._add_pushed(spread, trace, chosen, subset, [draws.flatten(1)], columns)
        return True

    def _add_pushed(
        self,
        spread: Spread,
        trace: Trace,
        chosen: Chosen,
        subset: Subset,
        blocks: Iterable[Tensor],
        columns: int,
    ) -> None:
        """Add the changes along blocks of draws, or of all the `columns` if those are no more."""
        tangents = Tangents(trace.linearisation.runner, subset, trace.batch)
        weight = 1.0 if columns <= self.samples else 1 / self.samples
        for direction in (each for block in blocks for each in block):
            spread.add_column(chosen.at(tangents.push(direction.to(trace.output.dtype))), weight)

    @cached_property
    def _directions(self) -> Directions:
        """The columns of the covariance's root if they are few, or else draws, for all chunks."""
        structure, like = self.structure, self.structure.like
        each = len(structure.subset) * like.element_size()
        if structure.columns > self.samples:
            make = partial(structure.sample, self.samples, self.seed)
            return Directions(make, self.samples, each, self.budget)
        identity = torch.eye(structure.columns, dtype=like.dtype, device=like.device)
        root = structure.apply_covariance_root(identity)
        return Directions(lambda: iter([root]), len(root), each, self.budget)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    """Return the inner products along the last axis."""
    return torch.linalg.vecdot(first, second)  # type: ignore[no-any-return]
