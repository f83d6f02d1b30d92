"""Pruning rules: keep the coordinates whose removal would raise the loss most."""

from sublace.selection.request import Choice, Request


def obd(request: Request) -> Choice:
    """Optimal brain damage, w^2 P_ii / 2 (LeCun et al. 1990)."""
    return request.best(request.precisions.mul_(request.weights.square_()))


def obs(request: Request) -> Choice:
    """Optimal brain surgeon, w^2 / (2 [P^-1]_ii) (Hassibi et al. 1993).

    The inverse is exact where it fits the memory budget, and otherwise KFAC's.
    """
    return request.best(request.weights.square_() / request.best_posterior.variances())


def eigendamage(request: Request) -> Choice:
    """Optimal brain damage in KFAC's eigenbasis (Wang et al. 2019)."""
    frame = request.eigenbasis
    rotated = frame.project(request.weights)
    return request.best(request.precisions_in(frame).mul_(rotated.square_()), frame)
