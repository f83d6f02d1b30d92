"""The rule for embedding tables, which are linear layers with a one-hot input."""

from dataclasses import dataclass

from torch import Tensor

from sublace.base.torch_internals import output_shape, saved
from sublace.jacobians.factored import OuterProduct
from sublace.jacobians.sides import OneHot, Plain
from sublace.jacobians.tracing.layout import Layout
from sublace.jacobians.tracing.site import MatrixSite, ParameterUse, Site, SiteRule
from sublace.jacobians.tracing.views import as_rectangle


@dataclass(frozen=True, eq=False)
class Lookup(MatrixSite):
    """A lookup in an embedding table. Its inputs are the (row,) indices."""

    entries: int
    """The number of vectors in the table."""
    padding_index: int
    """The vector that gets no gradient, or -1."""

    def rows(self, gradient: Tensor) -> Tensor:
        return gradient.reshape(len(gradient), len(self.inputs), -1)

    def term(self, gradient: Tensor, layout: Layout) -> OuterProduct:
        # The padding entry is a constant, which training never moves.
        rows = self.rows(gradient) * (self.inputs != self.padding_index)[:, None]
        indices = OneHot(layout.by_example(self.inputs[None])[0], self.entries, gradient.dtype)
        gradients, present = Plain(layout.by_example(rows)), layout.present()
        return OuterProduct(indices, gradients, self.rectangle, input_on_left=True, present=present)


def _recognise_embedding(use: ParameterUse) -> Site | None:
    """Return the site of an embedding table, or None unless it is an untransposed rectangle."""
    rectangle = as_rectangle(use.view, use.parameter)
    if rectangle is None or rectangle.transposed:
        return None
    node, indices = use.node, saved(use.node, "indices")
    # A position table is looked up once and then added to every example, so the examples'
    # own gradients are found after that addition.
    (consumer, slot, _), *others = use.graph.consumers[node]
    if not others and consumer is not None and consumer.name() == "AddBackward0":
        shape = output_shape(consumer)
        if shape[-1] == use.view.shape[1] and (slot == 0 or saved(consumer, "alpha") == 1):
            node, indices = consumer, indices.expand(shape[:-1])
    padding_index = saved(use.node, "padding_idx")
    padding_index = padding_index if padding_index < len(use.view) else -1
    return Lookup(node, indices.flatten().long(), rectangle, len(use.view), padding_index)


RULES: dict[str, SiteRule] = {"EmbeddingBackward0": _recognise_embedding}
