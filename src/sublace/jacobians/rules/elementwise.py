"""The rules for parameters that are broadcast over the examples: biases, scales, class tokens."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sublace.base.torch_internals import output_metadata, output_shape, saved
from sublace.jacobians.tracing.layout import Layout
from sublace.jacobians.tracing.site import ParameterUse, Site, SiteRule


@dataclass(frozen=True, eq=False)
class Broadcast(Site):
    """A site that computes scale * inputs * parameter entrywise. An addition has no inputs."""

    view: Tensor
    """The parameter's entries, broadcast to the shape of the output."""
    scale: float

    @property
    def _own_axes(self) -> list[int]:
        """The axes of the output along which the parameter varies, and is not merely repeated."""
        view = self.view
        return [axis for axis in range(view.dim()) if view.stride(axis) and view.size(axis) > 1]

    def rows(self, gradient: Tensor) -> Tensor:
        """Arrange a gradient as (pass, row, entry, copy), for each of the parameter's entries.

        The rows are the axes before the parameter's own, and the copies are all the others.
        """
        own, shape = self._own_axes, self.view.shape
        first = own[0] if own else len(shape)
        moved = gradient.reshape(-1, *shape).movedim(
            [axis + 1 for axis in own], list(range(first + 1, first + 1 + len(own)))
        )
        entries = math.prod(shape[axis] for axis in own)
        return moved.reshape(len(moved), math.prod(shape[:first]), entries, -1)

    def term(self, gradient: Tensor, layout: Layout) -> Tensor:
        if self.inputs is not None:
            gradient = gradient * self.inputs
        rows = layout.by_example(self.rows(gradient))
        sums = rows[:, :, 0, :, 0] if rows.shape[2] == rows.shape[4] == 1 else rows.sum((2, 4))
        if self.scale != 1:
            sums = sums * self.scale
        own = self._own_axes
        entries = self.view[tuple(slice(None) if a in own else 0 for a in range(self.view.dim()))]
        size = entries.untyped_storage().nbytes() // entries.element_size()
        if entries.numel() == size and entries.is_contiguous():
            return sums
        places = torch.arange(size, device=sums.device).as_strided(
            entries.shape, entries.stride(), entries.storage_offset()
        )
        return sums.new_zeros(*sums.shape[:2], size).index_add(2, places.flatten(), sums)


def broadcast(use: ParameterUse, inputs: Tensor | None = None, scale: float = 1) -> Site | None:
    """Return the site of a parameter that is broadcast to an operation's output.

    Each output's derivative in its entry of the parameter must be `scale * inputs`, or `scale`
    without inputs. The result is None if the output is complex or empty.
    """
    shape = output_shape(use.node)
    if output_metadata(use.node)[0].dtype.is_complex or not math.prod(shape):
        return None
    return Broadcast(use.node, inputs, use.view.expand(shape), scale)


def per_channel(use: ParameterUse, inputs: Tensor | None = None) -> Site | None:
    """Return `broadcast`'s site for a (channel,) parameter and an (image, channel, ...) output."""
    trailing = (None,) * (len(output_shape(use.node)) - 2)
    return broadcast(replace(use, view=use.view[(..., *trailing)]), inputs)


def _recognise_addition(use: ParameterUse) -> Site | None:
    """Return the site of a parameter on either side of an addition or a subtraction."""
    sign = -1 if use.node.name() == "SubBackward0" else 1
    return broadcast(use, scale=sign * saved(use.node, "alpha") if use.slot else 1)


def _recognise_multiplication(use: ParameterUse) -> Site | None:
    """Return the site of a parameter on either side of an entrywise product."""
    return broadcast(use, saved(use.node, "self") if use.slot else saved(use.node, "other"))


def _recognise_prelu(use: ParameterUse) -> Site | None:
    """Return the site of a PReLU's slope, which multiplies the negative inputs."""
    return broadcast(use, saved(use.node, "self").clamp(max=0)) if use.slot else None


def _recognise_repeat(use: ParameterUse) -> Site | None:
    """Return the site of a parameter that `Tensor.repeat` tiles.

    Each axis of the output splits into the copy and the parameter's own axis.
    """
    copies = saved(use.node, "repeats")
    view = use.view[(None,) * (len(copies) - use.view.dim())]
    shape = [size for pair in zip(copies, view.shape, strict=True) for size in pair]
    return Broadcast(use.node, None, view[(None, slice(None)) * view.dim()].expand(shape), 1)


RULES: dict[str, SiteRule] = {
    "AddBackward0": _recognise_addition,
    "SubBackward0": _recognise_addition,
    "MulBackward0": _recognise_multiplication,
    "PreluKernelBackward0": _recognise_prelu,
    "ExpandBackward0": broadcast,
    "RepeatBackward0": _recognise_repeat,
}
