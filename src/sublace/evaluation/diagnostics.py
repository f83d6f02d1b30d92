"""Measures of how good a subset is. `sublace.plot` draws each of them.

`kept_variance` and `wasserstein_distance` compare with a Laplace posterior over all weights, of any
structure that has a precision, and take the subset's precision from it, not from the data.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from sublace.base.errors import SublaceError
from sublace.base.isolation import cpu_by_default
from sublace.jacobians.engine import Linearisation
from sublace.posteriors.laplace import LaplaceBackend
from sublace.posteriors.posterior import Posterior
from sublace.priors import Prior
from sublace.structures import Full
from sublace.structures.full import cholesky_with_jitter
from sublace.structures.restriction import iterate_axes, restrict_precision, transfer_weights
from sublace.subsets import Subset, layer_of


def wasserstein_distance(subset: Subset, posterior: Posterior) -> float:
    """Return the 2-Wasserstein distance from a posterior to the one over a subset alone.

    Its square is `tr C + tr P_SS^-1 - 2 tr (P_SS^-1/2 C_SS P_SS^-1/2)^1/2` (Daxberger et al. 2021),
    where C is the posterior's covariance, P its precision, and S the subset's coordinates.

    Args:
        subset: Some coordinates, from `select` or a posterior's `core`.
        posterior: A Laplace posterior over all weights, of any structure that has a precision.

    Returns:
        The distance, in the units of the weights. It is 0 if the subset is all of them.

    Raises:
        SublaceError: If an argument has the wrong type, or the posterior has no precision.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 3), torch.randn(30, 2)
        >>> data = x, torch.randint(3, (30,))
        >>> posterior = sublace.laplace(model, data, "categorical")
        >>> subset = sublace.select(model, data, "categorical", size=4)
        >>> sublace.diagnostics.wasserstein_distance(subset, posterior) > 0
        True
    """
    _check_types(subset, posterior)
    with posterior._laplace("precision").in_use(0) as fit:
        precision = restrict_precision(fit.structure, subset)
        factor = cholesky_with_jitter(precision, precision.new_zeros(()))[0]
        identity = torch.eye(len(subset), dtype=factor.dtype, device=factor.device)
        root = torch.linalg.solve_triangular(factor, identity, upper=False)
        covariance = restrict_precision(fit.structure, subset, covariance=True)
        shared = torch.linalg.eigvalsh(root @ covariance @ root.T).clamp(min=0).sqrt().sum()
        square = fit.structure.variances().double().sum() + root.square().sum() - 2 * shared
        return float(square.clamp(min=0).sqrt())


def kept_variance(subset: Subset, posterior: Posterior, inputs: Any, **options: Any) -> float:
    """Return the share of a posterior's output variance that a subset alone keeps.

    That is `sum J_S P_SS^-1 J_S^T / sum J P^-1 J^T` over all inputs and outputs, where J is an
    output's gradient in the weights, P the posterior's precision, and S the subset's coordinates.

    Args:
        subset: Some coordinates, from `select` or a posterior's `core`.
        posterior: A Laplace posterior over all weights, of any structure that has a precision.
        inputs: The inputs to sum over, in any form that `predict` takes.
        **options: Passed to `Posterior.predict`.

    Returns:
        The share, from 0 for an empty subset to 1 for all the weights.

    Raises:
        SublaceError: If an argument has the wrong type, or the posterior has no precision, or no
            variance on these inputs.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 3), torch.randn(30, 2)
        >>> data = x, torch.randint(3, (30,))
        >>> posterior = sublace.laplace(model, data, "categorical")
        >>> subset = sublace.select(model, data, "categorical", size=4)
        >>> 0 < sublace.diagnostics.kept_variance(subset, posterior, x) < 1
        True
    """
    _check_types(subset, posterior)
    if not len(subset):
        return 0.0
    with posterior._laplace("precision").in_use(0) as fit:
        least, runner = min(fit.structure.prior.precisions), fit.linearisation.runner
        curvature = restrict_precision(fit.structure, subset)
        curvature.diagonal().sub_(least)
        subset, parts = subset.to(curvature.device), len(subset.parts)
        prior = Prior((least,) * parts, tuple(subset.sizes), (0.0,) * parts)
        linearisation, structure = Linearisation(runner, subset), Full(subset, prior, curvature)
        fit = replace(fit, linearisation=linearisation, structure=structure)
    kept, total = (
        each.predict(inputs, **options).output_var.double().sum()
        for each in (Posterior(LaplaceBackend.around(fit)), posterior)
    )
    if not total:
        raise SublaceError("The posterior has no variance on these inputs. Pass others.")
    return float(kept / total)


@cpu_by_default()
def layer_spread(subset: Subset) -> dict[str, float]:
    """Count a subset's coordinates in each module of the model.

    A direction that spans several modules counts in each by its squared length there.

    Args:
        subset: Some coordinates, from `select` or a posterior's `core`.

    Returns:
        The count for the name of each module that the subset reaches.

    Raises:
        SublaceError: If `subset` is not a `Subset`.

    Examples:
        >>> import torch, sublace
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Linear(4, 1))
        >>> sublace.diagnostics.layer_spread(sublace.prior(model, "gaussian").subset)
        {'0': 12.0, '1': 5.0}
    """
    _check_types(subset)
    counts: dict[str, float] = defaultdict(float)
    if all(len(set(map(layer_of, names))) == 1 for names in subset.members):
        for names, size in zip(subset.members, subset.sizes, strict=True):
            counts[layer_of(names[0])] += size
        return dict(counts)
    cpu = torch.device("cpu")
    for some, vectors in iterate_axes(subset.to(cpu), len(subset.support), torch.float64, cpu):
        for name, entries in some.support.split(vectors).items():
            counts[layer_of(name)] += float(entries.square().sum())
    return dict(counts)


@cpu_by_default()
def overlap(first: Subset, second: Subset) -> float:
    """Return the share of the smaller of two subsets that lies in the other.

    That is `|Q_1^T Q_2|^2 / min(k_1, k_2)` in the Frobenius norm, where the k columns of Q are a
    subset's orthonormal directions. For single weights, the numerator counts those in common.

    Args:
        first: Some coordinates, from `select` or a posterior's `core`.
        second: Another subset of the same model.

    Returns:
        The share, from 0 if they are orthogonal or either is empty, to 1 if one contains the other.

    Raises:
        SublaceError: If either is not a `Subset`, or a parameter has different shapes in the two.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 3), torch.randn(30, 2)
        >>> data = x, torch.randint(3, (30,))
        >>> few = sublace.select(model, data, "categorical", size=2, rule="magnitude")
        >>> more = sublace.select(model, data, "categorical", size=5, rule="magnitude")
        >>> sublace.diagnostics.overlap(few, more)
        1.0
    """
    _check_types(first)
    _check_types(second)
    if not (len(first) and len(second)):
        return 0.0
    shapes = {part.name: part.shape for part in first.support.parts}
    for part in second.support.parts:
        if shapes.get(part.name, part.shape) != part.shape:
            raise SublaceError(
                f"{part.name!r} has the shape {shapes[part.name]} in one subset and {part.shape} "
                "in the other. Compare subsets of the same model."
            )
    cpu = torch.device("cpu")
    small, large = sorted((first.to(cpu), second.to(cpu)), key=len)
    if small.support is small and large.support is large:
        others = {part.name: part.indices for part in large.parts}
        common = (torch.isin(p.indices, others[p.name]) for p in small.parts if p.name in others)
        return sum(int(each.sum()) for each in common) / len(small)
    weights = max(len(small.support), len(large.support))
    projections = (
        large.project(transfer_weights(vectors, some.support, large.support))
        for some, vectors in iterate_axes(small, weights, torch.float64, cpu)
    )
    return sum(float(each.square().sum()) for each in projections) / len(small)


def _check_types(subset: object, *posteriors: object) -> None:
    """Raise an error unless the first argument is a `Subset` and any others are `Posterior`s."""
    for value, kind in ((subset, Subset), *((each, Posterior) for each in posteriors)):
        if not isinstance(value, kind):
            raise SublaceError(
                f"A {type(value).__name__} was given in place of a {kind.__name__}. The subset "
                "comes first, from sublace.select or a posterior's .core."
            )
