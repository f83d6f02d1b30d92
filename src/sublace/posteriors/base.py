"""The base class of every kind of posterior, and its tie to the user's model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NoReturn, Self

import torch
from torch import Tensor, nn

from sublace.base import memory
from sublace.base.errors import SublaceError
from sublace.base.files import Contents
from sublace.base.fingerprint import Fingerprint, find_difference, fingerprint
from sublace.base.isolation import isolated
from sublace.calibration import Step
from sublace.calibration.distances import find_distances
from sublace.calibration.step import apply_steps, decode_steps, encode_steps
from sublace.data.batch import Batch, clone_leaves
from sublace.likelihoods import Likelihood, LikelihoodLike
from sublace.likelihoods.registry import decode_likelihood, encode_likelihood
from sublace.model.borrowing import BORROWING
from sublace.model.network import Forward, Network, copy_model
from sublace.model.reader import Reader
from sublace.model.recorder import recording_passes
from sublace.model.runner import Runner
from sublace.model.snapshot import Snapshot
from sublace.model.wrappers import find_replaced_heads
from sublace.posteriors.migration import respell_names, upgrade_header
from sublace.prediction.guarantees import Guarantees
from sublace.prediction.options import Options
from sublace.prediction.prediction import Prediction
from sublace.priors import Precisions
from sublace.subsets import Subset

Weights = dict[str, Tensor]
"""Tensors that take the place of the model's own, by parameter or buffer name."""
Visit = Callable[[Batch, Prediction], None]
"""A function that is given each chunk of some data with its prediction."""

_BACKENDS: dict[str, type[PosteriorBackend]] = {}


@dataclass(frozen=True, eq=False)
class FittedModel:
    """The user's model, and a fingerprint of its weights when the posterior was made."""

    runner: Runner
    fingerprint: Fingerprint
    origin: Fingerprint | None = None
    """That of the user's own model, if this one is a private copy whose weights have drifted."""

    @classmethod
    def of(cls, runner: Runner) -> Self:
        """Take the fingerprint of the runner's model as it is now."""
        return cls(runner, fingerprint(runner.network.model))

    @classmethod
    def wrap(cls, model: nn.Module, forward: Forward | None, likelihood: Likelihood) -> Self:
        """Hold a user's model, whose outputs are those of this `likelihood`."""
        return cls.of(Runner(Network(model, forward, likelihood.output_forms)))

    def moved_to(self, weights: Weights) -> Self:
        """Hold a private copy of the model, in which the named parameters have other values."""
        network = self.network
        copy = Network(copy_model(network.model), network.forward, private=True)
        for name, weight in weights.items():
            copy.parameters[name].data = weight.to(copy.parameters[name])
        runner = Runner(Network(copy.model, network.forward, network.results.forms))
        runner.input_form, runner.uncut = self.runner.input_form, self.runner.uncut
        return replace(self.of(runner), origin=self.origin or self.fingerprint)

    @property
    def network(self) -> Network:
        """The wrapper that holds the user's model and their `forward`."""
        return self.runner.network

    def check(self, thoroughly: bool = False) -> None:
        """Raise an error if the model has changed since the fit, or else rebind its tensors.

        Unless it must go `thoroughly`, it trusts a snapshot from the last check while that holds.
        """
        network, model = self.network, self.network.model
        known, snapshot = network.last_check
        if known is self.fingerprint and snapshot and not thoroughly and snapshot.holds():
            return
        if change := find_difference(self.fingerprint, model, tuple(find_replaced_heads(model))):
            raise SublaceError(
                f"The model has changed since the posterior was fitted: {change}. Restore its "
                "weights or fit again."
            )
        with BORROWING:
            network.rebind()
            network.last_check = self.fingerprint, Snapshot.take(model, network.running)

    @contextmanager
    def checked(self, seed: int) -> Iterator[None]:
        """Check that the model is unchanged, and run a block in isolation under this `seed`."""
        with isolated(self.network.device, seed):
            self.check()
            yield

    @contextmanager
    def in_use(self, seed: int) -> Iterator[None]:
        """Act as `checked`, while other threads wait. The block must not use another posterior."""
        with self.network.lock, self.checked(seed):
            yield

    def copy_parameters(self, subset: Subset) -> Weights:
        """Copy the subset's parameters, so that they outlast a draw loaded into the model."""
        return {name: self.network.parameters[name].detach().clone() for name in subset.names}


@dataclass(frozen=True)
class LoadArguments:
    """The arguments of `load`, which supply what a file cannot hold."""

    source: object
    """What an error calls the file: its path, or a description of one member in it."""
    model: Any
    forward: Forward | None = None
    likelihood: LikelihoodLike | None = None

    def decode(self, contents: Contents) -> PosteriorBackend:
        """Rebuild the backend, with its calibration, that a file's header and tensors describe."""
        if (kind := contents[0]["method"]) not in _BACKENDS:
            raise SublaceError(f"{self.source} holds a {kind}, which sublace.load cannot open.")
        contents = respell_names((upgrade_header(contents[0]), contents[1]), self.model)
        return replace(_BACKENDS[kind].decode(contents, self), steps=tuple(decode_steps(contents)))

    def bind_likelihood(self, header: Mapping[str, Any]) -> Likelihood:
        """Return the file's likelihood, once it is known to agree with any that was given."""
        return decode_likelihood(header["likelihood"], self.likelihood)

    def bind_model(self, header: Mapping[str, Any]) -> FittedModel:
        """Return the given model, once it and `forward` are known to match the file's header."""
        network = Network(self.model, self.forward, tuple(header.get("output_forms", ())))
        source = self.source
        unused = tuple(find_replaced_heads(self.model))
        if change := find_difference(header["fingerprint"], self.model, unused):
            raise SublaceError(
                f"{source} was fitted to another model: {change}. Load it beside the same weights."
            )
        if header["needs_forward"] and self.forward is None:
            raise SublaceError(
                f"{source} was fitted with forward=, which a file cannot hold. Pass it to load too."
            )
        if self.forward is not None and not header["needs_forward"]:
            raise SublaceError(f"{source} was fitted without forward=. Leave it out of load too.")
        runner = Runner(network)
        runner.input_form, runner.uncut = header.get("input_form"), header.get("uncut", False)
        return FittedModel.of(runner) if unused else FittedModel(runner, header["fingerprint"])


@dataclass(frozen=True, eq=False)
class PosteriorBackend(ABC):
    """The implementation behind a `Posterior`, with a subclass for each way to predict.

    A subclass predicts, describes itself, and writes and reads its part of a file. What it does not
    override of the rest, such as `sample` or `log_evidence`, raises a `SublaceError`.
    """

    kind: ClassVar[str]
    """The name that stands for this backend in a file. Setting it registers the class."""

    fitted: FittedModel
    likelihood: Likelihood
    steps: tuple[Step, ...] = field(default=(), kw_only=True)
    """The calibration that each of its predictions passes through, in order."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _BACKENDS[cls.kind] = cls

    def predict(self, inputs: Any, options: Options, differentiable: bool) -> Prediction:
        """Predict all the inputs at once, and calibrate the result."""
        steps, features, masks = self._choose_steps(options), list[Tensor](), []
        runner, reader = self.fitted.runner, next((s for s in steps if s.reads_inputs), None)

        def watch(chunk: Batch) -> None:
            assert reader is not None
            features.append(reader.observe(runner, self.likelihood, chunk))
            masks.append(clone_leaves(chunk.padding_mask))

        options = replace(options, lazy_novelty=find_distances(steps) is None)
        if reader is None:
            prediction = self._predict(inputs, options, differentiable)
        elif differentiable:  # the features must be functions of the user's own tensors
            prediction = self._predict(inputs, options, True)
            with self.fitted.in_use(options.seed), torch.enable_grad():
                batches = Reader(inputs, runner, self.count_arguments())
                budget = memory.budget(options.memory, runner.network.device)
                deque(map(watch, runner.forward_chunks(batches, budget, outputs=2)), maxlen=0)
        else:
            with recording_passes(reader.watched_layers if self.linearised else None):
                watching = replace(options, watchers=(*options.watchers, watch))
                prediction = self._predict(inputs, watching, False)
        with (
            isolated(self.fitted.network.device, options.seed),
            torch.set_grad_enabled(differentiable),
        ):
            return _calibrate(steps, replace(prediction, _masks=tuple(masks)), features)

    def predict_chunks(self, data: Any, options: Options, visit: Visit) -> None:
        """Give `visit` each chunk of some labelled data, with its calibrated prediction."""
        steps = self._choose_steps(options)
        runner, reader = self.fitted.runner, next((s for s in steps if s.reads_inputs), None)

        def calibrate(chunk: Batch, prediction: Prediction) -> None:
            features = [reader.observe(runner, self.likelihood, chunk)] if reader else []
            visit(chunk, _calibrate(steps, prediction._given(chunk.known), features))

        with recording_passes(reader.watched_layers if reader and self.linearised else None):
            self._predict_chunks(data, options, calibrate)

    def without_adaptive_steps(self) -> Self:
        """Return the backend without the steps that were fitted to its default predictive."""
        return replace(self, steps=tuple(step for step in self.steps if not step.adaptive))

    def for_single_inputs(self) -> Self:
        """Return the backend that scores single inputs, if it was fitted to pairs of them."""
        single = self.likelihood.of_single_inputs
        return self if single is None else self._with_likelihood(single)

    def _with_likelihood(self, likelihood: Likelihood) -> Self:
        """Return the backend with another likelihood for its predictions."""
        return replace(self, likelihood=likelihood)

    def encode(self) -> Contents:
        """Return the header and the tensors that a file holds of it, its steps included."""
        (header, tensors), (steps, step_tensors) = self._encode(), encode_steps(self.steps)
        return {"method": self.kind} | header | steps, tensors | step_tensors

    def describe_steps(self) -> dict[str, str]:
        """Return the lines that its calibration adds to a summary, by their labels."""
        return {label: text for step in self.steps for label, text in step.describe().items()}

    def _choose_steps(self, options: Options) -> list[Step]:
        """Return the steps that suit the predictive which the options ask for.

        The trained network alone gets none. An adaptive step corrects only the predictive that it
        was fitted to.
        """
        if options.method == "map" or (options.method == "mean" and self.linearised):
            return []
        on_pairs = self.likelihood.of_single_inputs is not None  # the others measure single inputs
        if on_pairs or options.link != "auto" or not self._is_default(options.method):
            return [step for step in self.steps if not step.adaptive]
        if options.samples is not None and not self.linearised:  # other draws, so other scores
            return [step for step in self.steps if not isinstance(step, Guarantees)]
        return list(self.steps)

    def _is_default(self, method: str) -> bool:
        """Say whether `method` names the default predictive, or an estimate of it."""
        return method not in ("moments", "mc" if self.linearised else "mean")

    @abstractmethod
    def count_arguments(self) -> int:
        """Count the model's positional arguments."""

    @property
    def linearised(self) -> bool:
        """Whether it predicts through the linearised network, whose mean is the trained one's."""
        return False

    def _common_header(self) -> dict[str, Any]:
        """Return the entries that `load` checks its `model`, `forward` and `likelihood` against."""
        return {
            "likelihood": encode_likelihood(self.likelihood),
            "needs_forward": self.fitted.network.forward is not None,
            "output_forms": self.fitted.network.results.forms,
            "input_form": self.fitted.runner.input_form,
            "uncut": self.fitted.runner.uncut,
            "fingerprint": self.fitted.origin or self.fitted.fingerprint,
        }

    @property
    @abstractmethod
    def title(self) -> str:
        """The name of the method that made the posterior, such as "SWAG"."""

    @abstractmethod
    def _predict(self, inputs: Any, options: Options, differentiable: bool) -> Prediction:
        """Predict all the inputs, uncalibrated, with gradients in them if `differentiable`."""

    @abstractmethod
    def _predict_chunks(self, data: Any, options: Options, visit: Visit) -> None:
        """Give `visit` each chunk of some labelled data, with its uncalibrated prediction."""

    @abstractmethod
    def summary(self) -> str:
        """Describe the posterior in words, for `Posterior.summary`."""

    @abstractmethod
    def _encode(self) -> Contents:
        """Return the header and the tensors that `decode` needs, without the steps."""

    @classmethod
    @abstractmethod
    def decode(cls, contents: Contents, arguments: LoadArguments) -> Self:
        """Rebuild the backend, without its steps, from a file and the arguments of `load`."""

    def infer_settings(self, first: Batch) -> Self:
        """Return the backend with its likelihood's open settings read off the `first` batch.

        A posterior that was made without data learns its class axis only in this way.
        """
        return self

    @property
    def subset(self) -> Subset:
        """The coordinates that are random."""
        self.refuse_missing("subset of weights")

    @property
    def prior_precision(self) -> Precisions:
        """The prior's precision: one number, or one for each parameter's name or each weight."""
        self.refuse_missing("prior precision")

    @property
    def diagnostics(self) -> dict[str, float]:
        """The method's own measures of how well it did, by name."""
        return {}

    def sample(self, count: int, seed: int) -> Iterator[Weights]:
        """Return an iterator over `count` draws of the weights, as new tensors by name."""
        self.refuse_missing("draws of the weights")

    def mean(self) -> Weights:
        """Return the mean of the weights, as new tensors by name."""
        self.refuse_missing("mean of the weights")

    def log_evidence(self) -> float:
        """Return an estimate of the log marginal likelihood."""
        self.refuse_missing("evidence")

    def covariance(self) -> Tensor:
        """Return a Gaussian's (coordinate, coordinate) covariance in float64."""
        self.refuse_missing("Gaussian over the weights")

    def log_prob(self, coordinates: Tensor) -> Tensor:
        """Return a Gaussian's log density at each row of float64 (point, coordinate) values."""
        self.refuse_missing("Gaussian over the weights")

    def to_arviz(self, inputs: Any) -> Any:
        """Return the chains as ArviZ's `InferenceData`, with the outputs at any `inputs`."""
        self.refuse_missing("chains")

    def refuse_missing(self, what: str) -> NoReturn:
        """Raise the error that this kind of posterior has no `what`, such as "evidence"."""
        raise SublaceError(
            f"This {self.title} posterior has no {what}. docs/inference.md has a table of what "
            "each method offers."
        )


def _calibrate(steps: Sequence[Step], prediction: Prediction, features: list[Tensor]) -> Prediction:
    """Give a prediction the `features` of its chunks, if any, and pass it through the steps."""
    return apply_steps(
        steps, replace(prediction, _features=torch.cat(features) if features else None)
    )
