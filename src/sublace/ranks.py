"""The processes that share a fit, each with its own shard of the data.

Every exchange starts with a round in which each rank says what it is about to do. A rank that has
failed sends its error in that round, so the others raise it too and do not wait for ever.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor, distributed

from sublace.errors import SublaceError

Value = TypeVar("Value")


class Ranks:
    """Without a `torch.distributed` group there is one, and nothing is exchanged."""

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
        """A block that succeeds on every rank, or raises on every rank."""
        try:
            yield
            self.gather(None, "finishing")
        except BaseException as error:
            if self.size > 1 and not self._all_know:
                self._round(("failed", f"{type(error).__name__}: {error}"))
            raise

    def gather(self, value: Value, step: str) -> list[Value]:
        """Every rank's small, picklable value."""
        if self.size == 1:
            return [value]
        steps, values = zip(*self._round((step, value)), strict=True)
        if "failed" in steps:
            rank = steps.index("failed")
            raise self._shared(f"Rank {rank} of the process group failed with {values[rank]}")
        if len(set(steps)) > 1:
            raise self._shared(
                f"The ranks are out of step ({'; '.join(dict.fromkeys(steps))}). Make the same "
                "call on each, with only the data differing."
            )
        return list(values)

    def add_up(self, *tensors: Tensor) -> None:
        """In place, each becomes its sum over the ranks."""
        if self.size > 1:
            self.gather(None, f"summing {[(*t.shape, t.dtype) for t in tensors]}")
            for tensor in tensors:
                distributed.all_reduce(tensor, group=self._group)

    def agree(self, value: object, what: str, remedy: str) -> None:
        first, *others = self.gather(value, f"comparing {what}")
        if any(other != first for other in others):
            raise self._shared(f"The ranks differ in {what}. {remedy}")

    def _round(self, message: tuple[str, Any]) -> list[Any]:
        messages = [None] * self.size
        distributed.all_gather_object(messages, message, group=self._group)
        return messages

    def _shared(self, message: str) -> SublaceError:
        self._all_know = True
        return SublaceError(message)
