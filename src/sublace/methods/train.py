"""Training to a MAP estimate, for when there is no trained network yet."""

import math
import warnings
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

from torch import Tensor, nn
from torch.optim import Adam
from torch.optim.lr_scheduler import CosineAnnealingLR

from sublace.base.errors import SublaceError, one_of, positive_integer, positive_number
from sublace.base.progress import track_steps
from sublace.likelihoods import LikelihoodLike
from sublace.methods.learning import EvidenceLearner
from sublace.model.network import Forward
from sublace.model.reader import Reader
from sublace.priors import PriorPrecision, make_prior
from sublace.problem import Problem, open_problem
from sublace.training.descent import WEIGHT_DECAY, Descent
from sublace.training.minibatches import Minibatches
from sublace.training.prior import PriorDescent

# Each time that patience runs out the rate falls by this factor, and the last time training stops.
_RATE_FACTOR = 0.3
_RATE_CUTS = 3
# Targets this many times as large as an untrained model's outputs, or as small, bring a warning.
_FARTHEST = 50
_FEWEST_ROWS = 4


def train(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    validation: Any = None,
    epochs: int = 100,
    batch_size: int = 128,
    learning_rate: float = 1e-3,
    weight_decay: float | None = None,
    prior_precision: PriorPrecision | None = None,
    evidence_every: int = 10,
    patience: int = 10,
    forward: Forward | None = None,
    memory: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> nn.Module:
    """Train a copy of the model by Adam, from its present weights to a MAP estimate.

    The loss is `-mean log p(target | input, w) + weight_decay |w|^2 / 2`, for the weights w.

    Args:
        validation: Held-out labelled data for early stopping. Without them, the rate follows a
            cosine to zero over all the epochs.
        epochs: The most passes over the data.
        batch_size: The most examples in a step.
        learning_rate: Adam's first rate.
        weight_decay: An L2 penalty on the mean negative log-likelihood. For N examples, that is a
            prior precision of N times as much. It is 1e-4 by default. An unknown Gaussian noise is
            taken to be 1.
        prior_precision: In place of `weight_decay`, a prior's precision in any form that `laplace`
            takes. `"evidence"` starts from the `weight_decay`, and learns a precision for each
            layer and an unknown noise by the Laplace evidence (Immer et al. 2021).
        evidence_every: The epochs between two updates of those. Each is a Laplace fit, which is
            full for up to 1,000 weights. Beyond that it is KFAC, and the noise is the residuals'.
        patience: After so many epochs with no better validation loss, training goes back to the
            best weights at a lower rate. The fourth time, it stops there.

    The other arguments are those of `laplace`.

    Returns:
        The trained copy, in eval mode. The model itself is unchanged. After `"evidence"` the copy
            has the attribute `learned`, a dictionary of the `likelihood` and the `prior_precision`
            that maximise the evidence at its weights. It is not part of the state dict.

    Raises:
        SublaceError: If an argument is invalid, the data do not suit the model or likelihood, or
            training diverges.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 3), torch.randn(30, 2)
        >>> data = x, torch.randint(3, (30,))
        >>> trained = sublace.train(model, data, "categorical", epochs=5)
        >>> trained is model, trained.training
        (False, False)
        >>> trained = sublace.train(model, data, "categorical", prior_precision="evidence")
        >>> posterior = sublace.laplace(trained, data, **trained.learned)
    """
    epochs, patience = positive_integer("epochs", epochs), positive_integer("patience", patience)
    rate = positive_number("learning_rate", learning_rate)
    every = positive_integer("evidence_every", evidence_every)
    decay = check_decay(weight_decay, prior_precision)
    args = model, data, likelihood, forward, memory, seed, progress
    with open_problem(*args, validation=validation) as problem:
        warn_of_scale(problem)
        batches = Minibatches(problem, batch_size)
        decay *= problem.mean_weight  # so that a weight counts as that many rows in the mean
        descent, learner = _start_descent(problem, batches.examples, decay, prior_precision)
        decay = decay if prior_precision is None else 0.0
        adam = Adam(descent.parameters.values(), rate, weight_decay=decay, foreach=True)

        def each_epoch() -> Iterator[Minibatches]:
            for epoch in track_steps(epochs, "Training", progress):
                if learner and epoch and epoch % every == 0:
                    learner.step()
                yield batches

        passes = each_epoch()
        if problem.validation is None:
            schedule = CosineAnnealingLR(adam, epochs * len(batches))
            for batch in (batch for epoch in passes for batch in epoch):
                descent.step(batch, adam)
                schedule.step()
        else:
            _train_with_early_stopping(descent, adam, passes, problem.validation, patience)
        adam.zero_grad()
        attributes = vars(descent.network.model)
        if _was_learned(attributes.get("learned")):  # for the weights that training started from
            del attributes["learned"]
        if learner:
            attributes["learned"] = learner.settings()
        for name, parameter in descent.network.parameters.items():
            parameter.requires_grad_(problem.network.parameters[name].requires_grad)
        return descent.network.model.eval()


def check_decay(weight_decay: float | None, prior_precision: PriorPrecision | None) -> float:
    """Return the weight decay, after checking that it goes with the `prior_precision`."""
    learns = isinstance(prior_precision, str)
    if learns:
        one_of("prior_precision", prior_precision, ["evidence", "evidence_per_layer"])
    if weight_decay is None:
        return WEIGHT_DECAY
    if prior_precision is not None and not learns:
        raise SublaceError("weight_decay and prior_precision both set the prior. Give only one.")
    return (
        0.0 if weight_decay == 0 and not learns else positive_number("weight_decay", weight_decay)
    )


def _start_descent(
    problem: Problem, examples: int, decay: float, precision: PriorPrecision | None
) -> tuple[Descent, EvidenceLearner | None]:
    """Return the descent of a private copy, and what learns its prior if that is asked for."""
    network, learns = problem.network, isinstance(precision, str)
    if precision is None:
        return Descent(problem, network.candidates), None
    own = getattr(network.model, "learned", None)
    if learns and own is not None and not _was_learned(own):
        raise SublaceError(
            'The model has an attribute "learned", which is where training by the evidence puts '
            "its result. Rename it, or wrap the model in nn.Sequential."
        )
    first = decay * examples if learns else precision
    prior = make_prior(network, problem.subset("all"), first, None)
    descent = PriorDescent(problem, prior, examples)
    return descent, EvidenceLearner(problem, descent, prior) if learns else None


def _was_learned(value: object) -> bool:
    """Say whether a model's attribute is what an earlier training by the evidence left there."""
    return isinstance(value, dict) and value.keys() == {"likelihood", "prior_precision"}


def warn_of_scale(problem: Problem) -> None:
    """Warn if real targets have a scale or an offset that the model's first outputs lack.

    Adam's steps have a fixed length, so they can neither reach such targets nor resolve them.
    """
    likelihood = problem.likelihood
    if likelihood.tunable == "logits" or not likelihood.portable:
        return
    chunk = next(problem.runner.forward_chunks([problem.draw_batch()], problem.budget))
    if len(chunk) < _FEWEST_ROWS:
        return
    output = problem.runner(chunk).to(problem.network.dtype)
    target = likelihood.check_targets(output, chunk).double()
    if likelihood.counts:
        _warn_of_rate(likelihood.given(chunk.known).best_constant(output.double(), target), output)
        return
    spread = float(target.std(0, correction=0).mean())
    gap = float((likelihood.distribution(output).mean - target).square().mean().sqrt())
    if spread and gap > spread / 2 and (spread < 1 / _FARTHEST or gap > _FARTHEST):
        warnings.warn(
            f"The targets have a mean of {float(target.mean()):.3g} and a standard deviation of "
            f"{spread:.3g}, a scale far from that of the model's outputs, so training will fit "
            "them badly. Standardise them first.",
            stacklevel=3,
        )


def _warn_of_rate(best: Tensor, output: Tensor) -> None:
    """Warn if the log-rate that fits some counts `best` is far from the model's first outputs."""
    if (best - output).mean(0).abs().max() > math.log(_FARTHEST):
        warnings.warn(
            f"The counts have a log-rate near {float(best.mean()):.3g}, far from the model's "
            "outputs, so training will fit them badly. Start the last bias there, or give an "
            "exposure in units that bring the rate near 1.",
            stacklevel=4,
        )


def _train_with_early_stopping(
    descent: Descent, adam: Adam, epochs: Iterable[Minibatches], validation: Reader, patience: int
) -> None:
    """Train through the `epochs`, and leave the model at its least `validation` loss.

    After `patience` epochs with no gain, training returns to the best weights at a lower rate. Once
    the rate has been cut `_RATE_CUTS` times, it stops instead.
    """
    model, least, waited, cuts = descent.network.model, math.inf, 0, 0
    best = deepcopy(model.state_dict())
    for batches in epochs:
        for batch in batches:
            descent.step(batch, adam)
        waited += 1
        if (loss := descent.held_out_loss(validation)) < least:
            least, waited, best = loss, 0, deepcopy(model.state_dict())
        elif waited == patience:
            if cuts == _RATE_CUTS:
                break
            model.load_state_dict(best)
            adam.param_groups[0]["lr"] *= _RATE_FACTOR
            waited, cuts = 0, cuts + 1
    model.load_state_dict(best)
