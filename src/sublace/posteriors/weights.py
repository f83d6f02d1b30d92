"""The backend of the methods that give a Gaussian with its own mean, or a list of draws."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.files import Contents, add_prefix, select_prefix
from sublace.data.batch import Batch
from sublace.inference.mcmc.diagnostics import to_inference_data
from sublace.likelihoods import Likelihood
from sublace.model.reader import Reader
from sublace.model.side_by_side import run_side_by_side
from sublace.posteriors.base import FittedModel, LoadArguments, Weights
from sublace.posteriors.density import factored_covariance, factored_log_prob
from sublace.posteriors.networks import RunDraws, SampledNetworks
from sublace.posteriors.summary import describe_subset, format_facts
from sublace.prediction.moments.predictive import MomentPass
from sublace.prediction.options import Options
from sublace.prediction.predictor import Chunks
from sublace.priors import Precisions
from sublace.problem import Problem
from sublace.subsets import Subset
from sublace.subsets.storage import decode_subset, subset_header

_FEW_DRAWS = 8
_KEPT_BYTES = 2**25


@dataclass(frozen=True, eq=False)
class WeightDistribution:
    """A distribution over changes to the trained weights, in a subset's coordinates.

    It is the list of `draws`, or without them N(mean, diag(deviations^2) + root^T root).
    """

    mean: Tensor
    """The (coordinate,) mean change."""
    deviations: Tensor | None = None
    """The (coordinate,) standard deviations of the covariance's diagonal part."""
    root: Tensor | None = None
    """The (direction, coordinate) square root of the covariance's low-rank part."""
    draws: Tensor | None = None
    """The (draw, coordinate) changes that were sampled, chain after chain."""

    @classmethod
    def of(cls, draws: Tensor) -> Self:
        """Make the distribution that consists of these (draw, coordinate) draws."""
        return cls(draws.mean(0), draws=draws)

    def fresh(self, count: int, seed: int) -> Iterator[Tensor]:
        """Yield `count` new (coordinate,) draws from the Gaussian, the same on every device."""
        generator = torch.Generator().manual_seed(seed)

        def noise(like: Tensor) -> Tensor:
            return torch.randn(len(like), generator=generator, dtype=like.dtype).to(like.device)

        for _ in range(count):
            change = self.mean
            if self.deviations is not None:
                change = change + noise(self.deviations) * self.deviations
            yield change if self.root is None else change + noise(self.root) @ self.root


@dataclass(frozen=True)
class Report:
    """What a method says about its result, for a posterior's summary and diagnostics."""

    title: str
    facts: dict[str, str] = field(default_factory=dict)
    """Lines for the summary, by their labels."""
    prior_precision: Precisions | None = None
    diagnostics: dict[str, float] = field(default_factory=dict)
    chains: int = 1


@dataclass(frozen=True, eq=False)
class WeightBackend(SampledNetworks):
    """A posterior that runs the network under `changes` to a subset of its weights."""

    kind = "weights"
    methods = ("mc", "moments", "mean", "map")

    over: Subset
    """The subset whose coordinates the changes are in."""
    changes: WeightDistribution
    report: Report
    fixed: Mapping[str, Tensor] = field(default_factory=dict)
    """Parameters that take the place of the model's own, before the change is added."""
    statistics: Mapping[str, Tensor] = field(default_factory=dict)
    """BatchNorm's buffers, with a row for each of the `draws` and a last one for the mean."""
    _stacked: dict[object, Weights] = field(default_factory=dict)
    """The latest small set of draws by its count, seed and device, for the next prediction."""

    @classmethod
    def of(
        cls,
        problem: Problem,
        likelihood: Likelihood,
        subset: Subset,
        changes: WeightDistribution,
        report: Report,
        **others: Any,
    ) -> Self:
        """Make the backend for the problem's model as it is now. `others` are further fields."""
        fitted, arity = FittedModel.of(problem.runner), problem.data.first.arity
        return cls(fitted, likelihood, arity, subset, changes, report, **others)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stacked": {}}

    @property
    def title(self) -> str:
        return self.report.title

    @property
    def subset(self) -> Subset:
        return self.over

    @property
    def prior_precision(self) -> Precisions:
        if self.report.prior_precision is None:
            self.refuse_missing("prior precision")
        return deepcopy(self.report.prior_precision)

    @property
    def diagnostics(self) -> dict[str, float]:
        return dict(self.report.diagnostics)

    def prepare_draws(self, method: str, count: int, seed: int, budget: int) -> RunDraws:
        runner, trained = self.fitted.runner, self.fitted.network.parameters

        def each(chunk: Batch) -> Iterator[Tensor]:
            if method != "mc":
                draws = iter([self._mean_weights() if method == "mean" else {}])
            else:
                few = self._draws_at_once(chunk, budget) >= count > _FEW_DRAWS
                stacked = self._stack_draws(count, seed) if few else None
                if stacked and (outputs := run_side_by_side(runner, chunk, stacked)) is not None:
                    return iter([outputs])
                draws = self._draw_weights(trained, count, seed)
            return (runner(chunk, weights=weights)[None] for weights in draws)

        return each

    def _run_chunks(self, reader: Reader, method: str, options: Options, held: bool) -> Chunks:
        if method != "moments":
            yield from super()._run_chunks(reader, method, options, held)
            return
        deviations, subset = self.changes.deviations, self.subset
        if deviations is None or self.changes.root is not None or subset.support is not subset:
            raise SublaceError(
                f'method="moments" needs independent weights, and this {self.title} posterior '
                'correlates them. Use "mc", or fit a mean-field or a Laplace posterior.'
            )
        weights = self._mean_weights(), (subset, deviations**2)
        moments = MomentPass(self.fitted.runner, self.likelihood, *weights)
        for chunk, outputs in moments.predict_chunks(reader, options):
            options.show(chunk)
            yield chunk, outputs

    def _stack_draws(self, count: int, seed: int) -> Weights | None:
        """Return the draws with a first axis that counts them, or None if they are too large."""
        network = self.fitted.network
        if (key := (count, seed, network.device)) not in self._stacked:
            self._stacked.clear()
            if count * sum(each.nbytes for each in self._mean_weights().values()) > _KEPT_BYTES:
                return None
            draws = list(self._draw_weights(network.parameters, count, seed))
            self._stacked[key] = {name: torch.stack([d[name] for d in draws]) for name in draws[0]}
        return self._stacked[key]

    def sample(self, count: int, seed: int) -> Iterator[Weights]:
        if self.changes.draws is not None and count > (held := len(self.changes.draws)):
            raise SublaceError(
                f"This {self.title} posterior holds {held} draws, and {count} were asked for. Ask "
                "for fewer, or fit it with more."
            )
        with self.fitted.in_use(seed):
            return self._draw_weights(self.fitted.copy_parameters(self.subset), count, seed)

    def mean(self) -> Weights:
        with self.fitted.in_use(0):
            return self._mean_weights()

    def log_evidence(self) -> float:
        if "log_evidence" not in self.report.diagnostics:
            self.refuse_missing("evidence")
        return self.report.diagnostics["log_evidence"]

    def covariance(self) -> Tensor:
        return factored_covariance(*self._gaussian_factors())

    def log_prob(self, coordinates: Tensor) -> Tensor:
        factors = self._gaussian_factors()
        mean = self._gather_trained().to(coordinates) + self.changes.mean.to(coordinates)
        return factored_log_prob(coordinates - mean, *factors)

    def _gaussian_factors(self) -> tuple[Tensor | None, Tensor | None]:
        """Return the `deviations` and the `root`, or raise an error if there are only draws."""
        if self.changes.deviations is None and self.changes.root is None:
            self.refuse_missing("Gaussian over the weights")
        return self.changes.deviations, self.changes.root

    def _gather_trained(self) -> Tensor:
        """Return the (coordinate,) trained weights, from which the changes are counted."""
        with self.fitted.in_use(0):
            network = self.fitted.network
            return self.subset.to(network.device).gather(network.parameters)

    def to_arviz(self, inputs: Any) -> Any:
        if (changes := self.changes.draws) is None:
            self.refuse_missing("chains")
        columns = {"weights": self._gather_trained().to(changes) + changes}
        if inputs is not None:
            outputs = self._predict(inputs, Options(samples=len(changes)), False).output_draws
            assert outputs is not None
            columns["outputs"] = outputs
        return to_inference_data(columns, self.report.chains)

    def summary(self) -> str:
        facts = {"subset": describe_subset(self.subset, self.fitted.network)}
        facts |= {"likelihood": repr(self.likelihood)} | self.report.facts
        return format_facts(f"{self.title} posterior", facts)

    def _encode(self) -> Contents:
        header = self._common_header() | {"arity": self.arity, "subset": subset_header(self.subset)}
        changes = {name: t for name, t in vars(self.changes).items() if t is not None}
        tensors = add_prefix("changes", changes) | add_prefix("subset", self.subset.tensors())
        tensors |= add_prefix("fixed", self.fixed) | add_prefix("statistics", self.statistics)
        report = self.report
        if isinstance(report.prior_precision, Tensor):
            tensors["prior/per_weight"] = report.prior_precision
            report = replace(report, prior_precision=None)
        return header | {"report": asdict(report)}, tensors

    @classmethod
    def decode(cls, contents: Contents, arguments: LoadArguments) -> Self:
        header, tensors = contents
        report = Report(**header["report"])
        if "prior/per_weight" in tensors:
            report = replace(report, prior_precision=tensors["prior/per_weight"])
        return cls(
            arguments.bind_model(header),
            arguments.bind_likelihood(header),
            header["arity"],
            decode_subset(contents),
            WeightDistribution(**select_prefix("changes", tensors)),
            report,
            select_prefix("fixed", tensors),
            select_prefix("statistics", tensors),
        )

    def _mean_weights(self) -> Weights:
        """Return the weights at the mean change, by name."""
        return self._apply_change(self.fitted.network.parameters, self.changes.mean)

    def _draw_weights(self, trained: Weights, count: int, seed: int) -> Iterator[Weights]:
        """Iterate over up to `count` draws of the weights, each a change to the `trained` ones.

        Stored draws are taken without replacement, and in their order if all of them are wanted.
        """
        if (draws := self.changes.draws) is None:
            return (self._apply_change(trained, each) for each in self.changes.fresh(count, seed))
        rows = torch.arange(len(draws))
        if count < len(draws):
            rows = torch.randperm(len(draws), generator=torch.Generator().manual_seed(seed))[:count]
        return (self._apply_change(trained, draws[row], row) for row in rows.tolist())

    def _apply_change(self, trained: Weights, change: Tensor, row: int = -1) -> Weights:
        """Return the `trained` weights moved by a (coordinate,) change, with the `fixed` ones.

        The BatchNorm buffers are that `row` of the `statistics`, by default the mean's.
        """
        device = self.fitted.network.device
        own = {name: tensor.to(device, copy=True) for name, tensor in self.fixed.items()}
        own |= {name: rows[row].to(device, copy=True) for name, rows in self.statistics.items()}
        return own | self.subset.to(device).displaced(trained | own, change.to(device))
