"""The diagnostics of a subset against dense formulas, and the plots against the diagnostics."""

import itertools

import dense
import matplotlib
import numpy as np
import oracle
import pytest
import torch
import zoo
from matplotlib import pyplot
from scipy.linalg import sqrtm
from structures.test_structures import layer_of, uneven_prior
from subsets.test_subspaces import choose, covariance_along, directions

import sublace
from sublace import SublaceError, diagnostics, plot

matplotlib.use("Agg")


def squared_distance(basis, precision):
    """Wasserstein, from the definition, between two Gaussians over all the weights."""
    whole, part = precision.inverse().numpy(), covariance_along(basis, precision).numpy()
    root = sqrtm(whole)
    shared = np.linalg.eigvalsh(root @ part @ root)[-basis.shape[1] :] ** 0.5
    return whole.trace() + part.trace() - 2 * shared.sum()


def one_of_each_kind(case):
    sizes = {"obd": 12, "magnitude": 9, "eigendamage": 10, "kfe": 14, "optimal": 4}
    found = {rule: choose(sublace.select, case, rule=rule, size=k) for rule, k in sizes.items()}
    return found | {"layer": case.fit(subset=[layer_of(case.train.owners[-1])]).subset}


@pytest.fixture(scope="module", params=["conv_grouped", "frozen_first_layer"])
def chosen(request):
    case = zoo.build(request.param)
    return case, one_of_each_kind(case)


@pytest.mark.parametrize("structure", [*dense.EXPLICIT, "remainder"])
def test_the_distance_and_the_variance_kept(structure, chosen):
    case, subsets = chosen
    prior = uneven_prior(case)[0]
    if structure == "remainder":
        posterior = choose(sublace.subnetwork, case, size=5, prior_precision=prior)
    else:
        posterior = case.fit(prior_precision=prior, **dense.options(structure))
    precision = posterior.precision()
    total = oracle.output_variance(case.test, precision).sum()
    for subset in subsets.values():
        basis = directions(subset, case)
        distance = diagnostics.wasserstein_distance(subset, posterior)
        oracle.assert_exact(distance**2, squared_distance(basis, precision))
        kept = dense.variance(case.test, covariance_along(basis, precision)).sum() / total
        oracle.assert_exact(diagnostics.kept_variance(subset, posterior, case.test_inputs), kept)


def test_all_the_weights_lose_nothing():
    case = zoo.build("classifier")
    posterior = case.fit()
    assert diagnostics.wasserstein_distance(posterior.subset, posterior) < 1e-5
    oracle.assert_exact(diagnostics.kept_variance(posterior.subset, posterior, case.inputs), 1.0)


def test_kfe_loses_just_the_variances_that_it_drops():
    case = zoo.build("conv2d")
    posterior, subset = case.fit(structure="kfac"), choose(sublace.select, case, rule="kfe", size=9)
    dropped = torch.linalg.eigvalsh(posterior.precision())[9:].reciprocal().sum()
    oracle.assert_exact(diagnostics.wasserstein_distance(subset, posterior) ** 2, dropped)


def test_the_spread_over_layers(chosen):
    case, subsets = chosen
    layers = np.array([layer_of(owner) for owner in case.train.owners])
    for subset in subsets.values():
        squares, spread = directions(subset, case).numpy() ** 2, diagnostics.layer_spread(subset)
        expected = {layer: squares[layers == layer].sum() for layer in set(layers)}
        assert dict.fromkeys(expected, 0) | spread == pytest.approx(expected)


def test_the_overlap(chosen):
    case, subsets = chosen
    for pair in itertools.product(subsets.values(), repeat=2):
        first, second = (directions(subset, case) for subset in pair)
        expected = float((first.T @ second).square().sum()) / min(map(len, pair))
        assert diagnostics.overlap(*pair) == pytest.approx(expected, abs=1e-10)


def test_a_mismatch_is_a_clear_error():
    case = zoo.build("classifier")
    subset, foreign = case.fit().subset, zoo.build("regressor").fit().subset
    for posterior, asked, message in [
        (case.fit(subset="last_layer"), subset, "all the weights"),
        (case.fit(subset=torch.randn(3, case.size)), subset, "all the weights"),
        (case.fit(), foreign, "same model"),
        (case.fit(structure="implicit", rank=4), subset, "implicit"),
    ]:
        with pytest.raises(SublaceError, match=message):
            diagnostics.wasserstein_distance(asked, posterior)
        with pytest.raises(SublaceError, match=message):
            diagnostics.kept_variance(asked, posterior, case.inputs)
    with pytest.raises(SublaceError, match="same model"):
        diagnostics.overlap(subset, foreign)


@pytest.fixture
def drawn():
    case = zoo.build("classifier")
    yield case, one_of_each_kind(case)
    pyplot.close("all")


@pytest.mark.parametrize("name", ["wasserstein_distance", "kept_variance"])
def test_plots_against_the_size(name, drawn):
    case, subsets = drawn
    arguments = (case.fit(), case.test_inputs)[: 2 if name == "kept_variance" else 1]
    larger, smaller, alone = subsets["obd"], subsets["magnitude"], subsets["optimal"]
    ax = getattr(plot, name)({"pair": [larger, smaller], "alone": alone}, *arguments)
    assert [text.get_text() for text in ax.get_legend().texts] == ["pair", "alone"]
    for line, series in zip(ax.lines, [[smaller, larger], [alone]], strict=True):
        points = [(len(each), getattr(diagnostics, name)(each, *arguments)) for each in series]
        oracle.assert_exact(line.get_xydata(), points)
    ax.figure.canvas.draw()


def test_the_plot_of_the_spread_stacks_the_layers(drawn):
    subsets, given = drawn[1], pyplot.subplots()[1]
    assert plot.layer_spread(subsets, ax=given) is given
    assert [label.get_text() for label in given.get_yticklabels()] == list(subsets)
    assert [bars.get_label() for bars in given.containers] == ["0", "2"]
    for subset, first, second in zip(subsets.values(), *given.containers, strict=True):
        share = diagnostics.layer_spread(subset).get("0", 0) / len(subset)
        found = first.get_x(), first.get_width(), second.get_x(), second.get_width()
        assert found == pytest.approx((0, share, share, 1 - share))


def test_the_plot_of_the_overlap_is_its_table(drawn):
    subsets = drawn[1]
    ax = plot.overlap(subsets)
    table = [[diagnostics.overlap(a, b) for b in subsets.values()] for a in subsets.values()]
    oracle.assert_exact(ax.images[0].get_array().data, table)
    assert [text.get_text() for text in ax.texts] == [f"{x:.2f}" for row in table for x in row]
    assert [label.get_text() for label in ax.get_xticklabels()] == list(subsets)
