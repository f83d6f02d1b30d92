"""Finds out how a model takes batches, and feeds it chunks of a chosen size."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.data.batch import Batch, join_batches, tensor_leaves
from sublace.model.inputs import (
    check_batch_axis,
    check_finite_inputs,
    describe_inputs,
    explain_inputs,
)
from sublace.model.labels import Alignment
from sublace.model.network import Names, Network, Weights
from sublace.model.probing import PROBE_SIZE, Traits, nearly_equal, probe, probe_rows, try_run
from sublace.model.recorder import last_pass

# A CPU slows down as its caches overflow, but its kernels are inefficient on very few examples.
# So a chunk has this many, within this range of working memory.
_CPU_EXAMPLES = 16
_CPU_WORKING_SET = 48 * 2**20, 128 * 2**20
# Reading a chunk's graph has a fixed cost, which a larger chunk spreads.
_LEAST_TRACED = 96 * 2**20


@dataclass(frozen=True)
class Footprint:
    """The memory that one example needs in a pass through the model."""

    activations: int
    """The bytes of its output and of the tensors that a backward pass keeps."""
    output: Tensor
    """A sample of the output, with shape (1, *output)."""


class Runner:
    """A network that is run on batches, with checks of its inputs and outputs.

    What it remembers of earlier batches never changes a result, and only saves probes.
    """

    input_form: list[Any] | None = None
    """What `describe_inputs` said of the training data, for the error about other inputs."""
    uncut = False
    """Whether the training batches could not be cut, and so were not checked for mixing."""
    warned_of_torch = False
    """Whether the user has been told that torch lacks a private name which sublace reads."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._traits: dict[Hashable, Traits] = {}
        self._cast: set[Hashable] = set()
        self._footprints: dict[Hashable, Footprint] = {}
        self._alignments: dict[Hashable, Alignment] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_alignments": {}} | state)  # which the first release lacked

    def __call__(self, batch: Batch, tracked: Names = (), weights: Weights | None = None) -> Tensor:
        """Return the (example, *output) output for a batch, and refuse NaN or a wrong shape.

        The output has a graph back to the `tracked` parameters. Any `weights` stand in for the
        parameters or buffers of those names during this pass.
        """
        check_finite_inputs(batch)
        paired = len(batch) == 1 and not self._traits_of(batch).alone
        with explain_inputs(batch, self.input_form):
            if (last := last_pass()) and not (paired or weights):
                run = partial(self._run, tracked=tracked)
                output = last.record(run, batch, self.network.parameters)
            else:
                output = self._run(batch[[0, 0]] if paired else batch, tracked, weights)
        if paired:
            with torch.enable_grad():
                output = output[:1]
        if batch.targets is None and output.shape[:1] != (len(batch),):
            check_batch_axis(batch, self.input_form)
        if output.dim() == 0 or (batch.targets is not None and len(output) != len(batch)):
            raise batch.error(
                f"there are {len(batch)} targets, but the output has shape {tuple(output.shape)}. "
                "The first axis of both must count the examples."
            )
        batch.refuse(
            output.isnan() | output.isposinf(),
            "the model's output is NaN or infinite. Check the inputs for extreme values.",
        )
        return output

    def remember_form(self, batch: Batch) -> None:
        """Note what the training data are like, for a summary and for errors about other inputs."""
        self.input_form, self.uncut = describe_inputs(batch), not self.divisible(batch)

    def alignment(self, batch: Batch) -> Alignment:
        """Return how the model pairs its outputs with a batch's labels, asked once a kind."""
        assert batch.targets is not None
        kind = batch.signature(sizes=False), batch.targets.shape[1] > 1  # one label shows no shift
        if kind not in self._alignments:
            self._alignments[kind] = Alignment.ask(self.network, batch)
        return self._alignments[kind]

    def inputs(self, batch: Batch) -> Any:
        """Return a batch's inputs on the model's device, and in its dtype if it needs that.

        The need is known only once the model has been run on a batch of the same kind.
        """
        cast = bool(self._cast - {None}) and batch.signature(sizes=False) in self._cast
        return batch.inputs_for(self.network.device, self.network.input_dtype if cast else None)

    def chunks(self, batches: Iterable[Batch], size: Callable[[Batch], int]) -> Iterator[Batch]:
        """Cut and join batches into chunks of `size(batch)` examples, whatever their own size.

        Batches that the model cannot take in parts are passed on whole.
        """
        size = _cache_by_magnitude(size)
        pending: list[Batch] = []
        held, wanted, previous = 0, PROBE_SIZE, None
        for batch in batches:
            signature = batch.signature() if batch.joinable else object()
            if signature != previous:
                yield from self._rechunk(pending, size)
                pending, held, wanted, previous = [], 0, PROBE_SIZE, signature
            pending.append(batch)
            held += len(batch)
            if held >= wanted:
                pending = list(self._rechunk(pending, size))
                last = pending[-1]
                wanted = size(pending[0]) if self.divisible(pending[0]) else 0
                done = len(pending) - (len(last) < wanted)
                yield from pending[:done]
                pending = pending[done:]
                held = sum(map(len, pending))
            if pending:  # a loader may write its next batch into the same memory
                pending[-1] = pending[-1].copy()
        yield from self._rechunk(pending, size)

    def _rechunk(self, batches: list[Batch], size: Callable[[Batch], int]) -> Iterator[Batch]:
        """Join the batches and cut them to `size(batch)` examples, if the model allows that."""
        if not batches:
            return
        if not self.divisible(joined := join_batches(batches)):
            yield from batches
            return
        step = size(joined)
        for start in range(0, len(joined), step):
            yield joined[start : start + step]

    def examples_that_fit(self, bytes_each: float, budget: int, traced: bool = False) -> int:
        """Return how many examples of `bytes_each` to put in a chunk, within `budget` bytes.

        It is at least one. On a CPU it may be fewer than would fit, to suit the caches. A
        chunk that will be `traced` for its Jacobian is kept larger.
        """
        if self.network.device.type == "cpu":
            # Each pass streams the weights, so a large model needs a large chunk to pay for that.
            weights = sum(parameter.nbytes for parameter in self.network.parameters.values())
            least, most = _CPU_WORKING_SET
            least = _LEAST_TRACED if traced else least
            suits_caches = min(max(int(_CPU_EXAMPLES * bytes_each), least), most)
            budget = min(budget, max(suits_caches, 16 * weights))
        return max(1, int(budget // bytes_each))

    def forward_chunks(
        self, batches: Iterable[Batch], budget: int, outputs: int = 0
    ) -> Iterator[Batch]:
        """Return chunks that fit `budget` bytes, with so many extra `outputs` for each example."""

        def size(batch: Batch) -> int:
            footprint = self.footprint(batch)
            needed = footprint.activations + outputs * footprint.output.nbytes
            return self.examples_that_fit(needed, budget)

        return self.chunks(batches, size)

    def divisible(self, batch: Batch) -> bool:
        """Say whether batches of this kind can be cut and joined along their first axis."""
        return self._traits_of(batch).divisible

    def sample(self, batch: Batch) -> Batch:
        """Return a few examples of a batch for a trial run, or all if it cannot be cut."""
        return batch[probe_rows(batch)] if self.divisible(batch) else batch

    def same_output(self, first: Batch, second: Batch) -> bool:
        """Say whether the model runs on both batches and gives nearly equal outputs."""
        one, other = try_run(self._run, first), try_run(self._run, second)
        epsilon = torch.finfo(self.network.input_dtype).eps
        return one is not None and other is not None and nearly_equal(one, other, epsilon)

    def footprint(self, batch: Batch) -> Footprint:
        """Return the memory that one example needs, measured once for each shape of example."""
        signature = batch.signature()
        if signature not in self._footprints:
            self._footprints[signature] = self._measure_footprint(batch)
        return self._footprints[signature]

    @torch.no_grad()
    def probe(self, batch: Batch) -> Traits:
        """Find out afresh how the model takes a batch. Refuse it if random or mixing examples."""
        return probe(self._run, batch, torch.finfo(self.network.input_dtype).eps)

    def _run(self, batch: Batch, tracked: Names = (), weights: Weights | None = None) -> Tensor:
        """Return the unchecked output, casting real inputs only if the model fails without that."""
        network = self.network
        real = (leaf for leaf in tensor_leaves(batch.inputs) if leaf.is_floating_point())
        foreign = any(leaf.dtype != network.input_dtype for leaf in real)
        kind = batch.signature(sizes=False) if foreign else None
        if foreign and kind not in self._cast:
            with suppress(RuntimeError, ValueError):
                return network(batch.inputs_for(network.device, None), tracked, weights)
        output = network(batch.inputs_for(network.device, network.input_dtype), tracked, weights)
        self._cast.add(kind)
        return output

    @torch.no_grad()
    def _measure_footprint(self, batch: Batch) -> Footprint:
        """Measure, for one example, what a backward pass through the whole model would keep."""
        kept: dict[int, int] = {}

        def count(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        one = batch[:1] if self.divisible(batch) else batch
        try:
            with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
                output = self(one, self.network.differentiable)
        except (RuntimeError, SublaceError) as error:
            if "saved tensor hooks" not in str(error):
                raise
            output = self(one)  # torch.func forbids the count, so this guesses
            kept[0] = sum(parameter.nbytes for parameter in self.network.parameters.values())
        for parameter in self.network.parameters.values():
            kept.pop(parameter.untyped_storage().data_ptr(), None)
        activations = (sum(kept.values()) + output.nbytes) // len(output)
        return Footprint(max(1, activations), output[:1].detach().to(self.network.dtype))

    def _traits_of(self, batch: Batch) -> Traits:
        """Return how the model takes batches of this kind, probing it only the first time."""
        # A single example shows nothing about mixing, so its verdict does not stand for others.
        kind = batch.signature(sizes=False)
        known = self._traits.get((kind, True))
        key = kind, len(batch) > 1 or (known is not None and known.divisible)
        if key not in self._traits:
            self._traits[key] = self.probe(batch)
        return self._traits[key]


def _cache_by_magnitude(size: Callable[[Batch], int]) -> Callable[[Batch], int]:
    """Wrap a function that gives a chunk's size, so that it is seldom called.

    One answer is rescaled for all inputs within a factor of two, such as other sentence lengths.
    """
    measured: dict[Hashable, tuple[int, int]] = {}

    def scaled(batch: Batch) -> int:
        tensors = tensor_leaves(batch.inputs)
        entries = max(1, sum(leaf[0].numel() for leaf in tensors if batch.has_rows(leaf)))
        key = batch.signature(sizes=False), entries.bit_length()
        if key not in measured:
            measured[key] = size(batch), entries
        examples, measured_entries = measured[key]
        return max(1, examples * measured_entries // entries)

    return scaled
