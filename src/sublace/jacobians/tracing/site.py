"""Sites, the operations at which a parameter meets the data, and the rules that find them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from sublace.base.torch_internals import Node
from sublace.jacobians.factored import OuterProduct, Rectangle
from sublace.jacobians.tracing.graph import Graph
from sublace.jacobians.tracing.layout import Layout


@dataclass(frozen=True, eq=False)
class ParameterUse:
    """An operation that takes a view of a parameter as one of its arguments."""

    graph: Graph
    node: Node
    """The operation's autograd node."""
    slot: int
    """Which of the operation's arguments the parameter is."""
    view: Tensor
    """The argument as a tensor without data, whose strides locate it in the parameter."""
    parameter: tuple[int, ...]
    """The parameter's shape."""


@dataclass(frozen=True, eq=False)
class Site(ABC):
    """A use of a parameter that a rule has recognised, and so has a fast Jacobian.

    Its rows are what the operation treats separately, such as images or tokens.
    """

    node: Node
    """The node at whose output the gradient is needed."""
    inputs: Tensor | None
    """What the parameter multiplies, or None if it is only added."""

    @abstractmethod
    def rows(self, gradient: Tensor) -> Tensor:
        """Arrange the (pass, *output) gradient at the node as (pass, row, ...)."""

    @abstractmethod
    def term(self, gradient: Tensor, layout: Layout) -> OuterProduct | Tensor:
        """Return this use's share of the Jacobian, either factored or as (pass, example, weight).

        `gradient` is the (pass, *output) gradient at the node, and `layout` says which example owns
        each row.
        """

    @property
    def width(self) -> int | None:
        """The row length at which a factored term reads its parameter, or None if not factored."""
        return None


@dataclass(frozen=True, eq=False)
class MatrixSite(Site):
    """A site that uses its parameter as a matrix, so that its term is an `OuterProduct`."""

    inputs: Tensor
    rectangle: Rectangle
    """Where that matrix lies in the parameter."""

    @property
    def width(self) -> int:
        return self.rectangle.width


SiteRule = Callable[[ParameterUse], Site | None]
"""A function that turns a use into a site, or returns None for a case that it does not cover."""
