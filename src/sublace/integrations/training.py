"""Fits a posterior to the data of another library's trainer, on one process or several."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import distributed, nn
from torch.utils.data import DataLoader

from sublace.base.errors import SublaceError
from sublace.methods.calibrate import calibrate
from sublace.posteriors.posterior import Posterior

Method = Callable[..., Posterior]
"""A function such as `laplace`, whose first arguments are a model, its data and a likelihood."""

_SHARED = "memory", "process_group", "seed", "progress"


@dataclass(frozen=True)
class Recipe:
    """A call of `method` that lacks only its model and data. Its `options` are checked at once."""

    method: Method
    likelihood: Any
    options: dict[str, Any]

    def __post_init__(self) -> None:
        try:
            signature = inspect.signature(self.method)
            if "data" not in list(signature.parameters)[1:2]:
                raise TypeError("its second argument is not data")
            own = {key: value for key, value in self.options.items() if key != "validation"}
            signature.bind(None, None, self.likelihood, **own)
        except TypeError as error:
            raise SublaceError(
                f"method={getattr(self.method, '__name__', self.method)!r} cannot be called with a "
                f"model, data, a likelihood and these options: {error}. Pass a function such as "
                "sublace.laplace, and only its own keywords."
            ) from error

    def check_processes(self, processes: int) -> None:
        """Refuse a method that would see one process's share of the data alone."""
        if processes > 1 and not self._takes("process_group"):
            raise SublaceError(
                f"The trainer runs {processes} processes, and this method takes no process_group. "
                "Use another, such as sublace.laplace, or fit on one process after training."
            )

    def fit(self, model: nn.Module, data: Any, validation: Any, processes: int) -> Posterior:
        """Fit to this process's `data`, and calibrate on any `validation` data."""
        self.check_processes(processes)
        options = dict(self.options)
        if processes > 1:
            options.setdefault("process_group", distributed.group.WORLD)
        validation = options.pop("validation", validation)
        if self._takes("validation"):
            return self.method(model, data, self.likelihood, validation=validation, **options)
        posterior = self.method(model, data, self.likelihood, **options)
        if validation is None:
            return posterior
        shared = {key: options[key] for key in _SHARED if key in options}
        return calibrate(posterior, validation, data=data, **shared)

    def _takes(self, keyword: str) -> bool:
        """Say whether the method has this keyword, or takes any."""
        parameters = inspect.signature(self.method).parameters.values()
        return any(each.name == keyword or each.kind is each.VAR_KEYWORD for each in parameters)


@dataclass(frozen=True)
class Chained:
    """The batches of several loaders in turn, each passed through `prepare` with its number."""

    loaders: Sequence[Iterable[Any]]
    prepare: Callable[[Any, int], Any] = lambda batch, _: batch

    def __iter__(self) -> Iterator[Any]:
        for number, loader in enumerate(self.loaders):
            yield from (self.prepare(batch, number) for batch in loader)


def read_once(loader: Any, batch_size: int, indices: Iterable[int] | None) -> DataLoader[Any]:
    """Return a loader of the same dataset and collator, over these `indices` in their order.

    A trainer's own may drop its last batch, or repeat examples so that all ranks have as many.
    """
    return DataLoader(
        loader.dataset,
        batch_size,
        sampler=indices,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
