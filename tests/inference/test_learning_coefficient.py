"""The learning coefficient is k / 2 for a regular model, and known for reduced-rank regression."""

import math
import re

import pytest
import torch
from torch import nn

import sublace
from sublace.diagnostics import learning_coefficient

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
EXAMPLES = 300


def regression(inputs, outputs, rank):
    """Return data from a linear map of this rank, and the map's two factors.

    The noise is orthogonal to the inputs, so that the true map has the least loss. Otherwise the
    estimate would be lower by a term in 1 / log n, which the known coefficients leave out.
    """
    torch.manual_seed(0)
    x, noise = torch.randn(EXAMPLES, inputs), 0.1 * torch.randn(EXAMPLES, outputs)
    left, right = torch.eye(outputs, rank), torch.eye(rank, inputs)
    return (x, x @ (left @ right).T + noise - x @ (x.pinverse() @ noise)), left, right


def tolerance(coefficient):
    """Four errors of a mean of 200 draws of a gamma variable, which is what the loss is."""
    return 4 * math.sqrt(coefficient / 200)


def test_a_regular_model_has_half_its_parameters(unchanged):
    data, left, right = regression(5, 2, 2)
    model = nn.Linear(5, 2, bias=False)
    model.weight.data = left @ right
    random = torch.get_rng_state()
    with unchanged(model):
        found = learning_coefficient(model, data, "gaussian")
    assert found == pytest.approx(5, abs=tolerance(5))
    assert torch.equal(torch.get_rng_state(), random)


def test_reduced_rank_regression_has_aoyagi_and_watanabes_coefficient():
    m, h, n, r = 5, 4, 5, 2  # inputs, hidden units, outputs, and the true rank
    data, left, right = regression(m, n, r)
    model = nn.Sequential(nn.Linear(m, h, bias=False), nn.Linear(h, n, bias=False))
    model[0].weight.data = nn.functional.pad(right, (0, 0, 0, h - r))
    model[1].weight.data = nn.functional.pad(left, (0, h - r))
    exact = (2 * (h + r) * (m + n) - (m - n) ** 2 - (h + r) ** 2 + (m + h + n + r) % 2) / 8
    # The Hessian has rank 16, the matrices of rank 4 have 24 dimensions, and there are 40 weights.
    assert exact == 10.5
    found = learning_coefficient(model, data, "gaussian")
    assert found == pytest.approx(exact, abs=tolerance(exact))


def test_weights_that_are_no_minimum_and_chains_that_are_too_short_say_so():
    data, *_ = regression(5, 2, 2)
    with pytest.warns(UserWarning) as caught:
        learning_coefficient(nn.Linear(5, 2), data, sublace.Gaussian(0.1), steps=1)
    messages = " ".join(str(each.message) for each in caught)
    assert "not at a minimum" in messages and "steps=320" in messages


def test_large_units_name_a_localisation_under_which_every_weight_counts():
    (x, y), left, right = regression(5, 2, 2)
    model = nn.Linear(5, 2, bias=False)
    model.weight.data = 300 * left @ right
    problem, options = (model, (x, 300 * y), "gaussian"), {"steps": 100, "chains": 40}
    with pytest.warns(UserWarning) as caught:
        assert learning_coefficient(*problem, **options) < 1
        named = float(re.search(r"localisation=(.*)\.", str(caught[0].message))[1])
        found = learning_coefficient(*problem, localisation=named, **options)
    assert sum("too strong" in str(each.message) for each in caught) == 1
    assert found == pytest.approx(5, abs=tolerance(5))


@pytest.mark.parametrize("options", [{"localisation": 0}, {"steps": 0}, {"chains": 1.5}, {}])
def test_bad_arguments_and_too_few_examples_are_refused(options):
    with pytest.raises(sublace.SublaceError, match=next(iter(options), "many examples")):
        learning_coefficient(nn.Linear(1, 1), (torch.ones(2, 1),) * 2, "gaussian", **options)


def test_a_network_counts_for_less_than_half_its_examples_even_on_short_chains():
    layers = nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 1)
    model, x = nn.Sequential(*layers), torch.linspace(-2, 2, 30)[:, None]
    problem = model, (x, model(x).detach()), sublace.Gaussian(0.1)
    with pytest.warns(UserWarning, match="not mixed"):
        assert 0 < learning_coefficient(*problem, steps=160) < 15
