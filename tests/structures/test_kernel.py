"""The kernel structure against the dense posterior, and its projection against one by hand."""

import itertools
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import dense
import oracle
import pytest
import torch
import zoo
from torch import distributed, nn
from torch.nn import functional
from zoo.table import features, tokens

import sublace
from sublace import SublaceError

pytestmark = pytest.mark.filterwarnings("ignore:The (network|posterior)")
sizes = pytest.mark.parametrize("size", [None, 4])


def sequences():
    """Wide enough for the kernel to come from the factors, with a lookup tied to a product."""

    def forward(m, ids):
        hidden = m.layer(m.embed(ids)).tanh().mean(1)
        return functional.linear(hidden, m.embed.weight[1:4])

    return zoo.Net(forward, embed=nn.Embedding(30, 24), layer=nn.Linear(24, 24)), tokens(5, 2)


def images():
    layers = nn.Conv2d(6, 16, 2), nn.Tanh(), nn.Flatten(), nn.Linear(32, 3)
    return nn.Sequential(*layers), features(6, 3, 2)


def build(name):
    own = {"sequences": sequences, "images": images}
    return zoo.make_case(own[name]) if name in own else zoo.build(name)


def fit(case, *data, **options):
    return case.fit(*data, structure="kernel", **options)


def uneven(case):
    by_name = {name: 0.5 + n for n, name in enumerate(dict.fromkeys(case.train.owners))}
    return by_name, case.train.per_weight(by_name)


@pytest.mark.parametrize(
    "name",
    [
        *("sequences", "images", "regressor", "heteroscedastic", "conv_grouped", "lstm"),
        *("multihead_attention", "mixture_of_experts", "head_per_token", "unused_parameters"),
    ],
)
def test_over_all_examples_it_is_the_exact_posterior(name, unchanged):
    case = build(name)
    by_name, prior = uneven(case)
    with unchanged(case.model):
        first = fit(case, case.data[:1], memory=20_000)
        posterior = first.update(case.data[1:]).with_prior(by_name)
    precision = case.precision(prior=prior)
    oracle.assert_exact(posterior.precision(), precision)
    dense.assert_predicts(posterior, case, covariance := torch.linalg.inv(precision))
    fitted = oracle.log_likelihood(case.train, case.targets, case.density)
    evidence = oracle.log_evidence(fitted, case.train.weights, precision, prior)
    oracle.assert_exact(posterior.log_evidence(), evidence)
    structure = posterior._backend.fit.structure
    root = structure.apply_covariance_root(torch.eye(case.size, dtype=torch.float64))
    oracle.assert_exact(root.T @ root, covariance)
    oracle.assert_exact(structure.variances(), covariance.diagonal())


@pytest.mark.parametrize("tuning", ["evidence", "evidence_per_layer", "auto"])
@pytest.mark.parametrize("name", ["scalar_regressor", "regressor", "classifier"])
def test_it_tunes_its_prior_and_noise_as_full_does(name, tuning):
    case = zoo.build(name)
    likelihood = "categorical" if name == "classifier" else "gaussian"
    full, kernel = (
        case.fit(likelihood=likelihood, structure=structure, prior_precision=tuning)
        for structure in ("full", "kernel")
    )
    assert kernel.log_evidence() == pytest.approx(full.log_evidence(), abs=1e-6)
    found, expected = (p.predict(case.test_inputs, covariance="joint") for p in (kernel, full))
    oracle.assert_exact(found.output_cov, expected.output_cov, 1e-6)


@pytest.mark.parametrize("subset", ["last_layer", "scattered", "subspace", "eigenbasis"])
def test_it_takes_any_subset(subset):
    case = zoo.build("classifier")
    subset = {
        "scattered": zoo.scattered(case.size),
        "subspace": torch.randn(5, case.size, dtype=torch.float64),
        "eigenbasis": sublace.select(case.model, case.data, "categorical", size=12),
    }.get(subset, subset)
    oracle.assert_exact(fit(case, subset=subset).precision(), case.fit(subset=subset).precision())


def test_calibration_every_predictive_and_the_module_are_those_of_full():
    model = zoo.randomise(nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 3)))
    x = torch.randn(80, 2, dtype=torch.float64)
    y = model(x).softmax(1).multinomial(1)[:, 0]
    options = {"validation": (x[20:], y[20:])}
    full, kernel = (
        sublace.laplace(model, (x[:20], y[:20]), "categorical", structure=structure, **options)
        for structure in ("full", "kernel")
    )
    for options, tolerance in [
        ({}, 1e-5),
        ({"method": "top_glm"}, 1e-5),
        ({"method": "lr_glm", "rank": 27}, 1e-5),
        ({"method": "lr_glm", "rank": 20}, 1e-5),
        ({"method": "lr_glm", "rank": 3, "directions": "fisher"}, 1e-5),
        ({"method": "mc_glm", "samples": 400}, 0.3),
        ({"method": "mc", "samples": 400}, 0.3),
    ]:
        found, expected = (p.predict(x[:3], **options) for p in (kernel, full))
        oracle.assert_exact(found.output_var, expected.output_var, tolerance)
        oracle.assert_exact(found.probs, expected.probs, tolerance)
    found, expected = (p.to_module(x)(x)["probs"] for p in (kernel, full))
    oracle.assert_exact(found, expected, 1e-3)


@pytest.mark.parametrize("covariance", [None, "joint"])
def test_gradients_in_the_inputs_and_of_the_penalty_are_those_of_full(covariance):
    case = build("images")
    other, gradients = zoo.randomise(build("images").model), []
    for posterior in (fit(case), case.fit()):
        inputs = case.test_inputs.clone().requires_grad_()
        prediction = posterior.predict(inputs, covariance=covariance)
        spread = prediction.output_cov if covariance else prediction.output_var
        total = spread.sum() + posterior.penalty(other)
        gradients.append(torch.autograd.grad(total, [inputs, *other.parameters()]))
    torch.testing.assert_close(*gradients)


def projections(case, curvature, count, prior):
    """The curvature projected on each choice of `count` examples, in the prior's metric."""
    scale = prior.sqrt() * prior.sqrt()[:, None]
    for chosen in map(list, itertools.combinations(range(len(case.targets)), count)):
        own = oracle.ggn(case.train.rows(chosen), case.targets[chosen], case.density) / scale
        projector = own @ torch.linalg.pinv(own, rtol=1e-10, hermitian=True)
        yield projector @ (curvature / scale) @ projector * scale


def is_among(found, candidates):
    return any((found - each).abs().max() < 1e-7 * found.abs().max() for each in candidates)


@pytest.mark.parametrize("name", ["classifier", "scalar_regressor"])
def test_a_size_projects_all_the_curvature_on_so_many_examples(name):
    case = zoo.build(name)
    by_name, prior = uneven(case)
    posterior = fit(case, size=2, prior_precision=by_name)
    curvature = posterior.precision() - prior.diag()
    assert is_among(curvature, projections(case, case.ggn, 2, prior))
    assert "projected on 2 chosen examples" in posterior.summary()
    updated = posterior.update(case.data, seed=1).precision() - prior.diag()
    assert is_among(updated, projections(case, curvature + case.ggn, 2, prior))

    changed, precision = posterior.with_prior(zoo.PRIOR), oracle.precision(curvature, zoo.PRIOR)
    dense.assert_predicts(changed, case, torch.linalg.inv(precision))
    fitted = oracle.log_likelihood(case.train, case.targets, case.density)
    evidence = oracle.log_evidence(fitted, case.train.weights, precision, zoo.PRIOR)
    oracle.assert_exact(changed.log_evidence(), evidence)


def test_the_choice_follows_the_seed_and_not_the_batches():
    case = zoo.build("classifier")
    whole = fit(case, (case.inputs, case.targets), size=3).precision()
    oracle.assert_exact(fit(case, size=3, memory=5_000).precision(), whole)
    assert not torch.allclose(fit(case, size=3, seed=1).precision(), whole)


def test_a_size_is_exact_where_its_examples_span_the_rest():
    """Most examples have no curvature, and so the choice must pass them over."""
    model, x = nn.Linear(6, 1, bias=False).double(), torch.zeros(200, 6, dtype=torch.float64)
    x[::10, :4] = torch.randn(20, 4)
    options = {"structure": "kernel", "size": 6, "prior_precision": 1.0}
    posterior = sublace.laplace(model, (x, x[:, :1]), sublace.Gaussian(1.0), **options)
    oracle.assert_exact(posterior.precision(), oracle.precision(x.T @ x, 1.0))
    assert "raise size" not in posterior.summary()


def test_a_size_holds_through_updates_and_says_when_it_is_too_small():
    case = zoo.build("scalar_regressor")
    first = fit(case, case.data[:1], sublace.Gaussian(0.01), size=4)
    assert "exact over 4 examples" in first.summary()
    summary = first.update(case.data[1:]).summary()
    assert "projected on 4 chosen" in summary and "raise size" in summary


@sizes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_loaded_posterior_is_the_saved_one(size, dtype, tmp_path):
    case = build("sequences")
    case.model.to(dtype)
    saved = fit(case, size=size, prior_precision="evidence")
    saved.save(tmp_path / "file")
    loaded = sublace.load(tmp_path / "file", case.model)

    def answers(posterior):
        updated = posterior.update(case.data[0])
        variances = [p.predict(case.test_inputs).output_var for p in (posterior, updated)]
        return [*variances, posterior.log_evidence(), *posterior.sample(1)]

    torch.testing.assert_close(answers(loaded), answers(saved), rtol=0, atol=0)
    assert loaded.summary() == saved.summary()


def test_a_large_network_is_held_as_factors_and_keeps_its_digits_in_float32(tmp_path):
    model = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 1))
    x, noise = torch.randn(24, 300), 1e-3
    options = {"structure": "kernel", "prior_precision": 1.0}
    posterior = sublace.laplace(model, (x[:20], x[:20, :1]), sublace.Gaussian(noise), **options)
    rows = oracle.linearise(model, x).jacobians[:, 0]
    gram = rows @ rows.T
    noisy = gram[:20, :20] + noise**2 * torch.eye(20)
    expected = (gram - gram[:, :20] @ torch.linalg.solve(noisy, gram[:20])).diagonal()
    found = posterior.predict(x).output_var[:, 0].double()
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    posterior.save(tmp_path / "file")
    assert (tmp_path / "file").stat().st_size < 4 * rows.shape[1] / 2  # half of one row
    assert "rounding shows" in posterior.with_prior(1e-8).summary()


def test_what_it_cannot_do_is_refused():
    case = zoo.build("classifier")
    for options, cause in [
        ({"size": 0}, "size"),
        ({"size": 2.5}, "size"),
        ({"rank": 3}, "no rank"),
        ({"curvature": "hessian"}, "hessian"),
        ({"structure": "kfac", "size": 3}, "subnetwork"),
        ({"structure": "sparse_kernel"}, "not known"),
    ]:
        with pytest.raises(SublaceError, match=cause):
            case.fit(**{"structure": "kernel"} | options)
    with patch("sublace.base.memory.free_bytes", return_value=10**6):
        with pytest.raises(SublaceError, match=r"900 examples.*size="):
            fit(case, 100 * case.data)
        fit(case, 100 * case.data, size=5)


def test_two_ranks_give_the_posterior_of_both_their_shards(tmp_path):
    command = [sys.executable, "-m", "structures.test_kernel", tmp_path]
    ranks = [subprocess.Popen([*command, rank], cwd=Path(__file__).parents[1]) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    case, found = zoo.build("classifier"), torch.load(tmp_path / "0")
    torch.testing.assert_close(torch.load(tmp_path / "1"), found, rtol=0, atol=0)
    prior = torch.full_like(case.train.weights, zoo.PRIOR)
    for exact, projected in found:
        oracle.assert_exact(exact, case.precision())
        assert is_among(projected - prior.diag(), projections(case, case.ggn, 2, prior))


def run_rank(folder, rank):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    case, group = zoo.build("classifier"), distributed.group.WORLD
    shards = [(case.data[:1], case.data[1:])[rank], ([], case.data)[rank]]
    found = [
        [fit(case, shard, size=size, process_group=group).precision() for size in (None, 2)]
        for shard in shards
    ]
    torch.save(found, f"{folder}/{rank}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]))
