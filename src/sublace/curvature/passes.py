"""Passes over the training data, from which a structure draws its sums."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.progress import track_examples
from sublace.base.randomness import seeded
from sublace.base.ranks import Ranks
from sublace.base.transfers import one_read, when_read
from sublace.curvature.kinds import Curvature
from sublace.data.batch import Batch
from sublace.data.buckets import strip_padding
from sublace.data.digest import Digest
from sublace.jacobians.engine import Linearisation, RowDemand, Trace
from sublace.jacobians.jacobian import Jacobian
from sublace.likelihoods import Likelihood
from sublace.likelihoods.residuals import NoiseSums, Residuals
from sublace.likelihoods.term import Term
from sublace.problem import Problem
from sublace.subsets import Subset

# More passes at a time would shrink the chunks, and gain nothing.
PASSES_AT_ONCE = 16


class RowSum(ABC):
    """A sum over the rows of the Jacobian J, such as the curvature J^T J or a part of it."""

    reads_dense_rows = False
    """Whether it writes the rows out in full, which makes the chunks smaller."""
    most_passes = PASSES_AT_ONCE
    """How many backward passes' rows it likes to be given at a time."""

    @abstractmethod
    def add_rows(self, jacobian: Jacobian) -> None:
        """Add some rows of the current chunk of examples. A chunk may take several calls."""

    @abstractmethod
    def sum_over_ranks(self, ranks: Ranks) -> None:
        """Add in the sums of the other processes, once the pass over the data has ended."""

    def begin_chunk(self, batch: Batch, ignored: Tensor | None) -> None:
        """Prepare for a chunk's rows, given any (example, position) mask of ignored targets."""
        return

    def end_chunk(self) -> None:
        """Finish a chunk, after the last of its rows has been added."""
        return


@dataclass
class Tally:
    """What a pass over the data learns besides the curvature."""

    examples: int = 0
    observations: int = 0
    """The number of targets that are not ignored."""
    ignored: int = 0
    """The number of this process's targets that are ignored."""
    log_probs: Digest = field(default_factory=Digest)
    """The sums of the examples' log-likelihoods."""
    treatments: dict[str, str] = field(default_factory=dict)
    """How each parameter was differentiated, in words."""
    residuals: NoiseSums | None = None
    """The sums from which the noise is estimated, if the likelihood keeps any."""

    def observe(self, likelihood: Likelihood, output: Tensor, batch: Batch) -> tuple[Tensor, Term]:
        """Add a chunk's counts and sums, and return its checked targets and its term in the fit."""
        self.examples += len(output)
        self.residuals = self.residuals or likelihood.start_residuals()
        # A user's likelihood may index by its targets, so it gets none that is still unchecked.
        with one_read() if likelihood.portable else nullcontext():
            target = likelihood.check_targets(output, batch)
            term = Term.around(likelihood, output, target, batch.known)
            when_read(score_term(term, output, batch), self.log_probs.add)
            if (ignored := likelihood.ignored_mask(target)) is None:
                self.observations += likelihood.count_observations(target)
            else:
                when_read(ignored.sum(), partial(self._count_labels, ignored.numel()))
            if self.residuals and batch.known.noise is None:
                self.residuals.add(output, term)
        return target, term

    def misfit(self, likelihood: Likelihood) -> tuple[float, float] | None:
        """Return the number of residuals and the sum of their standardised squares.

        It is None unless those two give the log-likelihood under any factor on the noise.
        """
        sums = self.residuals
        if not (isinstance(sums, Residuals) and sums.count and likelihood.conjugate):
            return None
        return sums.count, sums.misfit(likelihood)

    def _count_labels(self, labels: int, ignored: Tensor) -> None:
        """Count a chunk's labels, of which so many are `ignored`."""
        self.ignored += int(ignored)
        self.observations += labels - int(ignored)

    def note(self, treatments: Mapping[str, str]) -> None:
        """Record how a chunk's parameters were differentiated. Once generic, one stays generic."""
        for name, treatment in treatments.items():
            if not self.treatments.get(name, "").startswith("generic"):
                self.treatments[name] = treatment

    def sum_over_ranks(self, ranks: Ranks, likelihood: Likelihood) -> None:
        """Combine this tally in place with those of the other processes."""
        shards = ranks.gather(replace(self, residuals=None), "counting")
        self.examples = sum(shard.examples for shard in shards)
        self.observations = sum(shard.observations for shard in shards)
        sums = zip(*(astuple(shard.log_probs) for shard in shards), strict=True)
        self.log_probs = Digest(*map(sum, sums))
        self.treatments = {}
        for shard in shards:
            self.note(shard.treatments)
        self.residuals = self.residuals or likelihood.start_residuals()
        if self.residuals:
            self.residuals.sum_over_ranks(ranks)


@dataclass(eq=False)
class DataPasses:
    """Runs passes over the training data for one fit, and holds that fit's settings."""

    problem: Problem
    linearisation: Linearisation
    curvature: Curvature
    floor: float | None
    """The least precision that the prior will add to the curvature, if that is known already."""
    rank: int | None = None
    """The rank that was asked of a low-rank structure."""
    noise_first: bool = False
    """Whether an unknown noise must be estimated before any curvature is taken."""
    tuning: str | None = None
    """The `prior_precision` argument, if it asks for the prior to be tuned."""
    known: Likelihood | None = None
    """The likelihood with its noise, if earlier passes have estimated that."""
    tally: Tally = field(default_factory=Tally)
    """The tally of the latest pass."""
    notes: list[str] = field(default_factory=list)
    """Remarks for the user that arose during the fit."""

    @property
    def subset(self) -> Subset:
        """The coordinates in which the curvature is taken."""
        return self.linearisation.subset

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """Return zeros on the model's device, by default in float64."""
        return torch.zeros(shape, dtype=dtype, device=self.problem.network.device)

    @cached_property
    def likelihood(self) -> Likelihood:
        """The likelihood under which the curvature is taken.

        With `noise_first`, reading it may take a pass over the data to estimate the noise.
        Otherwise a noise that is still unknown counts as one.
        """
        if self.known or not (self.noise_first or self.problem.likelihood.noise_first):
            return self.known or self.problem.likelihood
        return estimate_noise(self.problem, self.batches("Noise"))

    def batches(self, title: str) -> Iterator[Batch]:
        """Iterate over the training batches, reporting progress under `title`.

        Padding is stripped where that changes no result.
        """
        problem = self.problem
        data: Iterable[Batch] = track_examples(
            problem.batches(), title, problem.data.expected_examples, problem.progress
        )
        # Simulated targets are drawn in the order of the examples, which must then stay as it is.
        if self.curvature.kind != "mc_fisher":
            data = strip_padding(data, problem.runner.same_output)
        return iter(data)

    def run(self, *totals: RowSum, extra: int = 0) -> None:
        """Make one pass over the training data, and add every example's rows to each of `totals`.

        `extra` is how many numbers of working memory the totals need for each row.
        """
        likelihood, tally, remembered = self.likelihood, Tally(), self.problem.remembered

        def cotangents(trace: Trace, passes: int, random: np.random.Generator) -> Iterator[Tensor]:
            output = trace.output
            target, term = tally.observe(likelihood, output, trace.batch)
            tally.note(trace.treatments)
            remembered.add(output, target, trace.batch.known)
            ignored = likelihood.ignored_mask(target) if tally.ignored else None
            for total in totals:
                total.begin_chunk(trace.batch, ignored)
            blocks = self.curvature.cotangents(term.likelihood, output, term.target, passes, random)
            yield from map(term.weigh_cotangents, blocks)
            for total in totals:
                total.end_chunk()

        rows = partial(self.curvature.passes, likelihood)
        remembered.begin_pass()
        self.sweep(self.batches("Curvature"), rows, cotangents, totals, extra)
        remembered.end_pass()
        self.finish(tally)

    def sweep(
        self,
        batches: Iterable[Batch],
        rows: Callable[[Tensor], int],
        cotangents: Callable[[Trace, int, np.random.Generator], Iterable[Tensor]],
        totals: Sequence[RowSum],
        extra: int,
    ) -> None:
        """Add rows of the Jacobian to `totals` as `run` does, but for any inputs and cotangents.

        Args:
            batches: The inputs.
            rows: Counts the cotangents of one example, given a sample of the output.
            cotangents: Yields a traced chunk's cotangents, in (pass, example, *output) blocks of at
                most the given number of passes.
            totals: The sums to add to, which are combined across processes at the end.
            extra: How many numbers of working memory the totals need for each row.
        """
        problem, random = self.problem, np.random.default_rng(self.problem.own_seed)
        dense = any(total.reads_dense_rows for total in totals)
        most = max(total.most_passes for total in totals)

        def load(output: Tensor) -> RowDemand:
            return RowDemand(min(rows(output), most), dense, extra)

        # Seeded again, so that a loader which shuffles or augments repeats itself in each pass.
        with seeded(problem.seed):
            for trace in self.linearisation.traces(batches, load, problem.budget):
                passes = min(trace.passes_that_fit(dense, problem.budget), most)
                for block in cotangents(trace, passes, random):
                    jacobian = trace.jacobian(block)
                    for total in totals:
                        total.add_rows(jacobian)
                    del jacobian  # before the next one is made
                del trace
        for total in totals:
            total.sum_over_ranks(problem.ranks)

    def finish(self, tally: Tally) -> None:
        """Combine a pass's tally across processes, check that it saw a target, and keep it."""
        tally.sum_over_ranks(self.problem.ranks, self.likelihood)
        check_observed(tally.observations)
        self.tally = tally


def estimate_noise(problem: Problem, batches: Iterable[Batch]) -> Likelihood:
    """Return the problem's likelihood, with any unknown noise estimated from the residuals."""
    likelihood = problem.likelihood
    residuals = likelihood.needs_noise and tally_outputs(problem, likelihood, batches).residuals
    return residuals.estimate() if residuals else likelihood


def tally_outputs(problem: Problem, likelihood: Likelihood, batches: Iterable[Batch]) -> Tally:
    """Score the network's own outputs on labelled batches, with forward passes alone."""
    tally = Tally()
    for chunk in problem.runner.forward_chunks(batches, problem.budget):
        tally.observe(likelihood, problem.runner(chunk).to(problem.network.dtype), chunk)
    tally.sum_over_ranks(problem.ranks, likelihood)
    return tally


def score_term(term: Term, output: Tensor, batch: Batch) -> Tensor:
    """Return the (example,) log-likelihoods of a batch's term, which must be finite."""
    log_probs = term.log_probs(output)
    batch.refuse(~log_probs.isfinite(), "a target has no finite log-likelihood. Check it.")
    return log_probs


def check_observed(observations: float, data: str = "the data") -> None:
    """Raise an error, which calls the data set `data`, if it has no observed target."""
    if not observations:
        raise SublaceError(f"Every label in {data} is ignore_index. Pass some that are observed.")


def check_finite(*tensors: Tensor) -> None:
    """Raise an error if any of these sums of curvature is NaN or infinite."""
    if not all(math.isfinite(tensor.detach().sum()) for tensor in tensors):
        raise SublaceError(
            "The curvature is NaN or infinite, although the outputs are finite. Look for an "
            "operation without a finite derivative on these data, such as a square root at zero."
        )
