"""Gives a chosen core its remainder."""

import torch

from sublace.curvature.passes import Passes
from sublace.curvature.remainder import BYTES_PER_ENTRY, coupled_to
from sublace.selection.predictive import COUPLED, shortlist
from sublace.selection.request import Choice, Request
from sublace.structures import Remainder, Structure

# Coupling every coordinate may take this many multiply-adds to fit, and to predict one example.
_FITTING_WORK = 2**38
_PREDICTING_WORK = 2**23


def with_remainder(request: Request, choice: Choice) -> tuple[Passes, Structure]:
    """All coordinates are coupled to the core where that is cheap, and otherwise the next best."""
    problem, frame = request.problem, choice.frame
    core = choice.indices.to(problem.network.device)
    others = len(frame) - len(core)
    match choice.measured:
        case passes, Remainder() as measured if len(measured.coupled) == others:
            return passes, measured
    affordable = problem.budget // (BYTES_PER_ENTRY * max(1, len(core))) - len(core)
    cheap = len(core) * others <= min(
        _FITTING_WORK / request.training_rows, _PREDICTING_WORK / problem.sample_output.numel()
    )
    if not len(core):
        coupled = core
    elif others <= affordable and (others <= COUPLED or cheap):
        outside = torch.ones(len(frame), dtype=torch.bool, device=core.device)
        coupled = outside.index_fill_(0, core, False).nonzero()[:, 0]
    elif choice.measured:
        return choice.measured
    else:
        coupled = shortlist(request, frame, max(0, min(COUPLED, affordable)), besides=core)
        coupled = coupled.sort().values
    passes = request.passes(frame)
    return passes, coupled_to(passes, request.prior_in(frame), core, coupled)
