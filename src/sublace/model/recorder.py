"""Watches a forward pass, and keeps a summary of what some layers were given."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sublace.data.batch import Batch

OUTPUT = "/output"
"""The name under which the model's own output is summarised."""

# An image is averaged over a grid of cells, with about this many numbers for all its channels.
_GRID_ENTRIES = 256
_POOLS = {
    3: functional.adaptive_avg_pool1d,
    4: functional.adaptive_avg_pool2d,
    5: functional.adaptive_avg_pool3d,
}


class LayerRecorder(TorchFunctionMode):
    """Watches torch's calls for some `weights`, and summarises the activations that they meet.

    Attributes:
        head_input: The whole activation that met the `head` weight, if one is given.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor | None],
        examples: int,
        mask: Tensor | None,
        head: Tensor | None = None,
    ) -> None:
        super().__init__()
        self._wanted = {id(w): name for name, w in weights.items() if w is not None and w.dim() > 1}
        self._examples, self._mask, self._head = examples, mask, head
        self._graph = torch.is_grad_enabled()  # as the caller has it, whatever the pass turns on
        self._last: Tensor | None = None
        self._found: dict[str, Tensor] = {}
        self.head_input: Tensor | None = None

    @classmethod
    def of(
        cls,
        model: nn.Module,
        names: list[str],
        examples: int,
        mask: Tensor | None,
        head: str | None,
    ) -> Self:
        """Watch the weights of a `model` that have these names."""
        weights = {name: attrgetter(name)(model) for name in names if name != OUTPUT}
        return cls(weights, examples, mask, attrgetter(head)(model) if head else None)

    def summarise(self, output: Tensor, names: list[str]) -> dict[str, Tensor]:
        """Return the (example, feature) summaries, with the `output`'s if it is among `names`."""
        if OUTPUT in names:
            self._record(OUTPUT, output.nan_to_num(0, 0, 0), output.dim() > 3, output.shape[0])
        return {name: values.to(output.dtype) for name, values in self._found.items()}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.embedding and self._mask is None:
            padding = kwargs.get("padding_idx")
            self._mask = None if padding is None else args[0] != padding % len(args[1])
        if self._head is not None and function is functional.linear:
            given = dict(zip(("input", "weight"), args, strict=False)) | (kwargs or {})
            self.head_input = given["input"] if given["weight"] is self._head else self.head_input
        if not self._wanted.keys().isdisjoint(map(id, args)):
            name = next(self._wanted[id(a)] for a in args if id(a) in self._wanted)
            operands = (a for a in args if isinstance(a, Tensor) and id(a) not in self._wanted)
            values = next((a for a in operands if a.dim() > 1 and a.is_floating_point()), None)
            # Attention's query, key and value read one activation, which counts once.
            if values is not None and values is not self._last:
                self._last, convolved = values, "conv" in getattr(function, "__name__", "")
                self._record(
                    name, values if self._graph else values.detach(), convolved, self._examples
                )
        return function(*args, **kwargs or {})

    def _record(self, name: str, values: Tensor, channels_first: bool, examples: int) -> None:
        """Keep a summary of an activation, unless its first axis cannot be that of the examples."""
        if values.layout != torch.strided or 0 in values.shape or values.shape[0] % examples:
            return
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        if channels_first and values.dim() in _POOLS:
            side = max(1, int((_GRID_ENTRIES / values.shape[1]) ** (1 / (values.dim() - 2))))
            values = _POOLS[values.dim()](values, side).flatten(1)
        values = values.reshape(examples, -1, values.shape[-1] if values.dim() > 1 else 1)
        mask = self._mask
        if mask is None or mask.shape != values.shape[:2]:
            self._found[name] = values.mean(1)
        else:
            real = (mask != 0).to(values)[..., None]
            self._found[name] = (values * real).sum(1) / real.sum(1).clamp(min=1)


@dataclass
class LastPass:
    """This thread's latest pass, whose record spares `summarise_layers` a pass of its own."""

    layers: list[str]
    batch: Batch | None = None
    result: tuple[Tensor, dict[str, Tensor]] | None = None
    """The batch's output and the summaries of the layers."""

    def record(
        self, run: Callable[[Batch], Tensor], batch: Batch, parameters: Mapping[str, Tensor]
    ) -> Tensor:
        """Return the output that `run` gives for a batch, and keep the summaries of that pass."""
        weights = {name: parameters.get(name) for name in self.layers}
        with LayerRecorder(weights, len(batch), batch.padding_mask) as recorder:
            output = run(batch)
        plain = output.detach().to(torch.promote_types(output.dtype, torch.float32))
        self.batch, self.result = batch, (plain, recorder.summarise(plain, self.layers))
        return output


_LAST_PASS: ContextVar[LastPass | None] = ContextVar("last_pass", default=None)


@contextmanager
def recording_passes(layers: list[str] | None) -> Iterator[None]:
    """Have each pass at the trained weights in a block summarise these `layers`, if any."""
    token = _LAST_PASS.set(None if layers is None else LastPass(layers))
    try:
        yield
    finally:
        _LAST_PASS.reset(token)


def last_pass() -> LastPass | None:
    """Return the record that the innermost `recording_passes` keeps, if there is one."""
    return _LAST_PASS.get()
