"""The last check of every fit: does the posterior predict its own training data sensibly?

It catches what no check of the arguments can, such as targets in other units than the outputs.
"""

import warnings
from collections import defaultdict
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from sublace.calibration.rows import count_rows, thin_rows
from sublace.data.batch import Batch, Known
from sublace.data.remembered import Scored
from sublace.likelihoods.shapes import for_each_output
from sublace.likelihoods.term import Term
from sublace.posteriors.base import PosteriorBackend
from sublace.prediction.options import Options
from sublace.prediction.prediction import Prediction
from sublace.problem import Problem

# A weak signal or a rare class may not show in the first sample, so a second one must confirm it.
_NETWORK_ROWS = 256, 20_000
_POSTERIOR_ROWS = 2, 32
_FEWEST_ROWS = 16
_DRAWS = 16
# A posterior is far worse than its network if it loses this many nats for each target.
_MOST_LOSS = 0.5
# No exact posterior of a regression has more variance at a training example than the noise has.
_MOST_LEVERAGE = 1.0
# Residuals of this many error bars show that the bars are too small.
_MOST_ERROR = 2.0


def warn_if_unsound(backend: PosteriorBackend, problem: Problem, has_network: bool = True) -> None:
    """Warn if the network is no better than a constant, or the posterior far worse than it.

    A posterior that has no network of its own is itself set beside the constant.
    """
    method, seed, budget = "map" if has_network else "auto", problem.seed, problem.budget
    options = Options(method, seed=seed, memory=budget, progress=False)
    most_rows = budget // (16 * problem.sample_output.nbytes)

    @cache
    def sample() -> list[Batch]:
        drawn = problem.sample(_NETWORK_ROWS[0])
        return thin_rows(drawn, problem, most_rows) if count_rows(drawn) >= _FEWEST_ROWS else []

    # The fit of a linearised network has seen these outputs already.
    own = backend.linearised and backend.fitted.runner is problem.runner and problem.ranks.size == 1
    if own and has_network and (seen := problem.remembered.whole):
        enough = sum(len(output) for output, *_ in seen) >= _FEWEST_ROWS
        message = _compare_with_constant(backend, seen if enough else [])
    else:
        message = _compare_with_constant(backend, _score(backend, sample(), options))
        if any(problem.ranks.gather(bool(message), "checking")):
            count = min(_NETWORK_ROWS[1], max(_FEWEST_ROWS, most_rows))
            more = problem.draw_rows(problem.data, count)
            message = message and _compare_with_constant(backend, _score(backend, more, options))
    if has_network and not message and sample():
        affordable = problem.affordable_rows / (16 * problem.sample_output.numel())
        few = thin_rows(sample(), problem, np.clip(affordable, *_POSTERIOR_ROWS))
        options = replace(options, method="auto", samples=_DRAWS)
        message = _compare_with_network(backend, few, options)
    if message:
        warnings.warn(message, stacklevel=1)


def _score(backend: PosteriorBackend, sample: list[Batch], options: Options) -> list[Scored]:
    """Return the mean outputs and the checked targets of each chunk of a sample."""
    scored: list[Scored] = []

    def visit(batch: Batch, prediction: Prediction) -> None:
        output = prediction.output_mean
        scored.append((output, backend.likelihood.check_targets(output, batch), batch.known))

    if sample:
        backend.predict_chunks(sample, options, visit)
    return scored


def _compare_with_constant(backend: PosteriorBackend, scored: list[Scored]) -> str:
    """Return a warning if a constant explains some targets as well as the network's outputs do."""
    if not scored:
        return ""
    likelihood, by_shape = backend.likelihood, defaultdict(list)
    for output, target, known in scored:
        by_shape[output.shape[1:], target.shape[1:]].append((output, target, known))
    alike = max(by_shape.values(), key=lambda chunks: sum(len(output) for output, *_ in chunks))
    outputs, targets, knowns = zip(*alike, strict=True)
    output, target, known = torch.cat(outputs), torch.cat(targets), Known.join(knowns)
    if likelihood.count_observations(target) < _FEWEST_ROWS or len(output) < _FEWEST_ROWS // 2:
        return ""
    unread = likelihood.tunable == "logits" and not backend.fitted.network.results.probabilities
    if unread and 0 <= output.min() <= output.max() - 0.5 <= 0.5:
        return (
            "The model's outputs lie between 0 and 1 like probabilities, but are read as logits, "
            "since no softmax or sigmoid gave them. Pass forward= to return the logits."
        )
    term = Term.around(likelihood, output, target, known)
    constant = term.likelihood.best_constant(output, term.target)
    if not term.log_probs(constant).sum() >= term.log_probs(output).sum():
        return "" if known.noise is None else _compare_with_bars(output, term, known.noise)
    cause = (
        "It may be untrained or trained with class weights, which the likelihood should then have. "
        "Or its targets may be shuffled, shifted or numbered differently."
    )
    if likelihood.in_target_units:
        cause = (
            f"Its outputs are {_describe_scale(output)}, and targets {_describe_scale(target)}. "
            "It may be untrained, or trained on targets of another scale."
        )
    return f"The network predicts its training data no better than a constant does. {cause}"


def _compare_with_bars(output: Tensor, term: Term, bars: Tensor) -> str:
    """Return a warning if the residuals are far larger than the targets' error bars."""
    errors = ((term.target - output) / for_each_output(bars, output)).abs()
    typical = float((errors if term.weight is None else errors[term.weight > 0]).median()) / 0.6745
    if typical <= _MOST_ERROR:
        return ""
    return (
        f"The residuals are typically {typical:.2g} times their error bars, so the posterior is "
        "too sure. Add the scatter that the bars leave out to them, in quadrature."
    )


def _compare_with_network(backend: PosteriorBackend, few: list[Batch], options: Options) -> str:
    """Return a warning if the posterior explains a few examples far worse than the network does."""
    likelihood, losses, leverages = backend.likelihood, [], []

    def visit(batch: Batch, prediction: Prediction) -> None:
        output = backend.fitted.runner(batch).to(prediction.output_mean)
        target = likelihood.check_targets(output, batch)
        term = Term.around(likelihood, output, target, batch.known)
        lost = term.likelihood.log_prob(output, target) - prediction._predictive.log_prob(target)
        labels = max(1, likelihood.count_observations(target)) / len(target)
        losses.append(lost / (target[0].numel() if likelihood.in_target_units else labels))
        if likelihood.conjugate and backend.linearised:
            weight = 1 if term.weight is None else for_each_output(term.weight, output)
            leverages.append((weight * prediction.epistemic / prediction.aleatoric).flatten())

    backend.without_adaptive_steps().predict_chunks(few, options, visit)
    lost = torch.cat(losses).double()
    remedy = 'subnetwork with a larger size, structure="full" or curvature="ggn"'
    if leverages and (leverage := float(torch.cat(leverages).mean())) > _MOST_LEVERAGE:
        return (
            f"The posterior's variance on its training data is {leverage:.2g} times the noise's, "
            f"which an exact one never exceeds. The approximation is too coarse: try {remedy}."
        )
    if float(lost.mean() - lost.std(correction=0) / len(lost) ** 0.5) <= _MOST_LOSS:
        return ""
    return (
        f"The posterior predicts its training data far worse than the network does, by "
        f"{float(lost.mean()):.2g} nats a target. It is probably too wide: try a larger "
        "prior_precision, a smaller subset, or for a trained posterior a lower learning_rate."
    )


def _describe_scale(values: Tensor) -> str:
    """Give the mean and the standard deviation of some values, in words."""
    return f"{float(values.mean()):.3g} ± {float(values.std()):.3g}"
