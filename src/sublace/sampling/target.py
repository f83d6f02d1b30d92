"""The log posterior density of changes to a subset, through the real network."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sublace.curvature.fit import fit
from sublace.curvature.record import Fit
from sublace.curvature.seeds import Curvature
from sublace.data.batch import Batch, cloned, leaves
from sublace.jacobians.factored import SLAB
from sublace.likelihoods.base import per_example
from sublace.network import Network
from sublace.priors import PriorMean, PriorPrecision, from_mean
from sublace.probing import same
from sublace.problem import Problem
from sublace.sampling.frozen import Calls, recorded, replayed
from sublace.subsets import Subset
from sublace.training.minibatches import Minibatches, not_alone

_FLOAT64_UP_TO = 2**16


@dataclass(frozen=True, eq=False)
class Piece:
    """Some examples, ready to run."""

    inputs: Any
    target: Tensor
    frozen: Calls

    def __len__(self) -> int:
        return len(self.target)


Terms = Iterable[tuple[Piece, float]]
"""Pieces, each with the power of its likelihood."""


class Target:
    """It takes (point, coordinate) changes, and runs them side by side where vmap can."""

    def __init__(
        self,
        problem: Problem,
        copy: Network,
        laplace: Fit,
        prior_mean: PriorMean,
        batch_size: int | None,
        replay: bool,
    ) -> None:
        self.problem, self.laplace, self._copy = problem, laplace, copy
        self.subset, self.likelihood = laplace.structure.subset, laplace.likelihood
        offset = from_mean(problem.network, self.subset, prior_mean)
        self.prior_mean = -(offset.double() if len(offset) <= _FLOAT64_UP_TO else offset)
        """(coordinate,), as a change. Points have its dtype."""
        self.precisions = laplace.structure.prior.diagonal(self.prior_mean)
        self.weights = {name: p.detach() for name, p in copy.parameters.items()}
        """The copy's own, to which changes are added."""
        for name, weight in self.weights.items():  # a forward pass may have written to it
            weight.copy_(problem.network.parameters[name])
        for module in copy.model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False
        self._recomputes = _recomputes(problem)
        self._lift = None
        # One product is several times quicker than the many small ones of an eigenbasis.
        if self.subset.kind == "eigenbasis" and len(offset) * len(self.subset.support) <= SLAB // 4:
            self._lift = self.subset.lift(torch.eye(len(offset)).to(self.prior_mean))
        self._places = {
            name: [
                (copy.model.get_submodule(a.rpartition(".")[0]), a.rpartition(".")[2])
                for a in aliases
            ]
            for name, aliases in copy.aliases().items()
        }
        self._bytes_each = 4 * problem.runner.footprint(problem.data.first).activations
        self._copies = 4 * sum(self.weights[name].nbytes for name in self.subset.names)
        self._room = problem.runner.examples_that_fit(self._bytes_each, problem.budget)
        self._batches = Minibatches(problem, batch_size or self._room)
        self.examples, self._side_by_side = self._batches.examples, True
        self.held = self._hold(replay and not self._recomputes)
        """All the pieces, unless they exceed the memory budget."""
        self.minibatch_count = len(self.held or self._batches)

    def pieces(self) -> Iterator[Piece]:
        """All, in a random order."""
        if self.held is None:
            return (self._piece(batch, replay=False) for batch in self._batches.each_once())
        return (self.held[number] for number in torch.randperm(len(self.held)).tolist())

    def minibatches(self) -> Iterator[Terms]:
        """Without end. They average to all the data, also where their sizes differ."""
        while True:
            for piece in self.pieces():
                yield [(piece, self.minibatch_count)]

    def __call__(self, changes: Tensor, terms: Terms | None = None) -> tuple[Tensor, Tensor]:
        """The (point,) log density less a constant, and its gradient, by default on all data."""
        gaps = changes.detach() - self.prior_mean
        gradient = -self.precisions * gaps
        value = (gradient * gaps).sum(1, dtype=torch.float64) / 2
        for piece, power in self._all() if terms is None else terms:
            step = self.points_at_once(piece)
            for rows in (slice(start, start + step) for start in range(0, len(changes), step)):
                with torch.enable_grad():
                    some = changes[rows].detach().requires_grad_()
                    found = self.log_likelihood(some, piece)
                    if found.requires_grad:
                        gradient[rows] += power * torch.autograd.grad(found.sum(), some)[0]
                value[rows] += power * found.detach()
        return value.masked_fill(~(value + gradient.sum(1)).isfinite(), -math.inf), gradient

    def density(self, changes: Tensor) -> Tensor:
        """(point,): the same value, without a backward pass."""
        prior = -(self.precisions * (changes - self.prior_mean).square()).sum(1) / 2
        return sum((self.fits(changes, piece) for piece, _ in self._all()), prior.double())

    def fits(self, changes: Tensor, piece: Piece) -> Tensor:
        """(point,): the log-likelihood, in as many steps as memory asks for."""
        parts = [
            self.log_likelihood(some, piece) for some in changes.split(self.points_at_once(piece))
        ]
        return torch.cat(parts).nan_to_num(-math.inf, -math.inf, -math.inf)

    def log_likelihood(
        self, changes: Tensor, piece: Piece, others: Mapping[str, Tensor] | None = None
    ) -> Tensor:
        """(point,), differentiable in the changes and in any `others` of the weights."""
        outputs = self.outputs(changes, piece, others or {})
        targets = piece.target.expand(len(changes), *piece.target.shape).flatten(0, 1)
        with _unvalidated():
            log_probs = per_example(self.likelihood.log_prob(outputs.flatten(0, 1), targets))
        return log_probs.view(len(changes), -1).sum(1, dtype=torch.float64)

    def outputs(self, changes: Tensor, piece: Piece, others: Mapping[str, Tensor]) -> Tensor:
        """(point, example, *output)"""
        support = self.subset.support
        lifted = self.subset.lift(changes) if self._lift is None else changes @ self._lift
        steps = support.split(lifted)
        weights = {}
        for part in support.parts:
            base = others.get(part.name, self.weights[part.name])
            weights[part.name] = base + part.scatter(steps[part.name].to(base.dtype))

        def run(own: Mapping[str, Tensor]) -> Tensor:
            return self._run({**others, **own}, piece)

        if len(changes) > 1 and self._side_by_side:
            with suppress(RuntimeError, ValueError), warnings.catch_warnings(action="ignore"):
                together: Tensor = torch.vmap(run)(weights)
                return together
            self._side_by_side = False
        points = range(len(changes))
        return torch.stack(
            [run({name: w[point] for name, w in weights.items()}) for point in points]
        )

    def _run(self, weights: Mapping[str, Tensor], piece: Piece) -> Tensor:
        for name, weight in weights.items():
            for module, attribute in self._places[name]:
                module._parameters[attribute] = weight  # type: ignore[assignment]
        with replayed(piece.frozen):
            return self._copy.as_it_is(cloned(piece.inputs))[: len(piece)].to(self._copy.dtype)

    def _all(self) -> Terms:
        return ((piece, 1.0) for piece in self.held or self.pieces())

    def points_at_once(self, piece: Piece) -> int:
        if self._recomputes:
            return 1
        return max(
            1, self._room * self._bytes_each // (len(piece) * self._bytes_each + self._copies)
        )

    def _hold(self, replay: bool) -> list[Piece] | None:
        held, room = [], self.problem.budget
        for batch in self._batches.each_once():
            held.append(self._piece(batch, replay))
            kept = leaves((held[-1].inputs, tuple(output for _, output in held[-1].frozen)))
            if (room := room - sum(leaf.nbytes for leaf in kept if isinstance(leaf, Tensor))) < 0:
                return None
        return held

    def _piece(self, batch: Batch, replay: bool) -> Piece:
        runner = self.problem.runner
        output = runner(batch).to(self._copy.dtype)
        inputs = runner.inputs(not_alone(runner, batch))
        plain = Piece(inputs, self.likelihood.conformed(output, batch), [])
        if not replay:
            return plain
        # A layer must run after all if later ones rely on its side effects, or if it used a random
        # weight unseen. That shows because it is recorded at other weights than it is checked at.
        trained = {name: self.weights[name].clone() for name in self.subset.names}
        moved = {name: weight + 1 for name, weight in trained.items()}
        with suppress(Exception):
            calls = recorded(self._copy.model, moved.values(), lambda: self._run(moved, plain))
            piece = Piece(plain.inputs, plain.target, calls)
            if same(self._run(trained, piece), output, torch.finfo(self._copy.input_dtype).eps):
                return piece
        return plain


@contextmanager
def targeted(
    problem: Problem,
    subset: Subset,
    prior_precision: PriorPrecision,
    prior_mean: PriorMean,
    batch_size: int | None,
    structure: str = "auto",
    replay: bool = True,
) -> Iterator[Target]:
    """A Laplace fit comes first. It tunes what was left open, and gives the posterior's shape."""
    copy = problem.private_copy()
    curvature = Curvature.choose("auto", 1, problem.sample_output)
    laplace = fit(problem, subset, structure, curvature, prior_precision, prior_mean)
    with copy.borrowed():
        yield Target(problem, copy, laplace, prior_mean, batch_size, replay)


def _recomputes(problem: Problem) -> bool:
    """Whether a backward pass runs layers again, with whichever weights they hold by then."""
    few = problem.runner.sample(problem.data.first)
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("checkpointed"):
            problem.runner(few, problem.network.candidates)
    except RuntimeError:
        return True
    return False


@contextmanager
def _unvalidated() -> Iterator[None]:
    """A proposal may give outputs that a user's distribution refuses. It is then just rejected."""
    before = torch.distributions.Distribution._validate_args
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(before)
