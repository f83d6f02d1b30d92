"""The methods that the studies compare. Each leads from a case to a posterior."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import combinations
from typing import Any

from torch import nn

import sublace
from studies.data import Labelled
from studies.results import stored
from sublace import diagnostics

RULES = (
    *("predictive", "optimal"),
    *("variance", "swag_variance", "kfac_variance", "kfe", "learned"),
    *("obd", "obs", "eigendamage"),
    *("magnitude", "gradient", "random"),
)
MEMBERS = 5

NETWORK = "network alone"
SCALED = "scale alone"
SUBNETWORK = partial(sublace.subnetwork, size=1000, rule="predictive")
"""The call that is compared: a core of one size, so that every data set gets the same."""
DEFAULT = "`subnetwork`"
WITH_REMAINDER = "`predictive` and remainder"


@dataclass
class Case:
    """One split and seed of a study."""

    name: str
    train: Labelled
    validation: Labelled
    likelihood: str
    learn: Callable[[int, bool], nn.Module]
    """Trains an ensemble's member of that number, with or without dropout."""
    options: dict[str, Any] = field(default_factory=dict)
    """For every fit."""
    seconds_saved: float = 0.0
    """The CPU time that the pieces that were read back from disk took to make."""

    @cached_property
    def model(self) -> nn.Module:
        return self.network(0)

    @cached_property
    def alone(self) -> sublace.Posterior:
        """A regression's noise is that of the validation residuals."""
        return sublace.ensemble([self.model], self.likelihood, validation=self.validation)

    def network(self, member: int, dropout: bool = False) -> nn.Module:
        name = f"network-{member}{'-dropout' * dropout}"
        return self.kept(name, partial(self.learn, member, dropout))

    def subset(self, rule: str, size: int) -> sublace.Subset:
        return self.kept(f"{rule}-{size}", partial(self.fit, sublace.select, size=size, rule=rule))

    def fit(self, method: Callable[..., Any], **options: Any) -> Any:
        options = {"validation": self.validation} | self.options | options
        if method is not sublace.select:  # these studies compare posteriors, and not corrections
            options["calibration"] = "scale"
        return method(self.model, self.train, self.likelihood, **options)

    def kept(self, name: str, compute: Callable[[], Any]) -> Any:
        def timed() -> tuple[Any, float]:
            start = time.process_time()
            return compute(), time.process_time() - start

        start = time.process_time()
        value, seconds = stored(f"{self.name}/{name}", timed)
        self.seconds_saved += seconds - (time.process_time() - start)
        return value


Contender = Callable[[Case], sublace.Posterior]


def sized(name: str, size: int) -> str:
    return f"{name}, {size:,}"


def subnetworks(sizes: Iterable[int]) -> dict[str, Contender]:
    """Each rule's core with all other weights fixed, and the default rule's with its remainder."""

    def core(rule: str, size: int, case: Case) -> sublace.Posterior:
        return case.fit(sublace.laplace, subset=case.subset(rule, size), structure="full")

    found = {}
    for size in sizes:
        found[sized(WITH_REMAINDER, size)] = partial(
            Case.fit, method=sublace.subnetwork, size=size, rule="predictive"
        )
        found |= {sized(f"`{rule}`", size): partial(core, rule, size) for rule in RULES}
    return found


def pruned(sizes: Iterable[int]) -> dict[str, Contender]:
    def survivors(rule: str, size: int, case: Case) -> sublace.Posterior:
        data, options = (case.train, case.likelihood), case.options
        prune = partial(sublace.prune, case.model, *data, size=size, rule=rule, **options)
        model, subset = case.kept(f"pruned-{rule}-{size}", prune)
        tuning = {"validation": case.validation, "calibration": "scale"}
        return sublace.laplace(model, *data, subset=subset, structure="full", **tuning, **options)

    return {
        sized(f"pruned by `{rule}`", size): partial(survivors, rule, size)
        for size in sizes
        for rule in ("obd", "obs")
    }


def laplace(**options: Any) -> Contender:
    return partial(Case.fit, method=sublace.laplace, **options)


LAPLACE: dict[str, Contender] = {
    NETWORK: lambda case: case.alone,
    # A prior that leaves no variance, so that validation tunes only the noise or the logits.
    SCALED: laplace(subset="last_layer", structure="diag", prior_precision=1e10),
    DEFAULT: partial(Case.fit, method=SUBNETWORK),
    "diagonal Laplace": laplace(structure="diag"),
    "last-layer Laplace": laplace(subset="last_layer"),
    "EKFAC Laplace": laplace(structure="ekfac"),
}
FULL: dict[str, Contender] = {"full Laplace": laplace(structure="full")}


def others(swag_epochs: int, variational_steps: int) -> dict[str, Contender]:
    """SWAG and variational inference take no validation data, so they get the network's noise."""

    def ensemble(case: Case) -> sublace.Posterior:
        members = [case.model, *map(case.network, range(1, MEMBERS))]
        return sublace.ensemble(members, case.likelihood, validation=case.validation)

    def dropout(case: Case) -> sublace.Posterior:
        return sublace.dropout(case.network(0, True), case.likelihood, validation=case.validation)

    def untuned(method: Callable[..., Any], case: Case, **options: Any) -> sublace.Posterior:
        return method(case.model, case.train, case.alone.likelihood, **case.options | options)

    return {
        "ensemble of five": ensemble,
        "dropout": dropout,
        "SWAG": partial(untuned, sublace.swag, epochs=swag_epochs),
        "mean-field VI": partial(untuned, sublace.variational, steps=variational_steps),
    }


def anatomy(case: Case, size: int) -> dict[str, Any]:
    """How much the rules' subsets overlap, and where they lie."""
    subsets = {rule: case.subset(rule, size) for rule in RULES}
    pairs = combinations(subsets.values(), 2)
    return {
        "overlap": [diagnostics.overlap(*pair) for pair in pairs],
        "spread": {rule: diagnostics.layer_spread(subset) for rule, subset in subsets.items()},
    }
