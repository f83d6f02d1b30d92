"""Extends a chosen core of coordinates to a Gaussian over all of them."""

import torch

from sublace.curvature.passes import DataPasses
from sublace.selection.predictive import COUPLED, make_shortlist
from sublace.selection.request import Choice, Request
from sublace.structures import Remainder, Structure
from sublace.structures.remainder import BYTES_PER_ENTRY
from sublace.subsets import Subset

# Coupling every coordinate may take this many multiply-adds to fit, and to predict one example.
_FITTING_WORK = 2**38
_PREDICTING_WORK = 2**23


def add_remainder(request: Request, choice: Choice) -> tuple[DataPasses, Structure]:
    """Return the passes over the data and a `Remainder` structure around the chosen core.

    All other coordinates are coupled to the core where that is cheap, and otherwise only the most
    promising ones. A structure that the rule has already measured is reused if it will do.
    """
    frame, core = choice.frame, choice.indices.to(request.problem.network.device)
    others = len(frame) - len(core)
    match choice.measured:
        case passes, Remainder() as measured if len(measured.coupled) == others:
            return passes, measured
    count = count_couplable(request, frame, len(core), COUPLED)
    if not len(core):
        coupled = core
    elif count == others:
        outside = torch.ones(len(frame), dtype=torch.bool, device=core.device)
        coupled = outside.index_fill_(0, core, False).nonzero()[:, 0]
    elif choice.measured:
        return choice.measured
    else:
        coupled = make_shortlist(request, frame, count, besides=core).sort().values
    passes = request.passes(frame)
    return passes, Remainder.fit(passes, request.prior_in(frame), core, coupled)


def count_couplable(request: Request, frame: Subset, core: int, usual: int) -> int:
    """Count the coordinates of `frame` that a core of `core` others can afford to be coupled to.

    That is all of them if it is cheap, and otherwise the `usual` number as far as memory allows.
    """
    if not core:
        return 0
    problem, others = request.problem, len(frame) - core
    affordable = problem.budget // (BYTES_PER_ENTRY * core) - core
    cheap = core * others <= min(
        _FITTING_WORK / request.training_rows, _PREDICTING_WORK / problem.sample_output.numel()
    )
    return others if cheap and others <= affordable else max(0, min(usual, others, affordable))
