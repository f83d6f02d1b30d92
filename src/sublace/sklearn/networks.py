"""The estimators' networks, which join the members of several recipes into one prediction."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from sublace.sklearn import stacking
from sublace.sklearn.members import Bins, Members
from sublace.sklearn.recipes import Recipe
from sublace.sklearn.repeats import Repeats
from sublace.sklearn.training import Task, bound_variance
from sublace.sklearn.warping import NO_BEND, unwarp

# The slopes of all the inputs together take about this many rows, and each at least so many.
_SLOPE_ROWS, _LEAST_SLOPE_ROWS = 2000, 16


class Committee(nn.Module):
    """The members of each recipe, and the (recipe, output) `shares` that weigh the recipes.

    Their weighted mean is one linear layer on all their last hidden layers, which is `last`. Only
    that is trainable, and gets a posterior. `forward` gives standardised means or logits, and
    `describe` all else that a predictive distribution needs.
    """

    shares: Tensor

    def __init__(self, bins: Bins, members: Sequence[Members]) -> None:
        super().__init__()
        self.bins, self.members = bins, nn.ModuleList(members)
        self.outputs = members[0].head.shape[2]
        self.register_buffer("shares", torch.zeros(len(members), self.outputs, dtype=torch.float64))

    @classmethod
    def empty(cls, recipes: Sequence[dict[str, Any]], bins: int, **sizes: int) -> Self:
        """Build a float64 network from the result of `settings`, for a state dict to fill."""
        kinds = (replace(Recipe(**each), widths=tuple(each["widths"])) for each in recipes)
        network = cls(Bins(bins), [Members(recipe, bins=bins, **sizes) for recipe in kinds])
        return network._finish()

    def settings(self) -> dict[str, Any]:
        """Return the arguments of `empty`, in JSON's types."""
        recipes, first = [asdict(each.recipe) for each in self._members], self._members[0]
        folds, bins, inputs = len(first.gates), len(self.bins.columns), self._count_inputs()
        sizes = {"outputs": self.outputs, "spreads": first.spread.shape[2]}
        return {"recipes": recipes, "bins": bins, "folds": folds, "inputs": inputs} | sizes

    def fit(self, task: Task) -> Self:
        """Weigh and calibrate the members on their held-out rows, and keep the final ones."""
        weight = torch.from_numpy(task.folds.held_weight)
        scored = weight > 0
        with torch.no_grad():
            heads = zip(*(each(task.embed_held_out(each)) for each in self._members), strict=True)
            outputs, log_spreads = (torch.stack(next(heads))[:, scored].double() for _ in range(2))
        rows = torch.from_numpy(task.folds.held)[scored]
        self._calibrate(task, rows, weight[scored] / weight[scored].mean(), outputs, log_spreads)
        for each in self._members:
            each.keep_folds(task.folds.final)
        return self._finish()

    @torch.no_grad()
    def _finish(self) -> Self:
        """Freeze the members, and fold their heads and shares into the last layer.

        In float32, a row's prediction would depend on its batch from the seventh digit on.
        """
        self.double().eval().requires_grad_(False)
        pairs = list(zip(self._members, self.shares / len(self._members[0].head), strict=True))
        weight = torch.cat([each.head.flatten(0, 1) * share for each, share in pairs]).T
        bias = torch.stack([each.head_bias.sum((0, 1)) * share for each, share in pairs]).sum(0)
        self.last = nn.Linear(weight.shape[1], self.outputs, device="meta")
        self.last.load_state_dict({"weight": weight.contiguous(), "bias": bias}, assign=True)
        return self

    def describe(self, inputs: Tensor) -> Tensor:
        """Return the (row, ...) parameters of the predictive distribution."""
        raise NotImplementedError

    def _calibrate(
        self, task: Task, rows: Tensor, weight: Tensor, outputs: Tensor, log_spreads: Tensor
    ) -> None:
        """Fit the buffers to the (recipe, row, output) heads of some held-out `rows`."""
        raise NotImplementedError

    def _run(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the last layer's output, and the members' heads as (recipe, fold, row, output)."""
        found = (each(each.embed(inputs.double(), self.bins)) for each in self._members)
        outputs, log_spreads, hidden = zip(*found, strict=True)
        features = torch.cat([each.transpose(0, 1).flatten(1) for each in hidden], 1)
        return self.last(features), torch.stack(outputs), torch.stack(log_spreads)

    def _count_inputs(self) -> int:
        """Count the columns of the inputs."""
        first = self._members[0]
        return int(first.gates.shape[1]) - len(self.bins.columns) * (first.recipe.bins > 0)

    @property
    def _members(self) -> list[Members]:
        """The members of each recipe."""
        return [each for each in self.members if isinstance(each, Members)]


class ClassCommittee(Committee):
    """Gives a weighted sum of the members' logits. The shares' sum is an inverse temperature."""

    def __init__(self, bins: Bins, members: Sequence[Members]) -> None:
        super().__init__(bins, members)
        self.repeats = Repeats(0, self.outputs)

    @classmethod
    def empty(cls, recipes: Sequence[dict[str, Any]], bins: int, **sizes: int) -> Self:
        keys = sizes.pop("repeats")
        network = super().empty(recipes, bins, **sizes)
        network.repeats = Repeats(keys, network.outputs).eval()
        return network

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"repeats": len(self.repeats.keys)}

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the (row, class) logits."""
        return self._run(inputs)[0]

    def describe(self, inputs: Tensor) -> Tensor:
        """Return the mutual information between the label and the member, and then `repeats`."""
        logits, shares = self._run(inputs)[1], self.shares[:, 0]
        probs = (logits * shares.sum()).softmax(3)
        chance = shares[:, None].expand(probs.shape[:2]) / (shares.sum() * probs.shape[1])
        total = torch.special.entr(torch.tensordot(chance, probs, 2))
        information = total - torch.tensordot(chance, torch.special.entr(probs), 2)
        return torch.cat([information.sum(1, keepdim=True), self.repeats(inputs)], 1)

    def _calibrate(
        self, task: Task, rows: Tensor, weight: Tensor, outputs: Tensor, log_spreads: Tensor
    ) -> None:
        shares = stacking.weigh_logits(outputs, task.targets[rows], weight)
        self.shares.copy_(shares[:, None])
        if task.copies is not None:
            probs = torch.tensordot(shares, outputs, 1).softmax(1)
            self.repeats = Repeats.fit(task.inputs, task.targets, task.copies, rows, probs)


class ValueCommittee(Committee):
    """Gives each target a Student-t distribution, after a transformation of skewed ones.

    Attributes:
        bend: The (target,) argument of `warp`.
        centre: With `scale`, what turns a member's output into a warped target.
        floor: The (target,) least standardised value, which may be minus infinity.
        scatter: The (setting, target) result of `fit_scatter`.
        typical_noise: The (target,) mean variance of the training rows' error bars.
        bounds: The (2, input) least and greatest training inputs.
        slopes: The (input, target) mean squared slopes of the warped targets. Beyond the bounds a
            slope is taken to be unknown by its own size, since there the members agree too well.
    """

    bend: Tensor
    centre: Tensor
    scale: Tensor
    floor: Tensor
    scatter: Tensor
    typical_noise: Tensor
    bounds: Tensor
    slopes: Tensor

    def __init__(self, bins: Bins, members: Sequence[Members]) -> None:
        super().__init__(bins, members)
        zeros = torch.zeros(self.outputs, dtype=torch.float64)
        for name in ("centre", "scale", "floor", "typical_noise"):
            self.register_buffer(name, zeros.clone())
        self.register_buffer("bend", zeros + NO_BEND)
        self.register_buffer("scatter", zeros.repeat(4, 1))
        self.register_buffer("bounds", zeros.new_zeros(2, self._count_inputs()))
        self.register_buffer("slopes", zeros.repeat(self._count_inputs(), 1))

    def fit(self, task: Task) -> Self:
        super().fit(task)
        self.bounds.copy_(torch.stack(task.inputs.aminmax(dim=0)))
        self.slopes.copy_(self._measure_slopes(task.inputs))
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the standardised (row, target) means, as a log-normal's where there is a bend."""
        location, epistemic, aleatoric, *_ = self._parameterise(inputs)
        return unwarp(location + self._skew(epistemic + aleatoric), self.bend).maximum(self.floor)

    def describe(self, inputs: Tensor) -> Tensor:
        """Return the fields of a `Scatter`, in their order, as (row, field, target)."""
        return torch.stack(torch.broadcast_tensors(*self._parameterise(inputs)), 1)

    def _parameterise(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the fields of a `Scatter`, as (row, target) or (target,)."""
        mean, outputs, log_spreads = self._run(inputs)
        shares = self.shares[:, None, None]
        location = self.centre + self.scale * mean
        log_variance = (bound_variance(log_spreads).log() * shares).sum(0).mean(0)
        disagreement = outputs.var(0).mean(0)
        *parts, degrees = stacking.scatter_variances(self.scatter, log_variance, disagreement)
        epistemic, *noises = (each * self.scale.square() for each in (*parts, self.typical_noise))
        beyond = (inputs - inputs.clamp(*self.bounds)).square() @ self.slopes
        # Under a logarithm, that doubt must neither grow exponentially nor raise the mean.
        curvature = self.bend.square().clamp(min=1e-20)
        beyond = (curvature * beyond).log1p() / curvature
        variance = epistemic + noises[0]
        location = location + self._skew(variance) - self._skew(variance + beyond)
        return location, epistemic + beyond, *noises, degrees, self.bend, self.floor

    def _skew(self, variance: Tensor) -> Tensor:
        """Return how far above the median a `variance` puts the mean, in the warped units."""
        return (self.bend.square() * variance).clamp(max=1) / (2 * self.bend)

    @torch.no_grad()
    def _measure_slopes(self, inputs: Tensor) -> Tensor:
        """Return the (input, target) mean squared slopes of the chords between pairs of rows.

        Derivatives would be far larger where the fit wiggles, as it does along a time.
        """
        count = max(_LEAST_SLOPE_ROWS, _SLOPE_ROWS // inputs.shape[1])
        some, others = inputs[
            torch.randint(len(inputs), (2, count), generator=torch.Generator().manual_seed(0))
        ]
        before, slopes = self._run(some)[0], []
        for column in range(inputs.shape[1]):
            moved = some.clone()
            moved[:, column] = others[:, column]
            rise = self.scale * (self._run(moved)[0] - before)
            slopes.append(rise.square().sum(0) / (moved - some).square().sum().clamp(min=1e-12))
        return torch.stack(slopes)

    def _calibrate(
        self, task: Task, rows: Tensor, weight: Tensor, outputs: Tensor, log_spreads: Tensor
    ) -> None:
        self.typical_noise.copy_(task.noise.mean(0))
        errors, known = task.targets[rows] - outputs, task.noise[rows].double()
        variances, disagreement = bound_variance(log_spreads), (outputs - outputs.mean(0)).square()
        disagreement = disagreement.sum(0) / (len(outputs) - 1)
        for target in range(self.outputs):
            own, logs = errors[..., target], variances[..., target].log()
            shares = stacking.weigh_means(own, logs.mean(0).exp() + known[:, target], weight)
            self.shares[:, target] = shares
            parts = shares @ own, shares @ logs, disagreement[:, target], known[:, target]
            self.scatter[:, target] = stacking.fit_scatter(*parts, weight, not task.heaped[target])
