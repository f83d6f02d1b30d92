"""Rules that keep the subnetwork's posterior near the full one in Wasserstein distance.

Where the full posterior is diagonal, the squared distance is the sum of the variances left out.
"""

from sublace.selection.request import Choice, Request


def variance(request: Request) -> Choice:
    """The largest variances under a diagonal Laplace posterior (Daxberger et al. 2021)."""
    return request.best(request.precisions.neg_())


def kfac_variance(request: Request) -> Choice:
    """The largest marginal variances under KFAC."""
    return request.best(request.kfac_variances)


def kfe(request: Request) -> Choice:
    """The eigenbasis coordinates of the largest variance. KFAC is diagonal there."""
    frame = request.eigenbasis
    return request.best(request.precisions_in(frame).neg_(), frame)
