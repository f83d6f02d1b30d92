"""The uncertainty of generated tokens, from one reading of the finished texts for each draw."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sublace.base import memory
from sublace.base.errors import SublaceError
from sublace.base.isolation import isolated
from sublace.base.progress import track_examples
from sublace.calibration.step import apply_steps
from sublace.data.batch import Batch
from sublace.integrations.answers import Answers, Chosen
from sublace.integrations.logits import LogitChanges
from sublace.likelihoods.predictive import Predictive
from sublace.model.outputs import Outputs
from sublace.model.recorder import recording_passes
from sublace.posteriors.base import PosteriorBackend
from sublace.posteriors.laplace import LaplaceBackend
from sublace.prediction.options import Options
from sublace.prediction.prediction import apply_link


@dataclass(frozen=True, eq=False)
class GenerationScores:
    """The uncertainty of generated text, from `score_generation`.

    A token's fields are (answer, token), and zero after the answer's end. An answer's are
    (answer,). Logarithms are natural. Calibration changes `log_prob` and `total`, and the others
    describe the raw logits. None knows of the temperature or the penalties of decoding.
    """

    tokens: Tensor
    """The generated ids, without the prompts."""
    mask: Tensor
    """Booleans that are true for the tokens of each answer, up to the one that ends it."""
    log_prob: Tensor
    """The predictive log-probability of each token, given the text before it."""
    total: Tensor
    """The entropy of the predictive distribution at each token."""
    epistemic: Tensor
    """The mutual information between each token and the weights, which is at most `total`.

    For a Laplace posterior it is taken to second order in the logits.
    """
    log_prob_var: Tensor
    """The variance, over the weights, of each token's log-probability."""
    answer_log_prob_var: Tensor
    """The variance of each answer's log-probability, with the covariances between its tokens."""

    @property
    def answer_log_prob(self) -> Tensor:
        """The sum of `log_prob` over each answer."""
        return self.log_prob.sum(1)

    @property
    def answer_total(self) -> Tensor:
        """The sum of `total` over each answer."""
        return self.total.sum(1)

    @property
    def answer_epistemic(self) -> Tensor:
        """The sum of `epistemic` over each answer."""
        return self.epistemic.sum(1)


def score_answers(
    backend: PosteriorBackend, answers: Answers, options: Options
) -> GenerationScores:
    """Score the answers under any posterior that is linearised, or runs sampled networks."""
    runner, device = backend.fitted.runner, backend.fitted.network.device
    budget, count = memory.budget(options.memory, device), options.samples or 1
    if _reads_layers(backend):  # whose means over the positions must be as they were in its fit
        answers = replace(answers, trims=False)
    with isolated(device, options.seed):
        with backend.fitted.in_use(options.seed):
            _check_output(backend, answers, runner.footprint(batch := answers.batch()).output)
            # The graphs of the forward and the backward pass take about four times the activations.
            held = 4 if isinstance(backend, LaplaceBackend) else count
            chunks = list(runner.forward_chunks([batch], budget // 4, held))
        tracked = track_examples(chunks, "Scoring", len(batch), options.progress)
        if isinstance(backend, LaplaceBackend):
            parts = list(_score_linearised(backend, tracked, answers, options, budget))
        else:
            parts = [_score_by_draws(backend, chunk, answers, options) for chunk in tracked]
        columns = map(torch.cat, zip(*parts, strict=True))
        return GenerationScores(answers.tokens.to(device), answers.mask.to(device), *columns)


def _score_linearised(
    backend: LaplaceBackend,
    chunks: Iterable[Batch],
    answers: Answers,
    options: Options,
    budget: int,
) -> Iterator[list[Tensor]]:
    """Yield each chunk's scores under a Laplace posterior, as `_collect` lists them."""
    runner, likelihood, reads = backend.fitted.runner, backend.likelihood, _reads_layers(backend)
    steps = [step for step in backend.steps if reads or not step.reads_inputs]
    reader = next((step for step in steps if step.reads_inputs), None)
    with backend.in_use(options.seed) as fit:
        changes = LogitChanges(fit.structure, options.samples or 1, options.seed, budget)
        for chunk in chunks:
            with recording_passes(reader.watched_layers if reader else None):
                trace = fit.linearisation.trace(chunk)
                features = reader.observe(runner, likelihood, chunk) if reader else None
            chosen = answers.choose(chunk, trace.output)
            spread, whole = changes.measure(trace, chosen)
            mean = chosen.at(trace.output)
            var = spread.shared.clamp(min=0)[..., None].expand_as(mean)
            groups = likelihood.output_groups(mean).to(mean.device)
            linked = apply_link("glm", Outputs(mean, var, groups, None, var), likelihood, options)
            log_probs = apply_steps(
                steps, replace(linked, _features=features)
            )._predictive.log_probs
            yield _collect(chosen, log_probs, spread.expected / 2, spread.own, whole)


def _collect(
    chosen: Chosen, log_probs: Tensor, information: Tensor, variance: Tensor, whole: Tensor
) -> list[Tensor]:
    """Return a chunk's scores in the order of the fields of `GenerationScores`."""
    total = _entropy(log_probs.exp()).where(chosen.mask, 0)
    return [chosen.pick(log_probs), total, information.clamp(min=0).minimum(total), variance, whole]


def _entropy(probs: Tensor) -> Tensor:
    """Return the entropy in nats over the last axis."""
    entropy: Tensor = torch.special.entr(probs).sum(-1)
    return entropy


def _reads_layers(backend: PosteriorBackend) -> bool:
    """Say whether the probabilities, and not just the novelty, depend on the inner activations."""
    corrected = any(step.adaptive and not step.reads_inputs for step in backend.steps)
    return corrected or any(map(_reads_layers, getattr(backend, "members", ())))


def _score_by_draws(
    backend: PosteriorBackend, chunk: Batch, answers: Answers, options: Options
) -> list[Tensor]:
    """Return a chunk's scores from the sampled networks of a posterior that is not linearised."""
    prediction = backend.predict(chunk.inputs, replace(options, progress=False), False)
    chosen = answers.choose(chunk, prediction.output_mean)
    mean, entropy = (prediction.output_mean.new_zeros(()) for _ in range(2))
    own, weights = [], []
    for weight, logits in _weigh_draws(prediction._predictive, 1.0):
        log_probs = chosen.at(logits).to(mean).log_softmax(-1)
        probs = log_probs.exp()
        mean, entropy = mean + weight * probs, entropy + weight * _entropy(probs)
        own.append(chosen.pick(log_probs))
        weights.append(weight)
    draws, shares = torch.stack(own, -1), mean.new_tensor(weights)  # (answer, token, draw)
    gaps = draws - (draws @ shares)[..., None]
    variances = gaps.square() @ shares, gaps.sum(1).square() @ shares
    predictive = chosen.at(prediction._predictive.log_probs)
    return _collect(chosen, predictive, _entropy(mean) - entropy, *variances)


def _weigh_draws(predictive: Predictive, weight: float) -> Iterator[tuple[float, Tensor]]:
    """Yield the logits of each sampled network, with its share of the `weight`."""
    predictive = getattr(predictive, "before", predictive)  # which a calibration corrects
    if members := getattr(predictive, "members", None):
        for member in members:
            yield from _weigh_draws(member, weight / len(members))
    elif (draws := predictive.outputs.draws) is not None:
        yield from ((weight / draws.shape[1], each) for each in draws.unbind(1))
    else:
        raise SublaceError(
            "This posterior is neither a Laplace posterior nor made of sampled networks. For an "
            "ensemble of Laplace posteriors, score the text under each member."
        )


def _check_output(backend: PosteriorBackend, answers: Answers, output: Tensor) -> None:
    """Refuse a posterior whose `output` for one text is not a token's logits at each position."""
    likelihood, trimmed = backend.likelihood, answers.positions - int(answers.starts.min())
    fits = output.dim() == 3 and output.shape[1] >= (
        trimmed if answers.trims else answers.positions
    )
    if not fits or not likelihood.shift_invariant or getattr(likelihood, "dim", 2) == 1:
        raise SublaceError(
            f"For a text of {answers.positions} tokens the posterior has outputs of shape "
            f"{tuple(output.shape[1:])}, under {likelihood!r}. Fit it with the categorical "
            "likelihood to all the model's (position, vocabulary) logits."
        )
    ids = answers.tokens[answers.mask]
    if ids.min() < 0 or ids.max() >= output.shape[2]:
        raise SublaceError(
            f"The answers hold ids outside the model's vocabulary of {output.shape[2]:,}. Pass "
            "sequences that this model generated."
        )
