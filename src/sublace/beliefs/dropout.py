"""A network whose dropout stays on while all else, BatchNorm included, is in eval mode."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sublace.beliefs.networks import Alone, Runs
from sublace.beliefs.summary import table_of_facts
from sublace.data.batch import Batch
from sublace.errors import SublaceError

_BY_KEYWORD = {
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.alpha_dropout,
    functional.feature_alpha_dropout,
}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_ATTENTION_RATE = 10


class DropoutOn(TorchFunctionMode):
    """Turns on each call to dropout, from a module or not, without touching any module's mode."""

    def __init__(self) -> None:
        super().__init__()
        self.met = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, rate = dict(kwargs or {}), 0.0
        if function in _BY_KEYWORD:
            kwargs["training"], rate = True, kwargs["p"]
        elif function is functional.multi_head_attention_forward:
            kwargs["training"], rate = True, args[_ATTENTION_RATE]
        elif function in _RECURRENT:  # whose one float is the rate, between the layers and the flag
            place = next(place for place, value in enumerate(args) if isinstance(value, float))
            args, rate = (*args[: place + 1], True, *args[place + 2 :]), args[place]
            rate *= args[place - 1] > 1  # it acts only between layers
        self.met |= rate > 0
        return function(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class DropoutBelief(Alone):
    kind = "dropout"
    title = "Monte Carlo dropout"
    methods = ("mc", "map")

    def runs(self, method: str, count: int, seed: int) -> Runs:
        def noisy(chunk: Batch) -> Iterator[Tensor]:
            for _ in range(count):
                with DropoutOn() as mode:
                    output = self.pinned.runner(chunk)
                if not mode.met:
                    raise no_dropout()
                yield output

        return noisy if method == "mc" else super().runs(method, count, seed)

    def summary(self) -> str:
        return table_of_facts(f"{self.title} posterior", {"likelihood": repr(self.likelihood)})


def no_dropout() -> SublaceError:
    return SublaceError(
        "The model has no dropout with a rate above zero, so every draw would be the same. Use "
        "sublace.subnetwork instead. If it calls torch.nn.functional.dropout itself, pass "
        "validation= so that this can be seen."
    )
