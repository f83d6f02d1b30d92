"""Calibration that holds when the data shift, for any posterior or a bare model."""

from dataclasses import replace
from typing import Any

from torch import nn

from sublace.base.errors import SublaceError, non_negative_integer
from sublace.base.memory import budget
from sublace.base.ranks import Ranks
from sublace.calibration.shifts import Shifts, check_shifts
from sublace.data.batch import Batch
from sublace.data.overlap import Overlap
from sublace.likelihoods import LikelihoodLike, as_likelihood
from sublace.likelihoods.term import Term
from sublace.model.network import Forward
from sublace.model.reader import Reader
from sublace.posteriors.agreement import require_same, with_first_ranks_steps
from sublace.posteriors.base import FittedModel, PosteriorBackend
from sublace.posteriors.calibrating import calibrate_backend
from sublace.posteriors.ensemble import EnsembleBackend
from sublace.posteriors.networks import PointEstimate
from sublace.posteriors.posterior import Posterior
from sublace.prediction.options import Options
from sublace.prediction.prediction import Prediction
from sublace.problem import Problem, read_shard


def calibrate(
    subject: Posterior | nn.Module,
    validation: Any,
    likelihood: LikelihoodLike | None = None,
    *,
    data: Any = None,
    shifts: Shifts = "auto",
    forward: Forward | None = None,
    memory: float | None = None,
    process_group: Any = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Posterior:
    """Correct a posterior's predictions for each input, and give them guarantees.

    One forward pass measures how far an input's activations lie from the training data's. For a
    classifier, a linear map takes those distances to a temperature T and a weight w, in
    `(1 - w) softmax(logits / T) + w uniform`. It is fitted to half of the validation data and to
    changed copies of them (Tomani et al. 2021). A regression is mixed with the targets' marginal
    distribution as the distances grow. The other half sets the thresholds of `Prediction.sets`,
    `accept`, `familiarity` and conformal intervals (Vovk et al. 2005).

    The likeliest class, a regression's `mean` and the moments of the raw outputs do not change.

    Args:
        subject: A posterior, whose earlier calibration is replaced, or a trained model.
        validation: Labelled data that the model was not trained on, in any form that `laplace`
            takes. Up to 10,000 examples are used. With few, it stays near a plain scale.
        likelihood: For a model, as for `laplace`. A posterior has its own.
        data: The labelled training data. Without them, a third of `validation` stands in.
        shifts: The changes that a classifier is prepared for. `"auto"` chooses some for tables,
            images or text, and None makes none. A list holds your own functions from a batch's
            inputs to changed inputs with the same targets, and may hold `"auto"` too. A regression
            uses only your own.
        forward: For a model, as for `laplace`.
        memory: A budget in bytes for working memory.
        process_group: As for `laplace`. Every rank passes the same `subject`.
        seed: Seeds the division of the rows and the changes.
        progress: Whether to show a progress bar. By default it shows in a terminal or notebook.

    Returns:
        A new posterior, which saves its calibration with it.

    Raises:
        SublaceError: If an argument is invalid, a shift changes the form of the inputs, or the
            validation data are too few to divide.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(4, 3), torch.randn(90, 4)
        >>> posterior = sublace.calibrate(model, (x, model(x).argmax(1)), "categorical")
        >>> prediction = posterior.predict(torch.randn(5, 4))
        >>> prediction.sets(0.9).shape, prediction.familiarity.shape
        (torch.Size([5, 3]), torch.Size([5]))
    """
    with (ranks := Ranks(process_group)).together():
        listed, seed = check_shifts(shifts), non_negative_integer("seed", seed)
        backend = _as_backend(subject, likelihood, forward)
    runner = backend.fitted.runner
    with ranks.together(), backend.fitted.checked(seed):
        backend.fitted.check(thoroughly=True)
        require_same(backend, ranks)
        ranks.agree((seed, list(map(callable, listed))), "seed or shifts", "Pass the same.")
        held_out = read_shard(validation, runner, ranks, None, "the validation data")
        if held_out is None:
            raise SublaceError("The validation data are None. Pass (inputs, targets), or a loader.")
        backend = backend.infer_settings(held_out.first)
        if type(backend) is PointEstimate:
            backend = replace(backend, arity=held_out.first.arity)
        training = read_shard(data, runner, ranks, None, "the data") or held_out
        if runner.input_form is None:
            runner.remember_form(held_out.first)
        has_data = training is not held_out
        training.overlap = Overlap(held_out) if has_data else None
        limit = budget(memory, runner.network.device)
        problem = Problem(
            runner,
            training,
            backend.likelihood,
            limit,
            seed,
            False if ranks.rank else progress,
            ranks,
            validation=held_out,
            reference=None,
            sampling=False,
        )
        backend = _estimate_noise(backend.without_adaptive_steps(), held_out, ranks)
        backend = calibrate_backend(backend, problem, listed, has_data, scale_noise=True)
        backend, examples = with_first_ranks_steps(backend, ranks), problem.count(held_out)
    if not any(step.adaptive for step in backend.steps):
        raise SublaceError(
            f"The validation data have {examples} examples, which cannot be divided "
            "between the fit and the guarantees. Pass at least 6, and a few hundred if you can. A "
            "model that takes only whole batches needs at least 3 of those."
        )
    return Posterior(backend)


def _as_backend(
    subject: Posterior | nn.Module, likelihood: LikelihoodLike | None, forward: Forward | None
) -> PosteriorBackend:
    """Return a posterior's backend, or one for a bare model."""
    if isinstance(subject, Posterior):
        agrees = likelihood is None or as_likelihood(likelihood).could_become(subject.likelihood)
        if forward is not None or not agrees:
            raise SublaceError("A posterior has its own likelihood and forward. Leave them out.")
        return subject._backend
    if likelihood is None:
        raise SublaceError(
            'A bare model needs its likelihood, such as "categorical" or "gaussian".'
        )
    likelihood = as_likelihood(likelihood)
    return PointEstimate(FittedModel.wrap(subject, forward, likelihood), likelihood, 1)


def _estimate_noise(
    backend: PosteriorBackend, validation: Reader, ranks: Ranks
) -> PosteriorBackend:
    """Give a posterior, or an ensemble's members, a noise that was never given nor estimated."""
    if isinstance(backend, EnsembleBackend):
        members = [_estimate_noise(member, validation, ranks) for member in backend.members]
        return replace(backend.of(members), steps=backend.steps)
    likelihood = backend.likelihood
    if not likelihood.needs_noise or (residuals := likelihood.start_residuals()) is None:
        return backend

    def visit(batch: Batch, prediction: Prediction) -> None:
        output = prediction.output_mean
        residuals.add(output, Term.of(likelihood, output, batch))

    if validation.examples != 0:  # a rank's shard may be empty
        backend.predict_chunks(validation, Options(), visit)
    residuals.sum_over_ranks(ranks)
    return replace(backend, likelihood=residuals.estimate())
