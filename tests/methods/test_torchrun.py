"""Two ranks under torchrun, which runs this file, give the posterior of both their shards."""

import os
import socket
import subprocess
import sys
from datetime import timedelta
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import assert_exact
from torch import distributed, nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

import sublace

ROWS, NOISE, PRECISION = 60, 0.5, 4.0
SHARDS = {
    "uneven": [slice(0, 45), slice(45, ROWS)],
    "empty": [slice(0, 0), slice(0, ROWS)],
    "lone": [slice(0, 1), slice(1, ROWS)],
}
PRIOR = {"likelihood": sublace.Gaussian(NOISE), "prior_precision": PRECISION}


def table(seed=0):
    """The last quarter of the rows lie elsewhere, and follow another line."""
    random = torch.Generator().manual_seed(seed)
    x, noise = torch.randn(ROWS, 3, generator=random, dtype=torch.float64).split(2, 1)
    x[45:] += 1
    y = x[:, :1] + NOISE * noise
    y[45:] -= 2 * x[45:, 1:]
    return x, y


X, Y = table()


def network(*layers):
    model, random = nn.Sequential(*layers).double().eval(), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.7, generator=random)
    return model


def line():
    return network(nn.Linear(2, 1))


def classifier():
    return network(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 2))


def normalised(norm=nn.BatchNorm1d):
    return network(nn.Linear(2, 3), norm(3), nn.Tanh(), nn.Linear(3, 1))


def synchronised():
    return normalised(nn.SyncBatchNorm)


def shard(rows, seed=0, labels=False):
    x, y = table(seed)
    return x[rows], (y[rows, 0] > 0).long() if labels else y[rows]


def loader(rows):
    """Shuffled batches, whose number differs between the ranks."""
    data = TensorDataset(*shard(rows))
    return DataLoader(data, batch_size=4, shuffle=True) if len(data) else []


def collect(rows, **group):
    collector = sublace.SwagCollector(model := normalised())
    for _ in range(3):
        model[0].weight.data += 0.1
        collector.collect()
    return collector.posterior(shard(rows), "gaussian", draws=2, **group)


def subnetwork(rows, **group):
    data, validation = (shard(rows, seed, labels=True) for seed in (0, 1))
    return sublace.subnetwork(
        classifier(), data, "categorical", size=6, validation=validation, **group
    )


def select_by_swag(rows, **group):
    return sublace.subnetwork(line(), shard(rows), **PRIOR, size=2, rule="swag_variance", **group)


def calibrate_posterior(rows, **group):
    data, validation = (shard(rows, seed, labels=True) for seed in (0, 1))
    posterior = sublace.laplace(classifier(), data, "categorical", **group)
    return sublace.calibrate(posterior, validation, data=data if len(data[0]) else None, **group)


def calibrate_at_random(rows, **group):
    shifts = [lambda x: x + np.random.default_rng().normal(size=x.shape)]
    data = shard(rows, labels=True)
    return sublace.calibrate(classifier(), data, "categorical", shifts=shifts, **group)


def whole_steps(model):
    options = PRIOR | {"epochs": 4, "draws": 2, "batch_size": ROWS, "learning_rate": 0.02}
    return lambda rows, **group: sublace.swag(model(), shard(rows), **options, **group)


def variational(data, **options):
    return lambda rows, **group: sublace.variational(line(), data(rows), **PRIOR | options, **group)


# Each call, with the model that its posterior is loaded beside.
EXACT = {
    "subnetwork": (classifier, subnetwork),
    "calibrated posterior": (classifier, calibrate_posterior),
    "calibrated model": (line, lambda r, **g: sublace.calibrate(line(), shard(r), "gaussian", **g)),
    "swag": (line, whole_steps(line)),
    "swag with BatchNorm": (normalised, whole_steps(normalised)),
    "swag with SyncBatchNorm": (synchronised, whole_steps(synchronised)),
}
RANDOM = {
    "random shift": (classifier, calibrate_at_random),
    "collector": (normalised, collect),
    "low rank": (line, variational(shard, family="low_rank", steps=3, batch_size=25)),
}
# These take many steps, and so are made on the uneven shards alone.
LONG = {
    "swag_variance": (line, select_by_swag),
    "small steps": (
        line,
        lambda rows, **group: sublace.swag(
            line(), loader(rows), **PRIOR, epochs=20, batch_size=13, learning_rate=0.01, **group
        ),
    ),
    "default swag": (
        normalised,
        lambda rows, **group: sublace.swag(
            normalised(), loader(rows), "gaussian", epochs=2, **group
        ),
    ),
    "full": (line, variational(loader, family="full", steps=300, batch_size=25)),
}
CALLS = EXACT | RANDOM | LONG
RUNS = [*product(EXACT | RANDOM, SHARDS), *product(LONG, ["uneven"])]


def give_up(x):
    raise sublace.SublaceError("The code gave up.")


class Tiring(nn.Linear):
    """A layer that fails in the middle of a run."""

    left = float("inf")

    def forward(self, x):
        self.left -= 1
        return give_up(x) if self.left < 0 else super().forward(x)


def faults(odd):
    """Calls that must fail, by their message. They go wrong on the rank that is `odd`."""
    data, tiring = shard(slice(0, 20 + 10 * odd)), network(Tiring(2, 1))
    tiring[0].left = 100 if odd else float("inf")
    swag, variational = {"data": data, **PRIOR, "epochs": 2}, {"data": data, **PRIOR, "steps": 2}
    far = data[0] * (1e100 if odd else 1), data[1]
    holed = data[0].clone(), data[1]
    holed[0][-1] = torch.nan if odd else 0
    calibrate = {"validation": data, "likelihood": "gaussian"}
    other = sublace.laplace(
        line(), shard(slice(ROWS)), PRIOR["likelihood"], prior_precision=1 + odd
    )
    return {
        "gave up": [
            (sublace.swag, tiring, swag | {"epochs": 99, "learning_rate": 0.01}),
            (sublace.variational, tiring, variational | {"steps": 999}),
            (sublace.calibrate, line(), calibrate | {"shifts": [give_up if odd else torch.neg]}),
        ],
        "NaN": [
            (sublace.swag, line(), swag | {"data": holed}),
            (sublace.variational, line(), variational | {"data": holed}),
            (sublace.calibrate, line(), calibrate | {"validation": holed}),
        ],
        "are empty": [
            (sublace.swag, line(), swag | {"data": []}),
            (sublace.variational, line(), variational | {"data": []}),
            (sublace.calibrate, line(), calibrate | {"validation": []}),
        ],
        "have 2 examples": [
            (sublace.calibrate, line(), calibrate | {"validation": shard(slice(odd, odd + 1))})
        ],
        "diverged": [(sublace.swag, line(), swag | {"data": far, "learning_rate": 0.1})],
        "epochs=1": [(sublace.swag, line(), swag | {"epochs": 2 - odd})],
        "family=": [(sublace.variational, line(), variational | {"family": "" if odd else "full"})],
        "shifts=": [(sublace.calibrate, other, {"validation": data, "shifts": odd or None})],
        "out of step": [(sublace.swag, line(), swag | {"epochs": 2 + odd, "learning_rate": 0.01})],
        "prior_mean": [(sublace.variational, line(), variational | {"prior_mean": float(odd)})],
        "differ in their posteriors": [
            (sublace.swag, line(), swag | {"learning_rate": 0.01 + 0.01 * odd}),
            (sublace.variational, line(), variational | {"learning_rate": 0.01 + 0.01 * odd}),
            (sublace.calibrate, other, {"validation": data}),
        ],
    }


def error_of(method, subject, options):
    try:
        method(subject, **options, process_group=distributed.group.WORLD)
    except sublace.SublaceError as error:
        return str(error)
    return "no error"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "methods.test_torchrun"]
    loopback = socket.if_indextoname(1)
    settings = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    result = subprocess.run(
        [*launcher, *options, folder],
        cwd=Path(__file__).parents[1],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    return folder


def runs_of(*calls):
    """Run a test for each of the `calls`, on all the shards that it was made on."""
    return pytest.mark.parametrize(("call", "shards"), [run for run in RUNS if run[0] in calls])


def load(folder, call, shards="uneven", rank=1):
    """Load the posterior that a rank got from a call."""
    model = CALLS[call][0]()
    if call == "collector":
        for _ in range(3):
            model[0].weight.data += 0.1
    return sublace.load(folder / f"{call} {shards} {rank}", model)


def answers(posterior):
    prediction = posterior.predict(table(2)[0])
    found = [prediction.output_mean, prediction.output_var, prediction.total]
    if any(step.adaptive for step in posterior._backend.steps):
        found += [prediction.novelty, prediction.familiarity]
    return found


def exact_posterior(rows=slice(ROWS)):
    """The mean, the covariance and the log evidence of the line, by linear algebra."""
    design, y = torch.cat([X, torch.ones(ROWS, 1)], 1)[rows], Y[rows, 0]
    covariance = (design.T @ design / NOISE**2 + PRECISION * torch.eye(3)).inverse()
    marginal = design @ design.T / PRECISION + NOISE**2 * torch.eye(len(y))
    evidence = torch.distributions.MultivariateNormal(0 * y, marginal).log_prob(y)
    return covariance @ design.T @ y / NOISE**2, covariance, float(evidence)


def deviations_off(mean):
    exact, covariance, _ = exact_posterior()
    return float((mean - exact) @ covariance.inverse() @ (mean - exact)) ** 0.5


def mean_of(posterior):
    return posterior.subset.gather(posterior.mean())


@runs_of(*CALLS)
def test_the_ranks_agree_bit_for_bit(folder, call, shards):
    found = (answers(load(folder, call, shards, rank)) for rank in (0, 1))
    assert all(torch.equal(first, second) for first, second in zip(*found, strict=True))


@runs_of(*EXACT)
def test_without_random_steps_the_result_is_that_of_one_process(folder, call, shards):
    expected = answers(CALLS[call][1](slice(ROWS)))
    assert len(expected) == (3 if "swag" in call else 5)  # the others are calibrated
    for found, one in zip(answers(load(folder, call, shards)), expected, strict=True):
        assert_exact(found, one, 1e-6)


def test_neither_shard_alone_comes_near_the_exact_posterior():
    assert all(deviations_off(exact_posterior(rows)[0]) > 8 for rows in SHARDS["uneven"])


def test_the_variational_gaussian_is_the_exact_posterior(folder):
    posterior, (_, covariance, evidence) = load(folder, "full"), exact_posterior()
    root = posterior._backend.changes.root
    assert deviations_off(mean_of(posterior)) < 0.5
    assert_exact(root.T @ root, covariance, 0.35)  # the Monte Carlo error is 0.12 ± 0.06
    assert posterior.diagnostics["elbo"] == pytest.approx(evidence, abs=1)


@runs_of("small steps", "low rank")
def test_small_steps_stay_near_the_exact_mode(folder, call, shards):
    assert deviations_off(mean_of(load(folder, call, shards))) < 1


@runs_of("swag with BatchNorm")
def test_swag_in_whole_steps_follows_torchs_sgd_through_batch_norm(folder, call, shards):
    model, iterates = normalised().train(), []
    optimiser = torch.optim.SGD(model.parameters(), 0.02, 0.9, weight_decay=PRECISION / ROWS)
    for _ in range(4):
        optimiser.zero_grad()
        ((model(X) - Y).square().mean() / (2 * NOISE**2)).backward()
        optimiser.step()
        iterates.append(parameters_to_vector(model.parameters()).detach())
    assert_exact(mean_of(load(folder, call, shards)), torch.stack(iterates).mean(0))


@runs_of("swag with BatchNorm", "collector", "default swag")
def test_batch_norm_has_the_statistics_of_both_shards(folder, call, shards):
    posterior, tolerance = load(folder, call, shards), 1e-8 if call in EXACT else 0.2
    for draw in [*posterior.sample(2), posterior.mean()]:
        hidden = X @ draw["0.weight"].T + draw["0.bias"]
        assert_exact(draw["1.running_mean"], hidden.mean(0), tolerance / 4)
        assert_exact(draw["1.running_var"], hidden.var(0), tolerance)


@runs_of("calibrated model", "collector")
def test_an_unknown_noise_is_that_of_both_shards(folder, call, shards):
    posterior = load(folder, call, shards)
    residuals = posterior.predict(X, method="map").mean - Y
    assert_exact(posterior.likelihood.noise, residuals.square().mean(0).sqrt())


def test_a_fault_on_one_rank_is_raised_on_both(folder):
    for rank in "01":
        errors = torch.load(folder / rank)
        assert errors.keys() == faults(0).keys()
        for message, found in errors.items():
            assert all(message in error for error in found), found


if __name__ == "__main__":
    distributed.init_process_group("gloo", timeout=timedelta(seconds=120))
    results, rank = Path(sys.argv[1]), distributed.get_rank()
    # The faults come first, to show that the group still works after them.
    errors = {key: [error_of(*each) for each in calls] for key, calls in faults(rank).items()}
    torch.save(errors, results / str(rank))
    for call, shards in RUNS:
        posterior = CALLS[call][1](SHARDS[shards][rank], process_group=distributed.group.WORLD)
        posterior.save(results / f"{call} {shards} {rank}")
    distributed.destroy_process_group()
