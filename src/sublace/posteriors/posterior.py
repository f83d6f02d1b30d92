"""The `Posterior` that every method returns, and `load`, which opens a saved one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from os import PathLike
from typing import Any, overload

from torch import Tensor, nn

from sublace.base import files
from sublace.base.errors import (
    SublaceError,
    non_negative_integer,
    non_negative_number,
    positive_integer,
    probability,
)
from sublace.base.isolation import cpu_by_default
from sublace.calibration.step import decode_steps
from sublace.likelihoods import Likelihood, LikelihoodLike
from sublace.model.network import Forward
from sublace.posteriors.base import LoadArguments, PosteriorBackend
from sublace.posteriors.density import among_weights, score_weights
from sublace.posteriors.laplace import LaplaceBackend
from sublace.posteriors.migration import upgrade_header
from sublace.posteriors.serving import serve
from sublace.posteriors.summary import format_facts
from sublace.posteriors.updating import update_laplace
from sublace.prediction.differentiable import wants_gradient
from sublace.prediction.options import Options
from sublace.prediction.prediction import Prediction
from sublace.priors import Precisions, PriorPrecision
from sublace.problem import Problem, open_problem
from sublace.serving.module import ServedModel
from sublace.structures.record import Fit, NoveltyBaseline
from sublace.subsets import Subset
from sublace.tuning.differentiable import differentiable_evidence

_UNCALIBRATED = "none against shift, and no guarantees: pass validation= with six examples or more"


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """A distribution over a network's weights, which is the immutable result of any method.

    It refers to the model, and holds no copy of it. What a method cannot offer raises a
    `SublaceError`. Only a Laplace posterior, from `subnetwork` or `laplace`, has `core`,
    `with_prior`, `tune_prior`, `update`, `penalty` and `precision`.

    Examples:
        >>> import torch, sublace
        >>> x, y = torch.randn(20, 2), torch.randn(20, 1)
        >>> posterior = sublace.laplace(torch.nn.Linear(2, 1), (x, y), "gaussian")
        >>> posterior.predict(x[:5]).total.shape
        torch.Size([5, 1])
        >>> sorted(next(posterior.sample(1)))
        ['bias', 'weight']
        >>> posterior.with_prior(2.0).prior_precision
        2.0
        >>> posterior.update((x, y)).precision().shape
        torch.Size([3, 3])
    """

    _backend: PosteriorBackend

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle, which may be that of an estimator from the first release."""
        if old := state.get("_belief"):  # whose own parts arrive as plain namespaces
            parts = vars(old.fit)
            header = upgrade_header({"calibration": vars(parts.pop("calibration"))})
            fit = Fit(**parts, novelty=NoveltyBaseline(**header["novelty"]))
            steps = tuple(decode_steps((header, {})))
            backend = LaplaceBackend(old.pinned, old.likelihood, fit, old.centre, steps=steps)
            state = {"_backend": backend}
        vars(self).update(state)

    def __repr__(self) -> str:
        if isinstance(backend := self._backend, LaplaceBackend):
            return f"Posterior({backend.fit.structure.name}, {self.subset!r}, {self.likelihood!r})"
        return f"Posterior({backend.title}, {self.likelihood!r})"

    @property
    def subset(self) -> Subset:
        """The `Subset` of coordinates that are random."""
        return self._backend.subset

    @property
    def core(self) -> Subset:
        """The `Subset` that has a full covariance beside a remainder, or else `subset` itself."""
        return self._laplace("core").fit.structure.core_subset

    @property
    def likelihood(self) -> Likelihood:
        """The likelihood, with its noise or class axis filled in."""
        return self._backend.likelihood

    @property
    def prior_precision(self) -> Precisions:
        """The prior's precision: one number, one for each parameter name, or a flat tensor."""
        return self._backend.prior_precision

    @property
    def diagnostics(self) -> dict[str, float]:
        """The method's own measures of how well it did, such as a sampler's `r_hat` and `ess`."""
        return self._backend.diagnostics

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
        input_var: Any = None,
        seed: int = 0,
        memory: float | None = None,
        progress: bool | None = None,
    ) -> Prediction:
        """Return the predictive distribution for new inputs.

        If an input tensor requires a gradient, the prediction can be differentiated in it, once.

        Args:
            inputs: A tensor or array, a tuple of positional arguments, a mapping of keyword
                arguments, or a dataset or loader, whose targets are ignored.
            method: The linearised network in closed form (`"glm"`), through draws of the weights
                (`"mc_glm"`), or along a few directions (`"lr_glm"`, a lower bound on the variance);
                draws through the real network (`"mc"`); a mean and a variance carried through each
                layer (`"moments"`); the network at the posterior's mean (`"mean"`); or the trained
                network alone (`"map"`). For a Laplace posterior, `"auto"` is `"glm"` unless the
                outputs are too many. Then it is `"top_glm"` for one softmax, where all but the two
                likeliest classes share their mean variance, and otherwise `"mc_glm"`. Other
                posteriors have no linearised network, and use `"mc"`.
            samples: The number of draws. By default 256 of the outputs, and of the weights 100 for
                a Laplace posterior, and otherwise 30 to 1,000, more for a smaller model. For
                `"top_glm"` it is the most probes, by default 9, and for `"moments"` the most
                directions of the inputs' noise, by default 128.
            link: How Gaussian logits become probabilities: `"shared_probit"`, `"centred_probit"`,
                the classical `"probit"`, `"mc"` or `"bridge"`. `"auto"` is the first, except for
                draws through the real network, whose probabilities are averaged. Any link but
                `"auto"` leaves out the correction and the guarantees of `calibrate`.
            covariance: `"outputs"` for each example's covariance between its outputs, or `"joint"`
                for one covariance across all examples.
            rank: The number of directions for `"lr_glm"`. By default `samples`, or up to 100.
            directions: For `"lr_glm"`: those of the most `"predictive"` variance on these inputs,
                or the leading eigenvectors of the `"fisher"` or of the `"covariance"`.
            input_var: For `"moments"`: the variance of independent Gaussian noise on the inputs,
                as a number or an array that broadcasts to them. It adds to `output_var`.
            seed: Seeds the draws. The global random state is left alone.
            memory: A budget in bytes for working memory.
            progress: Whether to show a progress bar. By default, in a terminal or notebook.

        Returns:
            A `Prediction` for all the inputs, in their order.

        Raises:
            SublaceError: If the model has changed since the fit, this posterior does not offer an
                option, or the result would not fit in memory.
        """
        seed = non_negative_integer("seed", seed)
        options = Options(
            method, samples, link, covariance, rank, directions, seed, memory, progress, input_var
        )
        return self._backend.for_single_inputs().predict(inputs, options, wants_gradient(inputs))

    def to_module(
        self,
        example_inputs: Any,
        *,
        level: float | None = None,
        risk: float | None = None,
        seed: int = 0,
    ) -> ServedModel:
        """Return a plain module that gives the calibrated prediction in one forward pass.

        It holds a copy of the model, works under `torch.inference_mode`, `torch.compile` and
        `torch.export`, and exports to ONNX. For a Laplace posterior over a last linear layer it is
        exact. For any other, the outputs' variance is distilled from `predict`.

        Args:
            example_inputs: Inputs like those to be predicted, in any form that `predict` takes. A
                distilled variance needs a few hundred. A fifth are held out for `fidelity`.
            level: The probability that its `"sets"` or its interval hold the target. By default
                0.9, if the posterior has guarantees at that level.
            risk: The error rate that its `"accept"` stays under, if that output is wanted.
            seed: Seeds the choice and the changes of the example inputs.

        Returns:
            A module from a batch of inputs to a dictionary of `"probs"` or `"mean"`, `"total"`,
            `"epistemic"` and `"novelty"`. With guarantees it adds `"familiarity"`, `"sets"` or
            `"lower"` and `"upper"`, and `"accept"`. Its `fidelity` gives the first three's mean
            relative gap from `predict`'s on the held-out inputs, and its `to_onnx` writes a file.

        Raises:
            SublaceError: If the posterior is an ensemble or a Gaussian process, the model cannot
                be copied, or the guarantees do not reach `level` or `risk`.

        Examples:
            >>> import torch, sublace
            >>> model, x = torch.nn.Linear(4, 3), torch.randn(90, 4)
            >>> posterior = sublace.laplace(model, (x, model(x).argmax(1)), "categorical")
            >>> module = posterior.to_module(x)
            >>> torch.allclose(module(x)["probs"], posterior.predict(x).probs, atol=1e-5)
            True
        """
        level = None if level is None else probability("level", level)
        risk = None if risk is None else probability("risk", risk)
        return serve(self._backend, example_inputs, level, risk, non_negative_integer("seed", seed))

    def sample(self, n: int, seed: int = 0) -> Iterator[dict[str, Tensor]]:
        """Draw weights from the posterior.

        `torch.func.functional_call(model, draw, inputs)` runs one and leaves the model as it is.

        Args:
            n: The number of draws.
            seed: Seeds the draws. The global random state is left alone.

        Returns:
            An iterator over draws. Each has new tensors, by name, for all that differs from the
            model.

        Raises:
            SublaceError: If the posterior has no draws of the weights, or holds fewer than `n`.
        """
        draws = self._backend.sample(positive_integer("n", n), non_negative_integer("seed", seed))
        return iter(cpu_by_default()(draws.__next__), None)  # each is made when it is asked for

    def mean(self) -> dict[str, Tensor]:
        """Return the mean of the weights, in the form of a draw from `sample`.

        For SWAG it is the solution of stochastic weight averaging (SWA).
        """
        return self._backend.mean()

    @overload
    def log_evidence(self, *, prior_precision: None = None, noise: None = None) -> float: ...
    @overload
    def log_evidence(
        self, *, prior_precision: PriorPrecision, noise: float | Tensor | None = None
    ) -> Tensor: ...
    @overload
    def log_evidence(self, *, prior_precision: None = None, noise: float | Tensor) -> Tensor: ...
    def log_evidence(
        self, *, prior_precision: PriorPrecision | None = None, noise: float | Tensor | None = None
    ) -> float | Tensor:
        """Estimate the log marginal likelihood, with the weights outside the subset held fixed.

        For a Laplace posterior it is `log p(data | w) + log p(w) - log det(P / 2 pi) / 2`, at the
        trained weights w and with the precision P (MacKay 1992). Only that kind takes arguments.

        Args:
            prior_precision: Numbers or tensors in any form that `laplace` takes, in place of the
                posterior's own.
            noise: A standard deviation in place of a Gaussian likelihood's single one.

        Returns:
            Without arguments a float, and otherwise a float64 scalar tensor that can be
                differentiated in them, once. The data are not read, and the posterior is unchanged.

        Raises:
            SublaceError: If the method gives no estimate, `update` moved the weights, or the
                structure or the likelihood cannot take an argument.

        Examples:
            >>> import torch, sublace
            >>> x, y, log_prior = torch.randn(20, 2), torch.randn(20, 1), torch.zeros(3)
            >>> posterior = sublace.laplace(torch.nn.Linear(2, 1), (x, y), "gaussian")
            >>> posterior.log_evidence(prior_precision=log_prior.requires_grad_().exp()).backward()
            >>> log_prior.grad.shape
            torch.Size([3])
        """
        if prior_precision is None and noise is None:
            return self._backend.log_evidence()
        backend = self._laplace("evidence under another prior or noise")
        return differentiable_evidence(backend.fit, backend.centre, prior_precision, noise)

    def to_arviz(self, inputs: Any = None) -> Any:
        """Return a sampler's chains as ArviZ's `InferenceData`.

        Args:
            inputs: Inputs at which to record the network's outputs under each draw.

        Returns:
            The chains of the variable `weights`, and of `outputs` if `inputs` were given.

        Raises:
            SublaceError: If the posterior holds no draws.
        """
        return self._backend.to_arviz(inputs)

    def with_prior(self, prior_precision: PriorPrecision) -> Posterior:
        """Return the Laplace posterior under another prior, without reading the data again.

        A scale on the logits and the work of `calibrate` are dropped, since they were fitted under
        the old prior.

        Args:
            prior_precision: The new precision, in any form that `laplace` takes. As there are no
                data, `"auto"` is the prior that maximises the evidence.

        Returns:
            A new posterior. This one is left as it is.
        """
        backend = self._laplace("curvature to give another prior")
        return Posterior(backend.with_prior(prior_precision))

    def tune_prior(
        self, loss: Callable[[Posterior], float | Tensor], *, progress: bool | None = None
    ) -> Posterior:
        """Return the Laplace posterior under the prior that minimises a loss of your own.

        It searches for one factor on the present precisions, from 1e-4 to 1e4, in about 30 calls of
        `loss`. Each candidate is as from `with_prior`, so calibrate the result afterwards.

        Args:
            loss: A function from a candidate posterior to one number, of which less is better.
            progress: Whether to show a progress bar. By default, in a terminal or notebook.

        Returns:
            The best candidate, and among equals the nearest to this one, which is left as it is.

        Raises:
            SublaceError: If the prior cannot change, or `loss` does not give one finite number.

        Examples:
            >>> import torch, sublace
            >>> model, x = torch.nn.Linear(9, 1), torch.randn(60, 9)
            >>> y = model(x).detach() + 0.2 * torch.randn(60, 1)
            >>> posterior = sublace.laplace(model, (x[:5], y[:5]), sublace.Gaussian(0.1))
            >>> def loss(candidate):
            ...     return sublace.evaluate(candidate, (x[5:], y[5:]))["calibration_error"]
            >>> loss(posterior.tune_prior(loss)) <= loss(posterior)
            True
        """
        backend = self._laplace("curvature to give another prior")
        return Posterior(backend.tune_prior(lambda each: loss(Posterior(each)), progress))

    def update(
        self,
        data: Any,
        *,
        drift: float = 0.0,
        model: nn.Module | None = None,
        memory: float | None = None,
        process_group: Any = None,
        seed: int = 0,
        progress: bool | None = None,
    ) -> Posterior:
        """Return a Laplace posterior with more data, and the same subset, prior and noise.

        It equals a fit to all the data for `"full"` and `"diag"`. A Kronecker structure keeps its
        basis, `"low_rank"` its rank, and the remainder its core, which may grow if its size was
        `"auto"`. The other arguments are those of `laplace`.

        Args:
            data: The new data alone.
            drift: The variance of a Wiener step that each random weight takes first, so that old
                data fade. Above zero, the mean also follows the new data as in a Kalman filter, on
                a private copy of the model. The evidence and the work of `calibrate` are dropped.
            model: For continual learning, the model after training on them. The new posterior is
                centred on its weights, at which the new curvature is taken (Ritter et al. 2018).
                The work of `calibrate` belongs to the old weights, and is dropped.

        Returns:
            A new posterior. This one is left as it is.

        Raises:
            SublaceError: If the fitted model has changed and no `model` is given, or if the
                structure cannot drift.
        """
        backend = self._laplace("update")
        shared = backend.fitted.network.forward, memory, seed, progress, process_group

        def open_with(latest: nn.Module) -> AbstractContextManager[Problem]:
            return open_problem(latest, data, self.likelihood, *shared)

        drift = non_negative_number("drift", drift)
        return Posterior(update_laplace(backend, model, drift, open_with))

    def penalty(self, model: nn.Module) -> Tensor:
        """Return `(v - w)^T P (v - w) / 2`, which measures how far a model's weights v have moved.

        w is the Laplace posterior's mean and P its precision. Added to the summed negative
        log-likelihood of a next task, it keeps the model near what the data so far allow.

        Args:
            model: A copy of the fitted model, or that model itself as it trains on.

        Returns:
            A scalar that is differentiable in the model's weights.
        """
        return self._laplace("penalty").penalty(model)

    def precision(self) -> Tensor:
        """Return a Laplace posterior's precision as a dense float64 matrix, prior included.

        It is in the subset's coordinates. Where those span all the weights that they touch, it is
        in the order of those weights.
        """
        return among_weights(self._laplace("precision").fit.structure.dense(), self.subset)

    @cpu_by_default()
    def covariance(self) -> Tensor:
        """Return a Gaussian posterior's dense float64 covariance, in the order of `precision`.

        For `structure="implicit"` it is the covariance of the draws that the posterior holds.

        Raises:
            SublaceError: If the posterior is not a Gaussian over weights, or the matrix would not
                fit in memory.
        """
        return among_weights(self._backend.covariance(), self.subset)

    def log_prob(self, weights: nn.Module | Mapping[str, Tensor] | Tensor) -> Tensor:
        """Return a Gaussian posterior's normalised log density, over the subset's coordinates.

        Args:
            weights: A model, its parameters by name as in a draw from `sample`, or a (..., weight)
                tensor of the subset's weights or of all the trainable ones. What lies outside the
                subset is ignored.

        Returns:
            A float64 tensor of shape (...), which is differentiable in the weights.

        Raises:
            SublaceError: If the posterior is not a Gaussian over weights, has no precision, or the
                `weights` do not match the model.

        Examples:
            >>> import torch, sublace
            >>> model, data = torch.nn.Linear(2, 1), (torch.randn(20, 2), torch.randn(20, 1))
            >>> posterior = sublace.laplace(model, data, "gaussian")
            >>> bool(posterior.log_prob(next(posterior.sample(1))) < posterior.log_prob(model))
            True
        """
        return score_weights(self._backend, weights)

    @cpu_by_default()
    def summary(self) -> str:
        """Describe in words what was chosen and why, and how each parameter was treated."""
        facts = self._backend.describe_steps()
        if self._backend.linearised and "guarantees" not in facts:
            facts["calibration"] = _UNCALIBRATED
        if self._backend.fitted.runner.uncut:
            facts["batches"] = "cannot be cut, so it was not checked that the examples do not mix"
        # They go under the other facts, above any table of the parameters.
        head, gap, rest = self._backend.summary().partition("\n\n")
        return format_facts(head, facts) + gap + rest

    def save(self, path: str | PathLike[str]) -> None:
        """Write the posterior to one safetensors file, without the model, for `load` to open.

        Args:
            path: Where to write. A failure leaves an older file there whole.
        """
        files.write(path, *self._backend.encode())

    def _laplace(self, what: str) -> LaplaceBackend:
        """Return the Laplace backend, or raise the error that this posterior has no `what`."""
        if not isinstance(self._backend, LaplaceBackend):
            self._backend.refuse_missing(what)
        return self._backend


def load(
    path: str | PathLike[str],
    model: nn.Module | Sequence[nn.Module] | None = None,
    *,
    forward: Forward | None = None,
    likelihood: LikelihoodLike | None = None,
) -> Posterior:
    """Open a saved posterior beside the model that it was fitted to.

    Args:
        path: A file from `Posterior.save`.
        model: A model with the same parameters and buffers, bit for bit, on any device. For an
            ensemble, a list of its members' models. For a Gaussian process, its `features`.
        forward: The function that the fit was given, if any. A file cannot hold code.
        likelihood: The fit's likelihood, if it was the user's own subclass.

    Returns:
        The posterior, which refers to `model`.

    Raises:
        SublaceError: If the file is unreadable or damaged, or if `model`, `forward` or `likelihood`
            does not match the fit.

    Examples:
        >>> import torch, sublace
        >>> model, data = torch.nn.Linear(2, 1), (torch.randn(20, 2), torch.randn(20, 1))
        >>> sublace.laplace(model, data, "gaussian").save("posterior.safetensors")
        >>> len(sublace.load("posterior.safetensors", model).subset)
        3
    """
    if not isinstance(path, str | PathLike):
        raise SublaceError(
            f"load was given a {type(path).__name__} as its path. The path comes first, and then "
            "the model."
        )
    with cpu_by_default(), files.open_checked(path) as contents:
        return Posterior(LoadArguments(path, model, forward, likelihood).decode(contents))
