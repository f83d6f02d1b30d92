"""From a distribution over the raw outputs to one over the targets."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sublace.likelihoods import Likelihood
from sublace.likelihoods.classification import Classification
from sublace.likelihoods.regression import Regression
from sublace.predictive.classification import ClassPrediction
from sublace.predictive.options import Options
from sublace.predictive.outputs import Outputs
from sublace.predictive.prediction import Prediction
from sublace.predictive.regression import GaussianPrediction, MixturePrediction

_OUTPUT_DRAWS = 256


def linked(
    method: str,
    outputs: Outputs,
    likelihood: Likelihood,
    options: Options,
    scale: float = 1.0,
    novelty: Callable[[], Tensor] | None = None,
) -> Prediction:
    """With a calibrated `scale` on the logits' mean, or on a noise that the network predicts."""
    shared: dict[str, Any] = {
        "method": method,
        "_outputs": outputs,
        "_scale": scale,
        "_samples": options.samples or _OUTPUT_DRAWS,
        "_seed": options.seed,
        "_novelty": novelty,
    }
    sampled = outputs.draws is not None
    if isinstance(likelihood, Classification):
        link = "mc" if options.link == "auto" and sampled else options.link
        return ClassPrediction(_likelihood=likelihood, _link=link, **shared)
    if isinstance(likelihood, Regression) and not sampled:
        return GaussianPrediction(_likelihood=likelihood, **shared)
    return MixturePrediction(_likelihood=likelihood, **shared)


def from_variances(
    likelihood: Likelihood, output: Tensor, variances: Tensor, scale: float = 1.0
) -> Prediction:
    """Through the default link, for one prior's (example, output or 1) variances of a `Spread`."""
    var = variances.to(output).expand(len(output), output[0].numel()).reshape(output.shape)
    outputs = Outputs(output, var, likelihood.coupled(output).to(output.device), centred_var=var)
    return linked("glm", outputs, likelihood, Options(), scale)
