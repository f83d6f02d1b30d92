"""The backend of Monte Carlo dropout: dropout stays on, and all else runs in eval mode."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sublace.base.errors import SublaceError
from sublace.base.files import Contents
from sublace.base.randomness import own_draws, seeded
from sublace.data.batch import Batch
from sublace.posteriors.base import LoadArguments
from sublace.posteriors.networks import PointEstimate, RunDraws
from sublace.posteriors.summary import format_facts

_BY_KEYWORD = {
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.alpha_dropout,
    functional.feature_alpha_dropout,
}
# These drop whole channels. With so many axes, they take their input for a single example.
_UNBATCHED = {
    functional.dropout1d: 2,
    functional.dropout2d: 0,
    functional.dropout3d: 4,
    functional.feature_alpha_dropout: 0,
}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_ATTENTION_RATE = 10  # the position of the rate among the arguments of attention


class DropoutOn(TorchFunctionMode):
    """A context that turns on each call to dropout, without touching any module's mode.

    It covers calls from a module or not, and those inside attention and recurrent layers. BatchNorm
    stays in eval mode.
    """

    def __init__(self) -> None:
        super().__init__()
        self.masks: list[int] = []
        """For each call with a rate above zero, how many things it may drop."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, rate = dict(kwargs or {}), 0.0
        if func in _BY_KEYWORD:
            kwargs["training"], rate = True, kwargs["p"]
        elif func is functional.multi_head_attention_forward:
            kwargs["training"], rate = True, args[_ATTENTION_RATE]
        elif func in _RECURRENT:  # whose one float is the rate, between the layers and the flag
            place = next(place for place, value in enumerate(args) if isinstance(value, float))
            args, rate = (*args[: place + 1], True, *args[place + 2 :]), args[place]
            rate *= args[place - 1] > 1  # it acts only between layers
        if rate > 0:
            shape = args[0].shape
            by_channel = shape[: 1 if len(shape) == _UNBATCHED.get(func) else 2]
            self.masks.append((by_channel if func in _UNBATCHED else shape).numel())
        return func(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class DropoutBackend(PointEstimate):
    """A posterior whose draws are runs of the network with dropout left on."""

    kind = "dropout"
    title = "Monte Carlo dropout"
    methods = ("mc", "map")

    side_by_side: bool = True
    """Whether draws may share a pass. In a file of format 1 they do not, so its seeds hold."""
    _verdicts: dict[Hashable, bool] = field(default_factory=dict)

    def prepare_draws(self, method: str, count: int, seed: int, budget: int) -> RunDraws:
        def noisy(chunk: Batch) -> Iterator[Tensor]:
            step = self._draws_at_once(chunk, budget) if self.side_by_side else 1
            step = step if min(step, count) > 1 and self._masks_each_example(chunk) else 1
            for start in range(0, count, step):
                yield self._run_copies(chunk, min(step, count - start))[0]

        return noisy if method == "mc" else super().prepare_draws(method, count, seed, budget)

    def _run_copies(self, chunk: Batch, copies: int) -> tuple[Tensor, list[int]]:
        """Return the (copy, example, *output) outputs of one pass, and the sizes of its masks."""
        rows = torch.arange(len(chunk)).repeat(copies)
        with own_draws(), DropoutOn() as mode:
            output = self.fitted.runner(chunk.rows(rows) if copies > 1 else chunk)
        if not mode.masks:
            raise no_dropout()
        return torch.unflatten(output, 0, (copies, -1)), mode.masks

    def _masks_each_example(self, chunk: Batch) -> bool:
        """Say whether every mask grows with the batch, as one on the weights does not."""
        if (kind := chunk.signature(sizes=False)) not in self._verdicts:
            with seeded(0):  # which leaves the draws themselves as they would be
                two, four = (self._run_copies(chunk[:1], copies)[1] for copies in (2, 4))
            self._verdicts[kind] = [2 * size for size in two] == four
        return self._verdicts[kind]

    def summary(self) -> str:
        return format_facts(f"{self.title} posterior", {"likelihood": repr(self.likelihood)})

    def _encode(self) -> Contents:
        return super()._encode()[0] | {"side_by_side": self.side_by_side}, {}

    @classmethod
    def decode(cls, contents: Contents, arguments: LoadArguments) -> Self:
        backend = super().decode(contents, arguments)
        return replace(backend, side_by_side=contents[0].get("side_by_side", False))


def no_dropout() -> SublaceError:
    """Return the error for a model in which no dropout is active."""
    return SublaceError(
        "The model has no dropout with a rate above zero, so every draw would be the same. Use "
        "sublace.subnetwork instead. If it calls torch.nn.functional.dropout itself, pass "
        "validation= so that this can be seen."
    )
