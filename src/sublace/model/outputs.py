"""The distribution over a network's raw outputs that a posterior over its weights gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from sublace.base.errors import SublaceError

_ENTRIES_PER_BLOCK = 2**20
# A logit this far below the largest belongs to a class that the model has masked out.
_MASKED = 5e3
# So many steps reach the root of an eigenvalue that is this share of the trace.
_ROOT_STEPS, _ROUNDING = 20, 1e-5

# Up to this many outputs, a prediction keeps the covariance between them unasked.
COUPLED_OUTPUTS = 32


@dataclass(frozen=True, eq=False)
class Outputs:
    """A distribution over the raw outputs of some examples: a Gaussian, unless it has `draws`."""

    mean: Tensor
    """The mean, with shape (example, *output)."""
    var: Tensor
    """The variance, with shape (example, *output)."""
    groups: Tensor
    """The (group, member) indices of flattened outputs that belong together, as classes do."""
    blocks: Tensor | None = None
    """The covariance within each group, with shape (example, group, member, member)."""
    centred_var: Tensor | None = None
    """The (example, *output) variance of an output less its group's mean, in place of `blocks`."""
    cov: Tensor | None = None
    """The covariance, if the user asked: (example, output, output), or one across all examples."""
    root: Tensor | None = None
    """A square root of the covariance, also across the examples: (example, column, *output)."""
    draws: Tensor | None = None
    """The (example, draw, *output) outputs of sampled networks. The rest are their moments."""

    @classmethod
    def from_blocks(cls, mean: Tensor, groups: Tensor, blocks: Tensor) -> Self:
        """Build a Gaussian from the (example, group, member, member) covariance within groups."""
        outputs = cls(mean, mean, groups, blocks)
        variances = blocks.diagonal(dim1=2, dim2=3).clamp(min=0)
        return replace(outputs, var=outputs.ungrouped(variances))

    @classmethod
    def from_covariance(cls, mean: Tensor, groups: Tensor, covariance: Tensor) -> Self:
        """Build a Gaussian from an (example, output, output) covariance."""
        blocks = covariance[:, groups[:, :, None], groups[:, None, :]]
        return replace(cls.from_blocks(mean, groups, blocks), cov=covariance)

    @classmethod
    def concatenate(cls, chunks: Sequence[Self]) -> Self:
        """Join the distributions of several chunks along the axis of the examples."""
        if len(shapes := {tuple(chunk.mean.shape[1:]) for chunk in chunks}) > 1:
            raise SublaceError(
                f"The batches give outputs of different shapes, {sorted(shapes)[:2]}, which do not "
                "fit in one prediction. Predict each batch on its own, or pad them to one length."
            )
        held = (f.name for f in fields(cls) if getattr(chunks[0], f.name) is not None)
        names = (name for name in held if name != "groups")
        joined = {name: torch.cat([getattr(chunk, name) for chunk in chunks]) for name in names}
        return cls(groups=chunks[0].groups, **joined)

    @property
    def joint(self) -> bool:
        """Whether it holds the covariance across the examples."""
        return self.cov is not None and self.cov.dim() == 2

    def grouped(self, values: Tensor) -> Tensor:
        """Rearrange (example, *output) values as (example, group, member)."""
        return values.reshape(values.shape[0], -1)[:, self.groups]

    def ungrouped(self, values: Tensor) -> Tensor:
        """Rearrange (..., group, member) values as (..., *output)."""
        flat = values.flatten(-2)[..., self.groups.flatten().argsort()]
        return flat.view((*values.shape[:-2], *self.mean.shape[1:]))

    def centred(self) -> Self:
        """Return the distribution of each output less the mean of its group.

        Any `draws` are left uncentred, since a softmax ignores the difference.
        """
        mean = self.grouped(self.mean)
        weights = centring_weights(mean)
        centre = (weights * mean.masked_fill(weights == 0, 0)).sum(-1, keepdim=True)
        mean = self.ungrouped(mean - centre)
        if self.centred_var is not None:
            return replace(self, mean=mean, var=self.centred_var, centred_var=None, cov=None)
        assert self.blocks is not None
        cross = self.blocks @ weights[..., None]  # (example, group, member, 1)
        blocks = self.blocks - cross - cross.mT + weights[..., None, :] @ cross
        return replace(self.from_blocks(mean, self.groups, blocks), draws=self.draws)

    def moved_to(self, mean: Tensor) -> Self:
        """Return the distribution shifted to another `mean`, with the same covariance."""
        if self.draws is None:
            return replace(self, mean=mean)
        shift = (mean - self.mean).nan_to_num(0)  # a masked logit stays put
        return replace(self, mean=mean, draws=self.draws + shift[:, None])

    def narrowed(self, factor: Tensor) -> Self:
        """Return the distribution with each example's covariance times its (example,) `factor`."""

        def scale(values: Tensor | None, power: float) -> Any:
            if values is None:
                return None
            return values * factor.pow(power).view(-1, *[1] * (values.dim() - 1))

        draws, cov = self.draws, self.cov
        if draws is not None:
            draws = self.mean[:, None] + scale(draws - self.mean[:, None], 0.5)
        if cov is not None and self.joint:
            roots = factor.sqrt().repeat_interleave(len(cov) // len(factor))
            cov = cov * roots * roots[:, None]
        else:
            cov = scale(cov, 1)
        squares = {name: scale(getattr(self, name), 1) for name in ("var", "blocks", "centred_var")}
        return replace(self, cov=cov, root=scale(self.root, 0.5), draws=draws, **squares)

    def quadrature(self, count: int, seed: int) -> Iterator[Tensor]:
        """Yield `count` draws for taking expectations, in blocks of shape (draw, example, *output).

        All examples share the same noise, so that none depends on the others in its batch, and it
        comes in opposite pairs, which cancels the first-order error. If there are stored `draws`,
        all of those are yielded instead.
        """
        random = np.random.default_rng(seed)
        step = count  # in a compiled graph, whose batch may have any size
        if not torch.compiler.is_compiling():
            step = 2 * max(1, _ENTRIES_PER_BLOCK // (2 * self.mean.numel()))
        if self.draws is not None:
            yield from self.draws.transpose(0, 1).split(step)
            return
        root = self.root if self.blocks is None else None
        shape = (1, *self.groups.shape) if root is None else root.shape[1:2]
        transform = self._draw_by_group if root is None else self._draw_by_root
        for start in range(0, count, step):
            size = min(step, count - start)
            noise = random.standard_normal(((size + 1) // 2, *shape))
            pairs = torch.from_numpy(np.stack([noise, -noise], axis=1)).flatten(0, 1)
            yield transform(pairs[:size].to(self.mean))

    def sample(self, count: int, seed: int) -> Tensor:
        """Return independent (draw, example, *output) draws, with all the known covariance."""
        random = np.random.default_rng(seed)
        if self.draws is not None:
            return self.draws.transpose(0, 1)[random.integers(self.draws.shape[1], size=count)]
        shape = count, len(self.mean), *self.groups.shape
        noise = torch.from_numpy(random.standard_normal(shape)).to(self.mean)
        if self.cov is None:
            return self._draw_by_group(noise)
        root = _square_root(self.cov)
        steps = torch.einsum("...ij,d...j->d...i", root, noise.view(count, *root.shape[:-1]))
        return self.mean + steps.reshape(count, *self.mean.shape)

    def _draw_by_root(self, noise: Tensor) -> Tensor:
        """Turn standard normal (draw, column) noise into draws of the outputs, through `root`."""
        return self.mean + torch.einsum("dk,nk...->dn...", noise, self.root)

    def _draw_by_group(self, noise: Tensor) -> Tensor:
        """Turn standard normal (draw, example, group, member) noise into draws of the outputs.

        The members of a group are correlated if there are `blocks`, and independent otherwise.
        """
        if self.blocks is not None:
            steps = torch.einsum("ngij,dngj->dngi", self._roots, noise)
        else:
            steps = noise * self.grouped(self.var).sqrt()
        return self.mean + self.ungrouped(steps)

    @cached_property
    def _roots(self) -> Tensor:
        """A square root of each covariance in `blocks`."""
        assert self.blocks is not None
        return _square_root(self.blocks)


def centring_weights(logits: Tensor) -> Tensor:
    """Return weights on the last axis that average over the classes which are not masked out."""
    live = (logits >= logits.amax(-1, keepdim=True) - _MASKED).to(logits.dtype)
    return live / live.sum(-1, keepdim=True)


def _square_root(covariance: Tensor) -> Tensor:
    """Return a matrix R with R R^T = covariance, for each matrix in the last two axes.

    It is the symmetric root, which is unique and, unlike Cholesky's, exists for a singular
    matrix. Where a gradient is needed it is Cholesky's factor, with a vanishing jitter.
    """
    if covariance.requires_grad:
        # Equal eigenvalues have no derivative, so a vanishing jitter and Cholesky's factor serve.
        # Centring the logits can leave an eigenvalue well below zero, which it must outweigh.
        values = torch.linalg.eigvalsh(covariance.detach().double())
        rounding = 4 * torch.finfo(covariance.dtype).eps * values.abs().sum(-1, keepdim=True)
        jitter = (rounding - 2 * values[..., :1].clamp(max=0) + 1e-200).expand_as(values)
        factor: Tensor = torch.linalg.cholesky(covariance.double() + jitter.diag_embed())
        return factor.to(covariance.dtype)
    if torch.compiler.is_compiling():  # ONNX has no eigendecomposition
        return _iterate_square_root(covariance.double()).to(covariance.dtype)
    values, vectors = torch.linalg.eigh(covariance.double().nan_to_num(0))
    root: Tensor = (vectors * values.clamp(min=0).sqrt()[..., None, :]) @ vectors.mT
    return root.to(covariance.dtype)


def _iterate_square_root(covariance: Tensor) -> Tensor:
    """Return the symmetric root by the Newton-Schulz iteration (Higham 2008, section 6.3)."""
    identity = torch.eye(covariance.shape[-1]).to(covariance)
    trace = (covariance * identity).sum((-2, -1), keepdim=True).clamp(min=1e-30)
    # An eigenvalue that rounding has left below zero would diverge.
    root, inverse = covariance / trace + _ROUNDING * identity, identity
    for _ in range(_ROOT_STEPS):
        step = 1.5 * identity - inverse @ root / 2
        root, inverse = root @ step, step @ inverse
    return root * trace.sqrt()
