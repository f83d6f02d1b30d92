"""A fitted estimator as the contents of a file, with no pickle."""

from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from sublace import posterior
from sublace.files import Contents, into, under
from sublace.sklearn.classifier import SubnetworkClassifier
from sublace.sklearn.perceptron import perceptron, widths_of
from sublace.sklearn.regressor import SubnetworkRegressor
from sublace.sklearn.scaling import Scaling

Estimator = SubnetworkRegressor | SubnetworkClassifier


def encoded(estimator: Estimator) -> Contents:
    """A `random_state` that is a generator, not a seed, is stored as None."""
    check_is_fitted(estimator)
    of_posterior, tensors = posterior.encoded(estimator.posterior_)
    header = {
        "method": "estimator",
        "parameters": {name: _plain(value) for name, value in estimator.get_params().items()},
        "widths": widths_of(estimator.network_),
        "feature_names": _plain(getattr(estimator, "feature_names_in_", None)),
        "posterior": of_posterior,
    }
    tensors = into("posterior", tensors) | into("network", estimator.network_.state_dict())
    tensors |= into("inputs", _tensors(estimator.input_scaling_))
    if isinstance(estimator, SubnetworkRegressor):
        return header, tensors | into("targets", _tensors(estimator.target_scaling_))
    classes = estimator.classes_
    # Dates and durations are whole numbers of the dtype's unit.
    values = classes.astype(np.int64) if classes.dtype.kind in "mM" else classes
    return header | {"classes": {"values": _plain(values), "dtype": classes.dtype.str}}, tensors


def decoded(header: dict[str, Any], tensors: dict[str, Tensor]) -> Estimator:
    parameters: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in header["parameters"].items()
    }
    estimator: Estimator
    if classes := header.get("classes"):
        estimator = SubnetworkClassifier(**parameters)
        estimator.classes_ = np.array(classes["values"], dtype=classes["dtype"])
    else:
        estimator = SubnetworkRegressor(**parameters)
        estimator.target_scaling_ = _scaling(under("targets", tensors))
    estimator.input_scaling_ = _scaling(under("inputs", tensors))
    estimator.n_features_in_ = header["widths"][0]
    if header["feature_names"] is not None:
        estimator.feature_names_in_ = np.array(header["feature_names"], dtype=object)
    with torch.inference_mode(False):
        estimator.network_ = perceptron(header["widths"]).double().eval()
        estimator.network_.load_state_dict(under("network", tensors))
    contents = header["posterior"], under("posterior", tensors)
    estimator.posterior_ = posterior.decoded(contents, estimator.network_)
    return estimator


def _plain(value: Any) -> Any:
    """Without NumPy's types, which JSON cannot hold."""
    if isinstance(value, np.ndarray | list | tuple | range):
        return [_plain(each) for each in value]
    if isinstance(value, np.random.RandomState):
        return None
    return value.item() if isinstance(value, np.generic) else value


def _tensors(scaling: Scaling) -> dict[str, Tensor]:
    return {name: torch.tensor(values) for name, values in vars(scaling).items()}


def _scaling(tensors: dict[str, Tensor]) -> Scaling:
    return Scaling(**{name: tensor.numpy() for name, tensor in tensors.items()})
