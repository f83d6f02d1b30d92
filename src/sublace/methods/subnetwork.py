"""Subnetwork inference (Daxberger et al. 2021): choose weights, then give them a full posterior."""

from dataclasses import replace
from typing import Any

from torch import nn

from sublace.base.errors import SublaceError, non_negative_integer, one_of, positive_integer
from sublace.curvature.kinds import Curvature
from sublace.fitting import finalise_fit
from sublace.jacobians.engine import Linearisation
from sublace.likelihoods import LikelihoodLike
from sublace.model.network import Forward
from sublace.posteriors.calibrating import calibrate_by_default
from sublace.posteriors.posterior import Posterior
from sublace.priors import PriorMean, PriorPrecision
from sublace.problem import open_problem
from sublace.selection import RuleLike, apply_rule, describe_origin
from sublace.selection.core import add_remainder
from sublace.selection.leading import fit_leading
from sublace.selection.request import Choice, Request
from sublace.structures import Full
from sublace.structures.record import Fit
from sublace.subsets import Subset
from sublace.subsets.naming import bind_subset

_USUAL_SIZE = 1000


def select(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    size: int,
    rule: RuleLike = "predictive",
    reference: Any = None,
    validation: Any = None,
    curvature: str = "auto",
    fisher_samples: int = 1,
    prior_precision: PriorPrecision = "auto",
    prior_mean: PriorMean = None,
    forward: Forward | None = None,
    memory: float | None = None,
    process_group: Any = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Subset:
    """Choose the coordinates of a subnetwork (Daxberger et al. 2021).

    A coordinate is a single weight or, under some rules, a direction in weight space.

    Args:
        size: How many coordinates to choose. A model with no more trainable weights gets them all.
        rule: `"predictive"` or `"optimal"`, which keep predictive variance; the Wasserstein rules
            `"variance"`, `"swag_variance"`, `"kfac_variance"`, `"kfe"` and `"learned"`; the pruning
            rules `"obd"`, `"obs"` and `"eigendamage"`; the baselines `"magnitude"`, `"gradient"`
            and `"random"`; or a function from a `Request` to a score for each weight, of which the
            largest win.
        reference: Unlabelled inputs like those that will be predicted, in any form that `predict`
            takes. Left out, they are sampled from `validation` and `data`, with points in between.

    The other arguments are those of `laplace`. A prior that is to be tuned maximises the evidence.

    Returns:
        The chosen coordinates, which any method takes as its `subset`.

    Raises:
        SublaceError: If an argument is invalid, or the data do not suit the model or likelihood.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 3), torch.randn(30, 2)
        >>> data = x, torch.randint(3, (30,))
        >>> len(sublace.select(model, data, "categorical", size=4))
        4
    """
    size = positive_integer("size", size)
    args = model, data, likelihood, forward, memory, seed, progress, process_group
    with open_problem(*args, validation=validation, reference=reference, sampling=True) as problem:
        kind = Curvature.choose(
            curvature, fisher_samples, problem, min(size, len(problem.subset("all")))
        )
        request = Request(problem, size, kind, prior_precision, prior_mean)
        return _to_subset(request, apply_rule(request, rule), rule)


def subnetwork(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    size: int | str = "auto",
    rule: RuleLike = "auto",
    remainder: bool = True,
    reference: Any = None,
    validation: Any = None,
    calibration: str = "auto",
    curvature: str = "auto",
    fisher_samples: int = 1,
    prior_precision: PriorPrecision = "auto",
    prior_mean: PriorMean = None,
    forward: Forward | None = None,
    memory: float | None = None,
    process_group: Any = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Posterior:
    """Fit a Laplace posterior with a full covariance over a core of chosen coordinates.

    This is subnetwork inference (Daxberger et al. 2021). A model of no more than `size` weights
    gets the full posterior.

    Args:
        size: The number of coordinates in the core. `"auto"` is 1,000, except that the automatic
            rule takes fewer where more would gain nothing, and gives few data the exact posterior.
        rule: Any rule of `select`, or `"auto"` for the coordinates of KFAC's eigenbasis that the
            data determine most. With a `reference` or no remainder, `"auto"` is `"predictive"`.
        remainder: Whether all other coordinates are random too, and independent given the core.
            Without it they stay at their trained values, as in `laplace(subset=select(...))`. With
            it, `size` may be 0. The rule `"optimal"` has no remainder.

    The other arguments are those of `select` and `laplace`.

    Returns:
        The posterior, whose `core` is the chosen coordinates.

    Raises:
        SublaceError: If an argument is invalid, the data do not suit the model or likelihood, or
            `curvature="hessian"` is combined with the remainder.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 3), torch.randn(30, 2)
        >>> data = x, torch.randint(3, (30,))
        >>> posterior = sublace.subnetwork(model, data, "categorical", size=4)
        >>> len(posterior.core)
        4
        >>> posterior.predict(x).probs.shape
        torch.Size([30, 3])
    """
    remainder = remainder and rule != "optimal"
    sparing = isinstance(size, str) and size == "auto"
    check = non_negative_integer if remainder else positive_integer
    size = _USUAL_SIZE if sparing else check("size", size)
    one_of("calibration", calibration, ["auto", "scale"])
    args = model, data, likelihood, forward, memory, seed, progress, process_group
    with open_problem(*args, validation=validation, reference=reference, sampling=True) as problem:
        kind = Curvature.choose(
            curvature, fisher_samples, problem, min(size, len(problem.subset("all")))
        )
        remainder = remainder and size < len(problem.subset("all"))
        if remainder and kind.kind == "hessian":
            raise SublaceError(
                'curvature="hessian" does not go with the remainder, which needs a sum of outer '
                'products. Use remainder=False, or curvature="ggn".'
            )
        request = Request(problem, size, kind, prior_precision, prior_mean, remainder)
        if rule == "auto" and remainder and problem.reference is None:
            fitted = fit_leading(request, sparing)
        else:
            rule = "predictive" if rule == "auto" else rule
            fitted = _fit_choice(request, apply_rule(request, rule), rule)
        del request
        return calibrate_by_default(fitted, problem, prior_precision, calibration)


def _to_subset(request: Request, choice: Choice, rule: RuleLike) -> Subset:
    """Return the coordinates that a rule chose as a subset, labelled with that rule."""
    if len(choice.indices) == len(request.candidates):
        return request.candidates
    chosen = choice.frame.take(choice.indices, describe_origin(rule))
    return bind_subset(request.problem.network, chosen)


def _fit_choice(request: Request, choice: Choice, rule: RuleLike) -> Fit:
    """Fit a full covariance over the chosen coordinates, and the remainder if it is requested.

    Curvature that the rule has already measured is reused.
    """
    if request.remainder:
        passes, structure = add_remainder(request, choice)
        reason = f"the core is {describe_origin(rule)}"
        return finalise_fit(passes, structure, request.prior_precision, structure=reason)
    subset = _to_subset(request, choice, rule)
    if choice.measured:
        passes, structure = choice.measured
        passes.linearisation = Linearisation(request.problem.runner, subset)
        structure = replace(structure, subset=subset)
    else:
        passes = request.passes(subset)
        structure = Full.fit(passes, request.prior_in(subset))
    return finalise_fit(passes, structure, request.prior_precision)
