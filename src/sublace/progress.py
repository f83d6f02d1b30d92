"""A progress bar over examples or steps."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

from tqdm.auto import tqdm

Chunk = TypeVar("Chunk", bound=Sized)


def tracked(
    chunks: Iterable[Chunk], title: str, total: int | None, progress: bool | None
) -> Iterator[Chunk]:
    with _bar(title, total, "ex", progress) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(len(chunk))


def counted(steps: int, title: str, progress: bool | None) -> Iterator[int]:
    with _bar(title, steps, "it", progress) as bar:
        for step in range(steps):
            yield step
            bar.update()


def _bar(title: str, total: int | None, unit: str, progress: bool | None) -> Any:
    """By default it shows only in a terminal or a notebook, and only once work is slow."""
    hidden = None if progress is None else not progress
    delay = 0 if progress else 2
    return tqdm(total=total, desc=title, unit=unit, disable=hidden, delay=delay, leave=False)
