"""What the manual's figures rest on: the splits, the scores, resuming and writing the pages."""

import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from benchmarks import page as benchmarks_page
from benchmarks import rows
from benchmarks.jobs import JOBS
from benchmarks.measurement import Result
from studies import (
    contenders,
    corruptions,
    data,
    images,
    pages,
    results,
    shift,
    table_classification,
    table_regression,
    table_rivals,
    tables,
)
from sublace.selection import RULES

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_every_rule_competes():
    assert sorted(contenders.RULES) == sorted(RULES)


def test_a_gap_split_holds_out_the_middle_third_and_shares_no_row():
    table = torch.stack([torch.randperm(30).float(), torch.arange(30.0)], 1)
    split = data.gap_split(table, 0)
    train, validation = data.with_validation(split.train, 0.25, seed=0)
    inputs = torch.cat([train[0], validation[0], split.test[0]]).flatten()
    assert (len(train[0]), len(validation[0]), len(inputs.unique())) == (15, 5, 30)
    assert torch.equal(inputs.sort().values[10:20], split.test[0].flatten().sort().values)
    assert split.train[1].mean().abs() < 1e-6


def test_each_corruption_grows_with_its_severity():
    clean = torch.rand(50, 3, 8, 8).cumsum(2).cumsum(3).div(40).clamp(max=1)
    changes = [(corruptions.corrupted(clean, level) - clean).square() for level in (0, 1, 5)]
    none, slight, severe = (each.view(10, 5, -1).mean((0, 2)) for each in changes)
    assert (none == 0).all() and (slight > 0).all() and (severe > slight).all()


def test_scores_by_hand():
    probs = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7]], dtype=torch.float64)
    expected = {"nll": -math.log(0.9 * 0.1 * 0.7) / 3, "ece": (0.8 + 0.3) / 3, "accuracy": 2 / 3}
    assert images.scores(probs, torch.tensor([0, 1, 1])) == pytest.approx(expected)
    assert images.auroc(torch.tensor([0.0, 2]), torch.tensor([1.0, 3])) == 0.75


def test_an_interrupted_study_repeats_only_what_was_unfinished(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "RESULTS", tmp_path)
    calls = []

    def square(number):
        calls.append(number)
        if calls == [2, 3]:
            raise KeyboardInterrupt
        return number**2

    def study():
        return [results.remembered(f"squares/{number}", square, number) for number in (2, 3)]

    with pytest.raises(KeyboardInterrupt):
        study()
    assert study() == [4, 9] and calls == [2, 3, 3]


def test_a_table_replaces_its_predecessor_in_a_copy_of_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "MANUAL", tmp_path)
    monkeypatch.setattr(pages, "PAGES", tmp_path / "quick")
    before = "<!-- table: a -->\n| old |\n| --- |\n\nText\n\n| other |\n"
    (tmp_path / "studies.md").write_text(before)
    pages.table("a", [{"x": pages.estimate([1, 3], ".1f")}])
    after = (tmp_path / "quick" / "studies.md").read_text(encoding="utf-8")
    assert after == "<!-- table: a -->\n| x |\n| --- |\n| 2.0 ± 1.0 |\n\nText\n\n| other |\n"
    assert (tmp_path / "studies.md").read_text() == before
    with pytest.raises(SystemExit, match="table: b"):
        pages.table("b", [{"x": 1}])


def noisy_wave(count):
    """A table whose target is far from standardised, with noise of standard deviation 10."""
    random = np.random.default_rng(0)
    inputs = random.normal(size=(count, 2))
    targets = 500 + 100 * np.sin(inputs[:, 0]) + 10 * random.normal(size=count)
    return torch.from_numpy(np.column_stack([inputs, targets]))


def test_a_rival_is_scored_as_a_mixture_in_the_units_of_the_target():
    def fit(rows, seed):
        means = torch.tensor([[-1.0], [1.0]], dtype=torch.float64)
        return lambda new: (means.expand(2, len(new)), torch.full((2, len(new)), 0.5).double())

    train = torch.tensor([[0.0], [1.0]]).double(), torch.tensor([90.0, 110.0]).double()
    targets = torch.tensor([83.5, 83.7, 100, 116.3, 116.5]).double()  # the ends are 100 ± 16.41
    mean, density, covered = table_regression.rival(fit, train, 0)(torch.zeros(5, 1), targets)
    expected = np.log((norm.pdf(targets, 90, 5) + norm.pdf(targets, 110, 5)) / 2)
    assert density.numpy() == pytest.approx(expected) and mean.tolist() == [100] * 5
    assert covered.tolist() == [False, True, True, True, False]


@pytest.mark.parametrize("method", ["sublace", "process", "ensemble"])
def test_a_regressor_of_the_study_scores_near_the_truth(method, monkeypatch):
    monkeypatch.setattr(table_regression, "_warm_up", lambda method: None)
    table = noisy_wave(500)
    scores = table_regression.measure(method, table[:150], table[150:], seed=0)
    assert scores["nll"] == pytest.approx(norm.entropy(scale=10), abs=0.4)
    assert 9 < scores["rmse"] < 20 and 0.8 < scores["coverage"] < 0.98


@pytest.mark.parametrize("large, tolerance", [(1000, 1e-5), (100, 0.02)], ids=["exact", "sparse"])
def test_a_kernel_chosen_on_some_rows_is_conditioned_on_all(large, tolerance, monkeypatch):
    made, build = [], table_rivals.Process
    monkeypatch.setattr(table_rivals, "SMALL", 60)
    monkeypatch.setattr(table_rivals, "LARGE", large)
    monkeypatch.setattr(table_rivals, "Process", lambda *rows: made.append(build(*rows)) or made[0])
    table = noisy_wave(210)
    inputs, targets, new = table[:200, :2], (table[:200, 2] - 500) / 70, table[200:, :2]
    mean, deviation = table_rivals.gaussian_process((inputs, targets), 0)(new)

    [process] = made
    scaled = process.kernel if large > 200 else process.kernel.base_kernel
    matern = kernels.Matern(scaled.base_kernel.lengthscale.detach()[0].numpy(), nu=2.5)
    kernel = scaled.outputscale.item() * matern + kernels.WhiteKernel(
        process.likelihood.noise.item()
    )
    constant = process.constant.constant.item()
    oracle = GaussianProcessRegressor(kernel, optimizer=None).fit(inputs, targets - constant)
    expected = oracle.predict(new.numpy(), return_std=True)
    assert mean[0].numpy() - constant == pytest.approx(expected[0], abs=tolerance)
    assert deviation[0].numpy() == pytest.approx(expected[1], abs=tolerance)


def test_a_fold_is_stratified_and_filled_from_its_training_rows():
    sizes, colours = [*range(19), None], ["red", "blue", None, "red"] * 5
    frame = pd.DataFrame({"size": sizes, "colour": colours, "kind": ["a"] * 15 + ["b"] * 5})
    for fold in range(5):
        (train, _), (test, labels) = table_classification.encoded_fold(frame, "kind", fold)
        both = np.concatenate([train, test])
        assert sorted(labels) == [0, 0, 0, 1] and (both[:, 1:].sum(1) == 1).all()
        assert both[:, 0].sum() - sum(range(19)) == np.median(train[:, 0])


def test_ranks_and_gaps_by_hand():
    nll = {
        "a": {"sublace": [1, 2], "process": [0, 5], "ngboost": [2, 2]},
        "b": {"sublace": [3, 3], "process": [1, 1], "ngboost": [3, 3]},
    }
    scores = {
        name: {method: [{"nll": value} for value in each] for method, each in by.items()}
        for name, by in nll.items()
    }
    first, second, ranks = (list(row.values()) for row in tables.nll_rows(scores))
    assert (first[-1], second[-1]) == ("-0.500 ± 0.500", "+2.000 ± 0.000")
    assert ranks == ["Mean rank", "1.75", "2.00", "2.25", ""]


def test_each_side_of_the_study_of_tables_runs_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "RESULTS", tmp_path)
    calls = []
    for side, expected in [("rivals", ["ngboost"]), ("ours", ["sublace"]), ("", [])]:
        monkeypatch.setattr(tables, "SIDE", side)
        calls.clear()
        methods = ["sublace", "ngboost"]
        scores = tables.collect("split", lambda method, *_: calls.append(method), methods, {"a": 1})
        assert calls == expected and list(scores["a"]) == (expected or methods)


def test_no_table_of_the_manual_is_left_empty():
    text = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    assert "<!-- table:" in text and not re.findall(r"<!-- table: .* -->\n(?!\|)", text)


def test_a_benchmark_replaces_only_the_rows_that_it_measured_well(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pages, "PAGES", tmp_path)
    before = pages.read("cpu", "benchmarks.md")
    fresh = [row | {"Ratio": "7", "Note": ""} for row in before[:4]]
    fresh[1]["Note"], fresh[2]["Ratio"] = "random inputs", "results differ"
    del fresh[3]["sublace ms"]
    benchmarks_page.write("cpu", fresh)
    first = before[0] | {"Ratio": "7", "Other run": before[0]["Ratio"]}
    assert pages.read("cpu", "benchmarks.md") == [first, *before[1:]]
    assert capsys.readouterr().err.count("Not written") == 3


@pytest.mark.parametrize("name", ["cpu", "cuda", "scaling"])
def test_the_benchmarks_make_every_row_and_column_of_their_tables(name):
    def measure(request):
        return Result(dict.fromkeys(request.counts or (1,), 1.0), 100.0, torch.ones(2))

    for shown in pages.read(name, "benchmarks.md"):
        job, workload = shown["Job"], shown["Workload"]
        assert workload in JOBS[job].workloads
        if name == "scaling":
            made = rows.scaling(job, workload, measure)
        else:
            made = rows.beside_peer(job, workload, measure, name, search=False)
        assert set(shown) - {"Other run"} <= set(made)


def test_every_table_of_figures_is_written_by_a_script():
    for page in (ROOT / "docs").glob("*.md"):
        text = page.read_text(encoding="utf-8")
        for above, table in re.findall(r"(?m)^(?!\|)(.*)\n((?:\|.*\n)+)", text):
            if re.search(r"\| [-+]?\d+(\.\d+%?|%) ", table):
                assert above.startswith("<!-- table:"), f"{page.name}: {table}"


def readme_row(title):
    line = re.search(rf"(?m)^\| {re.escape(title)} \|(.*)\|$", README)[1]
    return [cell.strip() for cell in line.split("|")]


def number(cell):
    return float(cell.replace(",", ""))


@pytest.mark.parametrize(
    "method", [shift.OURS, shift.SCALED, shift.ENSEMBLE, images.PEER, "uniform guess"]
)
def test_the_readme_has_the_means_of_the_study_of_shift(method):
    models = [row for row in pages.read("images", "under-shift.md") if row["Method"] == method]
    assert readme_row(method) == [f"{row['Clean NLL']} ({row['Shifted NLL']})" for row in models]


def test_the_readme_has_the_speeds_of_the_benchmarks():
    cpu = {(row["Job"], row["Workload"]): row for row in pages.read("cpu", "benchmarks.md")}
    lower = {key: min(row["Ratio"], row["Other run"], key=number) for key, row in cpu.items()}
    for title, job in [
        ("Default fit", "default"),
        ("Subnetwork fit for a given subset", "subnetwork-fit"),
        ("KFAC fit", "kfac-fit"),
        ("KFAC prediction", "kfac-predict"),
    ]:
        workloads = "mlp", "lenet", "resnet", "text"
        expected = [lower.get((job, workload), "") for workload in workloads]
        assert readme_row(f"{title}, times as fast") == expected

    served = {row["Case"]: row["Forwards"] for row in pages.read("serving", "benchmarks.md")}
    modules = [served[f"Module, `{name}`, 256 examples"] for name in ("lenet", "resnet", "text")]
    assert readme_row("`to_module`, in forward passes") == ["", *modules]
    lenet, text, tiny = (
        served[f"`predict`, {case}"]
        for case in (
            "`lenet`, 256 examples",
            "`text`, one sentence",
            "`tabular`, `subnetwork`, one example",
        )
    )
    assert readme_row("`predict`, in forward passes") == ["", lenet, "", text]
    assert f"takes {tiny} forward passes" in README

    on_gpu = min(number(row["Ratio"]) for row in pages.read("cuda", "benchmarks.md"))
    assert f"up to {1 / on_gpu:.1f} times slower" in README
