"""Finds the units of the data that a model has folded into its first or its last layer.

One prior for all the weights suits layers that pass on numbers of about the size that they get. A
layer that takes metres to standard deviations has weights of another size, and needs its own.
"""

import math

import torch
from torch import Tensor

from sublace.data.batch import Batch, leaves
from sublace.jacobians.last_layer import find_last_layer
from sublace.likelihoods import Likelihood
from sublace.model.activations import summarise_layers
from sublace.model.network import Network
from sublace.model.runner import Runner
from sublace.subsets import layer_of

# A layer may have units if it changes the size of its inputs by more than this log-factor.
_USUAL_GAIN = math.log(5)
# It has them if the data's own size leaves less than this share of that log-factor unexplained.
_UNEXPLAINED = 0.6


def may_have_units(network: Network) -> bool:
    """Say whether any weight is unusually large or small, or any bias unusually large."""
    gains = ((_measure_log_gain(each), each.dim()) for each in network.candidates.values())
    return any((abs(gain) if axes > 1 else gain) > _USUAL_GAIN for gain, axes in gains)


def find_units(runner: Runner, batch: Batch, likelihood: Likelihood) -> dict[str, float]:
    """Return, by name, the size of the parameters of a first or a last layer that carries units."""
    parameters, inputs = runner.network.candidates, next(leaves(batch.inputs), None)
    gains = {name: _measure_log_gain(parameter) for name, parameter in parameters.items()}
    weights = {name for name in gains if parameters[name].dim() > 1}
    expected: dict[str, float] = {}  # the log gain that the data's size would explain
    if (spread := _measure_log_spread(inputs)) is not None:
        expected[next(iter(summarise_layers(runner, runner.sample(batch))[1]))] = -spread
    last: set[str] = set()
    if likelihood.in_target_units and (spread := _measure_log_spread(batch.targets)) is not None:
        last = find_last_layer(runner, batch)
        expected |= {name: expected.get(name, 0.0) + spread for name in last}
    units = {}
    for name in weights & expected.keys():
        gain = gains[name]
        unexplained = abs(gain - expected[name])
        carries = abs(gain) > _USUAL_GAIN and unexplained < _UNEXPLAINED * abs(gain)
        units[name] = gain if carries else 0.0
        biases = (other for other in gains.keys() - weights if layer_of(other) == layer_of(name))
        for bias in biases:
            # A last layer's bias has the targets' units, and either bias may hold the data's mean.
            unit = units[name] if bias in last else 0.0
            units[bias] = gains[bias] if gains[bias] > unit + _USUAL_GAIN else unit
    return {name: math.exp(unit) for name, unit in units.items() if unit}


def _measure_log_gain(parameter: Tensor) -> float:
    """Return the log of the root mean square length of a weight's rows or of a bias's entries."""
    length = float(torch.linalg.vector_norm(parameter.detach()))
    rows = len(parameter) if parameter.dim() else 1
    return math.log(length / rows**0.5) if 0 < length < math.inf else 0.0


def _measure_log_spread(values: object) -> float | None:
    """Return the log of real values' standard deviation within their columns, if any."""
    if not isinstance(values, Tensor) or not values.is_floating_point() or values.is_sparse:
        return None
    spread = float(values.detach().cpu().double().var(0, correction=0).mean().sqrt())
    return math.log(spread) if 0 < spread < math.inf else None
