"""Tunes on validation data, by choosing among the settings that they cannot tell from the best."""

import numpy as np
from torch import Tensor

from sublace.tuning.objective import Setting, TuningObjective
from sublace.tuning.search import find_least, find_minimum

_SCALES = 1e-2, 1e3
_STEP = 0.25


def tune_on_validation(objective: TuningObjective) -> tuple[Setting, str]:
    """Return a setting chosen on validation data, and the reason for the summary.

    It prefers the widest prior that beats the network alone and comes near the best loss. Both are
    judged in standard errors of the difference in loss between two settings, example by example.
    """
    exponents = np.arange(objective.exponents[0], objective.exponents[-1] + _STEP / 2, _STEP)
    widest_first = [_tune_scale(objective, 10 ** float(exponent)) for exponent in exponents]
    best = min(widest_first, key=lambda setting: float(objective.losses(setting, True).mean()))
    of_best, of_network = objective.losses(best), objective.losses(None)

    def near_best(setting: Setting, errors: float) -> bool:
        """Return whether the loss is within `errors` standard errors of the best setting's."""
        return _mean_is_at_most(objective.losses(setting) - of_best, errors)

    def beats_network(setting: Setting, errors: float) -> bool:
        """Return whether the loss is `errors` standard errors below the network's own."""
        return _mean_is_at_most(objective.losses(setting) - of_network, -errors)

    def admitted(setting: Setting) -> bool:
        # A posterior that merely ties with the network here is worse on new data half of the time.
        # A regression's loss has heavier tails, so it must be nearer the best.
        return beats_network(setting, 1) and near_best(setting, 2 if objective.classifies else 1)

    reason = f"tuned on {objective.examples:,} validation examples"
    widest = next(filter(admitted, widest_first), None)
    if objective.classifies and widest is None:
        # Nothing does more than tie with a calibrated network, and which prior comes out best is
        # then chance. A wide one costs as little here, and is far better under shift.
        tied = (each for each in widest_first if beats_network(each, 0) and near_best(each, 1))
        return next(tied, best), reason
    chosen = widest or best
    if objective.classifies:
        factor, scale = chosen.factor, chosen.scale
        softest = find_least(lambda scale: admitted(Setting(factor, scale)), scale / 4, scale)
        return Setting(factor, softest), reason
    # The evidence rests on far more rows than these, so its prior stays unless they reject it.
    if objective.sound_evidence and near_best(unmoved := _tune_scale(objective, 1.0), errors=2):
        chosen = unmoved
    # A noise that is too small costs more than one too large, and these data may also have
    # stopped the training. So it is raised by the standard error of a standard deviation.
    margin = (2 * objective.examples) ** -0.5 if objective.tunable else 0
    return Setting(chosen.factor, chosen.scale * (1 + margin)), reason


def _tune_scale(objective: TuningObjective, factor: float) -> Setting:
    """Return the setting with the given prior `factor` and the scale of the least smoothed loss."""
    if not objective.tunable:
        return Setting(factor)

    def loss(scale: float) -> float:
        return float(objective.losses(Setting(factor, scale), smoothed=True).mean())

    return Setting(factor, find_minimum(loss, *_SCALES))


def _mean_is_at_most(differences: Tensor, errors: float) -> bool:
    """Return whether the mean of `differences` is at most `errors` times its standard error."""
    error = differences.std(correction=0) / max(1, len(differences) - 1) ** 0.5
    return bool(differences.mean() <= errors * error)
