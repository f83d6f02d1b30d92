"""The interface of a structure, which is one way to store a Gaussian posterior over weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

from sublace.base import memory
from sublace.base.errors import SublaceError
from sublace.base.memory import SLAB
from sublace.curvature.passes import DataPasses
from sublace.jacobians.head import Head
from sublace.jacobians.jacobian import Jacobian
from sublace.priors import Prior
from sublace.structures.complexity import Complexity, spectral_complexity
from sublace.subsets import Subset

Value = TypeVar("Value")

STRUCTURES: dict[str, type["Structure"]] = {}
"""Every structure class by its name. A subclass of `Structure` enters by setting `name`."""
HeadVariances = tuple[Tensor | None, Tensor]
"""The covariance of an output layer's outputs, as a basis U and variances v.

U is (output feature, direction), or None for the identity, and v is (example, position, direction).
The outputs at one position have the covariance U diag(v) U^T.
"""


def lazy_property(compute: Callable[[Any], Value]) -> cached_property[Value]:
    """Make a cached property that computes its value outside inference mode.

    A value that was first asked for in inference mode could otherwise never take part in a
    gradient.
    """
    return cached_property(torch.inference_mode(False)(compute))


@dataclass(frozen=True, eq=False)
class Structure(ABC):
    """A zero-mean Gaussian over the coordinates of a subset of the weights.

    Its precision P is the curvature G of the training loss plus the prior's precision. Each
    structure also has a square root R of its covariance, with R R^T = P^-1, which it uses to draw
    samples and to whiten a Jacobian J. A Jacobian has one row for each backward pass and example.
    """

    name: ClassVar[str]
    """The value of `structure=` that selects it, which is also its name in a file."""
    reads_dense_rows: ClassVar[bool]
    """Whether it writes a Jacobian out in full, which limits how many rows fit in memory."""

    selectable: ClassVar[bool] = True
    """Whether a user may ask for it by name."""
    takes_rank: ClassVar[bool] = False
    """Whether its fit reads the `rank` argument."""
    takes_hessian: ClassVar[bool] = False
    """Whether it can hold a curvature that is not a sum of outer products."""
    takes_prior_per_weight: ClassVar[bool] = False
    """Whether each weight may have a prior precision of its own."""
    exact: ClassVar[bool] = False
    """Whether it holds the curvature with no approximation."""
    correlated: ClassVar[bool] = False
    """Whether it keeps enough of the correlations for its evidence to estimate a noise."""
    holds_draws: ClassVar[bool] = False
    """Whether it holds only draws, one for each column of R, so that its prior cannot change."""

    subset: Subset
    """The coordinates that the Gaussian is over."""
    prior: Prior

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            STRUCTURES[cls.name] = cls

    def __post_init__(self) -> None:
        self.admit(self.prior)

    @classmethod
    def admit(cls, prior: Prior) -> Prior:
        """Return as much of a prior as this structure needs, or refuse one that it cannot hold."""
        if cls.takes_prior_per_weight:
            return prior
        if prior.per_weight:
            able = (k for k in STRUCTURES.values() if k.selectable and k.takes_prior_per_weight)
            others = " or ".join(f'"{kind.name}"' for kind in able)
            raise SublaceError(
                f'prior_precision has a value for each weight, which structure="{cls.name}" cannot '
                f"hold. Give one number for each layer, or use structure={others}. To select "
                'weights under such a prior, use a rule that needs no KFAC, such as "variance".'
            )
        return replace(prior, offsets=())

    @classmethod
    @abstractmethod
    def fit(cls, passes: DataPasses, prior: Prior) -> Self:
        """Build the structure from as many passes over the training data as it needs."""

    @abstractmethod
    def update(self, passes: DataPasses) -> "Structure":
        """Return a new structure that also holds the curvature of the data in `passes`."""

    @abstractmethod
    def with_prior(self, prior: Prior, scale: float = 1.0) -> Self:
        """Return a copy under another prior, with the curvature multiplied by `scale`.

        A change of the likelihood's noise scales the curvature in that way.
        """

    def drifted(self, variance: float) -> Self:
        """Return the structure with `variance` added to that of every coordinate."""
        raise SublaceError(
            f'structure="{self.name}" cannot hold the covariance after a drift. Fit with "full", '
            '"diag", "kfac", "ekfac" or "low_rank", or call subnetwork.'
        )

    def with_prior_times(self, factor: float) -> Self:
        """Return the structure with its prior's precision multiplied by `factor`."""
        return self if factor == 1 else self.with_prior(self.prior.scaled(factor))

    @property
    def core_subset(self) -> Subset:
        """The core of fully correlated coordinates if there is one, or else the whole subset."""
        return self.subset

    @property
    def in_eigenbasis(self) -> bool:
        """Whether, apart from any core, it is diagonal in a Kronecker eigenbasis."""
        return False

    def over(self, names: Collection[str]) -> Self:
        """Return the smallest independent part that covers the named parameters."""
        return self

    def without_core(self) -> "Structure":
        """Return the structure without its dense core, or unchanged if it has none."""
        return self

    @abstractmethod
    def apply_covariance_root(self, noise: Tensor) -> Tensor:
        """Multiply each row of `noise` by the covariance's root R, to give (draw, coordinate).

        `noise` is (draw, column of R). Standard normal noise becomes draws from the Gaussian.
        """

    @abstractmethod
    def whiten_jacobian(self, jacobian: Jacobian, entries: int) -> Iterator[Tensor]:
        """Yield the Jacobian times the covariance's root R, some columns at a time.

        Each slab is (pass, example, column), with about `entries` columns if it can be split.
        """

    @abstractmethod
    def precision_matvec(self, vectors: Tensor) -> Tensor:
        """Multiply each row of (vector, coordinate) `vectors` by the precision.

        The result has their dtype, and is differentiable in them.
        """

    @abstractmethod
    def log_det(self) -> float:
        """Return the log-determinant of the precision."""

    @abstractmethod
    def variances(self) -> Tensor:
        """Return the (coordinate,) marginal variances, which are the covariance's diagonal."""

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors that a file holds, which by default are the fields that are tensors.

        The names of those fields are then keys in saved files, and must not change.
        """
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    @classmethod
    def restore(
        cls, subset: Subset, prior: Prior, tensors: Mapping[str, Tensor], settings: Any
    ) -> Self:
        """Rebuild the structure from what `tensors` and `settings` returned."""
        return cls(subset, prior, **tensors, **settings or {})

    def settings(self) -> Any:
        """Return what a file must hold besides the tensors, in a form that JSON can store."""
        return None

    @property
    def columns(self) -> int:
        """The number of columns of the covariance's root R, and so of normal variates a draw."""
        return len(self.subset)

    @property
    def like(self) -> Tensor:
        """A tensor that has the dtype and the device with which the structure computes."""
        return next(iter(self.tensors().values()))

    def covariance(self, jacobian: Jacobian) -> Tensor:
        """Return J P^-1 J^T, each example's covariance of outputs, as (example, pass, pass)."""
        slabs = self.whiten_jacobian(jacobian, len(self.subset))
        grams = (slab.transpose(0, 1) @ slab.permute(1, 2, 0) for slab in slabs)
        return sum(grams, next(grams)).to(jacobian.empty.dtype)

    def covariances(self, jacobian: Jacobian, family: Sequence[Self]) -> Tensor:
        """Return the `covariance` of each member of `family`, as (member, example, pass, pass).

        The members are copies of this structure under other priors, so a subclass may share work.
        """
        return torch.stack([member.covariance(jacobian) for member in family])

    @property
    def row_cost(self) -> int:
        """How many working numbers `covariance` needs for a Jacobian's row, besides the row."""
        return 0

    def whitened_rows(self, jacobian: Jacobian) -> Tensor:
        """Return all the slabs of `whiten_jacobian` as one (pass, example, column) tensor."""
        return torch.cat(list(self.whiten_jacobian(jacobian, self.columns)), dim=-1)

    def solve(self, vectors: Tensor) -> Tensor:
        """Multiply each row of (vector, coordinate) `vectors` by the covariance, in their dtype."""
        rows = Jacobian.from_rows(self.subset, vectors[:, None].to(self.like.dtype))
        return self.apply_covariance_root(self.whitened_rows(rows)[:, 0]).to(vectors.dtype)

    def head_variances(self, head: Head) -> HeadVariances | None:
        """Return an output layer's variances in closed form, or None if there is no such form.

        The closed form serves a layer of any width, with no backward pass for each output.
        """
        return None

    def joint_covariance(self, jacobians: Sequence[Jacobian]) -> Tensor | None:
        """Return J P^-1 J^T across several chunks, or None if it must come from whitened rows.

        Its rows run over the examples and then the passes.
        """
        return None

    def count_determined(self) -> list[float]:
        """Count the directions that the data determine in each part, as tr(I - D P^-1) there.

        D is the prior's precision.
        """
        variances = self.variances().double()
        shares = (variances * self.prior.diagonal(variances)).split(self.prior.sizes)
        return [len(part) - float(part.sum()) for part in shares]

    def sample(self, count: int, seed: int) -> Iterator[Tensor]:
        """Yield `count` draws in (draw, coordinate) blocks, the same for a seed on any device."""
        generator, like = torch.Generator().manual_seed(seed), self.like
        step = max(1, SLAB // self.columns)
        for start in range(0, count, step):
            shape = min(step, count - start), self.columns
            noise = torch.randn(shape, generator=generator, dtype=like.dtype)
            yield self.apply_covariance_root(noise.to(like.device))

    def spectrum(self) -> Tensor | None:
        """Return the curvature's eigenvalues, or None if they are not known.

        They may come in any order, and zeros may be left out.
        """
        return None

    def complexity(self) -> Complexity | None:
        """Return the curvature's term in the evidence, as a function of a uniform prior variance.

        Return None if each prior would need a new factorisation.
        """
        spectrum = self.spectrum()
        return None if spectrum is None else spectral_complexity(spectrum)

    def principal_axes(self, count: int, widest: bool) -> Iterator[Tensor]:
        """Yield `count` eigenvectors of the covariance, each times its standard deviation.

        They are those of the most variance if `widest`, or else of the least, and come in (axis,
        coordinate) blocks.
        """
        values, vectors = torch.linalg.eigh(self.dense())
        axes = (vectors * values.rsqrt()).T
        yield axes[:count] if widest else axes[-count:]

    def _pick_root_columns(self, variances: Tensor, count: int, widest: bool) -> Iterator[Tensor]:
        """Yield the `principal_axes` of a structure whose root R has them as its columns.

        `variances` holds the variance along each column of R.
        """
        chosen = variances.topk(min(count, len(variances)), largest=widest).indices
        for some in chosen.split(max(1, SLAB // len(variances))):
            one_hot = variances.new_zeros(len(some), len(variances)).scatter_(1, some[:, None], 1)
            yield self.apply_covariance_root(one_hot)

    def dense(self) -> Tensor:
        """Return the precision as a (coordinate, coordinate) matrix in float64."""
        size, device = len(self.subset), self.like.device
        what = f"The dense precision of {size:,} weights"
        memory.require(32 * size**2, device, what, "Choose a smaller subset.")
        return self.precision_matvec(torch.eye(size, dtype=torch.float64, device=device))

    def dense_covariance(self) -> Tensor:
        """Return the covariance R R^T as a (coordinate, coordinate) matrix in float64."""
        size, device = len(self.subset), self.like.device
        what = f"The dense covariance of {size:,} weights"
        memory.require(32 * size**2, device, what, "Choose a smaller subset.")
        total = torch.zeros(size, size, dtype=torch.float64, device=device)
        step = max(size // 8, SLAB // max(size, self.columns), 1)
        for some in torch.arange(self.columns, device=device).split(step):
            one_hot = self.like.new_zeros(len(some), self.columns).scatter_(1, some[:, None], 1)
            columns = self.apply_covariance_root(one_hot).double()
            total.addmm_(columns.T, columns)
        return total

    def log_prob(self, changes: Tensor) -> Tensor:
        """Return the normalised log density at each row of (vector, coordinate) `changes`.

        The result has their dtype, and is differentiable in them.
        """
        squares = (changes * self.precision_matvec(changes)).sum(1)
        return (self.log_det() - len(self.subset) * math.log(2 * math.pi) - squares) / 2

    def describe(self) -> str:
        """Return the words for this structure in a posterior's summary."""
        return self.name

    def blocks(self) -> dict[str, str]:
        """Say for each parameter's name how its curvature is kept, if parameters differ in that."""
        return {}

    def notes(self) -> list[str]:
        """Return sentences on what the user should know about the fit, such as added jitter."""
        return []

    def to(self, device: torch.device) -> Self:
        """Return the structure with its tensors and its subset on `device`."""
        if self.like.device == device:
            return self
        moved = {name: tensor.to(device) for name, tensor in self.tensors().items()}
        return self.restore(self.subset.to(device), self.prior, moved, self.settings())


def scale_tensor(tensor: Tensor, scale: float) -> Tensor:
    """Multiply a tensor by `scale`. A scale of 1 returns the tensor itself, to save a copy."""
    return tensor if scale == 1 else tensor * scale


def sum_logs(values: Tensor) -> float:
    """Sum the logarithms of all `values` in float64, a slab at a time to save memory."""
    return sum(float(slab.double().log().sum()) for slab in values.flatten().split(SLAB))
