"""Masksembles: a few fixed masks, between dropout and an ensemble (Durasov et al. 2021)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from torch import Tensor, nn
from torch.optim import Adam
from torch.optim.lr_scheduler import CosineAnnealingLR

from sublace.base.errors import SublaceError, positive_integer, positive_number
from sublace.base.progress import track_steps
from sublace.likelihoods import LikelihoodLike
from sublace.methods.ensemble import settings_from_data
from sublace.methods.train import check_decay, warn_of_scale
from sublace.model.network import Forward
from sublace.model.runner import Runner
from sublace.posteriors.base import FittedModel
from sublace.posteriors.masks import MaskBackend
from sublace.posteriors.posterior import Posterior
from sublace.problem import Problem, open_problem
from sublace.training.masks import MaskedDescent, draw_masks
from sublace.training.minibatches import Minibatches

_MASKABLE = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


def masksembles(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    masks: int = 4,
    overlap: float = 0.3,
    layers: str | Sequence[str] | None = None,
    validation: Any = None,
    epochs: int = 100,
    batch_size: int = 128,
    learning_rate: float = 1e-3,
    weight_decay: float | None = None,
    forward: Forward | None = None,
    memory: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Posterior:
    """Train a copy of the model under a few fixed masks, and mix them (Durasov et al. 2021).

    The prediction is `p(y | x) = mean_k p(y | x, w, m_k)`, where each mask m_k keeps some of the
    hidden units and all share the weights w. Training starts from the model's present weights, and
    gives each mask its own part of every batch. A prediction takes a pass for each mask.

    Args:
        masks: How many masks there are, which is at least two.
        overlap: The share of one mask's units that another keeps too, from 0 up to but not
            including 1. At 0 the masks cut the network into an ensemble of narrower ones.
        layers: Name globs of the linear and convolutional layers whose input features or channels
            are masked. By default they are all that read at least `masks` hidden units.
        validation: Labelled data, whose residuals give an unknown Gaussian noise. Without them,
            those of the training data do.

    The other arguments are those of `train`.

    Returns:
        A posterior with a draw for each mask. It holds the trained weights, and `load` takes the
            model as it was passed here. Its `"mean"` and `"map"` are those weights with no mask.

    Raises:
        SublaceError: If an argument is invalid, there is no layer to mask, or training diverges.

    Examples:
        >>> import torch, sublace
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 3))
        >>> x, labels = torch.randn(30, 2), torch.randint(3, (30,))
        >>> posterior = sublace.masksembles(model, (x, labels), "categorical", epochs=5)
        >>> posterior.predict(x).output_draws.shape
        torch.Size([4, 30, 3])
    """
    if (count := positive_integer("masks", masks)) < 2:
        raise SublaceError("masks=1 is a single network, with no uncertainty. Ask for 2 or more.")
    if not (isinstance(overlap, Real) and 0 <= overlap < 1):
        raise SublaceError(f"overlap must be at least 0 and below 1, such as 0.3, not {overlap!r}.")
    epochs, size = positive_integer("epochs", epochs), positive_integer("batch_size", batch_size)
    rate, decay = positive_number("learning_rate", learning_rate), check_decay(weight_decay, None)
    args = model, data, likelihood, forward, memory, seed, progress
    with open_problem(*args, validation=validation) as problem:
        warn_of_scale(problem)
        widths = _choose_weights(problem, layers, count)
        drawn = {name: draw_masks(count, units, overlap) for name, units in widths.items()}
        if all(rows.all() for rows in drawn.values()):
            raise SublaceError(f"At overlap={overlap} every mask keeps every unit. Lower it.")
        descent, parts = MaskedDescent(problem, drawn), Minibatches(problem, max(2, size // count))
        decay *= problem.mean_weight
        adam = Adam(descent.parameters.values(), rate, weight_decay=decay, foreach=True)
        steps, batches = epochs * math.ceil(len(parts) / count), parts.forever()
        schedule = CosineAnnealingLR(adam, steps)
        for _ in track_steps(steps, "Masksembles", progress):
            descent.step_through_masks(batches, adam)
            schedule.step()
        shared = FittedModel.of(problem.runner), problem.likelihood, problem.data.first.arity
        backend = MaskBackend(*shared, descent.trained_weights(), drawn, descent.statistics)
    if backend.likelihood.needs_noise:
        scored = data if validation is None else validation
        backend = replace(backend, **settings_from_data(backend, backend, scored))
    return Posterior(backend)


def _choose_weights(
    problem: Problem, layers: str | Sequence[str] | None, masks: int
) -> dict[str, int]:
    """Return the number of units that each weight to be masked reads, by the weight's name."""
    copy, hidden = problem.private_copy(), set[nn.Module]()
    names: dict[Tensor, str] = {parameter: name for name, parameter in copy.candidates.items()}
    maskable = {
        module: names[module.weight]
        for module in copy.model.modules()
        if isinstance(module, _MASKABLE) and module.weight in names
        if getattr(module, "groups", 1) == 1 and module.weight.shape[1] >= masks
    }
    if layers is None:

        def note(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if inputs and inputs[0].requires_grad:  # which the data themselves do not
                hidden.add(module)

        for module in maskable:
            module.register_forward_pre_hook(note)
        Runner(copy)(problem.runner.sample(problem.data.first), copy.differentiable)
        chosen = [name for module, name in maskable.items() if module in hidden]
    else:
        chosen = [name for name in problem.subset(layers).names if copy.parameters[name].dim() > 1]
    if (unfit := [name for name in chosen if name not in maskable.values()]) or not chosen:
        what = repr(unfit[0]) if unfit else "The model" if layers is None else f"layers={layers!r}"
        raise SublaceError(
            f"{what} has no hidden units that {masks} masks can divide. In layers=, name trainable "
            f"linear or ungrouped convolutional layers with at least {masks} inputs."
        )
    return {name: copy.parameters[name].shape[1] for name in chosen}
