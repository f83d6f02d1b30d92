"""Linearises a network in a subset of its weights, one chunk of examples at a time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from sublace.base.torch_internals import MissingInternalError, output_shape
from sublace.data.batch import Batch
from sublace.jacobians.biases import find_biases
from sublace.jacobians.blocks import restrict_jacobian
from sublace.jacobians.capture import NoFastPathError, find_sites
from sublace.jacobians.factored import take_entries
from sublace.jacobians.generic import generic_jacobians
from sublace.jacobians.jacobian import Jacobian, LazyJacobians, LazyPiece
from sublace.jacobians.rules.convolution import Convolution
from sublace.jacobians.tracing.graph import Graph, reentrant_checkpoint_error
from sublace.jacobians.tracing.site import Site
from sublace.jacobians.tracing.verification import Plan, Verifier, assemble_jacobian
from sublace.model.borrowing import raising_warning
from sublace.model.runner import Runner
from sublace.subsets import Subset

_NO_INTERNALS = "this torch lacks a private name that the fast path reads"


@dataclass(frozen=True)
class RowDemand:
    """What a caller will ask of each example's Jacobian, which decides how many make a chunk."""

    passes: int
    """How many rows of the Jacobian it wants at a time."""
    dense: bool
    """Whether it will write them out in full."""
    extra: int = 0
    """How many more numbers of working memory it needs for each row."""


class Linearisation:
    """Traces a model's forward passes, from which Jacobians in `subset` can then be drawn.

    It remembers what it has verified about the model's graph, so later chunks cost less.
    """

    def __init__(self, runner: Runner, subset: Subset) -> None:
        self.runner = runner
        self.subset = subset
        self._verifier = Verifier()
        self._explicit: dict[Hashable, int] = {}

    def traces(
        self, batches: Iterable[Batch], load: Callable[[Tensor], RowDemand], budget: int
    ) -> Iterator[Trace]:
        """Run the model on chunks of the batches that fit `budget` bytes, and yield their traces.

        `load` is given a sample of the output, and says what the caller will ask of each example.
        """

        @torch.no_grad()
        def size(batch: Batch) -> int:
            footprint = self.runner.footprint(batch)
            wanted, explicit = load(footprint.output), self._count_explicit(batch)
            entries = 4 * self.row_entries(wanted.dense, explicit) + wanted.extra
            each_pass = footprint.activations + entries * footprint.output.element_size()
            # The graph, a backward pass, and one convolution's patches written out.
            needed = 4 * footprint.activations + wanted.passes * each_pass
            return self.runner.examples_that_fit(needed, budget, traced=True)

        for chunk in self.runner.chunks(batches, size):
            yield self.trace(chunk)

    def trace(self, batch: Batch) -> Trace:
        """Run the model on one batch, and plan how to differentiate each parameter that it used."""
        network, names = self.runner.network, self.subset.names
        # A re-entrant checkpoint would cut its weights from the graph, with only this warning.
        with raising_warning("None of the inputs have requires_grad"):
            try:
                graph = Graph(self.runner(batch, names), network.parameters)
            except UserWarning as warning:
                if "requires_grad" not in str(warning):
                    raise
                raise reentrant_checkpoint_error() from None
        if torch.is_grad_enabled():
            graph.require_second_derivatives("A gradient in the inputs", "detach the inputs")
        used = [part for part in self.subset.support.parts if part.name in graph.leaves]
        # A parameter keeps this reason only if the search for its sites ends without a result.
        sites, plans = {}, dict[str, Plan]((part.name, _NO_INTERNALS) for part in used)
        with network.borrowed(names):
            for part in used:
                with self.tolerating_missing_internals():
                    try:
                        sites[part.name] = find_sites(graph, part.name, part.shape)
                    except NoFastPathError as reason:
                        plans[part.name] = str(reason)
            with torch.no_grad(), self.tolerating_missing_internals():
                plans |= self._verifier.place(graph, sites)
        return Trace(self, batch, graph, plans)

    @contextmanager
    def tolerating_missing_internals(self) -> Iterator[None]:
        """Abandon the block if torch lacks a private name that it reads, and warn only once."""
        try:
            yield
        except MissingInternalError as error:
            if not self.runner.warned_of_torch:
                error.warn("Jacobians take the slow generic path")
            self.runner.warned_of_torch = True

    def row_entries(self, dense: bool, explicit: int) -> int:
        """Count the numbers that one row of the Jacobian takes in memory.

        `explicit` weights have no factored form, and `dense` says whether the caller writes out the
        others too.
        """
        if self.subset.support is self.subset:
            return len(self.subset) if dense else explicit
        written = (part.size for part in self.subset.parts if dense or part.chosen is not None)
        return explicit + sum(written)

    def _count_explicit(self, batch: Batch) -> int:
        """Count the weights that have no factored Jacobian on batches of this kind.

        The first call for a kind traces a few examples, which also runs the checks cheaply.
        """
        kind = batch.signature(sizes=False)
        if kind not in self._explicit:
            self._explicit[kind] = self.trace(self.runner.sample(batch)).explicit_weights
        return self._explicit[kind]


@dataclass(frozen=True, eq=False)
class Trace:
    """One forward pass, from which any rows of the Jacobian can be drawn."""

    linearisation: Linearisation
    batch: Batch
    graph: Graph
    plans: dict[str, Plan]
    """For each parameter that was used, its sites, or why it takes the generic path."""

    def __len__(self) -> int:
        return len(self.graph.output)

    @property
    def output(self) -> Tensor:
        """The model's output. With gradients enabled it is differentiable, as the Jacobian is."""
        output = self.graph.output if torch.is_grad_enabled() else self.graph.output.detach()
        return output.to(self.linearisation.runner.network.dtype)

    @cached_property
    def biases(self) -> dict[str, str]:
        """The name of the bias of each weight that has one, by the weight's name."""
        with self.linearisation.tolerating_missing_internals():
            return find_biases(self.graph, self.linearisation.subset.support, self.plans)
        return {}

    @property
    def treatments(self) -> dict[str, str]:
        """How each parameter that was used is differentiated, in words."""
        return {
            name: f"generic: {plan}"
            if isinstance(plan, str)
            else " + ".join(sorted({type(site).__name__.lower() for site, _ in plan}))
            for name, plan in self.plans.items()
        }

    @property
    def explicit_weights(self) -> int:
        """The number of weights whose Jacobian is written out, since it has no factored form."""
        return sum(
            part.size
            for part in self.linearisation.subset.support.parts
            if (plan := self.plans.get(part.name))
            and (isinstance(plan, str) or part.chosen is not None or plan[0][0].width is None)
        )

    def passes_that_fit(self, dense: bool, budget: int) -> int:
        """Count the backward passes whose rows fit in `budget` bytes, written out if `dense`."""
        output = self.output
        row = self.linearisation.row_entries(dense, self.explicit_weights)
        gradients = sum(torch.Size(output_shape(node)).numel() for node in self._nodes)
        entries = 2 * (gradients + output.numel()) + 4 * row * len(output)
        return max(1, budget // (entries * output.element_size()))

    def jacobian(self, cotangents: Tensor) -> Jacobian:
        """Return the rows of the Jacobian for these (pass, example, *output) cotangents."""
        runner, subset = self.linearisation.runner, self.linearisation.subset.support
        gradients = self._gradients(cotangents)
        pieces: dict[str, LazyPiece] = {}
        joined = set(self.biases.values())  # which a Kronecker block reads off their weights
        for part in subset.parts:
            if isinstance(plan := self.plans.get(part.name), list):
                own = [gradients[site.node] for site, _ in plan]
                make = partial(assemble_jacobian, plan, own, torch.Size(part.shape).numel())
                lazy = part.name in joined
                pieces[part.name] = make if lazy else take_entries(make(), part.chosen)
        if generic := [part for part in subset.parts if isinstance(self.plans.get(part.name), str)]:
            found = generic_jacobians(runner, self.batch, self.graph, generic, cotangents)
            pieces |= {part.name: piece for part, piece in zip(generic, found, strict=True)}
        empty = cotangents.new_empty(*cotangents.shape[:2], 0)
        jacobian = Jacobian(subset, LazyJacobians(pieces), empty, self.biases)
        return restrict_jacobian(jacobian, self.linearisation.subset)

    @property
    def _sites(self) -> list[Site]:
        """The sites of all the parameters that take the fast path."""
        plans = (plan for plan in self.plans.values() if not isinstance(plan, str))
        return [site for plan in plans for site, _ in plan]

    @property
    def _nodes(self) -> list[object]:
        """The distinct autograd nodes at which those sites need a gradient."""
        return list(dict.fromkeys(site.node for site in self._sites))

    def _gradients(self, cotangents: Tensor) -> dict[object, Tensor]:
        """Backpropagate each cotangent, and return the (pass, ...) gradients by site node."""
        nodes = self._nodes
        # Borrowed again, since a checkpointed model runs parts of its forward pass in here.
        with self.linearisation.runner.network.borrowed(self.linearisation.subset.names):
            if len(cotangents) == 1 and nodes:
                found = zip(nodes, self.graph.rows(nodes, cotangents[0]), strict=True)
                return {node: gradient[None].to(cotangents.dtype) for node, gradient in found}
            convolved = {site.node for site in self._sites if isinstance(site, Convolution)}
            stacks = [_allocate_stack(cotangents, node, node in convolved) for node in nodes]
            for number, cotangent in enumerate(cotangents if nodes else ()):
                for stack, gradient in zip(stacks, self.graph.rows(nodes, cotangent), strict=True):
                    stack[number] = gradient
        return dict(zip(nodes, stacks, strict=True))


def _allocate_stack(cotangents: Tensor, node: object, convolved: bool) -> Tensor:
    """Allocate a (pass, *output) tensor to hold one node's gradient for each cotangent.

    If it is `convolved`, an image's passes lie together, as one matrix to multiply its patches by.
    """
    shape = output_shape(node)
    if convolved and torch.Size(shape[2:]).numel() > 1:
        return cotangents.new_empty(shape[0], len(cotangents), *shape[1:]).transpose(0, 1)
    return cotangents.new_empty(len(cotangents), *shape)
