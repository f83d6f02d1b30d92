"""The uncertainty of a function of the outputs, or of their derivatives in the inputs."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sublace.base.errors import SublaceError, non_negative_integer, positive_integer
from sublace.base.memory import budget, require
from sublace.base.progress import track_examples
from sublace.data.batch import Batch, map_leaves, tensor_leaves
from sublace.jacobians.engine import Linearisation
from sublace.jacobians.jacobian import Jacobian
from sublace.jacobians.tangents import Tangents
from sublace.likelihoods import as_likelihood
from sublace.model.borrowing import unfused_attention
from sublace.model.network import Network
from sublace.model.outputs import Outputs
from sublace.model.reader import Reader
from sublace.model.runner import Runner
from sublace.posteriors.base import FittedModel, PosteriorBackend
from sublace.posteriors.dropout import DropoutBackend
from sublace.posteriors.ensemble import EnsembleBackend
from sublace.posteriors.laplace import LaplaceBackend
from sublace.posteriors.networks import PointEstimate, SampledNetworks
from sublace.posteriors.posterior import Posterior
from sublace.prediction import quantity
from sublace.prediction.linearised import Directions, linearise_chunks
from sublace.prediction.options import Options
from sublace.prediction.quantity import GaussianOutputs, Quantity
from sublace.structures import Structure


def derive(
    posterior: Posterior,
    inputs: Any,
    function: Callable[..., Tensor] | None = None,
    *,
    gradient: bool = False,
    samples: int = 1000,
    memory: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Quantity:
    """Return the posterior distribution of a function of the outputs, or of their derivatives.

    The function sees all the examples at once, under one draw of the weights, so it may take a
    difference or a sum across them. A Laplace posterior's network is linearised in its weights
    (Immer et al. 2021). Where the outputs are Gaussian, a linear function with at most `samples`
    entries has a closed form. Anything else comes from draws.

    The outputs are the raw ones of `Prediction.output_mean`, such as logits. They have no noise,
    and of a calibration only the tuned prior reaches them.

    Args:
        posterior: Any posterior but dropout, whose examples do not share a draw.
        inputs: The inputs, in any form that `predict` takes.
        function: From the (example, *output) outputs to a tensor of any shape. By default the
            quantity is the outputs themselves, or with `gradient` their derivatives.
        gradient: Whether `function` gets a second argument: the (example, *output, *input)
            derivatives of each example's outputs in its first floating-point input.
        samples: The number of draws, or the most where a posterior holds its own.
        memory: A budget in bytes for working memory.
        seed: Seeds the draws. The global random state is left alone.
        progress: Whether to show a progress bar. By default it shows in a terminal or notebook.

    Returns:
        The quantity's mean, variance, covariance, intervals and draws, without gradients.

    Raises:
        SublaceError: If the posterior is dropout or a lone network, if a Gaussian process or a
            mixed model is asked for a `gradient`, or if the function gives no finite tensor.

    Examples:
        >>> import torch, sublace
        >>> x, y = torch.randn(20, 2), torch.randn(20, 1)
        >>> posterior = sublace.laplace(torch.nn.Linear(2, 1), (x, y), "gaussian")
        >>> gap = sublace.derive(posterior, x[:2], lambda outputs: outputs[0] - outputs[1])
        >>> gap.exact, gap.var.shape
        (True, torch.Size([1]))
        >>> sublace.derive(posterior, x[:5], gradient=True).mean.shape
        torch.Size([5, 1, 2])
    """
    if not isinstance(posterior, Posterior):
        raise SublaceError(f"derive takes a Posterior, not a {type(posterior).__name__}. Fit one.")
    if function is not None and not callable(function):
        raise SublaceError(f"function={function!r} cannot be called. Pass one of the outputs.")
    if type(backend := posterior._backend.for_single_inputs()) is PointEstimate:
        backend.refuse_missing("uncertainty in its outputs")
    samples, seed = positive_integer("samples", samples), non_negative_integer("seed", seed)
    if samples < 2:
        raise SublaceError("samples=1 shows no variance. Ask for a few hundred.")
    options = Options(samples=samples, seed=seed, memory=memory, progress=progress)
    with backend.fitted.checked(seed):
        # They are held, since a loader may give another order on each pass.
        reader = Reader(inputs, backend.fitted.runner, backend.count_arguments())
        batches = [batch.detached() for batch in reader]
    return _derive(backend, batches, function or (lambda *given: given[-1]), gradient, options)


def _derive(
    backend: PosteriorBackend,
    batches: list[Batch],
    function: Callable[..., Tensor],
    gradient: bool,
    options: Options,
) -> Quantity:
    """Return the quantity under one backend. The arguments are those of `derive`, checked."""
    if isinstance(backend, EnsembleBackend):
        members = [
            _derive(member, batches, function, gradient, replace(options, seed=options.seed + n))
            for n, member in enumerate(backend.members)
        ]
        return quantity.mix_quantities(members)
    if isinstance(backend, DropoutBackend):
        raise SublaceError(
            "Dropout draws a mask for each example, so its draws are not draws of one function. "
            "For a function of one example's outputs, apply it to predict(inputs).output_draws."
        )
    assert options.samples is not None
    with backend.fitted.in_use(options.seed), unfused_attention() if gradient else nullcontext():
        runner, device = backend.fitted.runner, backend.fitted.network.device
        if gradient:
            if not isinstance(backend, LaplaceBackend | SampledNetworks):
                backend.refuse_missing("gradient in the inputs")
            runner, function = _differentiate(runner, batches[0], function)
        if isinstance(backend, SampledNetworks):
            # This likelihood asks nothing of the outputs, which may hold derivatives by now.
            fitted = FittedModel(runner, backend.fitted.fingerprint)
            plain = replace(backend, fitted=fitted, likelihood=as_likelihood("gaussian"))
            draws = plain._predict(batches, options, False).output_draws
            assert draws is not None
            return quantity.apply_to_draws(function, draws)
        if isinstance(backend, LaplaceBackend):
            outputs = _linearise(runner, backend.fit.structure.to(device), batches, options)
        else:
            joint = backend._predict(batches, replace(options, covariance="joint"), False)
            outputs = _wrap_joint(joint._predictive.outputs, options.samples, options.seed)
        affordable = budget(options.memory, device) // (4 * outputs.mean.nbytes)
        outputs = replace(outputs, most_rows=min(outputs.most_rows, options.samples, affordable))
        return quantity.apply_to_gaussian(function, outputs, options.samples, options.seed)


def _linearise(
    runner: Runner, structure: Structure, batches: list[Batch], options: Options
) -> GaussianOutputs:
    """Return the linearised network's outputs, at a cost that is linear in their number."""
    subset, network = structure.subset, runner.network
    limit = budget(options.memory, network.device)
    chunks = list(runner.forward_chunks(batches, limit // 4))
    found = (runner(chunk).to(network.dtype) for chunk in chunks)
    mean = Outputs.concatenate([Outputs(each, each, torch.empty(0)) for each in found]).mean
    each, linearisation = len(subset) * structure.like.element_size(), Linearisation(runner, subset)
    read = partial(track_examples, chunks, "Deriving", len(mean), options.progress)

    def draw(count: int) -> Tensor:
        count = min(count, structure.columns) if structure.holds_draws else count
        what, remedy = f"Keeping {count} draws of the outputs", "Pass fewer inputs or samples."
        require(3 * count * mean.nbytes, mean.device, what, remedy)
        steps = Directions(partial(structure.sample, count, options.seed), count, each, limit)
        pushes = linearise_chunks(linearisation, read(), mean[:1], count, limit)
        return torch.cat([at + torch.cat(list(map(push, steps))) for _, at, push in pushes], 1)

    def project(rows: Tensor) -> Tensor:
        pulled, start = structure.like.new_zeros(len(rows), len(subset)), 0
        for chunk in read():
            tangents = Tangents(runner, subset, chunk)
            own = rows[:, start : (start := start + len(tangents.output))]
            for number in own.reshape(len(own), -1).any(1).nonzero()[:, 0].tolist():
                pulled[number] += tangents.pull(own[number])
        return structure.covariance(Jacobian.from_rows(subset, pulled[:, None]))[0]

    return GaussianOutputs(mean, draw, project, max(1, limit // (4 * each)))


def _wrap_joint(outputs: Outputs, samples: int, seed: int) -> GaussianOutputs:
    """Return outputs whose covariance across the examples is already written out."""

    def project(rows: Tensor) -> Tensor:
        assert outputs.cov is not None
        return rows.flatten(1) @ outputs.cov @ rows.flatten(1).T

    draws = outputs.sample(samples, seed)
    return GaussianOutputs(outputs.mean, lambda count: draws[:count], project, samples)


def _differentiate(
    runner: Runner, first: Batch, function: Callable[..., Tensor]
) -> tuple[Runner, Callable[[Tensor], Tensor]]:
    """Return a runner whose outputs also hold their derivatives, and the `function` of those.

    Each example's row has its flattened outputs, and then their flattened derivatives.
    """
    network, leaves = runner.network, tensor_leaves(first.inputs)
    real = [n for n, leaf in enumerate(leaves) if leaf.is_floating_point() and first.has_rows(leaf)]
    shape = runner.footprint(first).output.shape[1:]
    if not real or not runner.divisible(first):
        raise SublaceError(
            "gradient=True needs a floating-point input with a row for each example, and a model "
            "that takes those rows apart. Take a difference between two inputs instead."
        )

    def forward(model: nn.Module, inputs: Any) -> Tensor:
        given = tensor_leaves(inputs)[real[0]]
        point = given.detach().requires_grad_()
        inputs = map_leaves(lambda leaf: point.clone() if leaf is given else leaf, inputs)
        output = network.results(partial(network.caller, model, inputs)).reshape(len(point), -1)
        tracked = any(parameter.requires_grad for parameter in model.parameters())
        grad = partial(
            torch.autograd.grad, retain_graph=True, create_graph=tracked, allow_unused=True
        )
        slopes: list[Any] = [grad(t, point)[0] if t.requires_grad else None for t in output.sum(0)]
        if slopes[0] is None:
            raise SublaceError(
                "The model's output has no gradient in its first floating-point input. Check that "
                "it is not detached or cast to integers."
            )
        joined = torch.cat([output, *(slope.reshape(len(point), -1) for slope in slopes)], 1)
        return joined if tracked else joined.detach()

    def unpacked(joined: Tensor) -> Tensor:
        outputs, slopes = joined.tensor_split([math.prod(shape)], 1)
        own = leaves[real[0]].shape[1:]
        return function(outputs.reshape(-1, *shape), slopes.reshape(-1, *shape, *own))

    return Runner(Network(network.model, forward)), unpacked
