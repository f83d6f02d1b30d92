"""Weighs the recipes and calibrates them, on the rows that each fold held out (Wolpert 1992)."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize, nnls
from torch import Tensor

# Each recipe's own squared error counts this much extra, which spreads the weights.
_SHRINKAGE = 0.05
# A prior's mean and standard deviation for each number of `fit_scatter`.
_SCATTER_PRIOR = (0.0, 0.4, -1.5, 2.0), (3.0, 0.3, 1.0, 1.0)
_LEAST_DEGREES = 2.5


def weigh_means(errors: Tensor, variance: Tensor, weight: Tensor) -> Tensor:
    """Return the (recipe,) weights, summing to one, under which the mean error is least.

    `errors` are (recipe, row). A row counts less where its predicted `variance` is large, and where
    every recipe misses it, so that outliers do not decide.
    """
    typical = errors.square().mean(0)
    unit = (variance.sqrt() * (typical / variance.sqrt()).mean()) + typical / 4
    gram = ((errors * weight / unit.clamp(min=1e-300)) @ errors.T).numpy()
    gram = gram + np.diag(_SHRINKAGE * gram.diagonal() + 1e-9 * gram.trace() + 1e-200)
    root = np.linalg.cholesky(gram / gram.trace())
    found = nnls(root.T, np.linalg.solve(root, np.ones(len(gram))))[0]
    return torch.from_numpy(found / found.sum())


def scatter_variances(
    settings: Tensor, log_variance: Tensor, disagreement: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the epistemic and the aleatoric variance, and the degrees of freedom.

    The first is a multiple of the recipes' `disagreement`. The second is a power of the variance
    that they predict, whose logarithm is given. `settings` come from `fit_scatter`.
    """
    level, power, log_share, log_degrees = settings
    aleatoric = (level + power * log_variance).exp()
    return log_share.exp() * disagreement, aleatoric, _LEAST_DEGREES + log_degrees.exp()


def student_log_density(errors: Tensor, variance: Tensor, degrees: Tensor) -> Tensor:
    """Return the log density of errors under the Student-t that has this variance."""
    width, power = variance * (degrees - 2), (degrees + 1) / 2
    peak = power.lgamma() - (degrees / 2).lgamma() - (math.pi * width).log() / 2
    return peak - power * (errors.square() / width).log1p()


def fit_scatter(
    errors: Tensor,
    log_variance: Tensor,
    disagreement: Tensor,
    known: Tensor,
    weight: Tensor,
    tails: bool,
) -> Tensor:
    """Return the settings under which the (row,) errors are likeliest as a Student-t.

    `known` are the variances of the rows' error bars, which add to the others. Without heavy
    `tails` the distribution is all but Gaussian.
    """
    if not len(errors):
        return torch.tensor(_SCATTER_PRIOR[0], dtype=torch.float64)
    centre, level = log_variance.mean(), (errors.square().mean() + 1e-12).log()
    mean, deviation = torch.tensor(_SCATTER_PRIOR, dtype=torch.float64)

    def settings(point: Tensor) -> Tensor:
        return torch.cat([(point[0] + level - point[1] * centre)[None], point[1:]])

    def loss(point: Tensor) -> Tensor:
        *parts, degrees = scatter_variances(settings(point), log_variance, disagreement)
        fit = student_log_density(errors, parts[0] + parts[1] + known, degrees)
        return torch.sum(((point - mean) / deviation).square()) / 2 - weight @ fit

    degrees = (-1, 5) if tails else (8, 8)
    return settings(_minimise(loss, mean, [(-20, 5), (0, 1.5), (-4, 3), degrees]))


def weigh_logits(logits: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
    """Return the (recipe,) factors on (recipe, row, class) logits whose sum predicts best.

    They set the temperature too. The labels are smoothed a little, as in Platt (1999), since rows
    that are all predicted rightly would otherwise ask for infinite confidence.
    """
    even = torch.full((len(logits),), 1 / len(logits), dtype=torch.float64)
    smoothing = 1 / (len(labels) + 2)

    def loss(factors: Tensor) -> Tensor:
        log_probs = torch.tensordot(factors, logits, 1).log_softmax(1)
        right, second = log_probs.gather(1, labels[:, None])[:, 0], log_probs.topk(2).values[:, 1]
        return (factors - even).square().sum() * 2 - weight.dot(right.lerp(second, smoothing))

    return _minimise(loss, even, [(1e-3, 10)] * len(even))


def _minimise(
    loss: Callable[[Tensor], Tensor], start: Tensor, bounds: list[tuple[float, float]]
) -> Tensor:
    """Return the minimum of a smooth function of a few numbers, within bounds."""

    def evaluate(values: np.ndarray) -> tuple[float, np.ndarray]:
        value = loss(point := torch.tensor(values, requires_grad=True))
        return float(value.detach()), torch.autograd.grad(value, point)[0].numpy()

    return torch.from_numpy(minimize(evaluate, start.numpy(), jac=True, bounds=bounds).x)
