"""The rules for weights in matrix products: linear layers, attention, recurrences, einsum."""

from dataclasses import dataclass

from torch import Tensor

from sublace.base.torch_internals import saved
from sublace.jacobians.factored import OuterProduct
from sublace.jacobians.rules.elementwise import broadcast
from sublace.jacobians.sides import Plain
from sublace.jacobians.tracing.layout import Layout
from sublace.jacobians.tracing.site import MatrixSite, ParameterUse, Site, SiteRule
from sublace.jacobians.tracing.views import as_rectangle


@dataclass(frozen=True, eq=False)
class Product(MatrixSite):
    """The product inputs @ weight, with (row, input feature) inputs, or its transpose."""

    weight_first: bool
    """Whether the operation computes the transpose, with the weight as its first factor."""

    def rows(self, gradient: Tensor) -> Tensor:
        if self.weight_first and gradient.dim() > 2:
            gradient = gradient.mT
        return gradient.reshape(len(gradient), len(self.inputs), -1)

    def term(self, gradient: Tensor, layout: Layout) -> OuterProduct:
        inputs = Plain(layout.by_example(self.inputs[None].to(gradient.dtype)))
        gradients = Plain(layout.by_example(self.rows(gradient)))
        left, right = (gradients, inputs) if self.rectangle.transposed else (inputs, gradients)
        return OuterProduct(left, right, self.rectangle, left is inputs, present=layout.present())


def _make_rule(first: str, second: str, addend: bool = False) -> SiteRule:
    """Make the rule for a product that saves its two factors under the names `first` and `second`.

    With `addend`, the operation's first argument is a term that it adds, as in `addmm`.
    """

    def recognise(use: ParameterUse) -> Site | None:
        if addend and use.slot == 0:
            return broadcast(use, scale=saved(use.node, "beta"))
        weight, weight_first = use.view, use.slot == addend
        inputs = saved(use.node, second if weight_first else first)
        if inputs.is_complex() or inputs.layout != weight.layout or not inputs.numel():
            return None
        if weight.dim() == 3:  # a batch of matrices, which must all be the same one
            if len(weight) > 1 and weight.stride(0):
                return None
            weight = weight[0]
        if weight.dim() == 1:
            weight = weight[:, None]
        if weight_first:
            weight, inputs = weight.t(), inputs.mT if inputs.dim() > 1 else inputs
        if addend and saved(use.node, "alpha") != 1:
            inputs = inputs * saved(use.node, "alpha")
        if (rectangle := as_rectangle(weight, use.parameter)) is None:
            return None
        return Product(use.node, inputs.reshape(-1, len(weight)), rectangle, weight_first)

    return recognise


RULES: dict[str, SiteRule] = {
    "MmBackward0": _make_rule("self", "mat2"),
    "MvBackward0": _make_rule("self", "vec"),
    "BmmBackward0": _make_rule("self", "mat2"),
    "AddmmBackward0": _make_rule("mat1", "mat2", addend=True),
    "BaddbmmBackward0": _make_rule("batch1", "batch2", addend=True),
}
