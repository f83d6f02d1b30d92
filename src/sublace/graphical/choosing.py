"""Fits several mechanisms and families to a node, and chooses among them by the evidence."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from sublace.base.randomness import normal
from sublace.curvature.kinds import Curvature
from sublace.fitting import fit_laplace
from sublace.graphical.columns import Column
from sublace.graphical.families import Family
from sublace.graphical.nodes import Mechanism, Node
from sublace.likelihoods import Likelihood
from sublace.likelihoods.registry import as_likelihood
from sublace.posteriors.laplace import LaplaceBackend
from sublace.posteriors.posterior import Posterior
from sublace.problem import open_problem

_HIDDEN = 16
# Training goes in rounds of so many steps, until one gains under a nat or under so many a row.
_ROUNDS, _STEPS, _LEAST_GAIN = 20, 25, 1e-3
_PRECISIONS = {"line": 0.1, "units": 0.3, "head": 0.3}
# The nats of evidence by which any other candidate must beat the plainest linear one.
_MARGIN = 5.0
# In standard units. It keeps the density of a column that its parents determine finite.
_LEAST_NOISE = 1e-6
# The nats a row that a classifier's uncertainty may cost it on its training data.
_HARM = 0.005
_MOST_FULL = 700


@dataclass(frozen=True)
class _Candidate:
    """A fitted node, and its log evidence in the units of the column."""

    node: Node
    evidence: float


def choose_node(column: Column, features: Tensor, values: Tensor, root: bool) -> Node:
    """Return the node with the most evidence for (example, width) values, given their features.

    Each family gets a linear mechanism. The plainest and the best then get a network too, and the
    best of those a network that also predicts its noise.
    """
    fit = partial(_fit, column, features, values)
    lines = [fit(family, None) for family in column.families(values)]
    if root:
        return _choose(lines)
    plainest, best = lines[0].node, _choose(lines)
    starts = [plainest] if best is plainest else [plainest, best]
    networks = [fit(start.family, start) for start in starts]
    leader = _choose(networks)
    if varying := leader.family.with_varying_noise():
        networks.append(fit(varying, leader))
    return _without_harm(_choose(lines + networks), features, values)


def _choose(candidates: list[_Candidate]) -> Node:
    """Return the first candidate's node, unless another has clearly more evidence."""
    first, best = candidates[0], max(candidates, key=lambda each: each.evidence)
    return (best if best.evidence > first.evidence + _MARGIN else first).node


def _without_harm(node: Node, features: Tensor, values: Tensor) -> Node:
    """Narrow a classifier's posterior until it predicts its training rows about as its mode does.

    A linearised network's logits vary widely where the classes are well separated, which would
    leave the node unsure of rows that the data settle.
    """
    if node.posterior.likelihood.tunable != "logits":
        return node
    point = node.posterior.predict(features, method="map", progress=False)
    least = float(node.family.log_prob(node.posterior.likelihood, point, values[:, None]).sum())
    least -= _HARM * len(values) + _MARGIN
    narrowed, factor = node, 1.0
    while narrowed.log_prob(features[:, None], values[:, None]).sum() < least and factor < 1e6:
        factor *= 3
        precisions = {k: factor * _precision(k) for k, _ in node.mechanism.named_parameters()}
        narrowed = replace(node, posterior=node.posterior.with_prior(precisions))
    return narrowed


def _fit(
    column: Column, features: Tensor, values: Tensor, family: Family, start: Node | None
) -> _Candidate:
    """Fit a linear mechanism, or a network that starts from another node's mechanism."""
    targets, likelihood = family.targets(values), as_likelihood(family.likelihood)
    if start is None:
        mechanism = _start_line(features, targets, family, likelihood)
    else:
        mechanism = _start_network(features, start, family)
    likelihood = _train(mechanism, features, targets, likelihood)
    posterior = _laplace(mechanism, features, targets, likelihood)
    point = posterior.predict(features, method="map", progress=False)
    likelihood = posterior.likelihood
    family = family.shaped(likelihood, point, targets)
    # The posterior's own likelihood gives way to the family's, which is in the column's units.
    occam = posterior.log_evidence() - float(likelihood.log_prob(point.output_mean, targets).sum())
    fit = float(family.log_prob(likelihood, point, values[:, None]).sum())
    evidence = fit + occam - family.penalty(len(values))
    node = Node(column, family, mechanism, posterior, len(values))
    return _Candidate(node, -math.inf if math.isnan(evidence) else evidence)


def _start_line(
    features: Tensor, targets: Tensor, family: Family, likelihood: Likelihood
) -> Mechanism:
    """Return a linear mechanism at the best constant, or for real targets at least squares."""
    constant = family.constant(targets)
    mechanism = Mechanism(features.shape[1], len(constant), len(constant), 0)
    mechanism.line.weight.zero_()
    mechanism.line.bias.copy_(constant)
    if likelihood.in_target_units:
        design = torch.nn.functional.pad(features, (0, 1), value=1)
        solution = torch.linalg.lstsq(design, targets, rcond=1e-8, driver="gelsd").solution
        mechanism.line.weight.copy_(solution[:-1].T)
        mechanism.line.bias.copy_(solution[-1])
    return mechanism


def _start_network(features: Tensor, start: Node, family: Family) -> Mechanism:
    """Return a network whose first outputs are those of another node's mechanism."""
    before, (inputs, lines, *_) = start.mechanism, start.mechanism.sizes
    varying = family.likelihood != start.family.likelihood
    mechanism = Mechanism(inputs, lines, 2 * lines if varying else lines, _HIDDEN)
    mechanism.line.load_state_dict(before.line.state_dict())
    mechanism.measure(features)
    mechanism.units.weight.copy_(2 * normal(_HIDDEN, inputs) / math.sqrt(inputs))
    mechanism.units.bias.copy_(normal(_HIDDEN))
    mechanism.head.weight.zero_()
    mechanism.head.bias.zero_()
    if before.hidden:
        mechanism.units.load_state_dict(before.units.state_dict())
        mechanism.head.weight[:lines] = before.head.weight
        mechanism.head.bias[:lines] = before.head.bias
    if varying:
        noise = start.posterior.likelihood.distribution(before(features[:1])).variance[0]
        mechanism.head.bias[lines:] = noise.log()
    return mechanism


def _train(
    mechanism: Mechanism, features: Tensor, targets: Tensor, likelihood: Likelihood
) -> Likelihood:
    """Move the weights to the posterior's mode, and return the likelihood with its noise set.

    `train` would stop short of the mode, where a linear node must match the closed form.
    """
    count, weights = len(features), dict(mechanism.named_parameters())
    log_noise = features.new_zeros(mechanism.sizes[2])
    if likelihood.in_target_units:
        errors = (targets - mechanism(features)).square().mean(0).sqrt()
        log_noise = errors.clamp(min=_LEAST_NOISE).log()

    def with_noise(factor: float = 1.0) -> Likelihood:
        noise = factor * (log_noise.exp() + _LEAST_NOISE)
        return likelihood.with_settings(noise=noise) if likelihood.needs_noise else likelihood

    def loss() -> Tensor:
        optimiser.zero_grad()
        penalty = sum(_precision(name) * each.square().sum() for name, each in weights.items()) / 2
        value: Tensor = (
            penalty - with_noise().log_prob(mechanism(features), targets).sum()
        ) / count
        value.backward()
        return value.detach()

    optimiser = torch.optim.LBFGS(
        [*weights.values(), log_noise.requires_grad_()],
        max_iter=_STEPS,
        tolerance_change=1e-4 / count,
        history_size=30,
        line_search_fn="strong_wolfe",
    )
    before = math.inf
    for _ in range(_ROUNDS):
        now = count * float(optimiser.step(loss))  # the loss at the round's start
        if before - now < max(1, _LEAST_GAIN * count):
            break
        before = now
    optimiser.zero_grad()
    mechanism.eval()
    # Residuals understate the noise, by the share of them that the weights have absorbed.
    absorbed = int(features.any(0).sum()) + 1 + mechanism.hidden
    return with_noise(math.sqrt(count / max(count - absorbed, count / 2)))


def _laplace(
    mechanism: Mechanism, features: Tensor, targets: Tensor, likelihood: Likelihood
) -> Posterior:
    """Fit as `laplace` does, without its warning that a root is no better than a constant."""
    precisions = {name: _precision(name) for name, _ in mechanism.named_parameters()}
    with open_problem(mechanism, (features, targets), likelihood, None, None, 0, False) as problem:
        subset = problem.subset("all")
        structure = "full" if len(subset) <= _MOST_FULL else "kfac"
        fit = fit_laplace(problem, subset, structure, Curvature("ggn", 1), precisions, None)
        return Posterior(LaplaceBackend.around(fit))


def _precision(name: str) -> float:
    """Return the prior's precision for a mechanism's parameter."""
    return _PRECISIONS[name.partition(".")[0]]
