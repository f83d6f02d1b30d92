"""The Laplace approximation over any subset of the weights."""

from typing import Any

from torch import nn

from sublace.base.errors import one_of
from sublace.curvature.kinds import Curvature
from sublace.fitting import count_coupled, fit_laplace
from sublace.likelihoods import LikelihoodLike
from sublace.model.network import Forward
from sublace.posteriors.calibrating import calibrate_by_default
from sublace.posteriors.posterior import Posterior
from sublace.priors import PriorMean, PriorPrecision
from sublace.problem import open_problem
from sublace.subsets.naming import SubsetLike


def laplace(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    subset: SubsetLike = "all",
    structure: str = "auto",
    curvature: str = "auto",
    fisher_samples: int = 1,
    rank: int | None = None,
    size: int | None = None,
    validation: Any = None,
    calibration: str = "auto",
    prior_precision: PriorPrecision = "auto",
    prior_mean: PriorMean = None,
    forward: Forward | None = None,
    memory: float | None = None,
    process_group: Any = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Posterior:
    """Fit a Laplace approximation: a Gaussian posterior at the trained weights (MacKay 1992).

    Its precision is `sum J^T A J + d I`, with the sum over the training examples. J is an example's
    Jacobian in the subset's weights, A the Hessian of its negative log-likelihood in the outputs,
    and d the prior's precision.

    Args:
        model: A trained network. It runs as in eval mode and is never changed.
        data: The training data: one batch, a `Dataset`, or a list or loader of batches. A batch
            is `(inputs, targets)` or a mapping with `"labels"`. The targets may be `Observed`.
        likelihood: `"gaussian"`, `"heteroscedastic"`, `"student_t"`, `"poisson"`,
            `"negative_binomial"`, `"categorical"`, `"bernoulli"`, `"preference"`, an instance of a
            `Likelihood`, or one of torch's loss modules.
        subset: Which weights are random: `"all"`, `"last_layer"`, a list of name globs, a 1-D
            tensor of indices into the flattened trainable parameters, a 2-D tensor whose rows span
            a subspace of those, or a `Subset`, such as the result of `select`.
        structure: The form of the precision: `"full"`, `"diag"`, `"kfac"`, `"kfac_reduce"`
            (Eschenhagen et al. 2023), `"ekfac"`, `"inf"`, `"low_rank"`, `"implicit"` or `"kernel"`,
            which is the full posterior in function space, at a cost in examples and not in weights
            (Immer et al. 2021). `"auto"` is full where that fits the memory budget, and otherwise
            KFAC, or diagonal if the subset is not made of whole parameters.
        curvature: `"ggn"` (the generalised Gauss-Newton matrix above), `"mc_fisher"`,
            `"empirical_fisher"`, or for a full or low-rank structure `"hessian"`, whose negative
            eigenvalues are set to zero. `"auto"` is the exact GGN for up to 256 outputs an example,
            and beyond that the Monte Carlo Fisher with as many draws as the subset needs.
        fisher_samples: How many targets `"mc_fisher"` simulates for each example, and the fewest
            that `"auto"` does.
        rank: The number of eigenpairs of `"low_rank"` (up to 100 by default), of eigenpairs in each
            layer of `"inf"` (128), or of draws of `"implicit"` (64 to 4,096, more for fewer
            weights).
        size: How many training examples `"kernel"` chooses and keeps. The curvature of all the data
            is projected on their Jacobians (Deng et al. 2022). None keeps all, which is exact.
        validation: Held-out labelled data. They tune a scale on the logits or an unknown noise,
            and under `"auto"` the prior too. Then they calibrate it.
        calibration: `"auto"` applies `calibrate` where there are `validation` data. Without them,
            and with the prior left at `"auto"`, it fits the `novelty` score alone. `"scale"` stops
            after the tuning.
        prior_precision: A number, a mapping from name globs to numbers, `"evidence"` or
            `"evidence_per_layer"` to maximise the marginal likelihood, or `"auto"`. That starts
            from the evidence, and is tuned on `validation` or, without it, narrowed until it does
            a classifier no harm on its training data. A flat tensor has a precision for each layer,
            parameter or weight, and a tensor in a mapping broadcasts to its parameter's shape.
        prior_mean: The prior's centre if not zero: a number, a flat tensor, a state dict or a
            model.
        forward: `forward(model, inputs) -> Tensor`, for an unusual signature or to pick outputs.
        memory: A budget in bytes for working memory: 1 GiB on a CPU, a quarter of a GPU.
        process_group: A `torch.distributed` group. Each rank passes its own shard of `data` and
            `validation`, which may be empty, and all get the same posterior.
        seed: Seeds all that is random. The global random state is left alone.
        progress: Whether to show a progress bar. By default it shows in a terminal or notebook.

    Returns:
        The posterior, which by default predicts through the linearised network.

    Raises:
        SublaceError: If an argument is invalid, the data do not suit the model or the likelihood,
            or the structure does not go with the curvature, the rank or the size.

    Examples:
        >>> import torch, sublace
        >>> model, x = torch.nn.Linear(2, 3), torch.randn(30, 2)
        >>> data = x, torch.randint(3, (30,))
        >>> posterior = sublace.laplace(model, data, "categorical", structure="kfac")
        >>> posterior.predict(x).probs.shape
        torch.Size([30, 3])
    """
    one_of("calibration", calibration, ["auto", "scale"])
    args = model, data, likelihood, forward, memory, seed, progress, process_group
    with open_problem(*args, validation=validation, sampling=True) as problem:
        over = problem.subset(subset)
        kind = Curvature.choose(
            curvature, fisher_samples, problem, count_coupled(problem, over, structure)
        )
        fitted = fit_laplace(
            problem, over, structure, kind, prior_precision, prior_mean, rank, size
        )
        return calibrate_by_default(fitted, problem, prior_precision, calibration)
