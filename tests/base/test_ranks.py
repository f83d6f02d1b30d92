"""Several processes give the posterior of one. The ranks are this file, run as a script."""

import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import oracle
import pytest
import torch
import zoo
from torch import distributed

import sublace

SHARDS = {"uneven": [slice(0, 7), slice(7, 9)], "empty": [slice(0, 0), slice(0, 9)]}
CALLS = {
    **{name: ("conv2d", {"structure": name}) for name in ("full", "diag", "kfac", "ekfac", "inf")},
    "low rank": ("regressor", {"structure": "low_rank", "rank": 5}),
    "hessian": ("regressor", {"curvature": "hessian", "prior_precision": "evidence"}),
    "last layer": ("classifier", {"subset": "last_layer", "validation": True}),
    "routed": ("mixture_of_experts", {"structure": "kfac"}),
    "per layer": ("regressor", {"structure": "ekfac", "prior_precision": "evidence_per_layer"}),
    "default": ("classifier", {"size": 10}),
    "few data": ("regressor", {"size": "auto"}),
    "validated": ("regressor", {"size": 10, "validation": True}),
    "core alone": ("conv2d", {"size": 10, "remainder": False, "reference": True}),
    **{rule: ("classifier", {"size": 5, "rule": rule}) for rule in ("obs", "gradient", "optimal")},
}


@patch("sublace.methods.subnetwork._USUAL_SIZE", 30)
def answers(call, rows=zoo.table.TRAIN, **group):
    name, options = CALLS[call]
    case = zoo.build(name)
    inputs, targets = oracle.take(case.inputs, rows), case.targets[rows]
    if "validation" in options:
        options = options | {"validation": (1.5 * inputs, targets)}
    if "reference" in options:
        options = options | {"reference": 2 * inputs}
    likelihood = "gaussian" if isinstance(case.likelihood, sublace.Gaussian) else case.likelihood
    method = sublace.subnetwork if "size" in options else sublace.laplace
    posterior = method(case.model, (inputs, targets), likelihood, **options, **group)
    updated = posterior.update((inputs / 2, targets), **group)
    found = [each.predict(case.test_inputs) for each in (posterior, updated)]
    evidence = torch.tensor(posterior.log_evidence(), dtype=torch.float64)
    return [evidence, *(p.output_var for p in found), *(p.total for p in found)]


def implicit_variances(rows=zoo.table.TRAIN, **group):
    case = zoo.build("classifier")
    data = case.inputs[rows], case.targets[rows]
    return case.fit(data, structure="implicit", **group).predict(case.test_inputs).output_var


def failure(fault, rank, group):
    case = zoo.build("classifier")
    data, options = case.data, {}
    if rank == 1 and fault == "data":
        data[1][0][0, 0] = torch.nan
    if rank == 1 and fault == "weights":
        case.model[0].bias.data += 1
    if rank == 1 and fault == "call":
        options["structure"] = "diag"
    if rank == 1 and fault == "prior":
        options["prior_precision"] = 50.0
    if rank == 0 and fault == "argument":
        options["curvature"] = "fisher"
    try:
        case.fit([] if fault == "no data" else data, process_group=group, **options)
    except sublace.SublaceError as error:
        return str(error)


FAULTS = {
    "data": "batch 1 of the data, the inputs hold NaN",
    "weights": "differ in the model's weights",
    "prior": "differ in prior_precision",
    "call": "out of step",
    "argument": "curvature='fisher'",
    "no data": "are empty",
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command, tests = [sys.executable, "-m", "base.test_ranks", folder], Path(__file__).parents[1]
    processes = [subprocess.Popen([*command, rank], cwd=tests) for rank in "01"]
    assert [process.wait(300) for process in processes] == [0, 0]
    return [torch.load(folder / rank) for rank in "01"]


@pytest.mark.parametrize("call", CALLS)
def test_two_ranks_give_the_posterior_of_one_process(ranks, call):
    expected = answers(call)
    for shards in SHARDS:
        for one, first, second in zip(expected, *(r[call, shards] for r in ranks), strict=True):
            oracle.assert_exact(first, one, 1e-6)
            assert torch.equal(first, second)


def test_implicit_draws_are_others_from_the_same_posterior(ranks):
    torch.testing.assert_close(ranks[0]["implicit"], implicit_variances(), rtol=0.12, atol=0)
    assert torch.equal(ranks[0]["implicit"], ranks[1]["implicit"])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_one_rank_is_raised_on_all(ranks, fault):
    assert all(FAULTS[fault] in rank[fault] for rank in ranks)


def test_what_is_no_group_is_refused():
    with pytest.raises(sublace.SublaceError, match="init_process_group"):
        zoo.build("classifier").fit(process_group="world")


if __name__ == "__main__":
    folder, rank = sys.argv[1], int(sys.argv[2])
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=120), world_size=2, rank=rank
    )
    world = distributed.group.WORLD
    # The faults come first, to show that the group still works after them.
    results = {fault: failure(fault, rank, world) for fault in FAULTS}
    for shards, rows in SHARDS.items():
        results |= {(c, shards): answers(c, rows[rank], process_group=world) for c in CALLS}
    results["implicit"] = implicit_variances(SHARDS["uneven"][rank], process_group=world)
    torch.save(results, f"{folder}/{rank}")
    distributed.destroy_process_group()
