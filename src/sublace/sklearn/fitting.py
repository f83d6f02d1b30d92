"""From a table's standardised rows to a trained network and its posterior."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sublace.data.observed import Observed
from sublace.data.scaling import Floats, Scaling
from sublace.likelihoods import Likelihood, as_likelihood
from sublace.methods.subnetwork import subnetwork
from sublace.posteriors.posterior import Posterior
from sublace.sklearn.folds import Folds, Rows
from sublace.sklearn.members import Bins, Members
from sublace.sklearn.networks import ClassCommittee, Committee, ValueCommittee
from sublace.sklearn.predictives import CrossFitted
from sublace.sklearn.recipes import Recipe
from sublace.sklearn.training import Schedule, Task, train_members
from sublace.sklearn.warping import NO_BEND, choose_bend, warp

_MOST_BENDING_ROWS, _MOST_POSTERIOR_ROWS = 1500, 10_000
# A target is heaped if this share of the rows has its least value.
_HEAP = 0.25
_LEAST_SPREAD = 1e-12


def fit_classes(
    rows: Rows, folds: Folds, classes: int, recipes: Sequence[Recipe], schedule: Schedule, seed: int
) -> Committee:
    """Train and calibrate the network of a classifier."""
    labels, bins = torch.from_numpy(rows.targets[:, 0]).long(), Bins.fit(rows.inputs)
    copies = torch.from_numpy(rows.copies) if rows.groups is None and rows.time is None else None
    task = Task(torch.from_numpy(rows.inputs), bins, labels, torch.zeros(0), folds, copies)
    return ClassCommittee(bins, _train(task, classes, recipes, schedule, seed)).fit(task)


def fit_values(
    rows: Rows,
    folds: Folds,
    zeros: Floats,
    recipes: Sequence[Recipe],
    schedule: Schedule,
    seed: int,
) -> Committee:
    """Train and calibrate the network of a regressor.

    `zeros` holds each target's standardised zero. A target that is never below it stays above it.
    """
    inputs, targets, bins = torch.from_numpy(rows.inputs), rows.targets, Bins.fit(rows.inputs)
    floors = np.where((targets >= zeros).all(0) & (zeros < 0), zeros, -np.inf)
    heaped = np.average(targets == targets.min(0), 0, rows.weight) >= _HEAP
    some = _sample(len(rows), _MOST_BENDING_ROWS, seed)
    features = torch.cat([inputs[some].asinh(), bins(inputs[some])], 1).numpy()
    bendable = (floors > -np.inf) & ~heaped & (rows.noise is None)
    bends = [
        choose_bend(features, column[some], floor) if may else NO_BEND
        for column, floor, may in zip(targets.T, floors, bendable, strict=True)
    ]
    bend = torch.tensor(bends, dtype=torch.float64)
    warped = warp(torch.from_numpy(targets), bend)
    centre = np.average(warped, 0, rows.weight)
    spread = np.average((warped.numpy() - centre) ** 2, 0, rows.weight) ** 0.5
    scaling = Scaling(torch.from_numpy(centre), torch.from_numpy(spread).clamp(min=_LEAST_SPREAD))
    noise = 0 * warped if rows.noise is None else torch.from_numpy(rows.noise) / scaling.scale
    task = Task(inputs, bins, scaling.standardised(warped).float(), noise.square().float(), folds)
    task = replace(task, heaped=torch.from_numpy(heaped))
    network = ValueCommittee(bins, _train(task, len(bend), recipes, schedule, seed))
    network.bend, network.floor = bend, torch.from_numpy(floors)
    network.centre, network.scale = scaling.centre, scaling.scale
    return network.fit(task)


def fit_posterior(
    network: Committee, rows: Rows, size: int, seed: int, progress: bool | None
) -> Posterior:
    """Fit a Laplace posterior to the members' last layers, and let it predict as they do."""
    some = _sample(len(rows), _MOST_POSTERIOR_ROWS, seed)
    inputs, targets = torch.from_numpy(rows.inputs[some]), torch.from_numpy(rows.targets[some])
    likelihood: Likelihood = as_likelihood("categorical").with_settings(outputs="logits")
    if isinstance(network, ValueCommittee):
        likelihood = as_likelihood("gaussian").with_settings(noise=_measure_noise(network, inputs))
    weight = rows.weight[some] / rows.weight[some].mean() * len(rows) / len(some)
    data = inputs, Observed(targets, weight)
    settings: Any = {"prior_precision": "evidence", "calibration": "scale", "progress": progress}
    with warnings.catch_warnings():  # a table may hold no signal, and that is no fault of training
        warnings.filterwarnings("ignore", "The network predicts its training data no better")
        plain = subnetwork(network, data, likelihood, size=size, seed=seed, **settings)._backend
    return Posterior(replace(plain, steps=(CrossFitted(),)))


def _train(
    task: Task, outputs: int, recipes: Sequence[Recipe], schedule: Schedule, seed: int
) -> list[Members]:
    """Return the trained members of each recipe."""
    random, spreads = torch.Generator().manual_seed(seed), outputs * (not task.classifies)
    sizes = len(task.folds.held), task.inputs.shape[1], len(task.bins.columns), outputs, spreads
    return [train_members(Members(each, *sizes), task, schedule, random) for each in recipes]


@torch.no_grad()
def _measure_noise(network: ValueCommittee, inputs: Tensor) -> Tensor:
    """Return the (target,) root mean square of the standard deviations that the network gives."""
    variance = network.describe(inputs)[:, 1:4].sum(1)
    return (variance * (1 + network.bend * network.forward(inputs)).square()).mean(0).sqrt()


def _sample(rows: int, most: int, seed: int) -> np.ndarray:
    """Return the sorted numbers of up to `most` random rows."""
    return np.sort(np.random.default_rng(seed).permutation(rows)[:most])
