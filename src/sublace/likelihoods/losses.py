"""The likelihood that each of torch's loss modules stands for."""

from typing import Any

from torch import nn

from sublace.base.errors import SublaceError
from sublace.likelihoods.base import Likelihood
from sublace.likelihoods.bernoulli import Bernoulli
from sublace.likelihoods.categorical import Categorical
from sublace.likelihoods.counts import Poisson
from sublace.likelihoods.gaussian import Gaussian
from sublace.likelihoods.heteroscedastic import Heteroscedastic


def _from_poisson(loss: nn.PoissonNLLLoss) -> Likelihood:
    """Return a Poisson likelihood, unless the loss takes the mean in place of its logarithm."""
    if not loss.log_input:
        raise SublaceError(
            'A Poisson\'s output is the log of its mean. For log_input=False, pass "poisson" and '
            "forward=lambda model, inputs: model(inputs).log()."
        )
    return Poisson()


_LOSSES: dict[type, Any] = {
    nn.CrossEntropyLoss: lambda loss: Categorical(
        ignore_index=loss.ignore_index, weight=loss.weight, label_smoothing=loss.label_smoothing
    ),
    nn.NLLLoss: lambda loss: Categorical(ignore_index=loss.ignore_index, weight=loss.weight),
    nn.BCEWithLogitsLoss: lambda loss: Bernoulli(weight=loss.weight, pos_weight=loss.pos_weight),
    nn.BCELoss: lambda loss: Bernoulli(weight=loss.weight, outputs="probabilities"),
    nn.MSELoss: lambda loss: Gaussian(),
    nn.GaussianNLLLoss: lambda loss: Heteroscedastic(),
    nn.PoissonNLLLoss: _from_poisson,
}


def from_loss(loss: nn.Module) -> Likelihood:
    """Return the likelihood whose negative logarithm is this loss, summed over the examples.

    A subclass may compute anything, and so is refused.
    """
    if type(loss) not in _LOSSES:
        names = ", ".join(kind.__name__ for kind in _LOSSES)
        raise SublaceError(
            f"likelihood cannot be a {type(loss).__name__}. The losses that stand for one are "
            f'{names}. For outliers use "student_t", and for others subclass sublace.Likelihood.'
        )
    likelihood: Likelihood = _LOSSES[type(loss)](loss)
    return likelihood
