"""Gaussian processes through GPyTorch, and deep kernel learning (Wilson et al. 2016)."""

from typing import Any

import torch
from torch import nn

from sublace.base import errors
from sublace.inference.gp.columns import RawInputs
from sublace.inference.gp.survey import Survey
from sublace.likelihoods import Likelihood, LikelihoodLike, as_likelihood
from sublace.model.network import Forward
from sublace.posteriors.base import FittedModel
from sublace.posteriors.gaussian_process import ProcessBackend
from sublace.posteriors.guard import warn_if_unsound
from sublace.posteriors.posterior import Posterior
from sublace.problem import open_problem

_KERNELS = ("arcsine", "rbf", "matern")


def gaussian_process(
    data: Any,
    *,
    kernel: str = "arcsine",
    features: nn.Module | None = None,
    likelihood: LikelihoodLike = "gaussian",
    inducing: int = 128,
    steps: int = 150,
    batch_size: int = 512,
    learning_rate: float = 0.1,
    feature_learning_rate: float = 3e-3,
    forward: Forward | None = None,
    memory: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Posterior:
    """Fit a sparse variational Gaussian process (Hensman et al. 2013). This needs the `gp` extra.

    The kernel, the inducing points and an unknown noise maximise a lower bound on the log marginal
    likelihood. A step costs `O(inducing^2 (inducing + batch_size))` for each output.

    The kernel's inputs and regression targets are standardised inside. Outputs have the shape of
    the targets, or a logit for each class up to the largest label, and are independent.

    A saved file holds no examples. That is no promise of privacy: where examples are few, the
    inducing points lie near them.

    Args:
        kernel: That of an infinitely wide erf network (`"arcsine"`, Williams 1997), `"rbf"`, or
            `"matern"` with smoothness 5/2. Each has a scale for every input column. Every
            regression column has a kernel of its own, and classes share one.
        features: A network whose outputs the kernel takes (Wilson et al. 2016). It gets the inputs
            as they are. A copy is trained with the kernel, frozen parameters aside, and `load`
            needs the original.
        likelihood: A Gaussian, categorical or Bernoulli likelihood, by name or as an instance.
        inducing: The most inducing points. More come closer to the exact process.
        steps: How many steps Adam takes. Its rates follow a cosine to zero.
        batch_size: The most examples in a step.
        learning_rate: The rate for the logarithms of the kernel's hyperparameters and of the noise.
        feature_learning_rate: The rate for the weights of `features`.
        forward: How to call `features`, as for the model of `laplace`.

    The other arguments are those of `laplace`.

    Returns:
        The posterior. The bound is its `diagnostics["elbo"]`, and is what its `log_evidence`
            returns. For classification that is a Monte Carlo estimate.

    Raises:
        SublaceError: If an argument is invalid, the extra is missing, a target is more than one row
            of numbers, the process does not fit in memory, or the fit diverges.

    Examples:
        >>> import torch, sublace
        >>> x = torch.linspace(-2, 2, 30)[:, None]
        >>> posterior = sublace.gaussian_process((x, x.sin()), inducing=8, steps=5)
        >>> posterior.predict(x).mean.shape
        torch.Size([30, 1])
    """
    kernel, likelihood = errors.one_of("kernel", kernel, _KERNELS), as_likelihood(likelihood)
    inducing = errors.positive_integer("inducing", inducing)
    steps = errors.positive_integer("steps", steps)
    size = errors.positive_integer("batch_size", batch_size)
    rate = errors.positive_number("learning_rate", learning_rate)
    feature_rate = errors.positive_number("feature_learning_rate", feature_learning_rate)
    deep = features is not None
    if forward is not None and not deep:
        raise errors.SublaceError("forward= says how to call features=. Pass both, or neither.")
    errors.import_extra("gpytorch", "gp")
    from sublace.inference.gp.fitting import ProcessTrainer

    with torch.inference_mode(False):
        model = RawInputs() if features is None else features
    # The model's outputs are not the process's, so they must not settle the real likelihood.
    with open_problem(model, data, Likelihood(), forward, memory, seed, progress) as problem:
        survey = Survey.of(problem, likelihood, deep, inducing)
        trainer = ProcessTrainer(problem, survey, kernel, inducing, size, deep)
        elbo = trainer.run(steps, rate, feature_rate)
        backend = ProcessBackend(
            FittedModel.of(problem.runner),
            trainer.likelihood(),
            kernel,
            {name: tensor.detach() for name, tensor in trainer.process.tensors().items()},
            {} if trainer.features is None else trainer.features.trained_weights(),
            trainer.inputs,
            survey.outputs,
            survey.shape,
            survey.dtype,
            problem.data.first.arity,
            trainer.batches.examples,
            elbo,
        )
        warn_if_unsound(backend, problem, has_network=False)
        return Posterior(backend)
