"""A progress bar over examples or steps."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

from tqdm.auto import tqdm

Chunk = TypeVar("Chunk", bound=Sized)


def track_examples(
    chunks: Iterable[Chunk], title: str, total: int | None, progress: bool | None
) -> Iterator[Chunk]:
    """Yield the chunks, and advance a bar of `total` examples by the length of each."""
    with _open_bar(title, total, "ex", progress) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(len(chunk))


def track_steps(steps: int, title: str, progress: bool | None) -> Iterator[int]:
    """Yield the numbers of `range(steps)`, and advance a progress bar with each."""
    with _open_bar(title, steps, "it", progress) as bar:
        for step in range(steps):
            yield step
            bar.update()


def _open_bar(title: str, total: int | None, unit: str, progress: bool | None) -> Any:
    """Return a tqdm bar that is shown if `progress` is true, and hidden if it is false.

    With None it shows only in a terminal or a notebook, and only once the work has taken a while.
    """
    hidden = None if progress is None else not progress
    delay = 0 if progress else 2
    return tqdm(total=total, desc=title, unit=unit, disable=hidden, delay=delay, leave=False)
