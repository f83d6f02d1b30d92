"""A random effect for each group of examples, on the last layer of a trained network."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sublace.base.errors import SublaceError, one_of, positive_number
from sublace.base.memory import require
from sublace.base.progress import track_examples, track_steps
from sublace.curvature.passes import check_observed, tally_outputs
from sublace.data.batch import Batch, join_batches
from sublace.inference.mixed import SEARCH_STEPS, Design, MixedFit, MixedModel
from sublace.jacobians.engine import Linearisation
from sublace.likelihoods import LikelihoodLike
from sublace.model.groups import Label, WithoutGroups
from sublace.model.network import Forward
from sublace.posteriors.base import FittedModel
from sublace.posteriors.calibrating import calibrate_backend
from sublace.posteriors.mixed import MixedBackend, read_rows
from sublace.posteriors.posterior import Posterior
from sublace.posteriors.weights import Report
from sublace.problem import Problem, open_problem
from sublace.subsets import Subset


def mixed_effects(
    model: nn.Module,
    data: Any,
    likelihood: LikelihoodLike,
    *,
    slopes: bool = False,
    prior_precision: float | str = "evidence",
    validation: Any = None,
    forward: Forward | None = None,
    memory: float | None = None,
    process_group: Any = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Posterior:
    """Give each group of examples its own effects on the last layer (Tran et al. 2019).

    This is a deep generalised linear mixed model (GLMM). The output is `(w + u) . h(x) + a`, for
    the network's features h, shared weights w, and a group's slopes u and intercept a. A Laplace
    approximation is fitted to w, u and a together, and the evidence sets the effects' variances
    and an unknown noise. A group that was not seen takes its effects from their prior, so its
    intervals are wider. The cost is linear in the examples and in the groups.

    The groups go with the inputs, here and in `predict`: as the last item of a tuple, or as the
    entry `"groups"` of a mapping. They are integers or text, and the model never gets them.

    Args:
        model: A trained network with one row of outputs for each example. It is never changed.
        data: The training data, as for `laplace`. A batch is `((inputs, groups), targets)`.
        likelihood: As for `laplace`.
        slopes: Whether a group has its own slopes on the features, besides its own intercepts.
        prior_precision: The precision of the prior on w, or `"evidence"` to have it learnt.
        validation: Held-out labelled data with their groups, on which it is calibrated.
        forward: As for `laplace`. It gets the inputs without the groups.
        memory: A budget in bytes for running the network. The last layer's Jacobian is then held
            for all the examples.
        process_group: As for `laplace`. Each rank runs its own shard, and all fit the effects.
        seed: Seeds all that is random. The global random state is left alone.
        progress: Whether to show a progress bar. By default it shows in a terminal or notebook.

    Returns:
        The posterior. Its `mean()` is w, and its `diagnostics` hold the effects' standard
        deviations, as `"intercept_sd"` and `"slope_sd"`, numbered if there are several outputs.

    Raises:
        SublaceError: If the groups are missing, malformed or too few, the outputs have positions,
            or the Jacobian and the effects would not fit in memory.

    Examples:
        >>> import torch, sublace
        >>> model, x, groups = torch.nn.Linear(2, 1), torch.randn(60, 2), list("abcdef") * 10
        >>> y = model(x).detach() + torch.arange(60)[:, None] % 6 + 0.1 * torch.randn(60, 1)
        >>> posterior = sublace.mixed_effects(model, ((x, groups), y), "gaussian")
        >>> seen, unseen = posterior.predict((x[[0, 0]], ["a", "z"])).total
        >>> bool(unseen > seen)
        True
    """
    precision = None
    if isinstance(prior_precision, str):
        one_of("prior_precision", prior_precision, ["evidence"])
    else:
        precision = positive_number("prior_precision", prior_precision)
    if not isinstance(slopes, bool):
        raise SublaceError(f"slopes must be True or False, not {slopes!r}.")
    args = model, data, likelihood, WithoutGroups(forward), memory, seed, progress, process_group
    with open_problem(*args, validation=validation) as problem:
        problem.ranks.agree((slopes, precision), "slopes or prior_precision", "Pass the same.")
        output, given, layer = (
            problem.sample_output,
            problem.likelihood,
            problem.subset("last_layer"),
        )
        if output.dim() > 2:
            raise SublaceError(
                f"An example's output has shape {tuple(output.shape[1:])}, and mixed_effects takes "
                "one row of outputs. Make each position an example, or pick one with forward=."
            )
        design, targets, labels = _read_design(problem, layer, slopes)
        trained = layer.gather(problem.network.parameters).double()
        tally = tally_outputs(problem, given, problem.data)
        check_observed(tally.observations)
        start = tally.residuals.estimate() if given.needs_noise and tally.residuals else given
        noises = given.count_noise_levels(output) if given.tunable == "noise" else 0
        steps = track_steps(SEARCH_STEPS, "Evidence", problem.progress)
        mixed = MixedModel(design, targets, output.shape[1:], trained)
        fit = mixed.fit(start, noises, precision, steps)
        report = _report(fit, design, precision is None)
        fitted, arity = FittedModel.of(problem.runner), problem.data.first.arity
        backend = MixedBackend(
            fitted, fit.likelihood, arity, layer, labels, design.slopes, fit.effects, report
        )
        if problem.validation is None:
            return Posterior(backend)
        rescale = given.tunable is not None
        return Posterior(calibrate_backend(backend, problem, ["auto"], True, rescale))


def _read_design(
    problem: Problem, layer: Subset, slopes: bool
) -> tuple[Design, Batch, list[Label]]:
    """Return the design of all ranks' examples, their targets, and their groups' sorted labels."""
    device, outputs = problem.network.device, problem.sample_output.numel()
    what, remedy = "A mixed model of this last layer", "Use fewer examples, features or outputs."
    require(32 * problem.count(problem.data) * outputs * len(layer), device, what, remedy)
    batches = track_examples(problem.data, "Features", problem.data.examples, problem.progress)
    found = read_rows(Linearisation(problem.runner, layer), batches, problem.budget)
    own = [
        (replace(batch, inputs=(output, rows)).detached("cpu"), names)
        for batch, output, rows, names in found
    ]
    chunks = [chunk for shard in problem.ranks.gather(own, "sharing the rows") for chunk in shard]
    joined = join_batches([batch for batch, _ in chunks]).detached(str(device))
    names = [name for _, some in chunks for name in some]
    if len(set(map(type, names))) > 1:
        raise SublaceError("Some batches' groups are integers, and others' text. Use one kind.")
    numbers = {label: number for number, label in enumerate(sorted(set(names)))}
    if not 1 < len(numbers) < len(names):
        raise SublaceError(
            f"The data's {len(names):,} examples are in {len(numbers):,} groups, which cannot show "
            "how groups differ. Pass at least two groups, and more than one example of some."
        )
    varying = [torch.full((part.size,), slopes and len(part.shape) > 1) for part in layer.parts]
    varied: Tensor = torch.cat(varying).nonzero()[:, 0].to(device)
    if slopes and not len(varied):
        raise SublaceError("The last layer has no matrix of weights to vary. Use slopes=False.")
    needed = 64 * (len(numbers) * (outputs + len(varied)) + len(layer)) * len(layer)
    require(needed, device, what, "Use slopes=False, or a narrower last layer.")
    output, rows = (each.double() for each in joined.inputs)
    groups = torch.tensor([numbers[name] for name in names], device=device)
    design = Design(output.reshape(len(names), -1), rows, varied, groups)
    return design, replace(joined, inputs=None), list(numbers)


def _report(fit: MixedFit, design: Design, tuned: bool) -> Report:
    """Return the diagnostics and the summary's lines, which give the effects' deviations."""
    (examples, outputs), precision = design.output.shape, float(fit.precisions[0])
    facts = {
        "groups": f"{len(fit.effects.modes) - 1:,}, over {examples:,} examples",
        "prior": f"precision {precision:.4g}" + " (tuned by the evidence)" * tuned,
    }
    diagnostics = {"log_evidence": fit.log_evidence}
    deviations = fit.precisions[1:].rsqrt().split(outputs)
    for name, values in zip(("intercept", "slope"), deviations, strict=False):
        facts[f"{name}s"] = "standard deviation " + ", ".join(f"{v:.4g}" for v in values.tolist())
        for number, value in enumerate(values.tolist()):
            diagnostics[f"{name}_sd" + f"_{number}" * (outputs > 1)] = value
    return Report(MixedBackend.title, facts, precision, diagnostics)
