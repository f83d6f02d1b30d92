"""Takes as the core the coordinates of KFAC's eigenbasis that the data determine most.

Beside a remainder, a core need not carry the predictive variance itself. It has to explain the
curvature, so that what is left of that is small beside the prior, and a diagonal will do for it.
A coordinate counts for the share s of its precision that is not the prior's (MacKay 1992a). One
that is not coupled to the core adds an error of the order of s, and one that is, of s^2.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sublace.fitting import finalise_fit
from sublace.selection.core import count_couplable
from sublace.selection.predictive import COUPLED
from sublace.selection.request import TUNING_MARGIN, Request, top_indices
from sublace.selection.sketch import SketchedGgn
from sublace.structures import Remainder, RowSpace
from sublace.structures.record import Fit

# What the two errors may add up to, as parts of all the shares.
_UNCOUPLED_ERROR = 0.01
_COUPLED_ERROR = 0.03
# So many cost little, and keep a smooth network's variances right far from its data too.
_LEAST_CORE, _LEAST_ACTIVE = 256, 1024
# So many rows of the Jacobian, in all and for each unit of a layer, give as good a basis as more.
_BASIS_ROWS = 2048
_ROWS_PER_UNIT = 8


def fit_leading(request: Request, sparing: bool) -> Fit:
    """Fit a `Remainder` around the most determined coordinates, coupled to the next most.

    If `sparing`, the core and the coupling stop short of their limits where the coordinates that
    are left hardly matter, and the exact curvature takes their place where it has fewer numbers.
    """
    _fit_rough_kfac(request)
    frame, size = request.eigenbasis, request.size
    prior, ratios = request.prior_in(frame), request.kfac.spectrum()
    ratios /= prior.diagonal(ratios)
    active = size + count_couplable(request, frame, size, max(size, COUPLED - size))
    ranked, limits = top_indices(ratios, active), (size, active)
    ranked = ranked[ratios[ranked].argsort(descending=True, stable=True)]
    if sparing:
        size, active = _count_worthwhile(request, ratios, ranked)
        size = min(max(size, _LEAST_CORE), request.size)
        # A classifier's probabilities gain nothing from a coupling that leaves much out.
        if active == len(ranked) < len(frame) and request.problem.likelihood.tunable == "logits":
            active, limits = size, (request.size, request.size)
        else:
            active = min(max(active, _LEAST_ACTIVE), len(ranked))
    del ratios

    passes = request.passes(frame)
    # Outputs with positions may come in other lengths, and then their rows cannot be foreseen.
    foreseen = sparing and request.problem.sample_output.dim() <= 2
    if foreseen and request.training_rows * len(frame) <= size * active:
        exact = replace(RowSpace.fit(passes, prior), limits=limits)
        return finalise_fit(passes, exact, request.prior_precision, structure="the data are few")
    core, coupled = ranked[:size].sort().values, ranked[size:active].sort().values
    structure = Remainder.fit(passes, prior, core, coupled)
    if limits != (size, active):
        structure = replace(structure, limits=limits)
    reason = "the core is what the data determine most"
    return finalise_fit(passes, structure, request.prior_precision, structure=reason)


def _fit_rough_kfac(request: Request) -> None:
    """Have the request fit its KFAC from fewer backward passes, if the examples are many.

    It supplies only a basis and a ranking, and the curvature in that basis is summed exactly.
    """
    problem, curvature = request.problem, request.curvature
    # An estimate will do, since counting could mean reading the data once more.
    examples = sum(problem.ranks.gather(problem.data.expected_examples or 0, "counting"))
    widest = max(max(part.shape[:1], default=1) for part in request.candidates.parts)
    probes = math.ceil(max(_BASIS_ROWS, _ROWS_PER_UNIT * widest) / max(1, examples))
    exact = curvature.passes(problem.likelihood, problem.sample_output)
    if curvature.kind == "ggn" and probes < exact:
        request.posterior("kfac", SketchedGgn("ggn", probes))


def _count_worthwhile(request: Request, ratios: Tensor, ranked: Tensor) -> tuple[int, int]:
    """Count how many of the `ranked` coordinates should be in the core, and how many active.

    `ratios` holds each coordinate's curvature over its prior, and is overwritten.
    """
    may_widen = request.problem.validation is not None and isinstance(request.prior_precision, str)
    shares = ratios.div_(ratios + (1 / TUNING_MARGIN if may_widen else 1))
    # KFAC's shares may add up to more than the curvature's rank, which the true ones never do.
    total = min(float(shares.sum()), request.training_rows)
    active = _count_needed(shares, ranked, _UNCOUPLED_ERROR * total)
    return _count_needed(shares.square_(), ranked, _COUPLED_ERROR * total), active


def _count_needed(errors: Tensor, ranked: Tensor, allowed: float) -> int:
    """Count how many of the `ranked` must be taken to leave `errors` of at most `allowed`.

    If there are not enough, it counts them all.
    """
    own = errors[ranked].double()
    left = errors.sum(dtype=torch.float64) - own.cumsum(0) + own
    return int((left > allowed).sum())
