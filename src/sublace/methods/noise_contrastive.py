"""Noise-contrastive priors, which ask for doubt at perturbed inputs (Hafner et al. 2019)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR

from sublace.base import randomness
from sublace.base.errors import SublaceError, positive_integer, positive_number
from sublace.base.progress import track_steps
from sublace.calibration.shifts import Shift, apply_own_shift, change_main_input, find_main_input
from sublace.curvature.passes import estimate_noise
from sublace.data.batch import Batch
from sublace.likelihoods import LikelihoodLike
from sublace.model.network import Forward
from sublace.posteriors.posterior import Posterior
from sublace.posteriors.weights import Report, WeightBackend, WeightDistribution
from sublace.priors import PriorPrecision, is_automatic, make_prior
from sublace.problem import Problem, open_problem
from sublace.training.contrast import ContrastiveDescent
from sublace.training.descent import WEIGHT_DECAY
from sublace.training.minibatches import Minibatches

_SURVEYED = 4096
_WIDTH_RATE = 0.1  # on the logarithms of the standard deviations


def noise_contrastive(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    input_noise: float | Shift = 0.5,
    output_std: float | None = None,
    strength: float = 0.01,
    steps: int = 2000,
    batch_size: int = 256,
    learning_rate: float = 0.01,
    prior_precision: PriorPrecision = "auto",
    forward: Forward | None = None,
    memory: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Posterior:
    """Train a regression to be unsure at perturbed copies of its inputs (Hafner et al. 2019).

    The last layer gets a Gaussian q, whose covariance is a diagonal plus ten directions, and a copy
    of the other layers is trained with it. For each example (x, y) and a perturbed input x', the
    loss adds to the negative ELBO the term `strength KL(N(y, output_std^2) || q(f(x')))`. On the
    data the likelihood outweighs that term. Beside them, the spread of the outputs f grows towards
    `output_std`.

    Args:
        model: A trained network that ends in an `nn.Linear`. It runs as in eval mode.
        likelihood: `"gaussian"` or `"student_t"`, or an instance of one. An unknown noise is
            estimated from the model's training residuals.
        input_noise: The standard deviation of the noise that is added to the first input, as a
            multiple of each entry's own over the data. Or a function that perturbs the inputs.
        output_std: The spread that is asked for, in the targets' units. By default it is each
            column's standard deviation.
        strength: The weight of a perturbed input beside a real one. Those that land among the data
            widen the prediction there too, to a variance near `strength^1/2 output_std noise`.
        steps: How many steps Adam takes. Its rate follows a cosine to zero.
        batch_size: The most examples in a step.
        learning_rate: Adam's first rate for the weights.
        prior_precision: That of all the weights, as numbers in any form that `laplace` takes.
            `"auto"` is a weight decay of 1e-4. A narrow prior holds the spread back.

    The other arguments are those of `laplace`.

    Returns:
        A posterior over the last layer, which also holds the other layers' new weights.

    Raises:
        SublaceError: If an argument is invalid, the targets are not real values, the model does
            not end in a linear layer, or training diverges.

    Examples:
        >>> import torch, sublace
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
        >>> x = torch.randn(30, 1)
        >>> model = sublace.train(model, (x, x.sin()), "gaussian", epochs=10)
        >>> posterior = sublace.noise_contrastive(model, (x, x.sin()), "gaussian", steps=10)
        >>> posterior.predict(x).epistemic.shape
        torch.Size([30, 1])
    """
    strength, steps = positive_number("strength", strength), positive_integer("steps", steps)
    rate = positive_number("learning_rate", learning_rate)
    if isinstance(prior_precision, str) and not is_automatic(prior_precision):
        raise SublaceError(f'There is no prior_precision="{prior_precision}" here. Give a number.')
    with open_problem(model, data, likelihood, forward, memory, seed, progress) as problem:
        if not problem.likelihood.in_target_units:
            raise SublaceError(
                f"A noise-contrastive prior is centred on the targets, and {problem.likelihood!r} "
                'has outputs in other units. Use "gaussian" or "student_t", or sublace.calibrate.'
            )
        network, sample = problem.network, problem.draw_batch(_SURVEYED)
        perturb = _plan_perturbation(problem, sample, input_noise)
        spread = _choose_spread(problem, sample, output_std)
        problem = replace(problem, likelihood=estimate_noise(problem, problem.data))
        batches = Minibatches(problem, batch_size)
        if is_automatic(prior_precision):
            prior_precision = WEIGHT_DECAY * batches.examples * problem.mean_weight
        every = problem.subset("all")
        prior = make_prior(network, every, prior_precision, None)
        descent = ContrastiveDescent(problem, prior, batches.examples, spread, strength)
        widths = {"params": [descent.log_widths], "lr": _WIDTH_RATE}
        groups: list[dict[str, Any]] = [
            {"params": [*descent.parameters.values(), descent.root]},
            widths,
        ]
        adam = torch.optim.Adam(groups, rate, betas=(0.9, 0.99), foreach=True)
        schedule, stream = CosineAnnealingLR(adam, steps), batches.forever()
        with descent.network.borrowed(descent.parameters):
            for step in track_steps(steps, "Noise-contrastive prior", progress):
                # The diagonal starts alone, which turns units such as ReLUs into detectors of gaps.
                descent.root.requires_grad_(step >= steps // 2)
                batch = next(stream)
                descent.step_with(batch, perturb(batch), adam)
                schedule.step()
        head, trained = descent.head, descent.trained_weights()
        mean = head.gather(trained) - head.gather(network.parameters)
        changes = WeightDistribution(mean, descent.log_widths.exp(), descent.root.detach())
        asked = f"a spread of {float(spread.mean()):.3g}, at a strength of {strength:g}"
        facts = {"prior": prior.describe(), "perturbed": asked}
        precisions = make_prior(network, head, prior.by_name(every), None).by_name(head)
        report = Report("Noise-contrastive", facts, precisions)
        fixed = {name: weight for name, weight in trained.items() if name not in head.names}
        likelihood = problem.likelihood
        return Posterior(WeightBackend.of(problem, likelihood, head, changes, report, fixed=fixed))


def _plan_perturbation(
    problem: Problem, sample: Batch, noise: float | Shift
) -> Callable[[Batch], Batch]:
    """Return a function that perturbs a batch's inputs, given a `sample` of the training data."""
    if callable(noise):
        return lambda batch: apply_own_shift(noise, batch, problem.runner)
    main, random = find_main_input(sample), randomness.generator()
    if main is None or not main.is_floating_point() or not (main != main[:1]).any():
        raise SublaceError(
            "The first input is constant or not floating-point, so it has no spread to scale a "
            "noise by. Pass as input_noise a function that perturbs the inputs."
        )
    assert random is not None
    widths = positive_number("input_noise", noise) * main.double().std(0)

    def add_noise(values: Tensor, _: torch.Generator) -> Tensor:
        own = widths if widths.shape == values.shape[1:] else widths.mean()  # of another length
        return values + randomness.normal(*values.shape).to(values) * own.to(values)

    return lambda batch: change_main_input(add_noise, batch, random)


def _choose_spread(problem: Problem, sample: Batch, given: float | None) -> Tensor:
    """Return the standard deviation to ask for, as one for all the columns or one for each."""
    if given is not None:
        return torch.tensor([positive_number("output_std", given)])
    likelihood, runner = problem.likelihood, problem.runner
    chunks = runner.forward_chunks([sample], problem.budget)
    targets = [likelihood.check_targets(runner(c).to(problem.network.dtype), c) for c in chunks]
    spread = likelihood.by_column(torch.cat(targets)).std(0, correction=0)
    if not spread.all():
        raise SublaceError("A column of the targets is constant. Give its spread as output_std.")
    return spread
