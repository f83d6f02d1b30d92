"""The rule for convolutions of any dimension: strided, dilated, grouped and transposed."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import pad

from sublace.base.torch_internals import saved
from sublace.jacobians.factored import OuterProduct, Rectangle
from sublace.jacobians.rules.elementwise import per_channel
from sublace.jacobians.sides import Patches, Plain
from sublace.jacobians.tracing.layout import Layout
from sublace.jacobians.tracing.site import MatrixSite, ParameterUse, Site, SiteRule


@dataclass(frozen=True, eq=False)
class Convolution(MatrixSite):
    """A product of the kernel with patches of the (image, channel, *place) inputs.

    A transposed convolution is the adjoint of an ordinary one, so there the inputs and the
    gradients change places, and the patches are those of the gradient.
    """

    kernel: tuple[int, ...]
    """The kernel's size in each dimension."""
    transposed: bool
    groups: int
    spacing: tuple[tuple[int, ...], ...]
    """The padding, the stride and the dilation, each with an entry for every dimension."""

    def rows(self, gradient: Tensor) -> Tensor:
        return gradient

    def term(self, gradient: Tensor, layout: Layout) -> OuterProduct:
        # (pass, example, image, channel, *place)
        inputs = layout.by_example(self.inputs[None].to(gradient.dtype))
        gradients = layout.by_example(gradient)
        pointwise, windowed = (inputs, gradients) if self.transposed else (gradients, inputs)
        left = Plain(pointwise.transpose(2, 3).flatten(3).mT)
        right = self._view_patches(windowed, pointwise.shape[4:])
        present = layout.present(pointwise.shape[4:].numel())
        return OuterProduct(left, right, self.rectangle, self.transposed, self.groups, present)

    def _view_patches(self, images: Tensor, places: tuple[int, ...]) -> Patches:
        """Pad (pass, example, image, channel, *place) images, and view what the kernel sees.

        `places` is how many steps the kernel takes in each dimension.
        """
        padding, stride, dilation = self.spacing
        if any(padding):
            images = pad(images, [side for side in reversed(padding) for _ in range(2)])
        passes, examples, count, channels = images.shape[:4]
        per_pass, per_example, per_image, per_channel, *steps = images.stride()
        within = [step * gap for step, gap in zip(steps, dilation, strict=True)]
        between = [step * gap for step, gap in zip(steps, stride, strict=True)]
        windows = images.as_strided(
            (passes, examples, channels, *self.kernel, count, *places),
            (per_pass, per_example, per_channel, *within, per_image, *between),
        )
        return Patches(windows, len(self.kernel))


def _recognise_convolution(use: ParameterUse) -> Site | None:
    """Return the site of a convolution's kernel or bias, or None for a use without a fast path."""
    if use.slot == 2:
        return per_channel(use)
    node, weight = use.node, use.view
    if use.slot != 1 or not weight.is_contiguous():
        return None
    width, size = weight[0].numel(), weight.untyped_storage().nbytes() // weight.element_size()
    row, column = divmod(int(weight.storage_offset()), width)
    groups, kernel = saved(node, "groups"), tuple(weight.shape[2:])
    if column or size % width or (groups > 1 and weight.numel() != size):
        return None
    rectangle = Rectangle(width, row, 0, transposed=False)
    # A setting that was given as one number is saved once, for all dimensions.
    settings = (tuple(saved(node, name)) for name in ("padding", "stride", "dilation"))
    spacing = tuple((setting * len(kernel))[: len(kernel)] for setting in settings)
    inputs, transposed = saved(node, "input"), saved(node, "transposed")
    return Convolution(node, inputs, rectangle, kernel, transposed, groups, spacing)


RULES: dict[str, SiteRule] = {"ConvolutionBackward0": _recognise_convolution}
