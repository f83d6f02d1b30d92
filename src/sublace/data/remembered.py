"""The outputs and targets that a pass over a small data set came across."""

from torch import Tensor

from sublace.data.batch import Known

Scored = tuple[Tensor, Tensor, Known]
"""A chunk's outputs, its checked targets, and what else is known of them."""


class Remembered:
    """Keeps the outputs and targets of one whole pass, unless they take over `most_bytes`."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = self._room = most_bytes
        self._chunks: list[Scored] = []
        self.whole: list[Scored] = []
        """All the chunks of a pass that has ended, or none if there is no such or it was large."""

    def begin_pass(self) -> None:
        """Forget the chunks of any pass that was left unfinished."""
        self._chunks, self._room = [], self._most_bytes

    def add(self, output: Tensor, target: Tensor, known: Known) -> None:
        """Keep a chunk if there is room, and otherwise let go of all."""
        self._room -= output.nbytes + target.nbytes
        if self._room < 0:
            self._chunks = []
        else:  # either may be a view of something far larger, or of memory that is reused
            self._chunks.append((output.clone(), target.clone(), known.apply(Tensor.clone)))

    def end_pass(self) -> None:
        """Note that every chunk has been added."""
        self.whole = self._chunks
