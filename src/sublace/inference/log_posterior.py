"""The log posterior density of changes to a subset, through the real network."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sublace.base import randomness
from sublace.base.fingerprint import checksum
from sublace.base.memory import SLAB
from sublace.curvature.kinds import Curvature
from sublace.data.batch import Batch, clone_leaves, tensor_leaves
from sublace.fitting import count_coupled, fit_laplace
from sublace.inference.frozen import Calls, record_calls, replay_calls
from sublace.likelihoods.term import Term
from sublace.model.borrowing import unchecked_distributions
from sublace.model.network import Network
from sublace.model.probing import nearly_equal
from sublace.priors import PriorMean, PriorPrecision, offset_from_mean
from sublace.problem import Problem
from sublace.structures.record import Fit
from sublace.subsets import Subset
from sublace.training.minibatches import Minibatches, double_if_single, own_batch_size

_FLOAT64_UP_TO = 2**16


@dataclass(frozen=True, eq=False)
class PreparedBatch:
    """A minibatch that is ready to run, with its inputs on the device and its targets checked."""

    inputs: Any
    term: Term
    frozen: Calls
    """The recorded calls of the layers before the first random weight, which a run replays."""

    def __len__(self) -> int:
        return len(self.term.target)


Terms = Iterable[tuple[PreparedBatch, float]]
"""Terms of a log-likelihood: batches, each with the power to which its likelihood is raised."""


class LogPosterior:
    """The unnormalised log posterior density of a subset's weights, through the real network.

    A point is a change of the subset's coordinates from their trained values. Methods take several
    as (point, coordinate) `changes`, and run them side by side where vmap can. In a process group,
    batches and terms are this rank's own, and the density and its gradient are those of all ranks.

    Args:
        problem: The model and its training data.
        copy: A private copy of the model, whose weights are overwritten.
        laplace: A Laplace fit, which gives the subset, the likelihood and the prior's precision.
        prior_mean: The prior's centre.
        batch_size: The most examples in a batch, or None for as many as fit the memory budget.
        replay: Whether the layers before the first random weight may be run once and replayed.
    """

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
        offset = offset_from_mean(problem.network, self.subset, prior_mean)
        self.prior_mean = -(offset.double() if len(offset) <= _FLOAT64_UP_TO else offset)
        """The prior's (coordinate,) mean, as a change. Points have its dtype."""
        self.precisions = laplace.structure.prior.diagonal(self.prior_mean)
        if problem.ranks.size > 1:
            prior = checksum(self.precisions), checksum(self.prior_mean)
            problem.ranks.agree(prior, "prior_precision or prior_mean", "Pass the same on each.")
        self.weights = {name: p.detach() for name, p in copy.parameters.items()}
        """The weights of the model's private copy, to which changes are added."""
        for name, weight in self.weights.items():  # a forward pass may have written to it
            weight.copy_(problem.network.parameters[name])
        for module in copy.model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False
        self._recomputes = _uses_checkpointing(problem)
        self._lift = None
        # One product is several times quicker than the many small ones of an eigenbasis.
        if self.subset.kind == "eigenbasis" and len(offset) * len(self.subset.support) <= SLAB // 4:
            self._lift = self.subset.lift(torch.eye(len(offset)).to(self.prior_mean))
        self._places = {}
        """For each parameter, every module and attribute under which the copy holds it."""
        for name, aliases in copy.aliases().items():
            paths = (alias.rpartition(".") for alias in aliases)
            self._places[name] = [(copy.model.get_submodule(path), key) for path, _, key in paths]
        self._bytes_each = 4 * problem.runner.footprint(problem.data.first).activations
        self._copies = 4 * sum(self.weights[name].nbytes for name in self.subset.names)
        self._room = problem.runner.examples_that_fit(self._bytes_each, problem.budget)
        self._batches = Minibatches(problem, own_batch_size(problem, batch_size or self._room))
        self.examples, self._side_by_side = problem.count(problem.data), True
        self.held = self._hold(replay and not self._recomputes)
        """All the prepared batches, or None if they exceed the memory budget."""
        self.minibatch_count = len(self.held or self._batches)

    def batches(self) -> Iterator[PreparedBatch]:
        """Iterate once over the training data in prepared batches, shuffled if they are held."""
        if self.held is None:
            return (self._prepare(batch, replay=False) for batch in self._batches.each_once())
        return (self.held[number] for number in randomness.permutation(len(self.held)).tolist())

    def minibatches(self, shuffle: bool = True) -> Iterator[Terms]:
        """Yield, without end, one batch at a time as an unbiased estimate of all the data's terms.

        They average to all the data, also where their sizes differ. An empty shard has no terms.
        Unless they `shuffle`, held batches come in the same order in each epoch. Their errors then
        cancel within it, and do not heat a sampler as fresh noise would.
        """
        while True:
            if not self.minibatch_count:
                yield []
            for batch in self.batches() if shuffle else self.held or self.batches():
                yield [(batch, self.minibatch_count)]

    def __call__(self, changes: Tensor, terms: Terms | None = None) -> tuple[Tensor, Tensor]:
        """Return the (point,) log density less a constant, and its (point, coordinate) gradient.

        The likelihood is that of the `terms`, by default all the data. The log density is minus
        infinity where it or its gradient is not finite.
        """
        gaps = changes.detach() - self.prior_mean
        gradient = -self.precisions * gaps / self.problem.ranks.size  # each rank adds its part
        value = (gradient * gaps).sum(1, dtype=torch.float64) / 2
        for batch, power in self._all_terms() if terms is None else terms:
            step = self.points_at_once(batch)
            for rows in (slice(start, start + step) for start in range(0, len(changes), step)):
                with torch.enable_grad():
                    some = changes[rows].detach().requires_grad_()
                    found = self.log_likelihood(some, batch)
                    if found.requires_grad:
                        gradient[rows] += power * torch.autograd.grad(found.sum(), some)[0]
                value[rows] += power * found.detach()
        self.problem.ranks.sum_over_ranks(value, gradient)
        return value.masked_fill(~(value + gradient.sum(1)).isfinite(), -math.inf), gradient

    def density(self, changes: Tensor) -> Tensor:
        """Return the (point,) log density on all the data less a constant, with no gradient."""
        prior = -(self.precisions * (changes - self.prior_mean).square()).sum(1) / 2
        scores = (self.score(changes, batch) for batch, _ in self._all_terms())
        value = sum(scores, prior.double() / self.problem.ranks.size)
        self.problem.ranks.sum_over_ranks(value)
        return value

    def score(self, changes: Tensor, batch: PreparedBatch) -> Tensor:
        """Return a batch's (point,) log-likelihood, in as many steps as memory asks for.

        It is minus infinity where it is not finite.
        """
        step = self.points_at_once(batch)
        parts = [self.log_likelihood(some, batch) for some in changes.split(step)]
        return torch.cat(parts).nan_to_num(-math.inf, -math.inf, -math.inf)

    def log_likelihood(
        self, changes: Tensor, batch: PreparedBatch, others: dict[str, Tensor] | None = None
    ) -> Tensor:
        """Return a batch's (point,) log-likelihood, for all the points in one step.

        It is differentiable in the changes and in any `others`, which replace weights by name.
        """
        outputs = self.outputs(changes, batch, others or {})
        # A proposal may give outputs that a user's distribution refuses, and is then rejected.
        with unchecked_distributions():
            log_probs = batch.term.log_probs(outputs.flatten(0, 1))
        return log_probs.view(len(changes), -1).sum(1, dtype=torch.float64)

    def outputs(self, changes: Tensor, batch: PreparedBatch, others: dict[str, Tensor]) -> Tensor:
        """Return the network's (point, example, *output) outputs on a batch.

        `others` replace weights by name, before the changes are added.
        """
        support = self.subset.support
        lifted = self.subset.lift(changes) if self._lift is None else changes @ self._lift
        steps = support.split(lifted)
        weights = {}
        for part in support.parts:
            base = others.get(part.name, self.weights[part.name])
            weights[part.name] = base + part.scatter(steps[part.name].to(base.dtype))

        def run(own: Mapping[str, Tensor]) -> Tensor:
            return self._run({**others, **own}, batch)

        if len(changes) > 1 and self._side_by_side:
            with suppress(RuntimeError, ValueError), warnings.catch_warnings(action="ignore"):
                together: Tensor = torch.vmap(run)(weights)
                return together
            self._side_by_side = False
        points = ({name: w[row] for name, w in weights.items()} for row in range(len(changes)))
        return torch.stack([run(point) for point in points])

    def _run(self, weights: Mapping[str, Tensor], batch: PreparedBatch) -> Tensor:
        """Put the named `weights` into the model's copy, and return its output on a batch."""
        for name, weight in weights.items():
            for module, attribute in self._places[name]:
                module._parameters[attribute] = weight  # type: ignore[assignment]
        with replay_calls(batch.frozen):
            output = self._copy.run_unguarded(clone_leaves(batch.inputs))
        return output[: len(batch)].to(self._copy.dtype)

    def _all_terms(self) -> Terms:
        """Return the terms of the whole likelihood: every batch, to the power of one."""
        return ((batch, 1.0) for batch in self.held or self.batches())

    def points_at_once(self, batch: PreparedBatch) -> int:
        """Count the points that can run side by side on a batch within the memory budget."""
        if self._recomputes:
            return 1
        bytes_per_point = len(batch) * self._bytes_each + self._copies
        return max(1, self._room * self._bytes_each // bytes_per_point)

    def _hold(self, replay: bool) -> list[PreparedBatch] | None:
        """Prepare and return all the batches, or return None if they exceed the memory budget."""
        held, room = [], self.problem.budget
        for batch in self._batches.each_once():
            held.append(self._prepare(batch, replay))
            kept = tensor_leaves((held[-1].inputs, tuple(output for _, output in held[-1].frozen)))
            if (room := room - sum(leaf.nbytes for leaf in kept)) < 0:
                return None
        return held

    def _prepare(self, batch: Batch, replay: bool) -> PreparedBatch:
        """Make a batch ready to run, and under `replay` record the layers that need not run again.

        The record is kept only if replaying it gives the model's real output.
        """
        runner = self.problem.runner
        output = runner(batch).to(self._copy.dtype)
        inputs = runner.inputs(double_if_single(runner, batch))
        plain = PreparedBatch(inputs, Term.of(self.likelihood, output, batch), [])
        if not replay:
            return plain
        # A layer must run after all if later ones rely on its side effects, or if it used a random
        # weight unseen. That shows because it is recorded at other weights than it is checked at.
        trained = {name: self.weights[name].clone() for name in self.subset.names}
        moved = {name: weight + 1 for name, weight in trained.items()}
        with suppress(Exception):
            calls = record_calls(self._copy.model, moved.values(), lambda: self._run(moved, plain))
            recorded = PreparedBatch(plain.inputs, plain.term, calls)
            epsilon = torch.finfo(self._copy.input_dtype).eps
            if nearly_equal(self._run(trained, recorded), output, epsilon):
                return recorded
        return plain


@contextmanager
def open_log_posterior(
    problem: Problem,
    subset: Subset,
    prior_precision: PriorPrecision,
    prior_mean: PriorMean,
    batch_size: int | None,
    structure: str = "auto",
    replay: bool = True,
) -> Iterator[LogPosterior]:
    """Yield the log posterior of a subset, which runs on a private copy of the model.

    A Laplace fit of the given `structure` comes first. It tunes any prior or noise that was left
    open, and gives the posterior's rough shape. `batch_size` and `replay` are those of
    `LogPosterior`.
    """
    copy = problem.private_copy()
    curvature = Curvature.choose("auto", 1, problem, count_coupled(problem, subset, structure))
    laplace = fit_laplace(problem, subset, structure, curvature, prior_precision, prior_mean)
    with copy.borrowed():
        yield LogPosterior(problem, copy, laplace, prior_mean, batch_size, replay)


def _uses_checkpointing(problem: Problem) -> bool:
    """Return whether a backward pass reruns layers, with whichever weights they hold by then."""
    few = problem.runner.sample(problem.data.first)
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("checkpointed"):
            problem.runner(few, problem.network.candidates)
    except RuntimeError:
        return True
    return False
