"""The processes that share a fit, each with its own shard of the data.

Every exchange starts with a round in which each rank says what it is about to do. A rank that has
failed sends its error in that round, so the others raise it too and do not wait for ever.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from sublace.base.errors import SublaceError
from sublace.base.randomness import generator, seeded

Value = TypeVar("Value")


class Ranks:
    """The processes of a `torch.distributed` group, and the exchanges between them.

    `rank` is this process's number and `size` is their count. Without a group there is one
    process, and nothing is exchanged.
    """

    def __init__(self, group: Any = None) -> None:
        if group is not None and not isinstance(group, distributed.ProcessGroup):
            raise SublaceError(
                f"process_group={group!r} is not a group that this process belongs to. Call "
                "torch.distributed.init_process_group, and pass torch.distributed.group.WORLD."
            )
        self._group, self._all_know = group, False
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run a block so that it either succeeds on every rank or raises on every rank."""
        try:
            yield
            self.gather(None, "finishing")
        except BaseException as error:
            if self.size > 1 and not self._all_know:
                self._exchange(("failed", f"{type(error).__name__}: {error}"))
            raise

    def gather(self, value: Value, step: str) -> list[Value]:
        """Return every rank's small, picklable `value`, in the order of the ranks.

        `step` says what this rank is doing. All raise if one has failed or is at another step.
        """
        if self.size == 1:
            return [value]
        steps, values = zip(*self._exchange((step, value)), strict=True)
        if "failed" in steps:
            rank = steps.index("failed")
            raise self._shared_error(f"Rank {rank} of the process group failed with {values[rank]}")
        if len(set(steps)) > 1:
            raise self._shared_error(
                f"The ranks are out of step ({'; '.join(dict.fromkeys(steps))}). Make the same "
                "call on each, with only the data differing."
            )
        return list(values)

    def sum_over_ranks(self, *tensors: Tensor) -> None:
        """Replace each tensor, in place, with its sum over the ranks."""
        if self.size > 1:
            self.gather(None, f"summing {[(*t.shape, t.dtype) for t in tensors]}")
            for tensor in tensors:
                distributed.all_reduce(tensor, group=self._group)

    def agree(self, value: object, what: str, remedy: str) -> None:
        """Raise on every rank unless all hold an equal `value`, which the error calls `what`."""
        first, *others = self.gather(value, f"comparing {what}")
        if any(other != first for other in others):
            raise self._shared_error(f"The ranks differ in {what}. {remedy}")

    def drawing(self, *, alike: bool) -> AbstractContextManager[None]:
        """Return a context whose random numbers are `alike` on all ranks, or else independent.

        Outside of one they are neither: the ranks start from one seed, but each shard uses up
        another amount of it. A single process keeps the generators that it has.
        """
        if self.size == 1:
            return nullcontext()
        seed = self.gather(int(torch.randint(2**31, (), generator=generator())), "seeding")[0]
        return seeded(seed if alike else seed + self.rank)

    def _exchange(self, message: tuple[str, Any]) -> list[Any]:
        """Send a (step, value) message to every rank, and return the messages of all of them."""
        messages = [None] * self.size
        distributed.all_gather_object(messages, message, group=self._group)
        return messages

    def _shared_error(self, message: str) -> SublaceError:
        """Return an error that every rank is raising, and note that it need not be sent on."""
        self._all_know = True
        return SublaceError(message)
