"""Pruning rules, which keep the coordinates whose removal would raise the loss most."""

from sublace.selection.request import Choice, Request


def obd(request: Request) -> Choice:
    """Choose by optimal brain damage (LeCun et al. 1990).

    A weight w_i scores w_i^2 P_ii / 2, where P is the posterior's precision.
    """
    return request.best(request.precisions.mul_(request.weights.square_()))


def obs(request: Request) -> Choice:
    """Choose by optimal brain surgeon (Hassibi et al. 1993).

    A weight w_i scores w_i^2 / (2 C_ii), where C is the posterior's covariance. That is exact where
    it fits the memory budget, and otherwise KFAC's.
    """
    return request.best(request.weights.square_() / request.best_posterior.variances())


def eigendamage(request: Request) -> Choice:
    """Choose by optimal brain damage in KFAC's eigenbasis (Wang et al. 2019)."""
    frame = request.eigenbasis
    rotated = frame.project(request.weights)
    return request.best(request.precisions_in(frame).mul_(rotated.square_()), frame)
