"""The distribution of a network's outputs under uncertain inputs and weights, from one pass."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NoReturn

import torch
from torch import Tensor

from sublace.base import memory
from sublace.base.errors import SublaceError
from sublace.data.batch import Batch, clone_leaves, map_leaves, tensor_leaves
from sublace.likelihoods import Likelihood
from sublace.model.network import Weights
from sublace.model.outputs import Outputs
from sublace.model.reader import Reader
from sublace.model.runner import Runner
from sublace.prediction.columns import outputs_from_columns
from sublace.prediction.head import spread_over_classes
from sublace.prediction.moments.propagation import Propagation
from sublace.prediction.moments.rules import Moments
from sublace.prediction.options import Options
from sublace.subsets import Subset

_MOST_COLUMNS = 128


@dataclass(frozen=True, eq=False)
class MomentPass:
    """A network, and what is uncertain about its weights."""

    runner: Runner
    likelihood: Likelihood
    means: Weights | None = None
    """Weights that take the place of the model's own."""
    independent: tuple[Subset, Tensor] | None = None
    """Single weights that are independent of each other, and their (weight,) variances."""
    correlated: Callable[[Batch], Outputs] | None = None
    """For weights that are not, a function that gives their covariance of a chunk's outputs."""

    def predict_chunks(self, inputs: Reader, options: Options) -> Iterator[tuple[Batch, Outputs]]:
        """Yield each chunk of the inputs with the distribution of its outputs."""
        runner, noise, start = self.runner, options.input_var, 0
        signs = None if noise is None else _choose_signs(_find_input(inputs.first), options)
        budget = memory.budget(options.memory, runner.network.device)
        budget //= 4 if signs is None else 4 + len(signs)
        for chunk in runner.forward_chunks(options.read(inputs), budget):
            runner(chunk)  # which checks it
            chunk, steps = replace(chunk, inputs=runner.inputs(chunk)), None
            if noise is not None and signs is not None:
                x = _find_input(chunk)
                steps = signs.to(x) * _cut_variances(noise, x, start).sqrt()
            start += len(chunk)
            outputs = self._predict(chunk, steps)
            chunk.refuse(~outputs.var.isfinite(), "the variance has overflowed in the pass.")
            yield chunk, outputs
        if noise is not None and _has_rows(noise, x) and len(noise) != start:
            _refuse_shape(noise, x)

    def _predict(self, chunk: Batch, steps: Tensor | None) -> Outputs:
        """Return a chunk's outputs, if its input varies as the (step, *input) `steps` do."""
        moments = self._propagate(chunk, None if steps is None else steps / len(steps) ** 0.5)
        mean = moments.mean.to(self.runner.network.dtype)
        groups = self.likelihood.output_groups(mean).to(mean.device)
        variances = Outputs(mean, mean, groups).grouped(moments.var.to(mean))
        outputs = spread_over_classes(mean, groups, None, variances)
        if moments.root is not None:
            shared = outputs_from_columns(mean, groups, [moments.root.to(mean)], keep=False)
            outputs = _add_covariance(outputs, shared, 1.0)
        if self.correlated is None:
            return outputs
        # Sigma points average that covariance over the inputs, exactly if it is quadratic in them.
        points = [chunk] if steps is None else [_moved(chunk, s) for s in (*steps, *-steps)]
        for point in points:
            outputs = _add_covariance(outputs, self.correlated(point), 1 / len(points))
        return outputs

    def _propagate(self, chunk: Batch, root: Tensor | None) -> Moments:
        """Return the moments of a chunk's output, given the `root` of its input's covariance."""
        network = self.runner.network
        with network.borrowed(weights=self.means):
            chunk, sources = replace(chunk, inputs=clone_leaves(chunk.inputs)), []
            if root is not None:
                sources.append(Moments(x := _find_input(chunk), torch.zeros_like(x), root))
            if self.independent is not None:
                subset, variances = self.independent
                for part, own in zip(subset.parts, variances.split(subset.sizes), strict=True):
                    weight = network.parameters[part.name]
                    sources.append(Moments(weight, part.scatter(own.to(weight))))
            propagation = Propagation(sources)
            output = propagation.run(lambda: network.run_unguarded(chunk.inputs))
            return propagation.moments_of(output)


def _find_input(batch: Batch) -> Tensor:
    """Return the one input of a batch that holds real numbers, which `input_var` is about."""
    real = [leaf for leaf in tensor_leaves(batch.inputs) if leaf.is_floating_point()]
    if len(real) != 1 or not batch.has_rows(real[0]):
        raise SublaceError(
            f"input_var needs one floating-point input with a row for each example, and there are "
            f"{len(real)}. Join them into one tensor, and split that with forward=."
        )
    return real[0]


def _moved(batch: Batch, step: Tensor) -> Batch:
    """Return a batch with a `step` added to its real input."""
    x = _find_input(batch)
    return replace(batch, inputs=map_leaves(lambda t: t + step if t is x else t, batch.inputs))


def _choose_signs(x: Tensor, options: Options) -> Tensor:
    """Return (step, 1, *input) signs whose mean outer product is the identity.

    That is exact, by a Hadamard matrix, if an example has few entries. Otherwise they are random.
    """
    from scipy.linalg import hadamard  # slow to import

    entries, most = x.shape[1:].numel(), options.samples or _MOST_COLUMNS
    if entries <= most:
        signs = torch.from_numpy(hadamard(1 << (entries - 1).bit_length())[:, :entries])
    else:
        generator = torch.Generator().manual_seed(options.seed)
        signs = 2 * torch.randint(2, (most, entries), generator=generator) - 1
    return signs.reshape(-1, 1, *x.shape[1:])


def _cut_variances(variances: Tensor, x: Tensor, start: int) -> Tensor:
    """Return the variances of the input `x` of a chunk, whose first example has number `start`."""
    own = variances[start : start + len(x)] if _has_rows(variances, x) else variances
    sizes = zip(reversed(own.shape), reversed(x.shape), strict=False)
    if own.dim() > x.dim() or any(size not in (1, wanted) for size, wanted in sizes):
        _refuse_shape(variances, x)
    return own.to(x).expand_as(x)


def _has_rows(variances: Tensor, x: Tensor) -> bool:
    """Say whether the variances of inputs like `x` have an axis for the examples."""
    return variances.dim() == x.dim() and len(variances) != 1


def _refuse_shape(variances: Tensor, x: Tensor) -> NoReturn:
    """Raise the error that the variances do not broadcast to all the inputs, which are like `x`."""
    raise SublaceError(
        f"input_var has shape {tuple(variances.shape)}, and each input {tuple(x.shape[1:])}. Pass "
        "one number, one for each entry of an input, or those with a row for each example."
    )


def _add_covariance(outputs: Outputs, other: Outputs, share: float) -> Outputs:
    """Return the outputs with a `share` of the covariance of others added to theirs."""
    summed = Outputs(outputs.mean, outputs.var + share * other.var, outputs.groups)
    if outputs.blocks is not None and other.blocks is not None:
        return replace(summed, blocks=outputs.blocks + share * other.blocks)
    return replace(summed, centred_var=outputs.centred().var + share * other.centred().var)
