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

from sublace.errors import extra
from sublace.progress import counted
from sublace.sampling.chains import Run, Schedule
from sublace.sampling.whitening import Whitened

# Shares of the warmup after which the coordinates are refined. The rest tunes only the step.
_WINDOWS = (0.15, 0.2, 0.35)
_WINDOW_TREE_DEPTH = 6
_GRADIENTS_PER_CHAIN = 100


def nuts(density: Whitened, starts: Tensor, schedule: Schedule) -> Run:
    """The No-U-Turn sampler (Hoffman and Gelman 2014)."""
    return _sampled("NUTS", density, starts, schedule)


def hmc(density: Whitened, starts: Tensor, schedule: Schedule) -> Run:
    """Hamiltonian Monte Carlo (Neal 2011), with trajectories of a fixed length."""
    return _sampled("HMC", density, starts, schedule)


def _sampled(name: str, density: Whitened, z: Tensor, schedule: Schedule) -> Run:
    if not isinstance(density.root, Tensor):  # too large to refine, so Pyro adapts a diagonal
        return _chains(name, density, z, schedule, own_mass=True)
    refined, shrink = density, torch.eye(z.shape[1]).to(z)
    windows = [steps for share in _WINDOWS if (steps := int(share * schedule.warmup))]
    for steps in windows:
        depth = min(schedule.tree_depth, _WINDOW_TREE_DEPTH)
        window = replace(schedule, draws=0, warmup=steps, tree_depth=depth)
        visited = _chains(name, refined, z @ shrink.inverse(), window, own_mass=False)[0] @ shrink
        z, shrink = visited[-1], _shrinking(density, visited[-_GRADIENTS_PER_CHAIN:].flatten(0, 1))
        refined = replace(density, root=shrink @ density.root)
    rest = replace(schedule, warmup=schedule.warmup - sum(windows))
    draws, diagnostics = _chains(name, refined, z @ shrink.inverse(), rest, own_mass=False)
    return draws @ shrink, diagnostics


def _shrinking(density: Whitened, points: Tensor) -> Tensor:
    """The inverse root of the gradients' covariance, where that exceeds one by more than chance."""
    gradients = density(points)[1].nan_to_num(0, 0, 0)
    _, lengths, axes = torch.linalg.svd(gradients / len(points) ** 0.5, full_matrices=False)
    stiff = lengths > 1.5 * (1 + math.sqrt(points.shape[1] / len(points)))
    scales = (1 / lengths - 1).where(stiff, 0)
    identity = torch.eye(points.shape[1]).to(points)
    return identity.addmm_(axes.T * scales, axes)


def _chains(
    name: str, density: Whitened, starts: Tensor, schedule: Schedule, own_mass: bool
) -> Run:
    """A schedule without draws gives the points of its warmup."""
    infer = extra("pyro.infer", "mcmc")

    def potential(site: dict[str, Tensor]) -> Tensor:
        energy: Tensor = _Potential.apply(site["z"], density)  # type: ignore[no-untyped-call]
        return energy

    options: dict[str, Any] = {"potential_fn": potential, "adapt_mass_matrix": own_mass}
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
        with torch.enable_grad():
            kernel.setup(warmup)
            site = kernel.initial_params
            for _ in counted(warmup + schedule.draws * thinning, name, schedule.progress):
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
    """The density has its gradient already, and this hands it to autograd."""

    @staticmethod
    def forward(context: Any, z: Tensor, density: Whitened) -> Tensor:
        value, gradient = density(z[None])
        context.slope = -gradient[0].nan_to_num(0, 0, 0)
        return -value[0]

    @staticmethod
    def backward(context: Any, seed: Tensor) -> tuple[Tensor, None]:
        return seed * context.slope, None
