"""Converts a fitted estimator to and from the contents of a file, with no pickle."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from sublace.base.files import Contents, add_prefix, select_prefix
from sublace.base.randomness import own_draws, seeded
from sublace.data.scaling import Floats, Scaling
from sublace.posteriors.base import LoadArguments
from sublace.posteriors.posterior import Posterior
from sublace.sklearn.classifier import SubnetworkClassifier
from sublace.sklearn.networks import ClassCommittee, Committee, ValueCommittee
from sublace.sklearn.regressor import SubnetworkRegressor

Estimator = SubnetworkRegressor | SubnetworkClassifier


def encode_estimator(estimator: Estimator) -> Contents:
    """Return a fitted estimator as a JSON header and named tensors.

    A `random_state` that is a generator, not a seed, is stored as None.
    """
    check_is_fitted(estimator)
    posterior_header, tensors = estimator.posterior_._backend.encode()
    header = {
        "method": "estimator",
        "parameters": {name: _to_builtin(value) for name, value in estimator.get_params().items()},
        **_encode_network(estimator.network_),
        "feature_names": _to_builtin(getattr(estimator, "feature_names_in_", None)),
        "posterior": posterior_header,
    }
    tensors = add_prefix("posterior", tensors)
    tensors |= add_prefix("network", estimator.network_.state_dict())
    tensors |= add_prefix("inputs", _encode_scaling(estimator.input_scaling_))
    if isinstance(estimator, SubnetworkRegressor):
        return header, tensors | add_prefix("targets", _encode_scaling(estimator.target_scaling_))
    classes = estimator.classes_
    # Dates and durations are whole numbers of the dtype's unit.
    values = classes.astype(np.int64) if classes.dtype.kind in "mM" else classes
    return header | {
        "classes": {"values": _to_builtin(values), "dtype": classes.dtype.str}
    }, tensors


def decode_estimator(header: dict[str, Any], tensors: dict[str, Tensor]) -> Estimator:
    """Rebuild a fitted estimator from the header and the tensors of `encode_estimator`."""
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
        estimator.target_scaling_ = _decode_scaling(select_prefix("targets", tensors))
    estimator.input_scaling_ = _decode_scaling(select_prefix("inputs", tensors))
    estimator.n_features_in_ = len(estimator.input_scaling_.scale)
    if header["feature_names"] is not None:
        estimator.feature_names_in_ = np.array(header["feature_names"], dtype=object)
    with torch.inference_mode(False):
        estimator.network_ = _build_network(header)
        estimator.network_.load_state_dict(select_prefix("network", tensors))
        contents = header["posterior"], select_prefix("posterior", tensors)
        backend = LoadArguments("The posterior", estimator.network_).decode(contents)
    estimator.posterior_ = Posterior(backend)
    return estimator


def _encode_network(network: nn.Module) -> dict[str, Any]:
    """Return the header's entry from which `_build_network` makes a network of this shape."""
    if isinstance(network, Committee):
        return {"committee": network.settings()}
    layers = [layer for layer in network.children() if isinstance(layer, nn.Linear)]
    return {"widths": [layers[0].in_features, *(layer.out_features for layer in layers)]}


def _build_network(header: dict[str, Any]) -> nn.Module:
    """Return an untrained network. A file of format 1 holds a single GELU perceptron."""
    if settings := header.get("committee"):
        return (ClassCommittee if "classes" in header else ValueCommittee).empty(**settings)
    with seeded(0), own_draws():
        layers = [each for w in pairwise(header["widths"]) for each in (nn.Linear(*w), nn.GELU())]
    return nn.Sequential(*layers[:-1]).double().eval()


def _to_builtin(value: Any) -> Any:
    """Convert a value to types that JSON can hold. A `RandomState` becomes None."""
    if isinstance(value, np.ndarray | list | tuple | range):
        return [_to_builtin(each) for each in value]
    if isinstance(value, np.random.RandomState):
        return None
    return value.item() if isinstance(value, np.generic) else value


def _encode_scaling(scaling: Scaling[Floats]) -> dict[str, Tensor]:
    """Return a scaling's arrays as tensors, by field name."""
    return {name: torch.tensor(values) for name, values in vars(scaling).items()}


def _decode_scaling(tensors: dict[str, Tensor]) -> Scaling[Floats]:
    """Rebuild a scaling from the tensors of `_encode_scaling`."""
    return Scaling(**{name: tensor.numpy() for name, tensor in tensors.items()})
