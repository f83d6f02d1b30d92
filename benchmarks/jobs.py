"""The table of jobs."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from benchmarks import agreement
from benchmarks.agreement import Agreement
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Job:
    function: str
    """Its name in each of `ours`, `peer` and `floor`, of which a process imports only one."""
    workloads: tuple[str, ...]
    """Those for which it has a row."""
    compare: Callable[[Tensor, Tensor], Agreement] | None
    """None where the two libraries compute different things."""
    kronecker: bool = False
    one_off_costs: bool = True
    """Whether a call does work that does not grow with the number of examples."""
    smallest_batch: int = 1
    """Where the search for the peer's best batch size starts."""
    on_request: tuple[str, ...] = ()
    """The workloads that take minutes, and run only when they are named."""


_ALL = tuple(WORKLOADS)
_TEXT = "text", "text-lora"

JOBS = {
    "subnetwork-fit": Job("subnetwork_fit", _ALL, agreement.of_curvatures),
    "kfac-fit": Job(
        "kfac_fit",
        _ALL,
        agreement.of_variances,
        kronecker=True,
        smallest_batch=16,
    ),
    "kfac-predict": Job(
        "kfac_predict",
        ("tabular", "mlp", "lenet", "resnet"),
        agreement.of_variances,
        kronecker=True,
        one_off_costs=False,
    ),
    "default": Job("default", _ALL, None, on_request=_TEXT),
    # To set the default call against. It has no counterpart.
    "ekfac": Job("ekfac", _ALL, None, on_request=_TEXT),
}

DEFAULT_JOBS = [name for name in JOBS if name != "ekfac"]
