"""The one exception that a user's mistake raises, and checks of plain arguments."""

import importlib
import math
from collections.abc import Collection
from numbers import Integral, Real
from types import ModuleType

from torch import Tensor


class SublaceError(ValueError):
    """The `ValueError` that sublace raises for a mistake in a call.

    Its message names the object at fault, the cause and the remedy.

    Examples:
        >>> import torch, sublace
        >>> model, data = torch.nn.Linear(2, 1), (torch.ones(4, 2), torch.ones(4, 1))
        >>> try:
        ...     sublace.laplace(model, data, sublace.Gaussian(), subset="head")
        ... except sublace.SublaceError as error:
        ...     print(error)
        The glob 'head' matches no parameter. The candidates are weight, bias.
    """


def import_extra(module: str, name: str) -> ModuleType:
    """Import an optional `module`, or tell the user to install the extra called `name`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise SublaceError(
            f"This needs {module}, which is not installed. In your clone of sublace, run: "
            f'pip install ".[{name}]"'
        ) from error


def one_of(argument: str, value: object, options: Collection[str]) -> str:
    """Return `value` if it is among the `options`, or raise an error that names the `argument`."""
    if not isinstance(value, str) or value not in options:
        choices = ", ".join(map(repr, options))
        raise SublaceError(f"{argument}={value!r} is not known. Use one of {choices}.")
    return value


def positive_integer(argument: str, value: object) -> int:
    """Return `value` as an int of at least 1, or raise an error that names the `argument`."""
    return _check_integer(argument, value, 1, "positive")


def non_negative_integer(argument: str, value: object) -> int:
    """Return `value` as an int of at least 0, or raise an error that names the `argument`."""
    return _check_integer(argument, value, 0, "non-negative")


def _check_integer(argument: str, value: object, least: int, kind: str) -> int:
    """Return `value` as an int of at least `least`. The error describes that bound as `kind`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SublaceError(f"{argument} must be a {kind} integer, not {value!r}.")
    return int(value)


def positive_number(argument: str, value: object) -> float:
    """Return `value` as a finite float above 0, or raise an error that names the `argument`."""
    return _check_number(argument, value, math.ulp(0), "positive")


def non_negative_number(argument: str, value: object) -> float:
    """Return `value` as a finite float of at least 0, or raise an error naming the `argument`."""
    return _check_number(argument, value, 0, "non-negative")


def _check_number(argument: str, value: object, least: float, kind: str) -> float:
    """Return `value` as a finite float of at least `least`, a bound that errors call `kind`."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not (
        isinstance(value, Real) and least <= float(value) < math.inf
    ):
        raise SublaceError(f"{argument} must be a {kind}, finite number, not {value!r}.")
    return float(value)


def probability(argument: str, value: float) -> float:
    """Return `value` if it lies strictly between 0 and 1, or raise an error naming `argument`."""
    if not 0 < value < 1:
        raise SublaceError(f"{argument} must lie between 0 and 1, such as 0.9, not {value!r}.")
    return value
