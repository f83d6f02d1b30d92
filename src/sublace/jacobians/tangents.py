"""Products of the Jacobian with vectors, at a cost that does not grow with the outputs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.nn.attention import SDPBackend, sdpa_kernel

from sublace.data.batch import Batch
from sublace.jacobians.graph import Graph
from sublace.runner import Runner
from sublace.subsets import Subset


class Tangents:
    """One forward pass, and the directional derivatives of its output.

    J^T u is linear in u, so differentiating the backward pass in u gives J v. Unlike forward-mode
    differentiation, that runs the model only once for all directions, and on its own parameters.
    Where an operation has no second derivative, a central difference stands in.
    """

    def __init__(self, runner: Runner, subset: Subset, batch: Batch) -> None:
        self._runner, self._subset, self._batch = runner, subset, batch
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
            self.graph = Graph(runner(batch, subset.names), runner.network.parameters)
        self.output = self.graph.output.detach().to(runner.network.dtype)
        self._used = [part for part in subset.support.parts if part.name in self.graph.leaves]
        self._cotangent: Tensor | None = None
        self._pulled: Sequence[Tensor] = ()
        self._exact = True

    def gradients(self, seed: Tensor, differentiable: bool = False) -> Sequence[Tensor]:
        """J^T seed, summed over the examples, for each used parameter as a whole."""
        if not self._used:
            return ()
        edges = [GradientEdge(self.graph.leaves[part.name], 0) for part in self._used]
        with self._borrowed(), torch.set_grad_enabled(differentiable):
            found = torch.autograd.grad(
                self.graph.output, edges, seed, retain_graph=True, create_graph=differentiable
            )
            return [gradient.to_dense() for gradient in found]

    def pull(self, seed: Tensor) -> Tensor:
        """(example, *output) -> (coordinate,): J^T seed, summed over the examples."""
        return self.flattened(self.gradients(seed.to(self.graph.output.dtype)))

    def push(self, direction: Tensor) -> Tensor:
        """(coordinate,) -> (example, *output): J direction."""
        if not self._used:
            return torch.zeros_like(self.output)
        if self._exact:
            with suppress(RuntimeError):
                if (tangent := self._by_transposing(direction)) is not None:
                    return tangent
            self._exact, self._pulled = False, ()
        return self._by_differences(direction)

    def second_derivatives(self, first: Sequence[Tensor], directions: Tensor) -> Iterator[Tensor]:
        """For each direction, the derivative along it of differentiable `gradients`."""
        edges = [GradientEdge(self.graph.leaves[part.name], 0) for part in self._used]
        for direction in directions:
            yield self.flattened(self._backward(first, edges, direction) if edges else ())

    def flattened(self, gradients: Sequence[Tensor | None]) -> Tensor:
        flat = self.output.new_zeros(len(self._subset.support))
        pieces = self._subset.support.split(flat)
        for part, gradient in zip(self._used, gradients, strict=True):
            if gradient is not None:
                pieces[part.name].copy_(part.gather(gradient.detach().to_dense().flatten()))
        return self._subset.project(flat)

    def _by_transposing(self, direction: Tensor) -> Tensor | None:
        unchecked = self._cotangent is None
        if self._cotangent is None:
            noise = torch.randn(self.output.shape, generator=torch.Generator().manual_seed(0))
            self._cotangent = noise.to(self.graph.output).requires_grad_()
            self._pulled = self.gradients(self._cotangent, differentiable=True)
        # Brought to a size at which half precision neither overflows nor loses it.
        scale = direction.abs().max().clamp(min=torch.finfo(direction.dtype).tiny)
        (tangent,) = self._backward(self._pulled, [self._cotangent], direction / scale)
        if tangent is None:
            return None
        tangent = tangent.to(self.output.dtype) * scale
        if unchecked:
            # A backward pass that leaves autograd would silently drop terms: u.(J v) = (J^T u).v
            terms = self._cotangent * tangent, self.flattened(self._pulled) * direction
            slack = torch.finfo(self._cotangent.dtype).eps ** 0.5 * sum(t.norm() for t in terms)
            if not (terms[0].sum() - terms[1].sum()).abs() <= slack:
                return None
        return tangent

    def _backward(
        self, roots: Sequence[Tensor], ends: Sequence[Tensor | GradientEdge], direction: Tensor
    ) -> Sequence[Tensor | None]:
        steps = self._subset.support.split(self._subset.lift(direction))
        live = [
            (root, part.scatter(steps[part.name]).to(root.dtype))
            for part, root in zip(self._used, roots, strict=True)
            if root.requires_grad
        ]
        if not live:
            return [None] * len(ends)
        outputs, seeds = zip(*live, strict=True)
        with self._borrowed():
            return torch.autograd.grad(outputs, ends, seeds, retain_graph=True, allow_unused=True)  # type: ignore[arg-type]

    def _by_differences(self, direction: Tensor) -> Tensor:
        network = self._runner.network
        size = max(float(network.parameters[part.name].abs().max()) for part in self._used) or 1.0
        step = (
            torch.finfo(network.input_dtype).eps ** (1 / 3)
            * size
            / (float(direction.abs().max()) or 1.0)
        )
        ahead, behind = (
            self._runner(self._batch, weights=self._subset.displaced(network.parameters, change))
            for change in (step * direction, -step * direction)
        )
        return (ahead.to(self.output.dtype) - behind).nan_to_num(0).div(2 * step)

    def _borrowed(self) -> AbstractContextManager[None]:
        """A checkpointed model runs parts of its forward pass again during a backward pass."""
        return self._runner.network.borrowed_for_second_order(self._subset.names)
