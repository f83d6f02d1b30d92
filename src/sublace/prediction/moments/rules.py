"""What each kind of operation does to the mean and the variance of a Gaussian tensor.

A tensor is m + sum_j r_j z_j + sqrt(v) e, for standard normal z and e. Each entry has its own e,
while all share the z. So the columns r_j keep the correlation that noise on a few inputs gives to
many units, and v holds what the weights and the activations' bends add.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sublace.data.batch import tensor_leaves

# Gauss-Hermite nodes lie too far apart for a tanh, which a wide input turns into a step.
_NODES = torch.linspace(-6, 6, 97, dtype=torch.float64, device="cpu")
_WEIGHTS = torch.exp(-(_NODES**2) / 2)
_QUADRATURE = list(zip(_NODES.tolist(), (_WEIGHTS / _WEIGHTS.sum()).tolist(), strict=True))


@dataclass(frozen=True, eq=False)
class Moments:
    """A Gaussian tensor, in the form at the top of this module."""

    mean: Tensor
    var: Tensor
    """The variance that is each entry's own, in the shape of the mean."""
    root: Tensor | None = None
    """The (column, *shape) changes that the shared noise makes."""

    @property
    def shared(self) -> Tensor:
        """The variance that the shared noise gives each entry."""
        return torch.zeros_like(self.var) if self.root is None else self.root.square().sum(0)


@dataclass(frozen=True, eq=False)
class Call:
    """One call to a torch function, some of whose arguments are uncertain."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    uncertain: list[Moments]
    """The uncertain arguments, whose means are the very tensors in `args` and `kwargs`."""
    at: Callable[..., Tensor]
    """The call as a function of those alone."""

    def moments_of(self, argument: Any) -> Moments:
        """Return an argument's moments. A certain one has no variance."""
        found = next((each for each in self.uncertain if each.mean is argument), None)
        return found or Moments(mean := torch.as_tensor(argument), torch.zeros_like(mean))

    def push(self, argument: Moments, change: Tensor) -> Tensor:
        """Return the result's first-order change under a `change` of one uncertain argument."""

        def along(value: Tensor) -> Tensor:
            return self.at(*(value if each is argument else each.mean for each in self.uncertain))

        return torch.func.jvp(along, (argument.mean.contiguous(),), (change,))[1]  # type: ignore[no-any-return]

    def with_variance(self, var: Tensor) -> Moments:
        """Return the result at the means, with this own variance and its first-order columns."""
        roots = [
            torch.vmap(lambda column, each=each: self.push(each, column))(each.root)
            for each in self.uncertain
            if each.root is not None
        ]
        mean = self.at(*(each.mean for each in self.uncertain))
        return Moments(mean, var, sum(roots[1:], roots[0]) if roots else None)

    def entrywise_variance(self, arguments: list[Moments]) -> Any:
        """Sum the variance from `arguments`, of which a result's entry takes one entry each."""
        return sum(self.push(each, each.var.sqrt()).square() for each in arguments)


def _entrywise(call: Call) -> Moments:
    """Carry moments, to first order, through what adds, scales, picks or rearranges entries."""
    return call.with_variance(call.entrywise_variance(call.uncertain))


def _product(call: Call) -> Moments:
    """Carry moments through a product of two independent tensors, with any bias added to it."""
    named = {key: None if key == "bias" else value for key, value in call.kwargs.items()}
    args = *call.args, *(named.pop(key) for key in ("input", "weight", "other") if key in named)
    left, right = map(call.moments_of, args[:2])
    rest = (None, *args[3:]) if len(args) > 2 else ()

    def multiply(first: Tensor, second: Tensor) -> Tensor:
        return call.function(first, second, *rest, **named)

    var = multiply(left.var + left.shared, right.var + right.shared)
    var = var + multiply(left.var, right.mean**2) + multiply(left.mean**2, right.var)
    biases = [each for each in call.uncertain if each not in (left, right)]
    result = call.with_variance(var + call.entrywise_variance(biases))
    if left.root is None or right.root is None:
        return result
    covariance = torch.vmap(multiply)(left.root, right.root).sum(0)
    return Moments(result.mean + covariance, result.var, result.root)


def _multiply(call: Call) -> Moments:
    """Carry moments through a product of entries, whose factors may be correlated or the same."""
    if len(call.args) > 1 and call.args[0] is call.args[1]:
        return _activation(call)
    result = _product(call)
    covariance = result.mean - call.at(*(each.mean for each in call.uncertain))
    return Moments(result.mean, result.var + covariance**2, result.root)  # Isserlis' theorem


def _clamp(call: Call) -> Moments:
    """Carry moments through a clamp, which between plain numbers is an activation."""
    between_numbers = len(tensor_leaves((call.args, call.kwargs))) == 1
    return _activation(call) if between_numbers else _entrywise(call)


def _sum(call: Call) -> Moments:
    """Carry moments through a sum of entries, or through an average of them."""
    (summed,) = call.uncertain
    with torch.enable_grad():  # every entry of a sum has the same weight, which is the first's
        result = call.at(entries := summed.mean.detach().requires_grad_())
        weight = torch.autograd.grad(result.flatten()[0], entries)[0].amax()
    return call.with_variance(weight * call.at(summed.var))


def _layer_norm(call: Call) -> Moments:
    """Carry moments through a layer norm, whose statistics one entry's own noise hardly moves."""
    names = "input", "normalized_shape", "weight", "bias", "eps"
    given = dict(zip(names, call.args, strict=False)) | call.kwargs
    units, axes = call.moments_of(given["input"]), tuple(range(-len(given["normalized_shape"]), 0))
    spread = units.mean.var(axes, correction=0, keepdim=True) + given.get("eps", 1e-5)
    gain = 1 if given.get("weight") is None else given["weight"]
    others = call.entrywise_variance([each for each in call.uncertain if each is not units])
    return call.with_variance(units.var * gain**2 / spread + others)


def _activation(call: Call) -> Moments:
    """Match the moments of an activation of each entry, by the trapezoidal rule."""
    (units,) = call.uncertain
    deviation, centre = (units.var + units.shared).sqrt(), call.at(units.mean)
    first, second, along = torch.zeros(3, *centre.shape, dtype=centre.dtype, device=centre.device)
    for node, weight in _QUADRATURE:
        change = call.at(units.mean + node * deviation) - centre
        first.add_(change, alpha=weight)
        second.addcmul_(change, change, value=weight)
        along.add_(change, alpha=weight * node)
    slope = (along / deviation).where(deviation > 0, 0)  # the mean slope, by Stein's lemma
    return _activated(units, centre + first, second - first**2, slope)


def _relu(call: Call) -> Moments:
    """Match the moments of a rectifier in closed form (Frey and Hinton 1999)."""
    (units,) = call.uncertain
    total = units.var + units.shared
    z = (units.mean / total.sqrt()).nan_to_num(0).clamp(-8, 8)
    on, off = torch.special.ndtr(z), torch.special.ndtr(-z)
    density = torch.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    var = total * (z**2 * on * off + on + z * density * (off - on) - density**2)
    return _activated(units, units.mean * on + total.sqrt() * density, var, on)


def _activated(units: Moments, mean: Tensor, var: Tensor, slope: Tensor) -> Moments:
    """Return an activation with this mean and whole variance, whose columns follow its `slope`."""
    own = (var - slope**2 * units.shared).clamp(min=0)
    return Moments(mean, own, None if units.root is None else units.root * slope)


_NAMES = {
    _entrywise: """add sub rsub neg div rdiv log sqrt where masked_fill batch_norm embedding
        max_pool1d max_pool2d max_pool3d dropout dropout1d dropout2d dropout3d getitem cat concat
        stack chunk split unbind pad view view_as reshape flatten unflatten squeeze unsqueeze
        permute transpose movedim t T mT expand contiguous clone to type_as float double""",
    _product: "linear matmul conv1d conv2d conv3d conv_transpose1d conv_transpose2d",
    _multiply: "mul",
    _clamp: "clamp",
    _sum: """sum mean avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d
        adaptive_avg_pool3d""",
    _layer_norm: "layer_norm",
    _activation: """tanh sigmoid gelu silu elu selu celu mish softplus leaky_relu relu6 hardtanh
        hardswish hardsigmoid exp sin cos square abs""",
    _relu: "relu",
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
"""The rule for each torch function by its name, without underscores at either end."""
