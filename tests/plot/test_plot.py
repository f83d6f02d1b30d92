"""The plots of predictions draw what the prediction says."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats
from torch import nn

import sublace
from sublace import SublaceError, plot


@pytest.fixture
def ax():
    return Figure().subplots()


def regression():
    model, x = nn.Linear(1, 1), torch.randn(400, 1)
    y = model(x).detach() + 0.3 * torch.randn(400, 1)
    return sublace.laplace(model, (x, y), "gaussian"), x, y


def classification():
    model, x = nn.Linear(2, 3), 3 * torch.randn(3000, 2)
    y = torch.distributions.Categorical(logits=model(x)).sample()
    return sublace.laplace(model, (x, y), "categorical"), x, y


def test_a_band_is_sorted_and_spans_the_interval(ax):
    posterior, x, y = regression()
    prediction = posterior.predict(x)
    assert plot.band(x, prediction, level=0.8, data=(x, y), ax=ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_ydata(), prediction.mean[x[:, 0].argsort(), 0])
    np.testing.assert_array_equal(ax.lines[0].get_xdata(), np.sort(x[:, 0]))
    outer, inner, points = ax.collections
    for drawn, variance in [(outer, prediction.total), (inner, prediction.epistemic)]:
        ends = stats.norm.interval(0.8, prediction.mean, variance.sqrt())
        expected = np.unique(np.concatenate([np.hstack([x, end]) for end in ends]), axis=0)
        found = np.unique(drawn.get_paths()[0].vertices, axis=0)
        np.testing.assert_allclose(found, expected, atol=1e-6)
    np.testing.assert_array_equal(points.get_offsets(), np.hstack([x, y]))
    with pytest.raises(SublaceError, match="one number for each"):
        plot.band(x.expand(-1, 2), prediction, ax=ax)
    with pytest.raises(SublaceError, match="values of the Observed"):
        plot.band(x, prediction, data=(x, sublace.Observed(y)), ax=ax)


@pytest.mark.parametrize("problem", [regression, classification])
def test_a_calibrated_prediction_lies_on_the_diagonal(problem, ax):
    posterior, x, y = problem()
    assert plot.reliability(posterior.predict(x), y.numpy(), ax=ax) is ax
    claimed, found = ax.lines[0].get_xydata().T
    assert len(claimed) > 8 and np.abs(claimed - found).mean() < 0.04


def test_a_regression_that_is_too_sure_has_the_coverage_that_was_counted(ax):
    posterior, x, y = regression()
    prediction = posterior.predict(x)
    y = 2 * y - prediction.mean
    plot.reliability(prediction, y, ax=ax)
    errors, levels = (y - prediction.mean).abs() / prediction.total.sqrt(), np.arange(1, 20) / 20
    coverage = (errors.numpy() <= stats.norm.ppf((1 + levels) / 2)).mean(0)
    assert (coverage < levels).all()
    for drawn in (ax.lines[0].get_xydata(), ax.collections[0].get_offsets()):
        np.testing.assert_allclose(drawn, np.column_stack([levels, coverage]), atol=1e-6)


def test_a_classifier_that_is_too_sure_has_the_accuracy_that_was_counted(ax):
    posterior, x, y = classification()
    prediction = posterior.predict(3 * x)
    plot.reliability(prediction, y, ax=ax)
    confidence, guess = prediction.probs.double().max(1)
    bins = np.digitize(confidence, np.linspace(0, 1, 16), right=True)
    pairs = np.column_stack([confidence, guess == y])
    expected = np.array([pairs[bins == each].mean(0) for each in np.unique(bins)])
    assert (expected[:, 0] - expected[:, 1]).mean() > 0.1
    for drawn in (ax.lines[0].get_xydata(), ax.collections[0].get_offsets()):
        np.testing.assert_allclose(drawn, expected, atol=1e-6)


def test_a_shift_plot_has_the_scores_of_evaluate(ax):
    posterior, x, y = regression()
    data = {size: (x + size, y) for size in (0, 10, 30)}
    assert plot.shift(posterior, data, ax=ax) is ax
    assert [line.get_label() for line in ax.lines] == ["network alone", "posterior"]
    for line, method in zip(ax.lines, ["map", "glm"], strict=True):
        scores = (sublace.evaluate(posterior, each, method=method) for each in data.values())
        assert list(line.get_ydata()) == [each["log_likelihood"] for each in scores]
        assert list(line.get_xdata()) == [0, 10, 30]
    assert abs(ax.lines[0].get_ydata()[-1] - ax.lines[1].get_ydata()[-1]) > 0.01
    plot.shift({"mine": posterior}, data, score="rmse", ax=ax)
    expected = [sublace.evaluate(posterior, each)["rmse"] for each in data.values()]
    assert list(ax.lines[2].get_ydata()) == expected
    with pytest.raises(SublaceError, match="'rmse'"):
        plot.shift({"mine": posterior}, data, score="accuracy", ax=ax)


def test_a_map_of_the_plane_has_x_across_and_y_up(ax):
    posterior = classification()[0]
    corners = torch.tensor([[0.0, 0.0], [4.0, 1.0]])
    plot.uncertainty_map(posterior, corners, field="total", margin=0, resolution=5, ax=ax)
    mesh, points = ax.collections
    grid = torch.tensor([[across, up / 4] for up in range(5) for across in range(5)])
    edges = mesh.get_coordinates()
    np.testing.assert_allclose((edges[1:, 1:] + edges[:-1, :-1]).reshape(25, 2) / 2, grid)
    np.testing.assert_allclose(mesh.get_array(), posterior.predict(grid).total.view(5, 5), 1e-4)
    np.testing.assert_array_equal(points.get_offsets(), corners)


def test_a_map_of_an_image_has_its_pixels(ax):
    model, images = nn.Conv2d(1, 3, 3, padding=1), torch.randn(4, 1, 5, 6)
    posterior = sublace.laplace(model, (images, torch.randint(3, (4, 5, 6))), "categorical")
    assert plot.uncertainty_map(posterior, images[:1], ax=ax) is ax
    np.testing.assert_allclose(ax.images[0].get_array(), posterior.predict(images[:1]).epistemic[0])
    with pytest.raises(SublaceError, match="one image"):
        plot.uncertainty_map(posterior, images, ax=ax)
