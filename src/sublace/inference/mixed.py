"""The Laplace approximation of a generalised linear mixed model, and its evidence.

An example's outputs are f + X b + Z u, for a change b of the weights that all groups share and the
effects u of its own group. Groups are independent given b, so eliminating them one by one leaves a
matrix the size of b (Henderson 1975), and the cost is linear in their number. All is in float64.
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.memory import SLAB
from sublace.curvature.passes import check_finite, score_term
from sublace.data.batch import Batch
from sublace.likelihoods import Likelihood
from sublace.likelihoods.term import Term

_NEWTON_STEPS, _HALVINGS, SEARCH_STEPS = 100, 40, 300
# A precision and a noise are searched for within e to these powers of their starts.
_REACH, _NOISE_REACH = 40, 13
_NOISE_STEP = 1e-5
# As a share of the diagonal, so that collinear features factorise under the weakest prior.
_JITTER = 1e-13


@dataclass(frozen=True, eq=False)
class Design:
    """How the outputs of some examples depend on the shared weights and on a group's effects."""

    output: Tensor
    """The (example, output) outputs f of the trained network."""
    fixed: Tensor
    """The (example, output, weight) Jacobian X."""
    slopes: Tensor
    """The indices of the weights that also have an effect for each group."""
    groups: Tensor
    """The (example,) number of each example's group."""

    @cached_property
    def random(self) -> Tensor:
        """The (example, output, effect) Jacobian Z: an intercept an output, and then the slopes."""
        examples, outputs = self.output.shape
        intercepts = torch.eye(outputs).to(self.fixed).expand(examples, -1, -1)
        return torch.cat([intercepts, self.fixed[..., self.slopes]], -1)

    @cached_property
    def blocks(self) -> list[tuple[Tensor, Tensor]]:
        """Groups of equal size, as their numbers and the (group, member) rows of their examples."""
        groups, sizes = self.groups.unique(return_counts=True)
        order, starts, found = self.groups.argsort(stable=True), sizes.cumsum(0) - sizes, []
        for size in sizes.unique().tolist():
            alike = (sizes == size).nonzero()[:, 0]
            for some in alike.split(max(1, SLAB // (size * self.fixed[0].numel()))):
                members = starts[some, None] + torch.arange(size, device=order.device)
                found.append((groups[some], order[members]))
        return found

    def change(self, shared: Tensor, own: Tensor) -> Tensor:
        """Return X b + Z u, for a (weight,) change b and (group, effect) effects u."""
        return self.fixed @ shared + (self.random @ own[self.groups, :, None])[..., 0]


@dataclass(frozen=True, eq=False)
class Effects:
    """A Gaussian over b and every group's u. The last group has no data, and so keeps its prior."""

    shift: Tensor
    """The (weight,) mode of b."""
    modes: Tensor
    """The (group, effect) modes of u."""
    root: Tensor
    """A (weight, column) square root of the covariance of b."""
    couplings: Tensor
    """The (group, effect, weight) rate at which the mean of u, given b, falls as b grows."""
    roots: Tensor
    """The (group, effect, column) square roots of the covariance of u, given b."""

    def whiten(self, design: Design) -> tuple[Tensor, Tensor]:
        """Return two (example, output, column) roots, whose squares sum to the outputs' covariance.

        All examples share the noise of the first, and only those of one group that of the second.
        """
        shared, own = torch.empty_like(design.fixed), torch.empty_like(design.random)
        for groups, rows in design.blocks:
            times = partial(torch.einsum, "gnce,gek->gnck", design.random[rows])
            shared[rows] = (design.fixed[rows] - times(self.couplings[groups])) @ self.root
            own[rows] = times(self.roots[groups])
        return shared, own

    def solve(self, shared: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        """Multiply a vector, in its (weight,) and its (group, effect) parts, by the covariance."""
        shared = self.root @ ((shared - own.flatten() @ self.couplings.flatten(0, 1)) @ self.root)
        own = (self.roots @ (self.roots.mT @ own[..., None]))[..., 0]
        return shared, own - self.couplings @ shared


@dataclass(frozen=True, eq=False)
class MixedFit:
    """The Gaussian at one setting of the priors and the noise, with the log evidence for them."""

    effects: Effects
    likelihood: Likelihood
    precisions: Tensor
    """That of the weights' prior, those of each output's intercepts, and then of its slopes."""
    log_evidence: float


class MixedModel:
    """Fits the effects to one `batch` of targets, and their variances to the evidence.

    Args:
        design: The design of the training examples, whose groups are numbered from zero.
        batch: Their targets.
        shape: The shape of one example's output.
        trained: The (weight,) trained weights. Their prior is centred on zero.
    """

    def __init__(self, design: Design, batch: Batch, shape: torch.Size, trained: Tensor) -> None:
        self._design, self._batch, self._shape, self._trained = design, batch, shape, trained
        outputs, groups = design.output.shape[1], int(design.groups.max()) + 2
        moved = design.random.square().sum(0).argmax(0)  # (effect,) the output that each changes
        self._levels = 1 + moved + outputs * (torch.arange(len(moved)).to(moved) >= outputs)
        self._start = torch.zeros_like(trained), trained.new_zeros(groups, len(moved))

    def fit(
        self, likelihood: Likelihood, noises: int, precision: float | None, steps: Iterator[int]
    ) -> MixedFit:
        """Maximise the evidence in the effects' variances and in so many levels of the noise.

        It finds the weights' `precision` too, unless that is given. `steps` is a progress bar.
        """
        from scipy.optimize import minimize  # slow to import

        start = self._guess_precisions(likelihood)
        start[0] = precision or start[0]
        # About the standard errors of the logarithms, which is a scale that suits the search.
        counts = [len(self._trained), *[len(self._start[1])] * (len(start) - 1)]
        units = np.sqrt(2 / np.array(counts + [4 * len(self._batch)] * noises))
        reach = np.array([_REACH] * len(start) + [_NOISE_REACH] * noises) / units
        reach[0] *= precision is None

        def evaluate(point: Any) -> tuple[MixedFit, Tensor]:
            factors = torch.from_numpy(point * units).exp()
            scaled = _scale_noise(likelihood, factors[len(start) :])
            return self._evaluate(scaled, start * factors[: len(start)].to(start), noises)

        def objective(point: Any) -> tuple[float, Any]:
            fit, slope = evaluate(point)
            return -fit.log_evidence, -slope.cpu().numpy() * units

        result = minimize(
            objective,
            0 * units,
            jac=True,
            method="L-BFGS-B",
            bounds=np.stack([-reach, reach], 1),
            callback=lambda _: next(steps, None),
            options={"maxiter": SEARCH_STEPS, "gtol": 1e-4, "ftol": 1e-13},
        )
        if np.abs(result.jac[reach > 0]).max() > 1:
            warnings.warn(
                "The search for the effects' variances stopped short of the evidence's maximum. "
                "The targets may have no noise, or another scale than the network's outputs.",
                stacklevel=1,
            )
        return evaluate(result.x)[0]

    def _guess_precisions(self, likelihood: Likelihood) -> Tensor:
        """Return precisions under which each prior weighs about as much as one example."""
        design = self._design
        hessian = self._differentiate(likelihood, design.output)[1]
        fixed, random = (
            (rows * (hessian @ rows)).sum(1).mean(0) for rows in (design.fixed, design.random)
        )
        if not fixed.any():
            raise SublaceError(
                f"{likelihood!r} has no curvature in the last layer on these data, so its effects "
                "cannot be fitted. Use a smooth likelihood."
            )
        precisions = fixed.new_zeros(int(self._levels.max()) + 1)
        precisions[0] = fixed.mean().minimum(1 / self._trained.square().mean())
        precisions = precisions.index_put((self._levels,), random, accumulate=True)
        return precisions.where(precisions > 0, precisions[0])

    def _evaluate(
        self, likelihood: Likelihood, precisions: Tensor, noises: int
    ) -> tuple[MixedFit, Tensor]:
        """Return the fit, and the log evidence's slope in the log precisions and the log noise."""
        design, shared_prior, own_prior = self._design, precisions[0], precisions[self._levels]
        effects, height = self._find_mode(likelihood, shared_prior, own_prior)
        output = design.output + design.change(effects.shift, effects.modes)
        spread = sum(root @ root.mT for root in effects.whiten(design))
        # The mode moves with the settings, and the curvature with it. This carries that effect.
        with torch.enable_grad():
            point = output.clone().requires_grad_()
            width = (self._differentiate(likelihood, point)[1] * spread).sum() + 0 * point.sum()
            skew = -torch.autograd.grad(width, point)[0] / 2
        drift, drifts = effects.solve(*self._pull(skew))
        weights, modes = self._trained + effects.shift, effects.modes
        shared = effects.root.square().sum(1) + weights * (weights + 2 * drift)
        own = effects.roots.square().sum(2) + (effects.couplings @ effects.root).square().sum(2)
        own = (1 - own_prior * (own + modes * (modes + 2 * drifts))).sum(0) / 2
        slope = precisions.new_zeros(len(precisions) + noises)
        slope[0] = (1 - shared_prior * shared).sum() / 2
        slope = slope.index_put((self._levels,), own, accumulate=True)

        def noise_terms(logs: Tensor) -> Tensor:
            scaled = _scale_noise(likelihood, logs.exp())
            score, hessian = self._differentiate(scaled, output)
            moving = (score * design.change(drift, drifts)).sum() - (hessian * spread).sum() / 2
            return self._log_likelihood(scaled, output) + moving

        for level, step in enumerate(_NOISE_STEP * torch.eye(noises, dtype=torch.float64)):
            slope[level - noises] = (noise_terms(step) - noise_terms(-step)) / (2 * _NOISE_STEP)
        shrinkage = effects.root.diagonal().square() * shared_prior
        shrinkages = effects.roots.diagonal(dim1=1, dim2=2).square() * own_prior
        log_evidence = height + float(shrinkage.log().sum() + shrinkages.log().sum()) / 2
        return MixedFit(effects, likelihood, precisions, log_evidence), slope

    def _find_mode(
        self, likelihood: Likelihood, shared_prior: Tensor, own_prior: Tensor
    ) -> tuple[Effects, float]:
        """Return the Gaussian at the mode and the log joint density there, by Newton's method."""
        design, (shift, modes) = self._design, self._start

        def measure(shift: Tensor, modes: Tensor) -> float:
            penalty = (shared_prior * (self._trained + shift) ** 2).sum()
            penalty += (own_prior * modes**2).sum()
            output = design.output + design.change(shift, modes)
            try:
                return float(self._log_likelihood(likelihood, output) - penalty / 2)
            except ValueError:  # a long step overflowed, or left the outputs' range
                return -math.inf

        height, arrived = measure(shift, modes), False
        for _ in range(_NEWTON_STEPS):
            output = design.output + design.change(shift, modes)
            score, hessian = self._differentiate(likelihood, output)
            effects = Effects(shift, modes, *self._factorise(hessian, shared_prior, own_prior))
            shared, own = self._pull(score)
            shared, own = shared - shared_prior * (self._trained + shift), own - own_prior * modes
            step, steps = effects.solve(shared, own)
            gain = float(shared @ step + (own * steps).sum())
            if arrived or gain < 1e-16:
                break
            arrived = gain < 1e-10  # where rounding hides what the last step gains
            for length in (0.5**halving for halving in range(_HALVINGS)):
                trial = shift + length * step, modes + length * steps
                if (reached := measure(*trial)) > height or arrived:
                    (shift, modes), height = trial, reached
                    break
            else:
                break
        else:
            message = "The effects' modes were not reached. Check the likelihood and the targets."
            warnings.warn(message, stacklevel=1)
        self._start = shift, modes
        return effects, height

    def _factorise(
        self, hessian: Tensor, shared_prior: Tensor, own_prior: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the `root`, `couplings` and `roots` under an (example, output, output) Hessian."""
        design, shape = self._design, self._start[1].shape
        own, cross = (hessian.new_zeros(*shape, size) for size in (shape[1], len(self._trained)))
        shared = shared_prior.expand(len(self._trained)).diag_embed()
        for groups, rows in design.blocks:
            fixed, random = design.fixed[rows], design.random[rows]
            weighted = hessian[rows] @ fixed
            shared += fixed.flatten(0, 2).T @ weighted.flatten(0, 2)
            cross[groups] = random.flatten(1, 2).mT @ weighted.flatten(1, 2)
            own[groups] = random.flatten(1, 2).mT @ (hessian[rows] @ random).flatten(1, 2)
        roots = _inverse_root(own + own_prior.diag(), own)
        halves = roots.mT @ cross
        left = shared - halves.flatten(0, 1).T @ halves.flatten(0, 1)
        return _inverse_root(left, shared), roots @ halves, roots

    def _pull(self, cotangents: Tensor) -> tuple[Tensor, Tensor]:
        """Turn a gradient in the (example, output) outputs into gradients in b and in u."""
        design, own = self._design, torch.zeros_like(self._start[1])
        for groups, rows in design.blocks:
            own[groups] = (cotangents[rows][..., None] * design.random[rows]).sum((1, 2))
        return cotangents.flatten() @ design.fixed.flatten(0, 1), own

    def _log_likelihood(self, likelihood: Likelihood, output: Tensor) -> Tensor:
        """Return the log-likelihood of all the targets, given (example, output) outputs."""
        output = output.view(-1, *self._shape)
        return score_term(Term.of(likelihood, output, self._batch), output, self._batch).sum()

    def _differentiate(self, likelihood: Likelihood, output: Tensor) -> tuple[Tensor, Tensor]:
        """Return each example's score, and the positive part of the Hessian of its loss.

        If `output` requires a gradient, they can be differentiated in it.
        """
        grad, again = partial(torch.autograd.grad, retain_graph=True), output.requires_grad
        with torch.enable_grad():
            point = output if again else output.clone().requires_grad_()
            (score,) = grad(self._log_likelihood(likelihood, point), point, create_graph=True)
            totals = (score + 0 * point).sum(0)  # which has a graph even where the score is flat
            hessian = -torch.stack([grad(t, point, create_graph=again)[0] for t in totals], 1)
        check_finite(score, hessian)
        plain = hessian.detach()
        rounding = 1e-12 * (1e-200 + plain.abs().max()) * torch.eye(plain.shape[1]).to(plain)
        if torch.linalg.cholesky_ex(plain + rounding).info.any():  # as at a heavy tail's outlier
            values, vectors = torch.linalg.eigh(plain)
            keep = (vectors * (values > 0)[:, None]) @ vectors.mT
            hessian = keep @ hessian @ keep
        return score, hessian


def _scale_noise(likelihood: Likelihood, factors: Tensor) -> Likelihood:
    """Multiply the noise by no factor, by one, or by one for each of its columns."""
    factor: Any = factors if len(factors) > 1 else float(factors.sum())
    return likelihood.scale_noise(factor) if len(factors) else likelihood


def _inverse_root(precision: Tensor, size: Tensor) -> Tensor:
    """Return a triangular R with R R^T = precision^-1, allowing for rounding at that `size`."""
    jitter = _JITTER * size.diagonal(dim1=-2, dim2=-1).diag_embed()
    factor, failed = torch.linalg.cholesky_ex(precision + jitter, upper=True)
    if failed.any():
        raise SublaceError(
            "The effects' precision cannot be factorised. Standardise the targets, or pass a "
            "larger prior_precision or a known noise."
        )
    identity = torch.eye(factor.shape[-1]).to(factor)
    root: Tensor = torch.linalg.solve_triangular(factor, identity, upper=True)
    return root
