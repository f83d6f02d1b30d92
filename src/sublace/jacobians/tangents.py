"""Products of the Jacobian with vectors, at a cost that does not grow with the outputs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from sublace.data.batch import Batch
from sublace.jacobians.tracing.graph import Graph
from sublace.model.borrowing import unfused_attention
from sublace.model.runner import Runner
from sublace.subsets import Subset

_Ends = Sequence[Tensor] | Sequence[GradientEdge]


class Tangents:
    """One forward pass, with the products of its Jacobian J in the subset and any vector.

    J^T u is linear in u, so differentiating the backward pass in u gives J v. Unlike forward-mode
    differentiation, that runs the model only once for all directions, and on its own parameters.
    Where an operation has no second derivative, a central difference stands in.
    """

    def __init__(self, runner: Runner, subset: Subset, batch: Batch) -> None:
        self._runner, self._subset, self._batch = runner, subset, batch
        with unfused_attention():
            self.graph = Graph(runner(batch, subset.names), runner.network.parameters)
        self.output = self.graph.output.detach().to(runner.network.dtype)
        self._used = [part for part in subset.support.parts if part.name in self.graph.leaves]
        self._edges = [GradientEdge(self.graph.leaves[part.name], 0) for part in self._used]
        self._cotangent: Tensor | None = None
        self._pulled: Sequence[Tensor] = ()
        self._exact = True

    def gradients(self, cotangent: Tensor, differentiable: bool = False) -> Sequence[Tensor]:
        """Backpropagate an (example, *output) cotangent, and return each used parameter's gradient.

        A gradient covers the whole parameter, and is summed over the examples.
        """
        if not self._used:
            return ()
        output = self.graph.output
        with self._borrow_model(), torch.set_grad_enabled(differentiable):
            found = torch.autograd.grad(
                output, self._edges, cotangent, retain_graph=True, create_graph=differentiable
            )
            return [gradient.to_dense() for gradient in found]

    def pull(self, cotangent: Tensor) -> Tensor:
        """Return the (coordinate,) vector J^T u, summed over the (example, *output) cotangent u."""
        return self.flattened(self.gradients(cotangent.to(self.graph.output.dtype)))

    def push(self, direction: Tensor) -> Tensor:
        """Return J v, the output's (example, *output) change along a (coordinate,) vector v."""
        if not self._used:
            return torch.zeros_like(self.output)
        if self._exact:
            with suppress(RuntimeError):
                if (tangent := self._push_by_transposing(direction)) is not None:
                    return tangent
            self._exact, self._pulled = False, ()
        return self._push_by_differences(direction)

    def second_derivatives(self, first: Sequence[Tensor], directions: Tensor) -> Iterator[Tensor]:
        """Yield the (coordinate,) derivative of the gradients `first` along each of `directions`.

        `first` must come from `gradients` with `differentiable=True`.
        """
        for direction in directions:
            second = self._backward(first, self._edges, direction) if self._used else ()
            yield self.flattened(second)

    def flattened(self, gradients: Sequence[Tensor | None]) -> Tensor:
        """Convert the used parameters' gradients to one (coordinate,) vector. None is zero."""
        flat = self.output.new_zeros(len(self._subset.support))
        pieces = self._subset.support.split(flat)
        for part, gradient in zip(self._used, gradients, strict=True):
            if gradient is not None:
                pieces[part.name].copy_(part.gather(gradient.detach().to_dense().flatten()))
        return self._subset.project(flat)

    def _push_by_transposing(self, direction: Tensor) -> Tensor | None:
        """Return J v by differentiating a backward pass, or None if that cannot be trusted."""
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
        self, roots: Sequence[Tensor], ends: _Ends, direction: Tensor
    ) -> Sequence[Tensor | None]:
        """Differentiate, with respect to `ends`, the inner product of `roots` and `direction`.

        `roots` are differentiable gradients, one for each used parameter, and `direction` is in the
        subset's coordinates.
        """
        steps = self._subset.support.split(self._subset.lift(direction))
        live = [
            (root, part.scatter(steps[part.name]).to(root.dtype))
            for part, root in zip(self._used, roots, strict=True)
            if root.requires_grad
        ]
        if not live:
            return [None] * len(ends)
        starts, changes = zip(*live, strict=True)
        with self._borrow_model():
            return torch.autograd.grad(starts, ends, changes, retain_graph=True, allow_unused=True)

    def _push_by_differences(self, direction: Tensor) -> Tensor:
        """Estimate J v by a central difference, which takes two forward passes."""
        network = self._runner.network
        size = max(float(network.parameters[part.name].abs().max()) for part in self._used) or 1.0
        largest = float(direction.abs().max()) or 1.0
        step = torch.finfo(network.input_dtype).eps ** (1 / 3) * size / largest
        ahead, behind = (
            self._runner(self._batch, weights=self._subset.displaced(network.parameters, change))
            for change in (step * direction, -step * direction)
        )
        return (ahead.to(self.output.dtype) - behind).nan_to_num(0).div(2 * step)

    def _borrow_model(self) -> AbstractContextManager[None]:
        """Return a context in which the model is set up as it was for the forward pass.

        A checkpointed model runs parts of its forward pass again during a backward pass.
        """
        return self._runner.network.borrowed_for_second_order(self._subset.names)
