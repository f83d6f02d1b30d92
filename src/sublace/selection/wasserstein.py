"""Rules that keep the subnetwork's posterior near the full one in Wasserstein distance.

Where the full posterior is diagonal, the squared distance is the sum of the variances left out.
"""

from sublace.selection.request import Choice, Request
from sublace.training.moments import Moments
from sublace.training.trajectory import Trajectory

_SWAG_EPOCHS = 30


def variance(request: Request) -> Choice:
    """Choose the weights of most variance under a diagonal posterior (Daxberger et al. 2021)."""
    return request.best(request.precisions.neg_())


def swag_variance(request: Request) -> Choice:
    """Choose the weights of most variance under default diagonal SWAG (Daxberger et al. 2021)."""
    problem, precision = request.problem, request.prior_precision
    prior = "auto" if isinstance(precision, str) else precision
    moments = Moments(0)
    with problem.ranks.drawing(alike=False):
        path = Trajectory(problem, request.candidates, None, None, prior, request.prior_mean)
        for change in path.iterates(_SWAG_EPOCHS):
            moments.add(change)
    return request.best(moments.variance)


def kfac_variance(request: Request) -> Choice:
    """Choose the weights of the largest marginal variance under KFAC."""
    return request.best(request.kfac_variances)


def kfe(request: Request) -> Choice:
    """Choose the coordinates of most variance in KFAC's eigenbasis, where KFAC is diagonal."""
    frame = request.eigenbasis
    return request.best(request.precisions_in(frame).neg_(), frame)
