"""Pyro's Hamiltonian samplers, in coordinates that the warmup refines."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sublace.base.errors import import_extra
from sublace.base.progress import track_steps
from sublace.base.randomness import own_draws
from sublace.base.torch_internals import intercept_operations
from sublace.inference.mcmc.chains import POINTS_TO_REFINE, Chains, ChainSchedule
from sublace.inference.whitening import Whitened

_WINDOW_TREE_DEPTH = 6


def nuts(density: Whitened, starts: Tensor, schedule: ChainSchedule) -> Iterator[Chains]:
    """Sample by the No-U-Turn sampler (Hoffman and Gelman 2014)."""
    return _refine_and_sample("NUTS", density, starts, schedule)


def hmc(density: Whitened, starts: Tensor, schedule: ChainSchedule) -> Iterator[Chains]:
    """Sample by Hamiltonian Monte Carlo (Neal 2011), with trajectories of a fixed length."""
    return _refine_and_sample("HMC", density, starts, schedule)


def _refine_and_sample(
    name: str, density: Whitened, z: Tensor, schedule: ChainSchedule
) -> Iterator[Chains]:
    """Run Pyro's "NUTS" or "HMC" from the starts `z`, and refine the whitening during the warmup.

    The draws are in the original coordinates of the `density`.
    """
    if not isinstance(density.root, Tensor):  # too large to refine, so Pyro adapts a diagonal
        yield from _run_chains(name, density, z, schedule)
        return
    refined, shrink = density, torch.eye(z.shape[1]).to(z)
    for steps in schedule.windows:
        depth = min(schedule.tree_depth, _WINDOW_TREE_DEPTH)
        window = replace(schedule, draws=0, warmup=steps, tree_depth=depth)
        visited = next(_run_chains(name, refined, z @ shrink.inverse(), window))[0] @ shrink
        z, recent = visited[-1], visited[-POINTS_TO_REFINE:].flatten(0, 1)
        shrink = density.estimate_shrinkage(recent)
        refined = replace(density, root=shrink @ density.root)
    rest = replace(schedule, warmup=schedule.warmup - sum(schedule.windows))
    for draws, diagnostics in _run_chains(name, refined, z @ shrink.inverse(), rest):
        yield draws @ shrink, diagnostics


def _run_chains(
    name: str, density: Whitened, starts: Tensor, schedule: ChainSchedule
) -> Iterator[Chains]:
    """Run one chain of Pyro's "NUTS" or "HMC" from each start, and count their divergences.

    A schedule without draws gives the points of its warmup. Pyro adapts a diagonal mass only if the
    density's root is not a matrix, since a matrix is refined instead.
    """
    thinning, most_steps = schedule.thinning or 1, 2**schedule.tree_depth
    kernels = [_make_kernel(name, density, start, schedule) for start in starts]
    sites = [kernel.initial_params for kernel in kernels]

    def advance(chain: int, draws: int) -> list[Tensor]:
        kernel, visited = kernels[chain], []
        with torch.enable_grad(), own_draws():
            for _ in track_steps(draws, name, schedule.progress):
                for _ in range(thinning):
                    if name == "HMC":
                        # A standard normal forgets its start after pi / 2, and returns after 2 pi.
                        kernel.trajectory_length = min(2.0, most_steps * kernel.step_size)
                    sites[chain] = kernel.sample(sites[chain])
                visited.append(sites[chain]["z"].detach())
        return visited

    dropped = schedule.warmup if schedule.draws else 0
    length = schedule.warmup + schedule.draws
    while True:
        chains = [torch.stack(advance(chain, length)[dropped:]) for chain in range(len(starts))]
        divergences = sum(len(k.diagnostics()["divergences"]) for k in kernels if schedule.draws)
        yield torch.stack(chains, dim=1), {"divergences": divergences, "thinning": thinning}
        dropped, length = 0, schedule.draws


def _make_kernel(name: str, density: Whitened, start: Tensor, schedule: ChainSchedule) -> Any:
    """Return Pyro's "NUTS" or "HMC" kernel, set up to begin its warmup at `start`."""
    infer = import_extra("pyro.infer", "mcmc")

    def potential(site: dict[str, Tensor]) -> Tensor:
        energy: Tensor = _Potential.apply(site["z"], density)  # type: ignore[no-untyped-call]
        return energy

    adapt_mass = not isinstance(density.root, Tensor)
    options: dict[str, Any] = {"potential_fn": potential, "adapt_mass_matrix": adapt_mass}
    if schedule.step_size is not None:
        options |= {"step_size": schedule.step_size, "adapt_step_size": False}
    if name == "NUTS":
        options["max_tree_depth"] = schedule.tree_depth
    kernel = getattr(infer, name)(**options)
    kernel.initial_params = {"z": start.clone()}
    with torch.enable_grad(), own_draws():
        kernel.setup(schedule.warmup * (schedule.thinning or 1))
    return kernel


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
