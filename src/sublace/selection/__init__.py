"""Rules that choose which coordinates to be uncertain about."""

from collections.abc import Callable

import torch
from torch import Tensor

from sublace.base.errors import SublaceError, one_of
from sublace.base.randomness import own_draws
from sublace.data.batch import as_tensor
from sublace.selection import baselines, learned, optimal, predictive, saliency, wasserstein
from sublace.selection.request import Choice, Request, SelectionRule

RULES: dict[str, SelectionRule] = {
    "predictive": predictive.predictive,
    "optimal": optimal.optimal,
    "variance": wasserstein.variance,
    "swag_variance": wasserstein.swag_variance,
    "kfac_variance": wasserstein.kfac_variance,
    "kfe": wasserstein.kfe,
    "learned": learned.learned,
    "obd": saliency.obd,
    "obs": saliency.obs,
    "eigendamage": saliency.eigendamage,
    "magnitude": baselines.magnitude,
    "gradient": baselines.gradient,
    "random": baselines.random,
}

RuleLike = str | Callable[[Request], Tensor]


def apply_rule(request: Request, rule: RuleLike) -> Choice:
    """Choose `request.size` coordinates by a built-in rule's name, or by the user's function.

    If there are no more weights than that, all are chosen and the rule is not run.
    """
    if not callable(rule):
        one_of("rule", rule, RULES)
    if request.size >= len(request.candidates):
        return Choice(request.candidates, torch.arange(len(request.candidates)))
    if isinstance(rule, str):
        return RULES[rule](request)
    with own_draws():
        answer = rule(request)
    return _read_user_answer(request, as_tensor(answer))


def describe_origin(rule: RuleLike) -> str:
    """Return the words by which a summary says which rule chose a subset."""
    return f'chosen by "{rule if isinstance(rule, str) else getattr(rule, "__name__", rule)}"'


def _read_user_answer(request: Request, answer: object) -> Choice:
    """Turn the scores or indices that a user's rule returned into a choice, or raise an error."""
    count = len(request.candidates)
    if isinstance(answer, Tensor) and answer.is_floating_point():
        if answer.shape == (count,) and not answer.isnan().any():
            return request.best(answer.detach().to(request.problem.network.device))
    elif isinstance(answer, Tensor) and answer.shape == (request.size,):
        return Choice(request.candidates, request.problem.subset(answer).indices)
    found = type(answer).__name__
    if isinstance(answer, Tensor):
        found = f"{answer.dtype} tensor of shape {tuple(answer.shape)}"
    raise SublaceError(
        f"The rule returned a {found}. It must return a score, not NaN, for each of the {count:,} "
        f"weights, or the {request.size:,} integer indices of those that it chooses."
    )
