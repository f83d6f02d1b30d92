"""The arguments that every method shares, checked once."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sublace import subsets
from sublace.data.batch import Batch
from sublace.data.reservoir import Reservoir
from sublace.errors import SublaceError
from sublace.isolation import isolated
from sublace.jacobians.last_layer import last_layer
from sublace.likelihoods import Likelihood, as_likelihood
from sublace.memory import budget
from sublace.network import Forward, Network, copy_of
from sublace.reader import Reader
from sublace.runner import Runner
from sublace.subsets import Subset
from sublace.subspaces import Subspace

SubsetLike = Subset | str | Sequence[str] | Sequence[int] | Tensor

_SIDE_WORK = 2**31
_SIDE_ROWS = 128, 4096


@dataclass(frozen=True, eq=False)
class Problem:
    """A model, its training data and its likelihood, and how to go about work on them."""

    runner: Runner
    data: Reader
    likelihood: Likelihood
    budget: int
    seed: int
    progress: bool | None
    validation: Reader | None = None
    reference: Reader | None = None
    sampling: bool = False
    """Whether `sample` will be called, so that the first pass should collect one on its way."""

    @property
    def network(self) -> Network:
        return self.runner.network

    @property
    def sample_output(self) -> Tensor:
        return self.runner.footprint(self.data.first).output

    @cached_property
    def affordable_rows(self) -> int:
        """How many rows of the Jacobian a side computation, such as tuning, may take."""
        weights = sum(parameter.numel() for parameter in self.network.candidates.values())
        work = weights + self.runner.footprint(self.data.first).activations
        return int(np.clip(_SIDE_WORK // work, *_SIDE_ROWS))

    def batches(self) -> Iterable[Batch]:
        """The training data."""
        if not self.sampling or self._reservoir.complete:
            return self.data
        return self._reservoir.tap(self.data, self.runner.divisible(self.data.first))

    def sample(self, count: int) -> list[Batch]:
        """About so many training examples at random, up to half the `affordable_rows`."""
        assert self.sampling
        if not self._reservoir.complete:
            deque(self.batches(), maxlen=0)
        return self._reservoir.sample(count)

    @cached_property
    def _reservoir(self) -> Reservoir:
        return Reservoir(self.affordable_rows // 2, self.seed)

    def private_copy(self) -> Network:
        """Of the model, for changing its weights."""
        network = self.network
        copy = Network(copy_of(network.model), network.forward)
        with network.borrowed(network.differentiable):
            if Runner(copy)(self.runner.sample(self.data.first)).requires_grad:
                raise SublaceError(
                    "This needs a copy of the model, but the copy still computes with the "
                    "original's weights, as through a closure or a hook. Reach them through self."
                )
        return copy

    def subset(self, subset: SubsetLike) -> Subset:
        """Interpret a user's `subset` argument."""
        network = self.network
        if isinstance(subset, Subset):
            return subsets.rebound(network, subset)
        if isinstance(subset, str):
            if subset == "all":
                return subsets.whole(network, network.candidates, "all weights")
            if subset == "last_layer":
                names = last_layer(self.runner, self.data.first)
                return subsets.whole(network, names, "the last layer")
            subset = [subset]
        if isinstance(subset, np.ndarray) and subset.ndim == 2:
            subset = torch.from_numpy(subset.copy())
        if isinstance(subset, Tensor) and subset.dim() == 2 and subset.is_floating_point():
            vectors = subset.detach().to(network.device, network.dtype)
            return Subspace.spanned_by(self.subset("all"), vectors, network.dtype, "as given")
        if isinstance(subset, Tensor):
            return subsets.from_indices(network, subset, "by index")
        if isinstance(subset, Sequence | np.ndarray):
            if all(isinstance(glob, str) for glob in subset):
                names = {name for glob in subset for name in subsets.matching(network, str(glob))}
                return subsets.whole(network, names, "by name")
            if (indices := np.array(subset)).dtype.kind in "biuf":
                return subsets.from_indices(network, torch.from_numpy(indices), "by index")
        raise SublaceError(
            f'subset={subset!r} is not understood. Use "all", "last_layer", a list of name globs, '
            "a 1-D integer tensor of indices, a 2-D tensor of directions, or a sublace.Subset."
        )


@contextmanager
def posed(
    model: nn.Module,
    data: Any,
    likelihood: str | Likelihood,
    forward: Forward | None,
    memory: float | None,
    seed: int,
    progress: bool | None,
    validation: Any = None,
    reference: Any = None,
    sampling: bool = False,
) -> Iterator[Problem]:
    """Set a problem up, and isolate the work on it from the caller's global state."""
    likelihood = as_likelihood(likelihood)
    with torch.inference_mode(False):
        runner = Runner(Network(model, forward))
    device = runner.network.device
    with isolated(device, seed):
        reader = Reader(data, runner)
        few = runner.sample(reader.first)
        output = runner(few, runner.network.candidates)
        if not output.requires_grad:
            raise SublaceError(
                "The model's output has no gradient in its parameters. Check that the forward pass "
                "does not detach it or run under torch.no_grad(), and that any autograd.grad "
                "inside it has create_graph=True in eval mode too."
            )
        likelihood = likelihood.settled(output, few)
        del output
        yield Problem(
            runner,
            reader,
            likelihood,
            budget(memory, device),
            seed,
            progress,
            None if validation is None else Reader(validation, runner, name="the validation data"),
            None if reference is None else _reference(reference, runner, reader.first.arity),
            sampling,
        )


def _reference(inputs: Any, runner: Runner, arity: int) -> Reader:
    if isinstance(inputs, str) or (isinstance(inputs, tuple) and len(inputs) != arity):
        raise SublaceError(
            "reference takes inputs alone, as predict does: a tensor, a mapping, a loader, or a "
            f"tuple of the model's {arity} positional arguments. Leave the targets out."
        )
    reader = Reader(inputs, runner, arity, "the reference inputs")
    runner(runner.sample(reader.first))  # so that a mistake shows before any long work
    return reader
