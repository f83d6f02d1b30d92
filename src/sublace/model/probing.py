"""Small experiments that show how a model treats the examples of a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.data.batch import Batch, leaves

ModelCall = Callable[[Batch], Tensor]
PROBE_SIZE = 3


@dataclass(frozen=True)
class Traits:
    """What probing has found out about the batches that a model can take."""

    divisible: bool
    """Whether batches can be cut and joined along the first axis. Time-major ones cannot."""
    alone: bool = True
    """Whether a batch of one works. In a model that calls `squeeze()` it does not."""


def probe_rows(batch: Batch) -> list[int]:
    """Return the indices of three examples to probe with, out of order and far apart."""
    return [len(batch) // 2, 0, len(batch) - 1]


def probe(run: ModelCall, batch: Batch, epsilon: float) -> Traits:
    """Find the model's `Traits` by running it on a few examples of `batch`.

    It refuses a model that is random or mixes examples. `run` calls the model, and `epsilon` is
    the machine epsilon of its arithmetic.
    """
    rows = probe_rows(batch)
    if traits := _probe_independence(run, batch.rows, rows, epsilon):
        return traits
    # An input that all examples share, such as an adjacency matrix, may have as many rows as
    # there are examples. Such a batch is run whole.
    for leaf in [leaf for leaf in leaves(batch.inputs) if batch.has_rows(leaf)][1:]:
        other = _probe_independence(run, partial(batch.rows, shared=leaf), rows, epsilon)
        if other and other.divisible:
            return Traits(divisible=False)
    few = batch[rows]
    if not nearly_equal(run(few), run(few), epsilon):
        raise SublaceError(
            "The model is random in eval mode: the same inputs gave two outputs. Make its dropout "
            "or sampling depend on self.training."
        )
    raise SublaceError(
        "The model mixes examples: in eval mode, one example's output depends on the others in "
        "its batch. Remove operations across the batch, such as a BatchNorm with "
        "track_running_stats=False."
    )


def _probe_independence(
    run: ModelCall, cut: Callable[[list[int]], Batch], rows: list[int], epsilon: float
) -> Traits | None:
    """Return the model's traits, or None if an example's output depends on the rest of its batch.

    The examples at `rows` are run together, among copies and alone. `cut` makes a batch of rows.
    """
    together = try_run(run, cut(rows))
    among_copies = None if together is None else try_run(run, cut([rows[1]] * len(rows)))
    if together is None or among_copies is None:
        return Traits(divisible=False)
    alone = try_run(run, cut(rows[:1]))
    if alone is not None and alone.shape != together[:1].shape:
        alone = None
    apart = try_run(run, cut(rows[:1] * 2)) if alone is None else alone
    if apart is None or apart.shape[1:] != together.shape[1:]:
        return Traits(divisible=False)
    # At one batch size the kernels are the same, so the yardstick can be how much the examples
    # differ, which an offset or a masked logit does not inflate. Another size rounds differently.
    differences = (together.amax(0) - together.amin(0)).nan_to_num(0, 0, 0)
    rounding = 16 * epsilon * together[1].abs()
    slack = _tolerance(epsilon) * (differences + differences.median()) + rounding
    mixed = ((together[1] - among_copies[1]).abs() > slack).any()
    if mixed or not nearly_equal(together[0], apart[0], _tolerance(epsilon), together):
        return None
    return Traits(divisible=True, alone=alone is not None)


def try_run(run: ModelCall, batch: Batch) -> Tensor | None:
    """Return the output, or None if the model fails on the batch or gives no row per example."""
    try:
        output = run(batch)
    except SublaceError:
        raise
    except Exception as error:
        try:
            run(batch)
        except Exception:
            return None
        raise error  # it does not repeat, so the cut was not its cause
    return output if output.shape[:1] == (len(batch),) else None


def nearly_equal(
    first: Tensor, second: Tensor, epsilon: float, scale: Tensor | None = None
) -> bool:
    """Say whether two tensors have one shape and agree in half the digits that `epsilon` allows.

    The difference is relative to the largest entry of `scale`, or else of `first`.
    """
    largest = (first if scale is None else scale).nan_to_num(0, 0, 0).abs().max()
    allowed = _tolerance(epsilon) * largest
    return first.shape == second.shape and not ((first - second).abs() > allowed).any()


def _tolerance(epsilon: float) -> float:
    """Return the relative error that leaves half the digits, at a machine epsilon of `epsilon`."""
    return max(float(epsilon**0.5), 1e-6)  # a float64 model may take its softmax in float32
