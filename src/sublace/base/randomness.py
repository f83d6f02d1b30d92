"""Random numbers from generators of our own, which no other thread sees.

Torch's global generator is never seeded or restored. The library draws from `generator()`, and code
that is not ours, such as a shuffling loader or a dropout layer, is redirected by `own_draws`.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from sublace.base.errors import non_negative_integer
from sublace.base.torch_internals import intercept_operations, name_arguments

Item = TypeVar("Item")


class _Generators(dict[torch.device, torch.Generator]):
    """A generator for each device, made from one seed on first use."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def __missing__(self, device: torch.device) -> torch.Generator:
        return self.setdefault(device, torch.Generator(device).manual_seed(self.seed))


_CURRENT: ContextVar[_Generators] = ContextVar("generators")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Give this thread fresh generators for the length of a block."""
    token = _CURRENT.set(_Generators(non_negative_integer("seed", seed)))
    try:
        yield
    finally:
        _CURRENT.reset(token)


def generator(device: torch.device | str = "cpu") -> torch.Generator | None:
    """Return the generator of the innermost `seeded` block, or None outside of any."""
    current = _CURRENT.get(None)
    return None if current is None else current[torch.device(device)]


def normal(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Draw standard normal numbers on the CPU."""
    return torch.randn(shape, dtype=dtype, generator=generator())


def uniform(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Draw numbers between 0 and 1 on the CPU."""
    return torch.rand(shape, dtype=dtype, generator=generator())


def permutation(count: int) -> Tensor:
    """Draw an order of the numbers below `count`."""
    return torch.randperm(count, generator=generator())


@contextmanager
def own_draws() -> Iterator[list[Any]]:
    """Make this thread's random operations use `generator`, and yield a list of those that did.

    Code that seeds the global generator itself, as a dataset may for each example, keeps its draws.
    """
    redirected, process, reseeding = list[Any](), os.getpid(), _Reseeding()

    def redirect(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        random = torch.Tag.nondeterministic_seeded in getattr(operation, "tags", ())
        # A loader's forked workers inherit this function, but have seeds of their own.
        if not random or os.getpid() != process or reseeding.happened():
            return operation(*args, **kwargs)
        if operation is torch.ops.aten.native_dropout.default:  # a GPU's, which takes no generator
            kept = 1 - args[1]
            mask = torch.empty_like(args[0], dtype=torch.bool)
            redirect(torch.ops.aten.bernoulli_.float, (mask, kept), {})
            return args[0] * mask / (kept or 1), mask
        overload = _find_seedable(operation)
        if overload is None or any(
            isinstance(a, torch.Generator) for a in (*args, *kwargs.values())
        ):
            return operation(*args, **kwargs)
        devices = (a.device for a in args if isinstance(a, Tensor))
        redirected.append(operation)
        own = generator(kwargs.get("device") or next(devices, "cpu"))
        return overload(*args, **kwargs | {"generator": own})

    with intercept_operations(redirect):
        yield redirected


class _Reseeding:
    """Notices a call of `torch.manual_seed` after its own creation."""

    def __init__(self) -> None:
        self._before, self._happened = torch.get_rng_state(), False
        self._seed = torch.initial_seed()

    def happened(self) -> bool:
        """Say whether there has been one. Another thread's draws do not count."""
        if not self._happened:
            state, fresh = torch.get_rng_state(), torch.Generator().manual_seed(self._seed)
            rewound = torch.equal(state, fresh.get_state()) and not torch.equal(state, self._before)
            self._happened = rewound or torch.initial_seed() != self._seed
        return self._happened


class OwnDrawsWhileNeeded:
    """Applies `own_draws` to each run of some code, until two in a row have drawn nothing.

    Redirecting slows every operation, and most loaders and models never draw after their start.
    """

    _quiet = 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        if self._quiet >= 2:
            yield
            return
        with own_draws() as redirected:
            yield
        self._quiet = 0 if redirected else self._quiet + 1


def iterate_with_own_draws(items: Iterable[Item]) -> Iterator[Item]:
    """Iterate over a loader, whose shuffling and augmentation draw from `generator`."""
    if isinstance(items, list):
        yield from items
        return
    # A sampler draws at its start, but a stream may shuffle each of its shards.
    indexed = isinstance(items, DataLoader) and not isinstance(items.dataset, IterableDataset)
    drawing, stream = OwnDrawsWhileNeeded() if indexed else own_draws, None
    while True:
        with drawing():
            stream = iter(items) if stream is None else stream
            try:
                item = next(stream)
            except StopIteration:
                return
        yield item


@cache
def _find_seedable(operation: Any) -> Any:
    """Return the overload of a random operation that also takes a generator, if there is one."""
    wanted, family = name_arguments(operation) | {"generator"}, operation.overloadpacket
    overloads = (operation, *(getattr(family, name) for name in family.overloads()))
    return next((each for each in overloads if name_arguments(each) == wanted), None)
