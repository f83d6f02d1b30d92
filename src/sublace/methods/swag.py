"""SWA and SWAG (Izmailov et al. 2018; Maddox et al. 2019).

The Gaussian has the mean of SGD's iterates, and for its covariance half their diagonal variance
plus half the low-rank covariance of the last ones' deviations from that mean.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sublace.base.errors import SublaceError, non_negative_integer, positive_integer
from sublace.likelihoods import LikelihoodLike
from sublace.model.network import Forward, Network
from sublace.posteriors.agreement import require_same
from sublace.posteriors.guard import warn_if_unsound
from sublace.posteriors.posterior import Posterior
from sublace.posteriors.weights import Report, WeightBackend, WeightDistribution
from sublace.priors import PriorMean, PriorPrecision
from sublace.problem import open_problem
from sublace.subsets.naming import SubsetLike, resolve_subset
from sublace.training.moments import Moments
from sublace.training.trajectory import Trajectory


def swag(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    subset: SubsetLike = "all",
    epochs: int = 30,
    rank: int = 20,
    draws: int = 30,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    prior_precision: PriorPrecision = "auto",
    prior_mean: PriorMean = None,
    forward: Forward | None = None,
    memory: float | None = None,
    process_group: Any = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Posterior:
    """Fit a Gaussian to the iterates of SGD, one from each epoch (Maddox et al. 2019).

    SGD goes on from the trained weights at a constant rate, in a copy of the model. The Gaussian
    has the iterates' mean, and the covariance `(diag(v) + D^T D / (rank - 1)) / 2`, where v is
    their variance and the rows of D are the last `rank` iterates less the mean.

    Args:
        epochs: How many epochs to run, and at least 2.
        rank: How many of the last iterates give the low-rank half. Below 2 it is all diagonal.
        draws: How many draws a model with BatchNorm keeps, each with statistics of its own.
        batch_size: The most examples in a step. By default an eighth of the data, and at most 128.
            In a process group it counts those of all ranks, and each one's part is rounded up.
        learning_rate: The rate on the mean loss, with a momentum of 0.9. By default it is about the
            largest at which a short run keeps the loss low.
        prior_precision: Numbers or tensors as for `laplace`, or `"auto"` for a weight decay of
            1e-4.

    The other arguments are those of `laplace`. An unknown noise is that of the model's residuals.

    Returns:
        The posterior. Its `mean()` is the SWA solution (Izmailov et al. 2018), with which
            `predict(method="mean")` predicts.

    Raises:
        SublaceError: If an argument is invalid, `epochs` is 1, or SGD diverges.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 3), torch.randn(30, 2)
        >>> data = x, torch.randint(3, (30,))
        >>> posterior = sublace.swag(model, data, "categorical", epochs=3, learning_rate=0.01)
        >>> posterior.predict(x).probs.shape
        torch.Size([30, 3])
    """
    args = model, data, likelihood, forward, memory, seed, progress, process_group
    with open_problem(*args) as problem, problem.ranks.drawing(alike=False):
        moments = Moments(non_negative_integer("rank", rank))
        epochs, draws = positive_integer("epochs", epochs), positive_integer("draws", draws)
        if epochs == 1:
            raise SublaceError(
                "epochs=1 gives one iterate, which has no variance. Take at least 2."
            )
        over = problem.subset(subset)
        path = Trajectory(problem, over, batch_size, learning_rate, prior_precision, prior_mean)
        for change in path.iterates(epochs):
            moments.add(change)
        facts = {"prior": path.prior.describe(), "SGD": f"at the rate {path.rate:.3g}"}
        report = Report("SWAG", facts, path.prior.by_name(over))
        return _make_posterior(path, moments, 0, draws, report)


class SwagCollector:
    """A collector of iterates for SWAG (Maddox et al. 2019) from a training loop of your own.

    Only your loop changes the model. Call `collect` as it runs, and `posterior` at the end.

    Args:
        model: The network that your loop trains.
        subset: As for `laplace`, except that a last layer needs its name.
        rank: As for `swag`.

    Raises:
        SublaceError: If the subset or the rank is invalid.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 3), torch.randn(30, 2)
        >>> data = x, torch.randint(3, (30,))
        >>> optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> collector = sublace.SwagCollector(model)
        >>> for epoch in range(3):
        ...     optimiser.zero_grad()
        ...     torch.nn.functional.cross_entropy(model(x), data[1]).backward()
        ...     optimiser.step()
        ...     collector.collect()
        >>> collector.posterior(data, "categorical").predict(x).probs.shape
        torch.Size([30, 3])
    """

    def __init__(self, model: nn.Module, *, subset: SubsetLike = "all", rank: int = 20) -> None:
        self._network = Network(model)
        self._subset = resolve_subset(self._network, subset)
        self._moments = Moments(non_negative_integer("rank", rank))

    @torch.no_grad()
    def collect(self) -> None:
        """Record the model's present weights as an iterate, usually at the end of an epoch."""
        self._moments.add(self._subset.gather(dict(self._network.model.named_parameters())))

    def posterior(
        self,
        data: Any,
        likelihood: LikelihoodLike,
        *,
        draws: int = 30,
        forward: Forward | None = None,
        memory: float | None = None,
        process_group: Any = None,
        seed: int = 0,
        progress: bool | None = None,
    ) -> Posterior:
        """Return the SWAG posterior of the iterates so far, for the model as it is now.

        Args:
            data: The training data, which give an unknown noise and BatchNorm's statistics.
            process_group: As for `laplace`. Every rank must have collected the same iterates.

        The other arguments are those of `swag`.

        Returns:
            The posterior, as from `swag`.

        Raises:
            SublaceError: If an argument is invalid, or fewer than 2 iterates were collected.
        """
        args = self._network.model, data, likelihood, forward, memory, seed, progress, process_group
        with open_problem(*args) as problem, problem.ranks.drawing(alike=False):
            over, draws = problem.subset(self._subset), positive_integer("draws", draws)
            path = Trajectory(problem, over, None, 1.0, "auto", None)  # which takes no step
            origin = over.gather(problem.network.parameters)
            return _make_posterior(path, self._moments, origin, draws, Report("SWAG"))


def _make_posterior(
    path: Trajectory, moments: Moments, origin: Tensor | int, draws: int, report: Report
) -> Posterior:
    """Return the SWAG posterior for the iterates' `moments`, and add its facts to the `report`.

    `origin` is what an iterate at the model's present weights would be: 0 if iterates are changes.
    A model with BatchNorm keeps `draws` draws, with statistics that `path` recomputes for each.
    """
    problem, variance, root = path.problem, moments.variance, None
    dtype, rank = problem.network.dtype, len(moments.last)
    report.facts["iterates"] = str(moments.count)
    if rank > 1:
        report.facts["iterates"] += f", of which the last {rank} give the low-rank half"
        root = torch.stack([(each - moments.mean).to(dtype) for each in moments.last])
        root, variance = root / (2 * (rank - 1)) ** 0.5, variance / 2
    changes = WeightDistribution((moments.mean - origin).to(dtype), variance.sqrt().to(dtype), root)
    statistics = {}
    if path.normalises:
        kept = torch.stack([*changes.fresh(draws, problem.seed), changes.mean])
        changes = replace(changes, draws=kept[:-1])
        statistics = dict(path.statistics(kept))
        report.facts["BatchNorm"] = f"refreshed for the mean and for each of {draws} draws"
    backend = WeightBackend.of(
        problem, path.likelihood, path.subset, changes, report, statistics=statistics
    )
    require_same(backend, problem.ranks)
    warn_if_unsound(backend, problem)
    return Posterior(backend)
