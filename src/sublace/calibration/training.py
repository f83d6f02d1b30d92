"""Without validation data: the evidence's prior, narrowed until a classifier is not harmed.

The evidence's prior makes a good classifier underconfident, and that shows on its own training
examples. A leave-one-out estimate adds nothing: a network that fits them all leaves no residual.
"""

from sublace.calibration.search import least, minimum
from sublace.calibration.trials import Setting, Trials

_RELATIVE_HARM = 0.1
_ABSOLUTE_HARM = 0.01
"""In nats a label."""
_LARGEST_SCALE = 1e6


def widest_harmless(trials: Trials) -> tuple[Setting, str]:
    """Where the prior cannot change, or not enough, the logits are sharpened instead."""
    allowed = (1 + _RELATIVE_HARM) * float(trials.losses(None).sum())
    allowed += _ABSOLUTE_HARM * trials.observations

    def harmless(setting: Setting) -> bool:
        return float(trials.losses(setting).sum()) <= allowed

    factor = least(lambda factor: harmless(Setting(factor)), 1.0, 10 ** trials.exponents[-1])
    setting = Setting(factor)
    if not harmless(setting):
        scale = minimum(lambda s: float(trials.losses(Setting(factor, s)).sum()), 1, _LARGEST_SCALE)
        setting = Setting(factor, least(lambda s: harmless(Setting(factor, s)), 1.0, scale))
    return setting, f"so that {trials.examples:,} training examples are still fitted well"
