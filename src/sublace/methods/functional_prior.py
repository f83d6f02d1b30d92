"""A prior on the weights whose functions match a Gaussian process (Tran et al. 2022)."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR

from sublace.base import randomness
from sublace.base.errors import SublaceError, positive_integer, positive_number
from sublace.base.isolation import isolated
from sublace.base.memory import budget, require
from sublace.base.progress import track_steps
from sublace.base.ranks import Ranks
from sublace.data.batch import Batch, as_tensor
from sublace.likelihoods import Likelihood
from sublace.model.network import Forward, Network, Weights
from sublace.model.reader import Reader
from sublace.model.runner import Runner
from sublace.model.side_by_side import run_side_by_side
from sublace.problem import Problem
from sublace.training.minibatches import Minibatches

# A squared distance of over this share of the process's variance brings a warning.
_FARTHEST = 0.15
_ROUNDING = 1e-4


def functional_prior(
    model: nn.Module,
    inputs: Any,
    kernel: Callable[[Any], Any],
    *,
    points: int = 64,
    draws: int = 128,
    steps: int = 300,
    learning_rate: float = 0.1,
    forward: Forward | None = None,
    memory: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> dict[str, float]:
    """Fit the weights' prior so that its functions match a Gaussian process (Tran et al. 2022).

    Each trainable parameter gets a prior `N(0, I / d)`. Adam moves every log d to lessen the
    Wasserstein distance between the network's outputs and `N(0, K)` at some of the inputs. For
    draws of an output with the mean m and the covariance C, its square is taken to be
    `|m|^2 + tr(C + K - 2 (K^1/2 C K^1/2)^1/2)`. That is exact for Gaussian draws, and takes the
    place of the paper's critic network. A warning says if the two stay far apart.

    Args:
        model: A network, trained or not. The search starts from the size of its weights.
        inputs: Inputs without targets, as for `predict`. They should cover all the places where
            the prior matters, including those with no data.
        kernel: A function from a batch of n inputs to the (n, n) covariance K of each output, such
            as a kernel of GPyTorch or of scikit-learn.
        points: The most inputs in a step.
        draws: How many networks each step draws. With fewer than about twice the rank of K, the
            prior comes out too narrow.
        steps: How many steps Adam takes. Its rate follows a cosine to zero.
        learning_rate: Adam's first rate, on the logarithms of the standard deviations.

    The other arguments are those of `laplace`.

    Returns:
        Each parameter's precision by name, to pass as the `prior_precision` of `train`, `prior`,
            `laplace` or any other method.

    Raises:
        SublaceError: If an argument is invalid, the kernel does not return a covariance matrix,
            or the draws do not fit in memory.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 1), torch.randn(20, 2)
        >>> precisions = sublace.functional_prior(model, x, lambda x: x @ x.T / 4 + 1, steps=100)
        >>> [round(precisions[name]) for name in ("weight", "bias")]
        [4, 1]
        >>> functions = sublace.prior(model, sublace.Gaussian(0.1), prior_precision=precisions)
    """
    points, draws = positive_integer("points", points), positive_integer("draws", draws)
    steps, rate = positive_integer("steps", steps), positive_number("learning_rate", learning_rate)
    if not callable(kernel):
        raise SublaceError(f"kernel={kernel!r} cannot be called. Pass a function of the inputs.")
    if draws < 2:
        raise SublaceError("draws=1 shows no covariance. Ask for a hundred or more.")
    runner = Runner(network := Network(model, forward))
    with isolated(network.device, seed):
        reader = Reader(inputs, runner, len(inputs) if type(inputs) is tuple else 1, "the inputs")
        room = budget(memory, network.device)
        problem = Problem(runner, reader, Likelihood(), room, seed, progress, Ranks())
        runner(runner.sample(reader.first))  # so that the kernel is not blamed for the inputs
        present = {name: network.parameters[name] for name in problem.subset("all").names}
        needed = 3 * draws * sum(each.nbytes for each in present.values())
        require(needed, network.device, f"Keeping {draws} draws of the weights", "Ask for fewer.")
        sizes = [float(each.double().square().mean().sqrt()) or 1.0 for each in present.values()]
        log_widths = torch.tensor(sizes, dtype=torch.float64).log()
        # A short memory, since the gradients shrink by orders of magnitude on the way.
        adam = torch.optim.Adam([log_widths], rate, betas=(0.9, 0.9))
        schedule, batches = CosineAnnealingLR(adam, steps), Minibatches(problem, points).forever()
        shares = []
        for _ in track_steps(steps, "Functional prior", progress):
            batch = next(batches)
            weights = {
                name: (randomness.normal(draws, *like.shape) * float(width)).to(like)
                for (name, like), width in zip(present.items(), log_widths.exp(), strict=True)
            }
            root = _covariance_root(kernel, runner.inputs(batch), len(batch))
            share, log_widths.grad = _differentiate(problem, batch, weights, root)
            shares.append(share)
            adam.step()
            schedule.step()
    if (left := float(torch.tensor(shares[-max(1, steps // 10) :]).mean())) > _FARTHEST:
        warnings.warn(
            f"The prior's functions are still far from the process: their squared distance is "
            f"{left:.0%} of its variance. Take more steps or draws. If that does not help, this "
            "network cannot imitate this kernel, so change one of them.",
            stacklevel=2,
        )
    return dict(zip(present, (-2 * log_widths).exp().tolist(), strict=True))


def _covariance_root(kernel: Callable[[Any], Any], inputs: Any, count: int) -> Tensor:
    """Return R with R^T R = K, the kernel's matrix of `count` inputs."""
    try:
        found = as_tensor(kernel(inputs))
    except TypeError as error:
        raise SublaceError(
            f"The kernel could not be called with one batch of inputs: {error}. Wrap it, as in "
            "lambda x: kernel(x, x)."
        ) from error
    found = found.to_dense() if hasattr(found, "to_dense") else found
    if not isinstance(found, Tensor) or found.shape != (count, count):
        what = f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
        raise SublaceError(
            f"For {count} inputs the kernel returned {what}. Return their ({count}, {count}) "
            "covariance."
        )
    matrix = found.detach().cpu().double()
    values, vectors = torch.linalg.eigh(matrix.nan_to_num(0, 0, 0))
    tolerance = _ROUNDING * values[-1]
    if not (values[0] > -tolerance and (matrix - matrix.T).abs().max() < tolerance):
        raise SublaceError(
            "The kernel's matrix is not a covariance. It must be finite, symmetric, positive "
            "semi-definite and not zero."
        )
    root: Tensor = values.clamp(min=0).sqrt()[:, None] * vectors.T
    return root


def _distance(outputs: Tensor, root: Tensor) -> Tensor:
    """Return the squared distance of (draw, example, *output) draws, over the process's variance.

    It is the mean over the outputs. `root` is a square root of the process's covariance.
    """
    draws = outputs.cpu().double().reshape(*outputs.shape[:2], -1).permute(2, 1, 0)
    draws = draws / len(outputs) ** 0.5  # (output, example, draw)
    shared = torch.linalg.svdvals(root @ (draws - draws.mean(2, keepdim=True))).sum()
    share: Tensor = 1 + (draws.square().sum() - 2 * shared) / (len(draws) * root.square().sum())
    return share


@torch.enable_grad()
def _differentiate(
    problem: Problem, batch: Batch, weights: Weights, root: Tensor
) -> tuple[float, Tensor]:
    """Return the distance of some (draw, *shape) `weights`, and its gradient in their log scales.

    The draws run side by side if they can, and otherwise twice each, one at a time.
    """
    runner, network, count = problem.runner, problem.network, len(next(iter(weights.values())))
    logs = torch.zeros(len(weights), dtype=torch.float64, requires_grad=True)
    if 2 * count * len(batch) * runner.footprint(batch).activations <= problem.budget:
        pairs = zip(weights.items(), logs.exp(), strict=True)
        scaled = {name: each * factor for (name, each), factor in pairs}
        if (outputs := run_side_by_side(runner, batch, scaled)) is not None:
            distance = _distance(outputs, root)
            return float(distance.detach()), torch.autograd.grad(distance, logs)[0]
    draws = [{name: each[row] for name, each in weights.items()} for row in range(count)]
    outputs = torch.stack([runner(batch, weights=draw) for draw in draws]).requires_grad_()
    distance, gradient = _distance(outputs, root), torch.zeros_like(logs)
    for draw, cotangent in zip(draws, torch.autograd.grad(distance, outputs)[0], strict=True):
        with network.borrowed(draw.keys(), draw):
            output = network.run_unguarded(runner.inputs(batch))
            own = [network.parameters[name] for name in draw]
            slopes = torch.autograd.grad(output, own, cotangent, materialize_grads=True)
        products = zip(slopes, draw.values(), strict=True)
        gradient += torch.stack([(slope.to_dense() * w).sum() for slope, w in products]).cpu()
    return float(distance.detach()), gradient
