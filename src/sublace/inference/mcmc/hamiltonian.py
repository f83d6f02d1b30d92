"""Pyro's Hamiltonian samplers, in coordinates that the warmup refines.

The Laplace factor whitens the posterior near its mode. In a nonlinear network the stiff directions
turn as a chain moves away, and the steps then shrink to nothing. The covariance of the gradients is
the Hessian's mean over the posterior, so the warmup takes in the directions where that is large.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sublace.base.errors import import_extra
from sublace.base.progress import track_steps
from sublace.base.randomness import own_draws
from sublace.base.torch_internals import intercept_operations
from sublace.inference.mcmc.chains import Chains, ChainSchedule
from sublace.inference.whitening import Whitened

# Shares of the warmup after which the coordinates are refined. The rest tunes only the step.
_WINDOWS = (0.15, 0.2, 0.35)
_WINDOW_TREE_DEPTH = 6
_GRADIENTS_PER_CHAIN = 100


def nuts(density: Whitened, starts: Tensor, schedule: ChainSchedule) -> Chains:
    """Sample by the No-U-Turn sampler (Hoffman and Gelman 2014)."""
    return _refine_and_sample("NUTS", density, starts, schedule)


def hmc(density: Whitened, starts: Tensor, schedule: ChainSchedule) -> Chains:
    """Sample by Hamiltonian Monte Carlo (Neal 2011), with trajectories of a fixed length."""
    return _refine_and_sample("HMC", density, starts, schedule)


def _refine_and_sample(name: str, density: Whitened, z: Tensor, schedule: ChainSchedule) -> Chains:
    """Run Pyro's "NUTS" or "HMC" from the starts `z`, and refine the whitening during the warmup.

    The draws are in the original coordinates of the `density`.
    """
    if not isinstance(density.root, Tensor):  # too large to refine, so Pyro adapts a diagonal
        return _run_chains(name, density, z, schedule)
    refined, shrink = density, torch.eye(z.shape[1]).to(z)
    windows = [steps for share in _WINDOWS if (steps := int(share * schedule.warmup))]
    for steps in windows:
        depth = min(schedule.tree_depth, _WINDOW_TREE_DEPTH)
        window = replace(schedule, draws=0, warmup=steps, tree_depth=depth)
        visited = _run_chains(name, refined, z @ shrink.inverse(), window)[0] @ shrink
        z, recent = visited[-1], visited[-_GRADIENTS_PER_CHAIN:].flatten(0, 1)
        shrink = _estimate_shrinkage(density, recent)
        refined = replace(density, root=shrink @ density.root)
    rest = replace(schedule, warmup=schedule.warmup - sum(windows))
    draws, diagnostics = _run_chains(name, refined, z @ shrink.inverse(), rest)
    return draws @ shrink, diagnostics


def _estimate_shrinkage(density: Whitened, points: Tensor) -> Tensor:
    """Return a matrix that shrinks the directions in which the density is stiff at the `points`.

    It is the inverse root of the gradients' covariance where that exceeds one by more than chance,
    and the identity elsewhere.
    """
    gradients = density(points)[1].nan_to_num(0, 0, 0)
    _, lengths, axes = torch.linalg.svd(gradients / len(points) ** 0.5, full_matrices=False)
    stiff = lengths > 1.5 * (1 + math.sqrt(points.shape[1] / len(points)))
    scales = (1 / lengths - 1).where(stiff, 0)
    identity = torch.eye(points.shape[1]).to(points)
    return identity.addmm_(axes.T * scales, axes)


def _run_chains(name: str, density: Whitened, starts: Tensor, schedule: ChainSchedule) -> Chains:
    """Run one chain of Pyro's "NUTS" or "HMC" from each start, and count their divergences.

    A schedule without draws gives the points of its warmup. Pyro adapts a diagonal mass only if the
    density's root is not a matrix, since a matrix is refined instead.
    """
    infer = import_extra("pyro.infer", "mcmc")

    def potential(site: dict[str, Tensor]) -> Tensor:
        energy: Tensor = _Potential.apply(site["z"], density)  # type: ignore[no-untyped-call]
        return energy

    adapt_mass = not isinstance(density.root, Tensor)
    options: dict[str, Any] = {"potential_fn": potential, "adapt_mass_matrix": adapt_mass}
    if schedule.step_size is not None:
        options |= {"step_size": schedule.step_size, "adapt_step_size": False}
    thinning, chains, divergences = schedule.thinning or 1, [], 0
    warmup, most_steps = schedule.warmup * thinning, 2**schedule.tree_depth
    for start in starts:
        if name == "NUTS":
            kernel = infer.NUTS(max_tree_depth=schedule.tree_depth, **options)
        else:
            kernel = infer.HMC(**options)
        kernel.initial_params, visited = {"z": start.clone()}, []
        with torch.enable_grad(), own_draws():
            kernel.setup(warmup)
            site = kernel.initial_params
            for _ in track_steps(warmup + schedule.draws * thinning, name, schedule.progress):
                if name == "HMC":
                    # A standard normal forgets its start after pi / 2, and returns after 2 pi.
                    kernel.trajectory_length = min(2.0, most_steps * kernel.step_size)
                site = kernel.sample(site)
                visited.append(site["z"].detach())
        divergences += len(kernel.diagnostics()["divergences"]) if schedule.draws else 0
        kept = visited[warmup:] if schedule.draws else visited
        chains.append(torch.stack(kept[thinning - 1 :: thinning]))
    return torch.stack(chains, dim=1), {"divergences": divergences}


class _Potential(torch.autograd.Function):
    """The negative log density as an autograd function, which reuses the density's own gradient."""

    @staticmethod
    def forward(context: Any, z: Tensor, density: Whitened) -> Tensor:
        with intercept_operations(None):  # Pyro's draws are redirected, which would slow this
            value, gradient = density(z[None])
        context.slope = -gradient[0].nan_to_num(0, 0, 0)
        return -value[0]

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return cotangent * context.slope, None
