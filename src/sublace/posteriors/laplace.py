"""The backend of a Laplace posterior, which predicts through the linearised network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from sublace.base.files import Contents, add_prefix, select_prefix
from sublace.calibration import Step
from sublace.curvature.kinds import Curvature
from sublace.fitting import change_prior
from sublace.jacobians.engine import Linearisation
from sublace.likelihoods import Likelihood
from sublace.model.reader import Reader
from sublace.posteriors.base import FittedModel, LoadArguments, PosteriorBackend, Visit, Weights
from sublace.posteriors.summary import summarise
from sublace.prediction.options import Options
from sublace.prediction.prediction import Prediction
from sublace.prediction.predictor import Predictor, predict
from sublace.priors import Precisions, Prior, PriorPrecision
from sublace.structures import STRUCTURES
from sublace.structures.record import Fit, NoveltyBaseline, Record
from sublace.subsets import Subset
from sublace.subsets.storage import decode_subset, subset_header
from sublace.tuning.differentiable import differentiable_evidence
from sublace.tuning.metric import find_best_factor


@dataclass(frozen=True, eq=False)
class LaplaceBackend(PosteriorBackend):
    """A Gaussian at the trained weights, whose precision is the structure in `fit`."""

    kind = "laplace"
    title = "Laplace"
    linearised = True

    fit: Fit
    centre: Tensor
    """A (coordinate,) copy of the subset's trained weights, for when the model trains on."""

    @classmethod
    def around(
        cls, fit: Fit, steps: tuple[Step, ...] = (), fitted: FittedModel | None = None
    ) -> Self:
        """Make the posterior of a `fit`, centred on the model's present weights.

        `steps` are its calibration. Passing `fitted` saves taking the model's fingerprint again.
        """
        runner = fit.linearisation.runner
        with torch.no_grad():
            centre = fit.structure.subset.gather(runner.network.parameters)
        return cls(fitted or FittedModel.of(runner), fit.likelihood, fit, centre, steps=steps)

    @contextmanager
    def in_use(self, seed: int) -> Iterator[Fit]:
        """Check that the model is unchanged, and give a block the fit on the model's device."""
        with self.fitted.in_use(seed):
            structure = self.fit.structure.to(self.fitted.network.device)
            if structure is self.fit.structure:
                yield self.fit
            else:
                linearisation = Linearisation(self.fitted.runner, structure.subset)
                yield replace(self.fit, structure=structure, linearisation=linearisation)

    @property
    def subset(self) -> Subset:
        return self.fit.structure.subset

    @property
    def prior_precision(self) -> Precisions:
        return self.fit.structure.prior.by_name(self.subset)

    def _with_likelihood(self, likelihood: Likelihood) -> Self:
        return replace(self, likelihood=likelihood, fit=replace(self.fit, likelihood=likelihood))

    def count_arguments(self) -> int:
        return self.fit.record.arity

    def _predict(self, inputs: Any, options: Options, differentiable: bool) -> Prediction:
        with self.in_use(options.seed) as fit:
            return predict(fit, inputs, options, differentiable, self.in_use)

    def _predict_chunks(self, data: Any, options: Options, visit: Visit) -> None:
        with self.in_use(options.seed) as fit:
            predictor = Predictor(fit, Reader(data, self.fitted.runner), options)
            for batch, outputs in predictor.predict_chunks():
                visit(batch, predictor.to_prediction(outputs))

    def sample(self, count: int, seed: int) -> Iterator[Weights]:
        with self.in_use(seed) as fit:
            trained = self.fitted.copy_parameters(self.subset)
            return (
                fit.structure.subset.displaced(trained, change)
                for block in fit.structure.sample(count, seed)
                for change in block
            )

    def mean(self) -> Weights:
        with self.fitted.in_use(0):
            return self.fitted.copy_parameters(self.subset)

    def log_evidence(self) -> float:
        structure, log_likelihood = self.fit.structure, self.fit.record.known_log_likelihood()
        if structure.prior.per_weight:
            return float(differentiable_evidence(self.fit, self.centre, None, None))
        return log_likelihood + structure.prior.log_density() - structure.log_det() / 2

    def with_prior(self, prior_precision: PriorPrecision) -> Self:
        """Return the backend under another prior, without the steps that suited the old one."""
        scaled = self.likelihood.tunable == "logits"  # whose scale made up for the old prior
        steps = tuple(step for step in self.steps if not (step.adaptive or scaled))
        with self.in_use(0) as fit:
            return replace(self, fit=change_prior(fit, prior_precision), steps=steps)

    def tune_prior(
        self, loss: Callable[["LaplaceBackend"], Any], progress: bool | None
    ) -> "LaplaceBackend":
        """Return the backend under the multiple of its prior's precision of the least `loss`."""
        plain, prior = self.with_prior(1.0), self.fit.structure.prior
        record = plain.fit.record

        def scale(factor: float) -> LaplaceBackend:
            reason = {"prior": f"{factor:.3g} times the earlier one, tuned by the user's loss"}
            fit = replace(
                plain.fit,
                structure=plain.fit.structure.with_prior(prior.scaled(factor)),
                record=replace(record, reasons=record.reasons | reason),
            )
            return replace(plain, fit=fit)

        return scale(find_best_factor(lambda factor: loss(scale(factor)), progress))

    def covariance(self) -> Tensor:
        return self.fit.structure.dense_covariance()

    def log_prob(self, coordinates: Tensor) -> Tensor:
        structure = self.fit.structure.to(coordinates.device)
        return structure.log_prob(coordinates - self.centre.to(coordinates))

    def penalty(self, model: nn.Module) -> Tensor:
        """Return (v - w)^T P (v - w) / 2, for `model`'s weights v, centre w and precision P."""
        parameters = self.subset.parameters_of(model)
        device = parameters[self.subset.names[0]].device
        structure = self.fit.structure.to(device)
        with torch.autocast(device.type, enabled=False):
            weights = structure.subset.gather(parameters)
            change = weights - self.centre.to(weights)
            return change @ structure.precision_matvec(change[None])[0] / 2

    def summary(self) -> str:
        return summarise(self.fit)

    def _encode(self) -> Contents:
        structure, (prior, vectors) = self.fit.structure, self.fit.structure.prior.encode()
        header = self._common_header() | {
            "structure": structure.name,
            "settings": structure.settings(),
            "subset": subset_header(self.subset),
            "prior": prior,
            "record": asdict(self.fit.record),
            "novelty": asdict(self.fit.novelty),
        }
        tensors = add_prefix("structure", structure.tensors()) | add_prefix("prior", vectors)
        if self.fitted.origin:
            tensors |= add_prefix("moved", self.mean())
        return header, tensors | add_prefix("subset", self.subset.tensors())

    @classmethod
    def decode(cls, contents: Contents, arguments: LoadArguments) -> Self:
        header, tensors = contents
        fitted, saved, record = arguments.bind_model(header), header["prior"], header["record"]
        if moved := select_prefix("moved", tensors):
            fitted = fitted.moved_to(moved)
        device = fitted.network.device
        subset = decode_subset(contents).to(device)
        prior = Prior.decode((saved, select_prefix("prior", tensors)), subset.sizes)
        own = {name: t.to(device) for name, t in select_prefix("structure", tensors).items()}
        fit = Fit(
            Linearisation(fitted.runner, subset),
            arguments.bind_likelihood(header),
            STRUCTURES[header["structure"]].restore(subset, prior, own, header.get("settings")),
            Record(**record | {"curvature": Curvature(**record["curvature"])}),
            NoveltyBaseline(**header.get("novelty", {})),
        )
        return cls.around(fit, fitted=fitted)
