"""What a selection rule is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from sublace.curvature.kinds import Curvature
from sublace.curvature.passes import DataPasses, check_finite
from sublace.curvature.sums import DiagonalSum
from sublace.fitting import fit_laplace, full_fits, plan_passes
from sublace.jacobians.engine import Linearisation
from sublace.priors import (
    Prior,
    PriorMean,
    PriorPrecision,
    is_automatic,
    make_prior,
    offset_from_mean,
)
from sublace.priors.precisions import precisions_by_name
from sublace.problem import Problem
from sublace.selection.reference import Reference
from sublace.structures import Diagonal, Kfac, Structure
from sublace.structures.record import Fit
from sublace.subsets import Eigenbasis, Subset

# A prior that is still to be tuned ends no further than about this below the provisional one.
TUNING_MARGIN = 100


@dataclass(frozen=True, eq=False)
class Choice:
    """The coordinates that a selection rule chose."""

    frame: Subset
    """What they were chosen from: all the weights, KFAC's whole eigenbasis, or a subspace."""
    indices: Tensor
    """Their ascending numbers in the frame."""
    measured: tuple[DataPasses, Structure] | None = None
    """The passes and the fitted structure, if the rule has already summed their curvature."""


@dataclass(frozen=True, eq=False)
class Request:
    """What a selection rule may ask about the model and the data.

    `select`, `subnetwork` and `prune` pass one to a function that is given as their `rule`. The
    function returns a score for each weight, of which the largest win, or `size` indices. It runs
    with gradients off, and must leave the model as it is.

    The public members are `size`, `model`, `weights`, `precisions`, `kfac_variances` and
    `squared_gradients`. Vectors run over the flattened trainable parameters, and none is computed
    until it is asked for.

    Examples:
        >>> import torch, sublace
        >>> def variance_alone(request: sublace.Request) -> torch.Tensor:
        ...     return request.squared_gradients / request.precisions
        >>> model, x = torch.nn.Linear(8, 1), torch.randn(40, 8)
        >>> len(sublace.select(model, (x, x.sum(1)), "gaussian", size=3, rule=variance_alone))
        3
    """

    problem: Problem
    size: int
    """The number of coordinates to choose."""
    curvature: Curvature
    prior_precision: PriorPrecision
    prior_mean: PriorMean
    remainder: bool = False
    """Whether the coordinates that are not chosen will be random too, as a remainder."""
    _fits: dict[str, Fit] = field(default_factory=dict)
    """The fits over all weights that have been made so far, by their structure's name."""

    def __post_init__(self) -> None:
        network, weights = self.problem.network, self.candidates
        by_name = precisions_by_name(network, weights, self.prior_precision)
        # The length of a flat tensor must not be read again, against that of the chosen subset.
        if isinstance(self.prior_precision, Tensor):
            shaped = {
                part.name: part.scatter(values) if values.dim() else values
                for part, values in zip(weights.parts, by_name.values(), strict=True)
            }
            object.__setattr__(self, "prior_precision", shaped)
        if isinstance(self.prior_mean, Tensor):
            offset_from_mean(network, weights, self.prior_mean)

    @property
    def model(self) -> nn.Module:
        """The user's own model, and not a copy."""
        return self.problem.network.model

    @property
    def weights(self) -> Tensor:
        """A copy of the trained weights, as one vector."""
        return self.candidates.gather(self.problem.network.parameters)

    @property
    def precisions(self) -> Tensor:
        """The diagonal of the posterior's precision, as a float64 vector.

        Its first use takes one pass over the data.
        """
        diagonal = self.posterior("diag")
        assert isinstance(diagonal, Diagonal)
        # In float64, a curvature far below the prior still tells two weights apart.
        curvature = diagonal.curvature.double()
        return diagonal.prior.diagonal(curvature).add_(curvature)

    @property
    def kfac_variances(self) -> Tensor:
        """Each weight's marginal variance under a KFAC posterior.

        Its first use takes one pass over the data.
        """
        return self.kfac.variances()

    @property
    def squared_gradients(self) -> Tensor:
        """Each weight's squared gradient, summed over outputs and averaged over reference inputs.

        Each use takes one pass over the reference inputs.
        """
        return self.squares_in(self.candidates)

    @cached_property
    def candidates(self) -> Subset:
        """The subset of all trainable weights, from which a rule chooses."""
        return self.problem.subset("all")

    @cached_property
    def training_rows(self) -> int:
        """The number of Jacobian rows in one pass over the training data."""
        problem = self.problem
        rows = self.curvature.passes(problem.likelihood, problem.sample_output)
        return rows * problem.count(problem.data)

    def posterior(self, structure: str, curvature: Curvature | None = None) -> Structure:
        """Return a posterior over all weights with the named structure, and fit it on first use.

        It has the user's prior, or the evidence's if the prior is to be tuned. A `curvature` stands
        in for the user's in that first fit.
        """
        if structure not in self._fits:
            tuned = isinstance(self.prior_precision, str)
            usual = Curvature("ggn") if self.curvature.kind == "hessian" else self.curvature
            curvature = curvature or usual
            prior = "auto" if tuned else self.prior_precision
            self._fits[structure] = fit_laplace(
                self.problem, self.candidates, structure, curvature, prior, self.prior_mean
            )
        return self._fits[structure].structure

    @property
    def best_posterior(self) -> Structure:
        """The full posterior over all weights if that fits the memory budget, or else KFAC's."""
        return self.posterior("full" if full_fits(self.problem, self.candidates) else "kfac")

    @property
    def kfac(self) -> Kfac:
        """The KFAC posterior over all weights."""
        structure = self.posterior("kfac")
        assert isinstance(structure, Kfac)
        return structure

    @cached_property
    def eigenbasis(self) -> Subset:
        """All the coordinates of KFAC's eigenbasis, as a subset."""
        return Eigenbasis.of(self.candidates, self.kfac.layers, "all weights")

    def precisions_in(self, frame: Subset) -> Tensor:
        """Return the float64 diagonal of the precision in `frame`.

        The frame is either `candidates`, or `eigenbasis`, where the precision is KFAC's.
        """
        if frame is self.candidates:
            return self.precisions
        curvature = self.kfac.spectrum().double()
        return self.prior_in(frame).diagonal(curvature).add_(curvature)

    def prior_in(self, frame: Subset) -> Prior:
        """Return the prior over `frame`. One that is to be tuned starts from the first fit's."""
        precision = self.prior_precision
        if isinstance(precision, str) and self._fits:
            first = next(iter(self._fits.values())).structure.prior
            precision = first.precisions[0] / first.factors[0]
        prior = make_prior(self.problem.network, frame, precision, self.prior_mean)
        return prior.in_units(
            frame, self.problem.units if is_automatic(self.prior_precision) else {}
        )

    def passes(self, subset: Subset) -> DataPasses:
        """Plan passes over the training data for `subset`, with any noise that a fit has found."""
        if not self._fits:
            prior = self.prior_in(subset)
            return plan_passes(self.problem, subset, self.curvature, prior, self.prior_precision)
        fit = next(iter(self._fits.values()))
        floor = min(fit.structure.prior.precisions)
        floor /= TUNING_MARGIN if isinstance(self.prior_precision, str) else 1
        linearisation = Linearisation(self.problem.runner, subset)
        return DataPasses(self.problem, linearisation, self.curvature, floor, known=fit.likelihood)

    @cached_property
    def reference(self) -> Reference:
        """The inputs on which predictive variance is judged."""
        return Reference.of(self.problem)

    def squares_in(self, frame: Subset) -> Tensor:
        """Return `squared_gradients` for the coordinates of `frame`, in one reference pass."""
        passes = self.reference.passes(frame)
        passes.run(total := DiagonalSum(passes))
        check_finite(total.values)
        return total.values.div_(passes.tally.examples)

    def best(self, scores: Tensor, frame: Subset | None = None) -> Choice:
        """Choose the `size` coordinates of the largest scores, in `frame` or among the weights."""
        return Choice(frame or self.candidates, top_indices(scores, self.size))


def top_indices(scores: Tensor, count: int) -> Tensor:
    """Return the ascending indices of the `count` largest scores. Of equal ones, the first win."""
    if not count:
        return torch.zeros(0, dtype=torch.long, device=scores.device)
    threshold = scores.topk(count, sorted=False).values.min()
    chosen = scores > threshold
    chosen[(scores == threshold).nonzero()[: count - int(chosen.sum()), 0]] = True
    return chosen.nonzero()[:, 0]


SelectionRule = Callable[[Request], Choice]
