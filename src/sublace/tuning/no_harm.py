"""Tunes a classifier without validation data, by narrowing the prior until it does no harm.

The evidence's prior makes a good classifier underconfident, and that shows on its own training
examples. A leave-one-out estimate adds nothing: a network that fits them all leaves no residual.
"""

from sublace.tuning.objective import Setting, TuningObjective
from sublace.tuning.search import find_least, find_minimum

_RELATIVE_HARM = 0.1
_ABSOLUTE_HARM = 0.01
"""The further loss that is allowed, in nats a label."""
_LARGEST_SCALE = 1e6


def tune_without_harm(objective: TuningObjective) -> tuple[Setting, str]:
    """Return the widest setting whose training loss is near the network's own, and the reason.

    Where the prior cannot be narrowed, or not enough, the logits are sharpened instead.
    """
    allowed = (1 + _RELATIVE_HARM) * float(objective.losses(None).sum())
    allowed += _ABSOLUTE_HARM * objective.observations

    def loss(factor: float, scale: float = 1.0) -> float:
        return float(objective.losses(Setting(factor, scale)).sum())

    factor = find_least(lambda factor: loss(factor) <= allowed, 1.0, 10 ** objective.exponents[-1])
    setting = Setting(factor)
    if loss(factor) > allowed:
        best = find_minimum(lambda scale: loss(factor, scale), 1, _LARGEST_SCALE)
        setting = Setting(factor, find_least(lambda s: loss(factor, s) <= allowed, 1.0, best))
    return setting, f"so that {objective.examples:,} training examples are still fitted well"
