"""The plots of predictions draw what the prediction says."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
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
    outer = ax.collections[0].get_paths()[0].vertices[:, 1]
    lower, upper = prediction.interval(0.8)
    assert (outer.min(), outer.max()) == pytest.approx((float(lower.min()), float(upper.max())))
    with pytest.raises(SublaceError, match="one number for each"):
        plot.band(x.expand(-1, 2), prediction, ax=ax)


@pytest.mark.parametrize("problem", [regression, classification])
def test_a_calibrated_prediction_lies_on_the_diagonal(problem, ax):
    posterior, x, y = problem()
    assert plot.reliability(posterior.predict(x), y.numpy(), ax=ax) is ax
    claimed, found = ax.lines[0].get_xydata().T
    assert len(claimed) > 8 and np.abs(claimed - found).mean() < 0.04


def test_a_shift_plot_has_the_scores_of_evaluate(ax):
    posterior, x, y = regression()
    data = {size: (x + size, y) for size in (0, 1, 2)}
    assert plot.shift(posterior, data, score="rmse", ax=ax) is ax
    assert [line.get_label() for line in ax.lines] == ["network alone", "posterior"]
    expected = [sublace.evaluate(posterior, each)["rmse"] for each in data.values()]
    assert list(ax.lines[1].get_ydata()) == expected
    with pytest.raises(SublaceError, match="'rmse'"):
        plot.shift({"mine": posterior}, data, score="accuracy", ax=ax)


def test_a_map_of_the_plane_has_x_across_and_y_up(ax):
    posterior = classification()[0]
    corners = torch.tensor([[0.0, 0.0], [4.0, 1.0]])
    plot.uncertainty_map(posterior, corners, field="total", margin=0, resolution=5, ax=ax)
    bottom_right = float(posterior.predict(torch.tensor([[4.0, 0.0]])).total)
    assert ax.collections[0].get_array()[0, -1] == pytest.approx(bottom_right, rel=1e-4)


def test_a_map_of_an_image_has_its_pixels(ax):
    model, images = nn.Conv2d(1, 3, 3, padding=1), torch.randn(4, 1, 5, 6)
    posterior = sublace.laplace(model, (images, torch.randint(3, (4, 5, 6))), "categorical")
    assert plot.uncertainty_map(posterior, images[:1], ax=ax) is ax
    np.testing.assert_allclose(ax.images[0].get_array(), posterior.predict(images[:1]).epistemic[0])
    with pytest.raises(SublaceError, match="one image"):
        plot.uncertainty_map(posterior, images, ax=ax)
