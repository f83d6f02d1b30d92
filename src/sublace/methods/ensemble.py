"""Deep ensembles (Lakshminarayanan et al. 2017), and dropout (Gal and Ghahramani 2016)."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from sublace.base.errors import SublaceError
from sublace.data.batch import Batch
from sublace.likelihoods import LikelihoodLike, as_likelihood
from sublace.likelihoods.term import Term
from sublace.model.network import Forward
from sublace.model.reader import Reader
from sublace.posteriors.base import FittedModel, PosteriorBackend
from sublace.posteriors.dropout import DropoutBackend, no_dropout
from sublace.posteriors.ensemble import EnsembleBackend
from sublace.posteriors.networks import PointEstimate, SampledNetworks
from sublace.posteriors.posterior import Posterior
from sublace.prediction.options import Options
from sublace.prediction.prediction import Prediction


def ensemble(
    members: Iterable[nn.Module | Posterior],
    likelihood: LikelihoodLike,
    *,
    validation: Any = None,
    forward: Forward | None = None,
) -> Posterior:
    """Mix networks or posteriors with equal weights (Lakshminarayanan et al. 2017).

    The prediction is `p(y | x) = mean_m p_m(y | x)` over the members m. Those that are posteriors
    keep their own noise and calibration.

    Args:
        members: Trained networks, posteriors, or some of each, which all predict the same targets.
        likelihood: As for `laplace`. The members that are posteriors must have the same kind.
        validation: Labelled data, from whose residuals the networks get an unknown Gaussian noise.
            Without a noise, a prediction has only a mean and its epistemic variance.
        forward: As for `laplace`, and used for the members that are networks.

    Returns:
        The mixture, as a posterior.

    Raises:
        SublaceError: If `members` is empty or not a list of models and posteriors, or a member has
            another kind of likelihood.

    Examples:
        >>> import torch, sublace
        >>> members = [torch.nn.Linear(2, 3) for _ in range(5)]
        >>> posterior = sublace.ensemble(members, "categorical")
        >>> posterior.predict(torch.randn(4, 2)).probs.shape
        torch.Size([4, 3])
    """
    likelihood = as_likelihood(likelihood)
    single = isinstance(members, nn.Module) and not isinstance(members, nn.ModuleList)
    if single or not isinstance(members, Iterable) or not (listed := list(members)):
        raise SublaceError("members must be a list of models or posteriors, and not an empty one.")
    backends = [
        member._backend
        if isinstance(member, Posterior)
        else PointEstimate(FittedModel.wrap(member, forward, likelihood), likelihood, 1)
        for member in listed
    ]
    for number, backend in enumerate(backends):
        if not likelihood.admits(backend.likelihood):
            raise SublaceError(
                f"Member {number} has the likelihood {backend.likelihood!r}, not {likelihood!r}. "
                "Give all members the same kind."
            )
    if networks := [backend for backend in backends if type(backend) is PointEstimate]:
        settings = settings_from_data(EnsembleBackend.of(backends), networks[0], validation)
        backends = [replace(b, **settings) if type(b) is PointEstimate else b for b in backends]
    return Posterior(EnsembleBackend.of(backends))


def dropout(
    model: nn.Module,
    likelihood: LikelihoodLike,
    *,
    validation: Any = None,
    forward: Forward | None = None,
) -> Posterior:
    """Make a posterior whose draws run with the model's dropout on (Gal and Ghahramani 2016).

    That covers dropout modules and functions, `nn.MultiheadAttention` and the recurrent layers. All
    else runs in eval mode, BatchNorm included. Each example gets masks of its own, so the draws
    show no covariance between examples.

    Args:
        model: A network that was trained with dropout.
        likelihood: As for `laplace`.
        validation: Labelled data, whose residuals give an unknown Gaussian noise. A model whose
            dropout is all in function calls needs them too, to show that it has some.
        forward: As for `laplace`.

    Returns:
        The Monte Carlo dropout posterior.

    Raises:
        SublaceError: If no dropout is found in the model.

    Examples:
        >>> import torch, sublace
        >>> model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(8, 3))
        >>> posterior = sublace.dropout(model, "categorical")
        >>> posterior.predict(torch.randn(4, 8), samples=10).output_draws.shape
        torch.Size([10, 4, 3])
    """
    likelihood = as_likelihood(likelihood)
    backend = DropoutBackend(FittedModel.wrap(model, forward, likelihood), likelihood, 1)
    if validation is None and not any(map(_has_dropout, model.modules())):
        raise no_dropout()
    return Posterior(replace(backend, **settings_from_data(backend, backend, validation)))


def _has_dropout(module: nn.Module) -> bool:
    """Return whether this module itself applies dropout, at a rate above zero."""
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        return module.dropout > 0
    return isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0


def settings_from_data(
    whole: PosteriorBackend, network: SampledNetworks, data: Any
) -> dict[str, Any]:
    """Return the `likelihood` and `arity` fields that validation `data`, if any, give a `network`.

    The likelihood gains its class axis, or a noise from the residuals of the `whole` posterior. The
    arity is the model's number of positional arguments.
    """
    if data is None:
        return {"likelihood": network.likelihood, "arity": network.arity}
    with network.fitted.in_use(0):
        first = Reader(data, network.fitted.runner, name="the validation data").first
        likelihood = network.infer_settings(first).likelihood
    residuals = likelihood.start_residuals() if likelihood.needs_noise else None

    def visit(batch: Batch, prediction: Prediction) -> None:
        term = Term.of(likelihood, prediction.output_mean, batch)
        if residuals:
            residuals.add(prediction.output_mean, term)

    whole.predict_chunks(data, Options(samples=None if residuals else 1), visit)
    return {"likelihood": residuals.estimate() if residuals else likelihood, "arity": first.arity}
