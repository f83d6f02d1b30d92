"""Columns are standardised alike in arrays and tensors, at any magnitude."""

import statistics

import numpy as np
import pytest
import torch

from sublace.data.scaling import Scaling

VALUES = np.random.default_rng(0).standard_normal((30, 3)) * [1, 20, 0.01] + [0, -5, 3]


@pytest.fixture(params=[np.array, torch.tensor], ids=["array", "tensor"])
def convert(request):
    return request.param


def exact(statistic, values):
    """The standard library sums in rational numbers, so nothing is rounded or overflows."""
    return np.array([statistic(column) for column in values.T.tolist()])


@pytest.mark.parametrize("unit", [1, 1e300, 1e-300])
def test_columns_get_their_mean_and_standard_deviation(unit, convert):
    values = convert(VALUES * unit)
    scaling = Scaling.of(values)
    assert type(scaling.centre) is type(scaling.scale) is type(values)
    np.testing.assert_array_equal(values, VALUES * unit)
    np.testing.assert_allclose(scaling.centre, exact(statistics.mean, VALUES * unit), rtol=1e-12)
    np.testing.assert_allclose(scaling.scale, exact(statistics.pstdev, VALUES * unit), rtol=1e-12)
    standard = (VALUES - VALUES.mean(0)) / VALUES.std(0)
    np.testing.assert_allclose(scaling.standardised(values), standard, atol=1e-11)
    np.testing.assert_allclose(scaling.restored(convert(standard)), VALUES * unit, rtol=1e-11)


def test_an_offset_that_dwarfs_the_spread_does_not_hide_it(convert):
    values = 1e15 + np.arange(8.0)[:, None]
    np.testing.assert_allclose(Scaling.of(convert(values)).scale, [np.arange(8).std()], rtol=1e-12)


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("rows", [1, 7])
def test_constant_columns_keep_their_unit_and_become_exactly_zero(rows, pooled, convert):
    values = convert(np.tile([0.0, 0.1, -1e300], (rows, 1)))
    scaling = Scaling.of(values, pooled)
    np.testing.assert_array_equal(scaling.scale, np.ones(3))
    np.testing.assert_array_equal(scaling.standardised(values), np.zeros((rows, 3)))


@pytest.mark.parametrize("unit", [1, 1e300])
def test_pooled_columns_share_their_mean_variance_and_keep_their_centres(unit, convert):
    values = np.column_stack([VALUES, np.full(30, 0.1)])
    scaling = Scaling.of(convert(values * unit), pooled=True)
    np.testing.assert_allclose(scaling.centre, unit * values.mean(0), rtol=1e-12)
    np.testing.assert_allclose(scaling.scale, [unit * values.var(0).mean() ** 0.5] * 4, rtol=1e-12)


def test_an_array_may_be_read_only_and_reversed():
    values = VALUES[::-1]
    values.flags.writeable = False
    np.testing.assert_allclose(Scaling.of(values).scale, VALUES.std(0), rtol=1e-12)


@pytest.mark.parametrize("pooled", [False, True])
def test_gradients_pass_through_the_centre_and_the_scale(pooled):
    def standardise(values):
        return Scaling.of(values, pooled).standardised(values)

    assert torch.autograd.gradcheck(standardise, torch.tensor(VALUES[:5], requires_grad=True))
    constant = torch.ones(5, 2, dtype=torch.float64, requires_grad=True)
    standardise(constant).square().sum().backward()
    assert constant.grad.isfinite().all()
