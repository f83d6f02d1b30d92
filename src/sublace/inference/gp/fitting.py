"""Training of a Gaussian process, by maximising a variational bound on its marginal likelihood.

`bound = sum of E_q(log p(target | f)) - KL(q || prior)`

Here q is the Gaussian over the process's values at the inducing points, and f its output at an
example. Natural gradient steps on q alternate with Adam's on all else (Salimbeni et al. 2018). For
Gaussian noise and data that fit one batch, a step of length one makes q optimal, so Adam climbs the
collapsed bound of Titsias (2009).
"""

import math
from itertools import islice

import torch
from linear_operator.utils.errors import NanError, NotPSDError
from sklearn.cluster import kmeans_plusplus
from torch import Tensor
from torch.optim.lr_scheduler import CosineAnnealingLR

from sublace.base import memory
from sublace.base.progress import track_steps
from sublace.base.randomness import OwnDrawsWhileNeeded, generator, normal
from sublace.data.batch import Batch
from sublace.data.scaling import Scaling
from sublace.inference.gp.columns import as_columns, restore_moments, standardise_inputs
from sublace.inference.gp.process import Process
from sublace.inference.gp.survey import Survey
from sublace.likelihoods import Likelihood
from sublace.likelihoods.term import Term
from sublace.problem import Problem
from sublace.training.descent import Descent, DivergedError, take_step
from sublace.training.minibatches import Minibatches, double_if_single

# In standard deviations of the targets.
_FIRST_NOISE = 0.2
_LEAST_NOISE = 1e-3
# In standard deviations of the inputs: how far the inducing points start from examples, and how far
# they are moved at the end, since the bound draws them onto isolated examples.
_SCATTER = 0.05
_LAST_SCATTER = 0.01
_POINTS_RATE = 0.2  # as a share of the hyperparameters'
_NATURAL_RATE = 0.25
_SETTLING_STEPS = 20
_PAIRS = 8
_ANCHORS = 64


class ProcessTrainer:
    """A Gaussian process in training, with its noise if that is unknown.

    Args:
        problem: The training data, and the network that makes the kernel's inputs.
        survey: What a first pass over the data found.
        kernel: The kernel's name.
        points: The most inducing points.
        size: The most examples in a step.
        deep: Whether a copy of the network is trained too, as `features`.
    """

    def __init__(
        self, problem: Problem, survey: Survey, kernel: str, points: int, size: int, deep: bool
    ) -> None:
        self._problem, self._survey = problem, survey
        self.batches = Minibatches(problem, size)
        self.features = Descent(problem, problem.network.candidates) if deep else None
        self.inputs = survey.inputs
        # While features train, they are standardised anew on these examples at every step.
        # Otherwise they drift away from the inducing points, and all is explained as noise.
        anchors = problem.sample(_ANCHORS) if deep else []
        self._anchors = list(problem.runner.chunks(anchors, lambda _: _ANCHORS))
        likelihood, outputs = survey.likelihood, math.prod(survey.shape)
        points = min(points, len(survey.sample))
        memory.require(
            96 * outputs * points * (points + min(size, self.batches.examples)),
            survey.sample.device,
            f"A Gaussian process with {outputs:,} outputs and {points:,} inducing points",
            "Lower inducing or batch_size.",
        )
        shared = not likelihood.in_target_units  # the classes have one kernel
        self.process = Process(kernel, _place_points(survey.sample, points), outputs, shared)
        self._conjugate, self._drawing = likelihood.conjugate, OwnDrawsWhileNeeded()
        self._log_noise = None
        if likelihood.needs_noise:
            self._log_noise = survey.sample.new_full((outputs,), math.log(_FIRST_NOISE))
            self._log_noise.requires_grad_()

    def likelihood(self) -> Likelihood:
        """Return the likelihood, with any noise that is being learnt at its present value."""
        if self._log_noise is None:
            return self._survey.likelihood
        noise = (self._log_noise.exp() + _LEAST_NOISE) * self._survey.outputs.scale
        return self._survey.likelihood.with_settings(noise=noise.cpu())

    def run(self, steps: int, rate: float, feature_rate: float) -> float:
        """Train for `steps` steps, and return the final bound on all the data.

        `rate` is Adam's rate for the hyperparameters, and `feature_rate` that for the features.
        """
        try:
            self._train(steps, rate, feature_rate)
            points = self.process.tensors()["points"]
            points += _LAST_SCATTER * normal(*points.shape).to(points)
            self._settle_inducing_values()
            sums = (float(self._expected_log_prob(b)) * len(b) for b in self.batches.each_once())
            return sum(sums) - float(self.process.kl_divergence())
        except (NanError, NotPSDError) as error:
            raise _divergence_error() from error

    def _train(self, steps: int, rate: float, feature_rate: float) -> None:
        """Alternate natural gradient steps on the inducing values with Adam's on all else."""
        tensors = self.process.tensors()
        logarithms = [tensors["log_scale"], tensors["log_columns"], self._log_noise]
        groups = [
            {"params": [each for each in logarithms if each is not None], "lr": rate},
            {"params": [tensors["points"]], "lr": rate * _POINTS_RATE},
        ]
        if self.features is not None:
            groups.append({"params": list(self.features.parameters.values()), "lr": feature_rate})
        # A short memory, since the first gradients dwarf the later ones.
        optimiser = torch.optim.Adam(groups, betas=(0.8, 0.9), maximize=True)
        schedule, batches = CosineAnnealingLR(optimiser, steps), self.batches.forever()
        learnt = [parameter for group in optimiser.param_groups for parameter in group["params"]]
        exact = self._conjugate and len(self.batches) == 1
        for step in track_steps(steps, "Gaussian process", self._problem.progress):
            whole = exact or (self._conjugate and not step)
            self._take_natural_step(next(batches), 1 if whole else _NATURAL_RATE)
            optimiser.zero_grad()
            with torch.enable_grad():  # on another batch, to which q has not just been fitted
                self._estimate_bound(next(batches)).backward(inputs=learnt)
            take_step(optimiser)
            schedule.step()

    def _settle_inducing_values(self) -> None:
        """Fix the features and their scaling, and fit the inducing values to all the data.

        This averages natural gradient steps, which for Gaussian noise gives the optimum.
        """
        if self.features is not None:
            for module in self.features.network.model.modules():
                module.training = False
        self.inputs, self._anchors = self._input_scaling(), []
        steps, seen = len(self.batches), 0.0
        if not self._conjugate:
            steps = max(steps, _SETTLING_STEPS)
            seen = self.batches.examples / len(self.batches) / _NATURAL_RATE
        epochs = (batch for _ in range(steps) for batch in self.batches.each_once())
        for batch in islice(epochs, steps):
            seen += len(batch)
            self._take_natural_step(batch, len(batch) / seen)

    def _take_natural_step(self, batch: Batch, rate: float) -> None:
        """Move the inducing values' Gaussian by `rate` times the bound's natural gradient."""
        natural = list(self.process.variational_parameters())
        with torch.enable_grad():
            gradients = torch.autograd.grad(self._estimate_bound(batch), natural)
        for parameter, gradient in zip(natural, gradients, strict=True):
            parameter.add_(gradient, alpha=rate)

    def _estimate_bound(self, batch: Batch) -> Tensor:
        """Return the variational bound for all the data, as estimated from one batch."""
        expected = self._expected_log_prob(batch) * self.batches.examples
        bound = expected - self.process.kl_divergence()
        if not bound.isfinite():
            raise _divergence_error()
        return bound

    def _expected_log_prob(self, batch: Batch) -> Tensor:
        """Return the log-likelihood expected under the process, as a mean over a batch."""
        batch = double_if_single(self._problem.runner, batch)
        survey, likelihood = self._survey, self.likelihood()
        points = standardise_inputs(self._compute_columns(batch), self._input_scaling())
        with self._drawing():  # GPyTorch draws its first inducing values
            moments = restore_moments(survey.outputs, *self.process.marginals(points))
        mean, variance = (each.reshape(len(batch), *survey.shape) for each in moments)
        if not mean.isfinite().all():
            raise _divergence_error()
        term = Term.of(likelihood, mean.detach(), batch)
        if self._conjugate:  # one standard deviation either way is exact for a quadratic
            noise = torch.ones_like(mean)[None]
        else:
            noise = normal(_PAIRS, *mean.shape).to(mean)
            if variance.requires_grad:
                # The true gradient is negative, and a positive estimate could leave q improper.
                variance.register_hook(lambda gradient: gradient.clamp(max=0))
        draws = mean + torch.cat([noise, -noise]) * variance.sqrt()  # (draw, example, *output)
        return term.log_probs(draws.flatten(0, 1)).mean()

    def _input_scaling(self) -> Scaling[Tensor]:
        """Return the scaling of the kernel's inputs, measured anew while the features train."""
        if not self._anchors:
            return self.inputs
        batches = (double_if_single(self._problem.runner, batch) for batch in self._anchors)
        return Scaling.of(torch.cat(list(map(self._compute_columns, batches))), pooled=True)

    def _compute_columns(self, batch: Batch) -> Tensor:
        """Return a batch's (example, column) inputs to the kernel, before they are standardised."""
        if self.features is None:
            return self._problem.network.run_unguarded(self._problem.runner.inputs(batch)).detach()
        return as_columns(self.features.run(batch))


def _place_points(sample: Tensor, count: int) -> Tensor:
    """Return `count` first inducing points, spread over an (example, column) `sample`.

    They are seeded as for k-means (Arthur and Vassilvitskii 2007), then moved off the examples.
    """
    seed = int(torch.randint(2**31, (), generator=generator()))
    rows = kmeans_plusplus(sample.cpu().numpy(), count, random_state=seed)[1].tolist()
    return sample[rows] + _SCATTER * normal(count, sample.shape[1]).to(sample)


def _divergence_error() -> DivergedError:
    """Return the error for a fit whose numbers are no longer finite or positive definite."""
    return DivergedError(
        "The Gaussian process diverged. Lower learning_rate, or feature_learning_rate."
    )
