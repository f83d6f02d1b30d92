"""A distribution over a network's weights, and what can be asked of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from sublace import files, storage
from sublace.curvature.fit import change_prior, extend
from sublace.curvature.record import Fit
from sublace.errors import SublaceError, positive_integer
from sublace.fingerprint import Fingerprint, difference, fingerprint
from sublace.isolation import isolated
from sublace.likelihoods import Likelihood
from sublace.network import Forward, Network
from sublace.predictive.differentiable import wants_gradient
from sublace.predictive.options import Options
from sublace.predictive.prediction import Prediction
from sublace.predictive.predictor import predict
from sublace.prior import PriorPrecision
from sublace.problem import posed
from sublace.structures import Remainder
from sublace.subsets import Subset
from sublace.summary import summarise


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """An immutable posterior over some of a model's weights. It refers to the model, not a copy."""

    _fit: Fit
    _fingerprint: Fingerprint
    _centre: Tensor
    """(coordinate,): a copy of the subset's trained weights, for when the model trains on."""

    @classmethod
    def _around(cls, fit: Fit, known: Fingerprint | None = None) -> Posterior:
        """Centred on the model's present weights."""
        network = fit.linearisation.runner.network
        with torch.no_grad():
            centre = fit.structure.subset.gather(network.parameters)
        return cls(fit, known or fingerprint(network.model), centre)

    def __repr__(self) -> str:
        return f"Posterior({self._fit.structure.name}, {self.subset!r}, {self.likelihood!r})"

    @property
    def subset(self) -> Subset:
        """The coordinates that are random."""
        return self._fit.structure.subset

    @property
    def core(self) -> Subset:
        """The coordinates that have a full covariance beside a remainder, or else the subset."""
        structure = self._fit.structure
        if not isinstance(structure, Remainder):
            return self.subset
        return self.subset.take(structure.core, "the core")

    @property
    def likelihood(self) -> Likelihood:
        """The likelihood, with its noise or class axis filled in."""
        return self._fit.likelihood

    @property
    def prior_precision(self) -> float | dict[str, float]:
        """One number, or one for each parameter where they differ."""
        precisions = self._fit.structure.prior.precisions
        if len(set(precisions)) == 1:
            return precisions[0]
        parts = zip(self.subset.members, precisions, strict=True)
        return {name: precision for names, precision in parts for name in names}

    def predict(
        self,
        inputs: Any,
        *,
        method: str = "auto",
        samples: int | None = None,
        link: str = "auto",
        covariance: str | None = None,
        rank: int | None = None,
        directions: str = "predictive",
        seed: int = 0,
        memory: float | None = None,
        progress: bool | None = None,
    ) -> Prediction:
        """The predictive distribution for new inputs.

        If an input tensor requires a gradient, the prediction can be differentiated in it, once.

        Args:
            inputs: A tensor or array, a tuple of positional arguments, a mapping of keyword
                arguments, or a dataset or loader, whose targets are ignored.
            method: The linearised network in closed form (`"glm"`), through draws of the weights
                (`"mc_glm"`), or along a few directions (`"lr_glm"`, a lower bound on the variance);
                draws through the real network (`"mc"`); or the trained network alone (`"map"`).
                `"auto"` is `"glm"` unless the outputs are too many, and then `"mc_glm"`.
            samples: The number of draws: by default 100 of the weights and 256 of the outputs.
            link: From Gaussian logits to probabilities: `"shared_probit"`, `"centred_probit"`,
                the classical `"probit"`, `"mc"` or `"bridge"`. `"auto"` is the first, or `"mc"`
                for that method.
            covariance: `"outputs"` for each example's covariance between its outputs, or `"joint"`
                for one covariance across all examples.
            rank: The number of directions for `"lr_glm"`. By default `samples`, or up to 100.
            directions: For `"lr_glm"`: those of the most `"predictive"` variance on these inputs,
                or the leading eigenvectors of the `"fisher"` or of the `"covariance"`.
            seed: Seeds the draws. The global random state is left alone.
            memory: A budget in bytes for working memory.
            progress: Whether to show a progress bar. By default, in a terminal or notebook.
        """
        options = Options(
            method, samples, link, covariance, rank, directions, seed, memory, progress
        )
        differentiable = wants_gradient(inputs)
        with self._in_use(seed) as fit:
            return predict(fit, inputs, options, differentiable, self._in_use)

    def sample(self, n: int, seed: int = 0) -> Iterator[dict[str, Tensor]]:
        """Draws of the weights: new tensors, by name, of the parameters that the subset touches."""
        with self._in_use(seed) as fit:
            return (
                fit.structure.subset.displaced(self._network.parameters, change)
                for block in fit.structure.sample(positive_integer("n", n), seed)
                for change in block
            )

    def log_evidence(self) -> float:
        """The Laplace estimate of the log marginal likelihood, with other weights held fixed."""
        structure, log_likelihood = self._fit.structure, self._fit.record.known_log_likelihood()
        return log_likelihood + structure.prior.log_density() - structure.log_det() / 2

    def with_prior(self, prior_precision: PriorPrecision) -> Posterior:
        """The posterior under another `prior_precision`, in any form that `laplace` takes.

        Without data, `"auto"` is the evidence's prior. A calibrated scale on the logits is dropped.
        """
        with self._in_use(0) as fit:
            return replace(self, _fit=change_prior(fit, prior_precision))

    def update(
        self,
        data: Any,
        *,
        model: nn.Module | None = None,
        memory: float | None = None,
        process_group: Any = None,
        seed: int = 0,
        progress: bool | None = None,
    ) -> Posterior:
        """A posterior that has seen more data, with the same subset, prior and noise.

        It equals a fit to all the data for `"full"` and `"diag"`. A Kronecker structure keeps its
        basis, the remainder its core, and `"low_rank"` its rank.

        Args:
            data: The new data alone.
            model: For continual learning, the model after training on them. The new posterior is
                centred on its weights, at which the new curvature is taken (Ritter et al. 2018).
        """
        network = self._network
        target = network.model if model is None else model
        with posed(
            target, data, self.likelihood, network.forward, memory, seed, progress, process_group
        ) as problem:
            if model is None:
                self._check_model()
            self._parameters_of(target)
            now = fingerprint(target)
            fit = replace(self._fit, structure=self._fit.structure.to(problem.network.device))
            return self._around(extend(fit, problem, moved=now != self._fingerprint), now)

    def penalty(self, model: nn.Module) -> Tensor:
        """(v - w)^T P (v - w) / 2 for the weights v of `model`, differentiable in them.

        Added to the summed negative log-likelihood of a next task, it keeps the model near what
        the data so far allow. `model` may be a copy, or the fitted model itself as it trains on.
        """
        parameters = self._parameters_of(model)
        device = parameters[self.subset.names[0]].device
        structure = self._fit.structure.to(device)
        with torch.autocast(device.type, enabled=False):
            weights = structure.subset.gather(parameters)
            change = weights - self._centre.to(weights)
            return change @ structure.times(change[None])[0] / 2

    def precision(self) -> Tensor:
        """The dense precision in float64, prior included, in the subset's coordinates.

        Where those span all the weights that they touch, it is in the order of those weights.
        """
        subset, dense = self.subset, self._fit.structure.dense()
        return subset.lift(subset.lift(dense).T) if len(subset) == len(subset.support) else dense

    def summary(self) -> str:
        """What was chosen and why, and how each parameter was treated."""
        return summarise(self._fit)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file, without the model. A failure leaves an older file whole."""
        files.write(path, *encoded(self))

    @property
    def _network(self) -> Network:
        return self._fit.linearisation.runner.network

    def _parameters_of(self, model: nn.Module) -> dict[str, Tensor]:
        parameters: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
        for part in self.subset.support.parts:
            if part.name not in parameters or parameters[part.name].shape != part.shape:
                raise SublaceError(
                    f"The model has no parameter {part.name!r} of shape {part.shape}. Pass one of "
                    "the same architecture as the fitted model."
                )
        return parameters

    def _check_model(self) -> None:
        if change := difference(self._fingerprint, self._network.model):
            raise SublaceError(
                f"The model has changed since the posterior was fitted: {change}. Restore its "
                "weights or fit again."
            )
        self._network.rebind()

    @contextmanager
    def _in_use(self, seed: int) -> Iterator[Fit]:
        """The fit, on the model's device, once the model is known to be the one that was fitted."""
        network = self._network
        with isolated(network.device, seed):
            self._check_model()
            yield replace(self._fit, structure=self._fit.structure.to(network.device))


def load(
    path: str | PathLike[str],
    model: nn.Module,
    *,
    forward: Forward | None = None,
    likelihood: str | Likelihood | None = None,
) -> Posterior:
    """Open a saved posterior beside the model that it was fitted to.

    Args:
        path: A file from `Posterior.save`.
        model: A model with the same parameters and buffers, bit for bit, on any device.
        forward: The function that the fit was given, if any. A file cannot hold code.
        likelihood: The fit's likelihood, if it was the user's own subclass.
    """
    with files.opened(path) as contents:
        return decoded(contents, model, forward, likelihood, path)


def encoded(posterior: Posterior) -> files.Contents:
    return storage.encoded(posterior._fit, posterior._fingerprint)


def decoded(
    contents: files.Contents,
    model: nn.Module,
    forward: Forward | None = None,
    likelihood: str | Likelihood | None = None,
    source: object = "The posterior",
) -> Posterior:
    with torch.inference_mode(False):
        network = Network(model, forward)
        return Posterior._around(*storage.decoded(contents, network, likelihood, source))
