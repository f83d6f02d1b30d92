"""The kernel structure, which is the Laplace posterior in function space (Immer et al. 2021).

The linearised network is a Gaussian process with the kernel J S J^T, for the prior's covariance S.
For r rows of the Jacobian it keeps r^2 numbers besides the rows' factors, and costs r^3 to
diagonalise and r^2 for a Jacobian's row, besides the kernel itself.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from sublace.base import memory
from sublace.base.files import add_prefix, select_prefix
from sublace.base.memory import SLAB
from sublace.curvature.examples import HeldExamples, ProjectedSum
from sublace.curvature.passes import DataPasses, check_finite
from sublace.jacobians.held import Held
from sublace.jacobians.jacobian import Jacobian
from sublace.jacobians.tangent_kernel import TangentKernel, combine, project, write_out
from sublace.priors import Prior
from sublace.structures.base import Structure, lazy_property, scale_tensor, sum_logs
from sublace.subsets import Subset

# Where the data determine over this share of the held rows' number of directions, standard
# deviations were measured to be a fifth too large or more.
_MOST_DETERMINED = 0.75
# A variance is the prior's less what the data explain, which past this ratio keeps few digits.
_LARGEST_RATIO = 1e12


@dataclass(frozen=True, eq=False)
class Kernel(Structure):
    """A Gaussian whose curvature is W^T W, where W = B Z mixes held rows Z of the Jacobian.

    B is chosen so that W S W^T is diagonal. The covariance is then S - S W^T (I + W S W^T)^-1 W S.
    """

    name = "kernel"
    reads_dense_rows = False
    takes_prior_per_weight = exact = correlated = True

    ratios: Tensor
    """The (direction,) diagonal of W S W^T: the curvature along each, in units of the prior's."""
    mixing: Tensor
    """The (direction, row) matrix B."""
    rows: tuple[Held, ...]
    size: int | None
    """The most examples that it may hold, also after an update."""

    @classmethod
    def fit(cls, passes: DataPasses, prior: Prior) -> Self:
        return cls._without_data(passes, prior, None)._add_exactly(passes)

    @classmethod
    def over_few(cls, passes: DataPasses, prior: Prior, size: int) -> "Kernel":
        """Fit a structure that holds at most `size` examples."""
        return cls._without_data(passes, prior, size).update(passes)

    def update(self, passes: DataPasses) -> "Kernel":
        examples = self._examples + passes.problem.count(passes.problem.data)
        if self.size is None or examples <= self.size:
            return self._add_exactly(passes)
        return self._add_projected(passes, self.size)

    def with_prior(self, prior: Prior, scale: float = 1.0) -> Self:
        changed = replace(self, prior=prior, mixing=scale_tensor(self.mixing, scale**0.5))
        if (factor := changed._kernel.ratio_to(self._kernel)) is None:
            return changed._diagonalise()
        return replace(changed, ratios=self.ratios * (scale * factor))

    def covariance(self, jacobian: Jacobian) -> Tensor:
        return self.covariances(jacobian, [self])[0]

    def covariances(self, jacobian: Jacobian, family: Sequence[Self]) -> Tensor:
        """Take the kernel once for all the members whose priors are multiples of this one."""
        held, found = Held.of(jacobian), []
        own = self._kernel.within_examples(held)
        along = self._along(held).view(held.passes, held.examples, len(self.ratios)).transpose(0, 1)
        for member in family:
            factor = member._kernel.ratio_to(self._kernel) if member.mixing is self.mixing else None
            if factor is None:
                found.append(member.covariance(jacobian))
            else:
                explained = (along / (1 + member.ratios)) @ along.mT
                found.append((factor * own - factor**2 * explained).to(jacobian.empty.dtype))
        return torch.stack(found)

    def joint_covariance(self, jacobians: Sequence[Jacobian]) -> Tensor:
        held = [Held.of(jacobian) for jacobian in jacobians]
        along = torch.cat([self._along(block) for block in held]) * (1 + self.ratios).rsqrt()
        covariance = self._kernel(held, held) - along @ along.T
        rows = torch.arange(len(along), device=along.device).split([len(block) for block in held])
        order = torch.cat([some.view(held[0].passes, -1).T.flatten() for some in rows])
        return covariance[order][:, order].to(jacobians[0].empty.dtype)

    def count_determined(self) -> list[float]:
        inverse = (self.mixing.T / (1 + self.ratios)) @ self.mixing
        terms = (self._kernel.only(name)(self.rows, self.rows) for name in self.subset.spans)
        return [float(term.mul_(inverse).sum()) for term in terms]

    @property
    def row_cost(self) -> int:
        return _count_work(self.rows, self.mixing.shape[1])

    def apply_covariance_root(self, noise: Tensor) -> Tensor:
        deviations = self.prior.diagonal(self.ratios).rsqrt_()
        return self._shrink(noise, deviations) * deviations

    def whiten_jacobian(self, jacobian: Jacobian, entries: int) -> Iterator[Tensor]:
        rows, deviations = jacobian.dense(), self.prior.diagonal(self.ratios).rsqrt_()
        yield self._shrink(rows.flatten(0, 1) * deviations, deviations).view(rows.shape)

    def precision_matvec(self, vectors: Tensor) -> Tensor:
        precise = vectors.double()
        along = project(self.rows, self.subset, precise) @ self.mixing.T
        curved = combine(self.rows, self.subset, along @ self.mixing)
        return (curved + precise * self.prior.diagonal(precise)).to(vectors.dtype)

    def log_det(self) -> float:
        return float(self.ratios.log1p().sum()) + sum_logs(self.prior.diagonal(self.ratios))

    def variances(self) -> Tensor:
        root = self.mixing * (1 + self.ratios[:, None]).rsqrt()
        explained = [
            (root @ slab).square().sum(0)
            for name, variances in self._kernel.variances.items()
            for slab in write_out(self.rows, name, variances)
        ]
        variances = self.prior.diagonal(self.ratios).reciprocal_()
        return variances * (1 - variances * torch.cat(explained)).clamp(min=0)

    def spectrum(self) -> Tensor | None:
        low, high = self.prior.diagonal(self.ratios).aminmax()
        return self.ratios * low if low == high else None

    def principal_axes(self, count: int, widest: bool) -> Iterator[Tensor]:
        values = self.spectrum()
        if widest or values is None or count > int((values > values.sum() / _LARGEST_RATIO).sum()):
            return super().principal_axes(count, widest)
        values, ratios = values[-count:], self.ratios[-count:]
        axes = self.mixing[-count:] * (values * (values + values / ratios)).rsqrt()[:, None]
        step = max(1, SLAB // len(self.subset))
        return (combine(self.rows, self.subset, some) for some in axes.split(step))

    def tensors(self) -> dict[str, Tensor]:
        tensors = super().tensors()
        for number, block in enumerate(self.rows):
            tensors |= add_prefix(str(number), block.tensors)
        return tensors

    def settings(self) -> Any:
        blocks = [[block.passes, block.examples, block.layouts] for block in self.rows]
        return {"size": self.size, "blocks": blocks}

    @classmethod
    def restore(
        cls, subset: Subset, prior: Prior, tensors: Mapping[str, Tensor], settings: Any
    ) -> Self:
        rows = tuple(
            Held(passes, examples, layouts, select_prefix(str(number), tensors))
            for number, (passes, examples, layouts) in enumerate(settings["blocks"])
        )
        return cls(subset, prior, tensors["ratios"], tensors["mixing"], rows, settings["size"])

    def describe(self) -> str:
        return f"kernel, exact over {self._examples:,} examples"

    def blocks(self) -> dict[str, str]:
        return {
            name: "kernel of rows" if layout is None else "kernel of factors"
            for block in self.rows
            for name, layout in block.layouts.items()
        }

    def notes(self) -> list[str]:
        if not (self.ratios > _LARGEST_RATIO).any():
            return []
        return [
            f"The curvature is {float(self.ratios.max()):.0e} times the prior's precision, so "
            "rounding shows in the variances near the data. Raise prior_precision or the noise."
        ]

    @classmethod
    def _without_data(cls, passes: DataPasses, prior: Prior, size: int | None) -> Self:
        """Return the prior as a structure, to which data can be added."""
        return cls(passes.subset, prior, passes.zeros(0), passes.zeros(0, 0), (), size)

    def _add_exactly(self, passes: DataPasses) -> Self:
        """Return the structure with the rows of every example in `passes` as well."""
        examples = passes.problem.count(passes.problem.data)
        new = self._collect(passes, self._examples + examples, sample=False).result()
        return replace(self, rows=self.rows + new)._diagonalise()

    def _add_projected(self, passes: DataPasses, size: int) -> "SparseKernel":
        """Draw `size` examples among the held and the new, and project all curvature on them."""
        examples = self._collect(passes, size, sample=True)
        examples.add_sample(self.rows, float(self.ratios.sum()))
        rows = examples.result()
        total = ProjectedSum(self._kernel, rows)
        passes.run(total, extra=_count_work(rows, sum(map(len, rows))))
        total.add_mixtures(self.mixing, self.rows)
        return SparseKernel(self.subset, self.prior, *total.result(), rows, size)

    def _collect(self, passes: DataPasses, kept: int, sample: bool) -> HeldExamples:
        """Collect all examples or a `sample` in one pass, if memory suffices for `kept` of them."""
        problem = passes.problem
        trace = passes.linearisation.trace(problem.runner.sample(problem.data.first))
        one = Held.of(trace.jacobian(torch.ones_like(trace.output)[None]))
        each = passes.curvature.passes(problem.likelihood, problem.sample_output)
        held = sum(
            tensor[0, 0].nbytes * (1 if key.endswith("/inputs") else each)
            for key, tensor in one.tensors.items()
        )
        # The rows are copied as they are joined, and an eigendecomposition takes five matrices.
        needed = 2 * kept * held + 5 * 8 * (kept * each) ** 2
        what = f'structure="kernel" over {kept:,} examples, with {each:,} rows for each,'
        remedy = 'Keep fewer with size=, take fewer rows with curvature="mc_fisher", or use "kfac".'
        memory.require(needed, problem.network.device, what, remedy)
        examples = HeldExamples(passes, self._kernel, kept if sample else None)
        passes.run(examples, extra=_count_work([one], 0))
        return examples

    def _diagonalise(self) -> Self:
        """Return the structure with B turned so that W S W^T is diagonal.

        Any rows past the columns of B are new, and each becomes a further row of W.
        """
        gram, known = self._kernel(self.rows, self.rows), self.mixing.shape[1]
        check_finite(gram)
        if known:
            gram = torch.cat([self.mixing @ gram[:known], gram[known:]])
            gram = torch.cat([gram[:, :known] @ self.mixing.T, gram[:, known:]], dim=1)
        values, vectors = torch.linalg.eigh(gram)
        old, new = vectors.T.tensor_split([len(self.mixing)], dim=1)
        mixing = torch.cat([old @ self.mixing, new], dim=1).contiguous()
        return replace(self, ratios=values.clamp(min=0), mixing=mixing)

    def _along(self, held: Held) -> Tensor:
        """Return J S W^T for some rows J, as (row, direction)."""
        return self._kernel([held], self.rows) @ self.mixing.T

    def _shrink(self, vectors: Tensor, deviations: Tensor) -> Tensor:
        """Multiply (vector, coordinate) vectors by (I + V^T V)^(-1/2), for V = W `deviations`."""
        grown = 1 + self.ratios
        along = project(self.rows, self.subset, vectors * deviations) @ self.mixing.T
        coefficients = (along / (grown + grown.sqrt())) @ self.mixing
        return vectors - combine(self.rows, self.subset, coefficients) * deviations

    @property
    def _examples(self) -> int:
        """The number of examples whose rows are held."""
        return sum(block.examples for block in self.rows)

    @lazy_property
    def _kernel(self) -> TangentKernel:
        """The inner product of rows under the prior."""
        return TangentKernel.of(self.subset, self.prior.diagonal(self.ratios))


@dataclass(frozen=True, eq=False)
class SparseKernel(Kernel):
    """The curvature of all the data, projected on the span of a few chosen examples' rows.

    That is Nystrom's approximation of the kernel, as in Deng et al. (2022). Outside the span the
    prior remains, as in the sparse Gaussian process of Titsias (2009).
    """

    name = "sparse_kernel"
    selectable = exact = False

    def describe(self) -> str:
        return f"kernel, projected on {self._examples:,} chosen examples"

    def notes(self) -> list[str]:
        determined, rows = float((self.ratios / (1 + self.ratios)).sum()), self.mixing.shape[1]
        note = (
            f"The data determine {determined:,.0f} directions among the {rows:,} rows that are "
            "held, and so probably others, which keep their prior. The variances are then too "
            "large: raise size."
        )
        too_few = determined > _MOST_DETERMINED * rows and len(self.ratios) < len(self.subset)
        return super().notes() + ([note] if too_few else [])


def _count_work(blocks: Sequence[Held], rows: int) -> int:
    """Count the working numbers for a row like those of `blocks`, and its kernel with `rows`."""
    return 4 * max(block.row_entries for block in blocks) + 8 * rows
