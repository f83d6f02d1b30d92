"""A posterior as a BoTorch model, for Bayesian optimisation. It needs the `botorch` extra."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sublace.base.errors import SublaceError, import_extra, positive_integer
from sublace.posteriors.base import PosteriorBackend
from sublace.posteriors.ensemble import EnsembleBackend
from sublace.posteriors.posterior import Posterior
from sublace.prediction.differentiable import wants_gradient
from sublace.prediction.prediction import Prediction

import_extra("botorch", "botorch")

from botorch.models.model import Model  # noqa: E402
from botorch.posteriors import GPyTorchPosterior  # noqa: E402
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal  # noqa: E402
from linear_operator import to_linear_operator  # noqa: E402

__all__ = ["as_model"]

# One prediction covers about this many outputs. Its covariance between batches is thrown away, and
# beyond this size that costs more than another call.
_ROWS = 256


def as_model(
    posterior: Posterior,
    *,
    outputs: int | None = None,
    samples: int | None = None,
    seed: int = 0,
    memory: float | None = None,
) -> Model:
    """Return a BoTorch model of a regression's posterior (Balandat et al. 2020).

    At a batch of points the model is a Gaussian. It has the `mean` and the `epistemic` variance of
    `posterior.predict`, calibration included, and the correlations of the network's outputs. Its
    observation noise is `aleatoric`. A Laplace posterior has gradients in the points (Kristiadi et
    al. 2023). For any other, give `optimize_acqf` the `options={"with_grad": False}`.

    Args:
        posterior: A posterior of real targets, whose model takes one (example, feature) tensor.
        outputs: How many targets an example has. It is needed only if there are several, and the
            posterior has seen no inputs, as an ensemble of plain networks has not.
        samples: The number of draws, for a posterior that predicts from sampled networks.
        seed: Seeds those draws, which are the same in every call.
        memory: A budget in bytes for working memory.

    Returns:
        A `botorch.models.model.Model`, which refers to the posterior and has no parameters.

    Raises:
        SublaceError: If the posterior is a classifier's, or its model takes other inputs.

    Examples:
        >>> import torch, sublace
        >>> from botorch.acquisition import LogExpectedImprovement
        >>> from sublace.integrations.botorch import as_model
        >>> x, y = torch.rand(20, 2), torch.randn(20, 1)
        >>> model = as_model(sublace.laplace(torch.nn.Linear(2, 1), (x, y), "gaussian"))
        >>> LogExpectedImprovement(model, best_f=y.max())(torch.rand(5, 1, 2)).shape
        torch.Size([5])
    """
    if not isinstance(posterior, Posterior):
        raise SublaceError(
            f"as_model was given a {type(posterior).__name__}. Pass a Posterior, such as the "
            "result of sublace.laplace."
        )
    backend = posterior._backend
    predict = partial(posterior.predict, samples=samples, seed=seed, memory=memory, progress=False)
    form, shape = backend.fitted.runner.input_form, None
    if form and (len(form) > 1 or form[0][0] != "real"):
        raise SublaceError(
            "The posterior's model takes several inputs, or ones that are not real numbers, and "
            "BoTorch's points are vectors. Fit it to one (example, feature) tensor, and build the "
            "model's own inputs from that in forward=."
        )
    if form:
        shape = tuple(form[0][1])
    if outputs is None and shape is not None:
        outputs = _find_target_columns(predict(torch.ones(1, *shape) / 2)).numel()
    outputs = 1 if outputs is None else positive_integer("outputs", outputs)
    return _PosteriorModel(predict, shape, outputs, _has_gradients(backend))


class _PosteriorModel(Model):  # type: ignore[misc]
    """A BoTorch model whose moments come from `predict`, for examples of this `shape` if known."""

    def __init__(
        self,
        predict: Callable[..., Prediction],
        shape: tuple[int, ...] | None,
        outputs: int,
        has_gradients: bool,
    ) -> None:
        super().__init__()
        self._predict, self._shape, self._outputs = predict, shape, outputs
        self._has_gradients = has_gradients

    @property
    def num_outputs(self) -> int:
        """The number of targets that an example has."""
        return self._outputs

    @property
    def batch_shape(self) -> torch.Size:
        """The empty shape, since this is one model."""
        return torch.Size()

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        """Return a joint Gaussian over the outputs for each batch of (..., point, feature) `X`."""
        self._check_points(X)
        *batch, points, _ = X.shape
        batches = X.reshape(math.prod(batch), *X.shape[-2:])
        parts = batches.split(max(1, _ROWS // max(1, points * self._outputs)))
        moments = zip(
            *(self._find_moments(p, observation_noise is True) for p in parts), strict=True
        )
        mean, covariance, noise = (torch.cat(each).to(X) for each in moments)
        if isinstance(observation_noise, Tensor):
            noise = observation_noise.to(X).expand(*batch, points, self._outputs).reshape_as(mean)
        if output_indices is not None:
            mean, noise = mean[..., output_indices], noise[..., output_indices]
            covariance = covariance[:, :, output_indices][..., output_indices]
        covariance = covariance.flatten(3).flatten(1, 2) + noise.flatten(1).diag_embed()
        # Given an operator, GPyTorch factorises only to sample, and adds any jitter that it needs.
        operator = to_linear_operator(covariance.reshape(*batch, *covariance.shape[1:]))
        mean = mean.reshape(*batch, *mean.shape[1:])
        if mean.shape[-1] == 1:
            found = GPyTorchPosterior(MultivariateNormal(mean[..., 0], operator))
        else:
            found = GPyTorchPosterior(MultitaskMultivariateNormal(mean, operator))
        return found if posterior_transform is None else posterior_transform(found)

    def _check_points(self, points: Tensor) -> None:
        """Refuse points of another width than the fit's, or a gradient that cannot be had."""
        width = points.shape[-1:] if self._shape is None else (math.prod(self._shape),)
        if points.dim() < 2 or points.shape[-1:] != width:
            raise SublaceError(
                f"The points have shape {tuple(points.shape)}. Pass (..., point, feature), with as "
                "many features as an example of the fit had."
            )
        if wants_gradient(points) and not self._has_gradients:
            raise SublaceError(
                "Only a Laplace posterior has gradients in the points. Give optimize_acqf the "
                'options={"with_grad": False}, or use optimize_acqf_discrete.'
            )

    def _find_moments(self, batches: Tensor, noisy: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean, covariance and noise at (batch, point, feature) inputs.

        The covariance is (batch, point, output, point, output), and the others have its first axes.
        """
        shape = (*batches.shape[:2], self._outputs)
        if not math.prod(shape):  # BoTorch may prune away all of a baseline
            zero = batches.new_zeros(shape)
            return zero, batches.new_zeros(*shape, *shape[1:]), zero
        inputs = batches.reshape(-1, *(batches.shape[2:] if self._shape is None else self._shape))
        prediction = self._predict(inputs, covariance="joint")
        if len(columns := _find_target_columns(prediction)) != self._outputs:
            raise SublaceError(
                f"The posterior predicts {len(columns)} targets for an example, and the BoTorch "
                f"model was made for {self._outputs}. Give as_model outputs={len(columns)}."
            )
        assert prediction.output_cov is not None
        width = prediction.output_mean[0].numel()
        joint = prediction.output_cov.reshape(*shape[:2], width, *shape[:2], width)
        own = joint.diagonal(dim1=0, dim2=3).movedim(-1, 0)[:, :, columns][..., columns]
        own = own.flatten(3).flatten(1, 2).double()
        # Calibration changes the variances, and the correlations stay those of the outputs.
        raw, variance = own.diagonal(dim1=1, dim2=2), prediction.epistemic.reshape(len(own), -1)
        tiny = torch.finfo(torch.float32).tiny
        scale = variance.double().clamp(min=tiny).sqrt() * raw.clamp(min=tiny).rsqrt()
        own = (own * scale[:, None] * scale[..., None]).diagonal_scatter(variance.double(), 0, 1, 2)
        mean = prediction.mean.reshape(shape)
        noise = prediction.aleatoric.reshape(shape) if noisy else torch.zeros_like(mean)
        return mean, own.reshape(*shape, *shape[1:]), noise


def _find_target_columns(prediction: Prediction) -> Tensor:
    """Return, for each target, the index of the flattened output that sets its mean."""
    likelihood, shape = prediction._predictive.likelihood, prediction.output_mean.shape[1:]
    columns = torch.arange(shape.numel()).view(shape)
    if "variance" in likelihood.output_forms:  # the means come first, and then the log-variances
        columns = columns.chunk(2, -1)[0]
    if not hasattr(prediction, "mean") or prediction.mean[0].numel() != columns.numel():
        raise SublaceError(
            f"Under {likelihood!r} the outputs are not one for each real target, which BoTorch "
            'needs. Fit a regression, such as with the likelihood "gaussian".'
        )
    return columns.flatten()


def _has_gradients(backend: PosteriorBackend) -> bool:
    """Say whether a backend's predictions can be differentiated in their inputs."""
    if isinstance(backend, EnsembleBackend):
        return all(map(_has_gradients, backend.members))
    return backend.linearised
