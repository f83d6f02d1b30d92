"""Scores any prior and scale on some labelled data, after one pass over them."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from sublace.base.progress import track_examples
from sublace.calibration import Scale, Step
from sublace.calibration.step import apply_steps
from sublace.curvature.passes import check_finite, check_observed, score_term, tally_outputs
from sublace.data.batch import Batch, Known
from sublace.data.reservoir import thin_batches
from sublace.likelihoods import Likelihood
from sublace.likelihoods.term import Term
from sublace.model.outputs import COUPLED_OUTPUTS, Outputs
from sublace.prediction.options import Options
from sublace.prediction.prediction import Prediction, apply_link
from sublace.prediction.variances import variances_under_priors
from sublace.problem import Problem
from sublace.structures.record import Fit, NoveltyBaseline

# Powers of ten on the prior's precision. In between, the log variance is interpolated.
_AROUND = (-2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0)
_ABOVE = (0.0, 1.5, 3.0, 4.5, 6.0)
_MOST_OUTPUTS = 2**22
_MOST_TRAINING_EXAMPLES = 1000
_TUNABLE = ("noise", "predicted noise", "logits")
_USUAL = 0.99
_FEWEST_OBSERVATIONS = 10
_WORST_LOSS = 1e30


@dataclass(frozen=True)
class Setting:
    """A candidate change to a fit's prior and to the scale of its predictions."""

    factor: float = 1.0
    """The factor on the prior's precision, relative to the curvature."""
    scale: float = 1.0
    """The factor on a classifier's logits, or on a regression's noise."""


class _Examples:
    """Examples whose outputs have one shape, with their variances under several priors.

    Each chunk holds outputs, targets, (example, prior, output) variances, the (example,) mean
    variances for novelty, and what else is known of the targets. Prior i has 10 ** exponents[i]
    times the fit's precision.
    """

    def __init__(
        self, chunks: Iterable[Sequence[Any]], exponents: Sequence[float], fit: Fit
    ) -> None:
        from scipy.interpolate import PchipInterpolator  # slow to import

        *columns, known = zip(*chunks, strict=True)
        output, target, variances, self.for_novelty = map(torch.cat, columns)
        self.known = Known.join(known)
        self.output, self.target = output.double(), target
        if not fit.likelihood.portable:
            device = fit.linearisation.runner.network.device
            self.output, self.target = output.to(device), target.to(device)
        check_finite(variances)
        # (example, prior, output)
        logs = variances[:, : len(exponents)].double().clamp(min=1e-300).log().numpy()
        self._range = exponents[0], exponents[-1]
        self._curve = PchipInterpolator(exponents, logs, axis=1) if len(exponents) > 1 else None
        self._first = logs[:, 0]

    def variances(self, factor: float) -> Tensor:
        """Interpolate the (example, output) variances at `factor` times the prior's precision."""
        exponent = np.clip(np.log10(factor), *self._range)
        return torch.from_numpy(self._curve(exponent) if self._curve else self._first).exp()

    def predict(self, likelihood: Likelihood, variances: Tensor) -> Prediction:
        """Predict through the default link, from (example, output or 1) centred variances."""
        mean = self.output
        var = variances.to(mean).expand(len(mean), mean[0].numel()).reshape(mean.shape)
        groups = likelihood.output_groups(mean).to(mean.device)
        outputs = Outputs(mean, var, groups, centred_var=var)
        return apply_link("glm", outputs, likelihood.given(self.known), Options())


class TuningObjective:
    """The loss of a fit's predictions on labelled data, as a function of a `Setting`.

    One pass over `batches` takes the outputs' variances under 10 ** exponent times the prior's
    precision, for each of the `exponents`, with about `probes` backward passes an example. Other
    priors are interpolated. The prior may change only if `free_prior`. Where the outputs are many,
    only a sample of examples with about 4 million of them counts.
    """

    def __init__(
        self,
        fit: Fit,
        problem: Problem,
        batches: Iterable[Batch],
        probes: int,
        exponents: Sequence[float],
        free_prior: bool,
    ) -> None:
        self._fit, self._problem, self.free_prior = fit, problem, free_prior
        self.exponents = exponents if free_prior else (0.0,)
        """The powers of ten that may be tried as factors on the prior's precision."""
        self.tunable = given if (given := problem.likelihood.tunable) in _TUNABLE else None
        self.classifies = self.tunable == "logits"
        # A likelihood's own noise divides the curvature, so under a fixed prior it shifts the two.
        rescales = self.tunable == "noise" and not fit.structure.holds_draws
        rescales = rescales and fit.likelihood.noise_scales_curvature
        self._power = fit.record.curvature.noise_power if rescales else 0
        exponents = exponents if self._power else self.exponents
        family = [fit.structure.with_prior_times(10**each) for each in exponents]
        if self.classifies:  # for novelty
            family.append(fit.structure.without_core())
        chunks: list[list[Any]] = []
        room = 4 * _MOST_OUTPUTS  # in case later outputs are longer
        # Only a softmax's link makes do with the mean variance, so others get each where they can.
        few = problem.sample_output.numel() <= COUPLED_OUTPUTS
        if few and not fit.likelihood.shift_invariant:
            probes = COUPLED_OUTPUTS
        probes = min(max(probes, 2), COUPLED_OUTPUTS)
        for scored in variances_under_priors(fit, batches, family, probes, problem.budget):
            output = scored.output
            target, known = fit.likelihood.check_targets(output, scored.batch), scored.batch.known
            score_term(Term.around(fit.likelihood, output, target, known), output, scored.batch)
            kept = output, target, scored.variances.transpose(0, 1), scored.means[-1]
            chunks.append([*map(_keep, kept), known.apply(_keep)])
            if (room := room - output.numel()) <= 0:
                break
        shards = problem.ranks.gather(chunks, "calibrating")
        alike = groupby(chain(*shards), lambda chunk: (chunk[0].shape[1:], chunk[1].shape[1:]))
        self._pieces = [_Examples(group, exponents, fit) for _, group in alike]
        self.examples = sum(len(group.output) for group in self._pieces)
        self.observations = sum(fit.likelihood.count_observations(p.target) for p in self._pieces)
        weights = Known.join(p.known._replace(noise=None, exposure=None) for p in self._pieces)[0]
        self._weights = None if weights is None else weights / weights.mean().clamp(min=1e-300)

    @classmethod
    def on_validation(cls, fit: Fit, problem: Problem, free_prior: bool) -> Self:
        """Build the objective on the validation data, for priors both wider and narrower."""
        data = problem.validation
        assert data is not None
        examples = problem.count(data)
        batches = track_examples(data, "Calibrating", examples, problem.progress)
        if (most := _limit_examples(problem)) < examples:
            batches = thin_batches(batches, most / examples, problem.runner.divisible(data.first))
            examples = most
        probes = 8 * problem.affordable_rows // examples
        objective = cls(fit, problem, batches, probes, _AROUND, free_prior)
        check_observed(objective.observations, "the validation data")
        if objective.observations < _FEWEST_OBSERVATIONS:
            warnings.warn(
                f"The validation data have only {objective.observations} targets, so the "
                "calibration is largely chance. Pass a hundred or more, or leave them out.",
                stacklevel=1,
            )
        return objective

    @classmethod
    def on_training_sample(cls, fit: Fit, problem: Problem, free_prior: bool) -> Self:
        """Build the objective on a sample of the training data, for narrower priors only."""
        batches = problem.sample(min(_MOST_TRAINING_EXAMPLES, _limit_examples(problem)))
        probes = problem.affordable_rows // max(1, sum(map(len, batches)))
        return cls(fit, problem, batches, probes, _ABOVE, free_prior)

    @property
    def sound_evidence(self) -> bool:
        """Whether the evidence can be trusted to choose the prior.

        It can for a regression whose posterior is over all the weights and keeps their
        correlations.
        """
        structure, network = self._fit.structure, self._fit.linearisation.runner.network
        whole = len(structure.subset) == sum(map(Tensor.numel, network.candidates.values()))
        return whole and structure.correlated and not self.classifies

    def is_at_edge(self, setting: Setting) -> bool:
        """Say whether a setting has the weakest or the strongest prior that may be tried."""
        return not self.exponents[0] + 1e-6 < np.log10(setting.factor) < self.exponents[-1] - 1e-6

    def losses(self, setting: Setting | None, smoothed: bool = False) -> Tensor:
        """Return the (example,) negative log-likelihoods under a setting, times any weights.

        With no setting they are those of the network alone. Labels that are all predicted rightly
        would ask for infinite confidence. So if they are `smoothed`, the runner-up class gets a
        share of one in the number of labels, much as in Platt (1999).
        """
        likelihood, steps = self._apply_scale(setting.scale if setting else 1.0)
        smoothing, losses = smoothed / (self.observations + 2), []
        for group in self._pieces:
            variances = self._variances(group, setting) if setting else torch.zeros(1, 1)
            prediction = group.predict(likelihood, variances)
            prediction = apply_steps(steps, prediction)
            losses.append(prediction._predictive.loss(group.target, smoothing))
        found = torch.cat(losses).double().nan_to_num(_WORST_LOSS, _WORST_LOSS)
        return found if self._weights is None else found * self._weights.to(found)

    def apply(self, setting: Setting) -> tuple[Fit, tuple[Step, ...]]:
        """Return the fit under a setting, and the steps that its predictions must pass through."""
        fit, structure = self._fit, self._fit.structure
        likelihood, steps = self._apply_scale(setting.scale)
        shrunk = setting.scale**-self._power
        if setting.factor != 1 or shrunk != 1:
            factor = setting.factor * shrunk if self.free_prior else 1.0
            structure = structure.with_prior(structure.prior.scaled(factor), shrunk)
        usual = None
        if self.classifies:
            means = torch.cat([group.for_novelty for group in self._pieces])
            usual = float(means.quantile(_USUAL))
        record = fit.record
        if record.misfit is not None:
            record = record.with_noise_times(setting.scale)
        elif self.tunable == "noise":  # the evidence needs the fit to the data under the new noise
            tally = tally_outputs(self._problem, likelihood, self._problem.data)
            record = replace(record, log_likelihood=tally.log_probs.total)
        novelty = NoveltyBaseline(1 / setting.factor, usual)
        return Fit(fit.linearisation, likelihood, structure, record, novelty), steps

    def _apply_scale(self, scale: float) -> tuple[Likelihood, tuple[Step, ...]]:
        """Return the likelihood and the calibration steps that carry out a setting's `scale`.

        A noise is scaled inside the likelihood, and any other outputs by a step.
        """
        if self.tunable == "noise":
            return self._fit.likelihood.scale_noise(scale), ()
        return self._fit.likelihood, () if scale == 1 else (Scale(scale),)

    def _variances(self, group: _Examples, setting: Setting) -> Tensor:
        """Return a group's (example, output) variances under a setting's prior and noise."""
        grown: float = setting.scale**self._power
        return grown * group.variances(setting.factor if self.free_prior else grown)


def _keep(tensor: Tensor) -> Tensor:
    """Return a copy on the CPU."""
    return tensor.to("cpu", copy=True)


def _limit_examples(problem: Problem) -> int:
    """Return the most examples whose outputs an objective may keep."""
    return max(4, _MOST_OUTPUTS // problem.sample_output.numel())
