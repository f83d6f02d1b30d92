"""Checks the arguments that every method shares, and gathers them into one `Problem`."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sublace.base.errors import SublaceError, non_negative_integer
from sublace.base.fingerprint import fingerprint
from sublace.base.isolation import isolated
from sublace.base.memory import budget
from sublace.base.ranks import Ranks
from sublace.data.batch import Batch, join_batches, tensor_leaves
from sublace.data.overlap import Overlap
from sublace.data.pairs import unpair
from sublace.data.remembered import Remembered
from sublace.data.reservoir import Reservoir
from sublace.jacobians.last_layer import find_last_layer
from sublace.jacobians.units import find_units, may_have_units
from sublace.likelihoods import Likelihood, LikelihoodLike, as_likelihood
from sublace.model.network import Forward, Network, copy_model
from sublace.model.reader import Reader, Shard
from sublace.model.runner import Runner
from sublace.subsets import Subset
from sublace.subsets.naming import SubsetLike, resolve_subset

_SIDE_WORK = 2**31
_SIDE_ROWS = 128, 4096
_REMEMBERED_BYTES = 2**22


@dataclass(frozen=True, eq=False)
class Problem:
    """A model, its training data and its likelihood, with the settings for work on them."""

    runner: Runner
    data: Reader
    likelihood: Likelihood
    budget: int
    """The working memory, in bytes."""
    seed: int
    progress: bool | None
    """Whether to show progress bars. None shows them only for slow work."""
    ranks: Ranks
    """The processes that share the work, each with its own shard of the data."""
    validation: Reader | None = None
    reference: Reader | None = None
    """Inputs without targets that are like those to be predicted, if the user gave any."""
    sampling: bool = False
    """Whether `sample` will be called, so that the first pass should collect one on its way."""

    @property
    def network(self) -> Network:
        """The user's model, wrapped so that running it leaves it unchanged."""
        return self.runner.network

    @property
    def sample_output(self) -> Tensor:
        """The model's output for one training example, with shape (1, *output)."""
        return self.runner.footprint(self.data.first).output

    @property
    def own_seed(self) -> int:
        """The seed for draws made for each example, which must be independent between ranks."""
        return self.seed + 2**32 * self.ranks.rank

    @cached_property
    def affordable_rows(self) -> int:
        """The number of Jacobian rows that a side computation, such as tuning, may take."""
        weights = sum(parameter.numel() for parameter in self.network.candidates.values())
        work = weights + self.runner.footprint(self.data.first).activations
        return int(np.clip(_SIDE_WORK // work, *_SIDE_ROWS))

    @cached_property
    def units(self) -> dict[str, float]:
        """The size of the parameters of any first or last layer that carries the data's units."""
        if not may_have_units(self.network) or not self.runner.divisible(self.data.first):
            return {}
        return find_units(self.runner, self.draw_batch(), self.likelihood)

    @cached_property
    def remembered(self) -> Remembered:
        """The network's outputs on this rank's training data, if a pass has left them here."""
        return Remembered(min(_REMEMBERED_BYTES, self.budget // 16))

    @cached_property
    def mean_weight(self) -> float:
        """The mean of the training examples' weights, which takes a reading if they have any."""
        return 1.0 if self.data.first.known.weight is None else float(self._average(lambda _: 1)[1])

    def with_typical_noise(self, likelihood: Likelihood) -> Likelihood:
        """Give an open noise the root mean square of the training data's error bars, if any."""
        if self.data.first.known.noise is None or not likelihood.needs_noise:
            return likelihood
        return likelihood.with_typical_noise(self._average(_square_bars)[0].sqrt())

    def _average(self, quantity: Callable[[Batch], Any]) -> tuple[Tensor, Tensor]:
        """Return the weighted mean of an (example, column) quantity, and the mean weight."""
        total = mass = torch.zeros(1, dtype=torch.float64)
        for batch in self.data:
            weight = batch.known.weight
            weight = torch.ones(len(batch)).double() if weight is None else weight.cpu()
            total, mass = total + (weight[:, None] * quantity(batch)).sum(0), mass + weight.sum()
        shards = zip(*self.ranks.gather((total, mass), "averaging"), strict=True)
        total, mass = (sum(each, mass.new_zeros(1)) for each in shards)
        return total / mass, mass / self.count(self.data)

    def batches(self) -> Iterable[Batch]:
        """Return the training batches, which also collect the random sample if one is due."""
        if not self.sampling or self._reservoir.complete:
            return self.data
        return self._reservoir.tap(self.data, self.runner.divisible(self.data.first))

    def count(self, data: Reader) -> int:
        """Count the examples of `data` on all ranks, reading it through if that is still needed."""
        own = sum(map(len, data)) if data.examples is None else data.examples
        return sum(self.ranks.gather(own, "counting"))

    def sample(self, count: int, of: Reader | None = None) -> list[Batch]:
        """Return about `count` random examples of the reader `of`, or else of the training data.

        The training data give at most half the `affordable_rows`. The first rank gets all the
        examples, and the others none.
        """
        reservoir = self._reservoir if of is None else Reservoir(count, self.own_seed)
        if not reservoir.complete:
            data = of or self.data
            deque(reservoir.tap(data, self.runner.divisible(data.first)), maxlen=0)
        pooled = Reservoir.pooled(self.ranks.gather(reservoir, "sampling"))
        return [] if self.ranks.rank else pooled.sample(count)

    def draw_rows(self, data: Reader, count: int) -> list[Batch]:
        """Return up to `count` random examples of `data`, the same on every rank.

        They are held in memory, so there are fewer if they would take over a quarter of the budget.
        """
        first = data.first
        each = sum(
            t.element_size() * t.numel() for t in tensor_leaves((first.inputs, first.targets))
        )
        count = min(count, max(64, self.budget // 4 * len(first) // max(1, each)))
        reservoir = Reservoir(count, self.own_seed)
        deque(reservoir.tap(data, self.runner.divisible(first)), maxlen=0)
        return Reservoir.pooled(self.ranks.gather(reservoir, "sampling")).sample(count)

    def draw_batch(self, count: int = 256) -> Batch:
        """Return up to `count` random training examples of one shape, however they were batched."""
        first, *others = self.draw_rows(self.data, count)
        if not (first.joinable and self.runner.divisible(first)):
            return first
        return join_batches([first, *(b for b in others if b.signature() == first.signature())])

    def subset(self, subset: SubsetLike) -> Subset:
        """Return the `Subset` that a user's `subset` argument names in this model."""
        last_layer = partial(find_last_layer, self.runner, self.data.first)
        return resolve_subset(self.network, subset, last_layer)

    def private_copy(self) -> Network:
        """Return a deep copy of the network, whose weights may be changed.

        It refuses a model whose copy would still compute with the original's weights.
        """
        network = self.network
        copy = Network(copy_model(network.model), network.forward, private=True)
        copy.results = network.results
        few = self.runner.sample(self.data.first)
        with network.borrowed(network.differentiable):
            if Runner(copy)(few).requires_grad:
                raise SublaceError(
                    "This needs a copy of the model, but the copy still computes with the "
                    "original's weights, as through a closure or a hook. Reach them through self."
                )
        return copy

    @cached_property
    def _reservoir(self) -> Reservoir:
        """The random sample of the training data that `batches` fills and `sample` draws from."""
        return Reservoir(self.affordable_rows // 2, self.own_seed)


@contextmanager
def open_problem(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    forward: Forward | None,
    memory: float | None,
    seed: int,
    progress: bool | None,
    process_group: Any = None,
    *,
    validation: Any = None,
    reference: Any = None,
    sampling: bool = False,
) -> Iterator[Problem]:
    """Check a public call's shared arguments, and yield them as a `Problem`.

    The block runs isolated from the caller's global torch state, and an error on one rank is
    raised on all. The arguments are those of `sublace.laplace`, and `sampling` says whether
    `Problem.sample` will be called.
    """
    ranks = Ranks(process_group)
    with ranks.together():
        likelihood, seed = as_likelihood(likelihood), non_negative_integer("seed", seed)
        runner = Runner(Network(model, forward, likelihood.output_forms))
        device = runner.network.device
        with isolated(device, seed):
            if ranks.size > 1:
                ranks.agree(fingerprint(model), "the model's weights", "Load the same on each.")
                ranks.agree((seed, repr(likelihood)), "seed or likelihood", "Pass the same.")
            reader = read_shard(data, runner, ranks, None, "the data")
            if reader is None:
                raise SublaceError("The data are None. Pass (inputs, targets), or a loader.")
            arity, paired = reader.first.arity, likelihood.of_single_inputs is not None
            if paired and reference is not None:
                raise SublaceError("reference does not go with preferences. Leave it out.")
            _check_reference(reference, arity)
            problem = Problem(
                runner,
                reader,
                _infer_settings(likelihood, runner, reader.first),
                budget(memory, device),
                seed,
                False if ranks.rank else progress,
                ranks,
                read_shard(validation, runner, ranks, None, "the validation data"),
                read_shard(reference, runner, ranks, arity, "the reference inputs"),
                sampling,
            )
            problem = _apply_known(problem)
            # So that a mistake in these shows before any long work.
            if problem.reference is not None:
                runner(runner.sample(problem.reference.first))
            runner.remember_form(unpair(reader.first) if paired else reader.first)
            if problem.validation is not None:
                few = runner.sample(problem.validation.first)
                problem.likelihood.check_targets(runner(few).to(runner.network.dtype), few)
                reader.overlap = Overlap(problem.validation)
            yield problem


def read_shard(
    data: Any, runner: Runner, ranks: Ranks, arity: int | None, name: str
) -> Reader | None:
    """Return a reader of this rank's `data`, or None if no rank was given any.

    `arity` is None for labelled data, or else the model's number of positional inputs. Errors
    call the data `name`.
    """
    if all(ranks.gather(data is None, f"reading {name}")):
        return None
    if ranks.size > 1:
        return Shard([] if data is None else data, runner, arity, name, ranks)
    return Reader(data, runner, arity, name)


def _apply_known(problem: Problem) -> Problem:
    """Check what the data know besides their targets, and let any error bars settle the noise."""
    if not problem.mean_weight:
        raise SublaceError("Every weight in the data is zero. Pass some examples that count.")
    likelihood, held_out = problem.with_typical_noise(problem.likelihood), problem.validation
    if held_out is not None and held_out.first.known.noise is not None and likelihood.needs_noise:
        raise SublaceError(
            "The validation data have error bars, and the training data have none. Give them to "
            "both, or to neither."
        )
    return problem if likelihood is problem.likelihood else replace(problem, likelihood=likelihood)


def _square_bars(batch: Batch) -> Tensor:
    """Return a table's (example, column) squared error bars, or else each example's mean."""
    if (bars := batch.known.noise) is None:
        raise batch.error("there are no error bars. Give every rank's examples the same fields.")
    squares = bars.cpu().square().reshape(len(batch), -1)
    return squares if bars.dim() == 2 else squares.mean(1, keepdim=True)


def _infer_settings(likelihood: Likelihood, runner: Runner, first: Batch) -> Likelihood:
    """Return the likelihood with its open settings inferred from a trial run on `first`.

    It refuses a model whose output has no gradient in its parameters.
    """
    few = runner.sample(first)
    output = runner(few, runner.network.candidates)
    if not output.requires_grad:
        raise SublaceError(
            "The model's output has no gradient in its parameters. Check that the forward pass "
            "does not detach it or run under torch.no_grad(), and that any autograd.grad "
            "inside it has create_graph=True in eval mode too."
        )
    return likelihood.infer_settings(output, few)


def _check_reference(inputs: Any, arity: int) -> None:
    """Refuse reference inputs that are text, or a tuple of other than the model's `arity` items."""
    if isinstance(inputs, str) or (isinstance(inputs, tuple) and len(inputs) != arity):
        raise SublaceError(
            "reference takes inputs alone, as predict does: a tensor, a mapping, a loader, or a "
            f"tuple of the model's {arity} positional arguments. Leave the targets out."
        )
