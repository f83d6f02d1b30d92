"""A digest tells one pass over the data from another that saw something else."""

import numpy as np
import pytest
import torch

from sublace.data.digest import Digest

VALUES = torch.from_numpy(np.random.default_rng(0).uniform(1, 2, 40))


def digest(values, batch_size=7):
    result = Digest()
    for some in values.split(batch_size):
        result.add(some)
    return result


def test_it_counts_and_sums_in_double_precision():
    values = torch.tensor([2.0**24, 1, 1, 1], requires_grad=True)  # float32 would drop the ones
    assert (digest(values).count, digest(values).total) == (4, 2**24 + 3)


def test_the_same_pass_matches_exactly_and_other_batches_to_rounding():
    assert digest(VALUES).matches(digest(VALUES))
    for batch_size in (1, 16, 40):
        assert digest(VALUES).matches(digest(VALUES, batch_size), tolerance=1e-14)


def test_any_swap_of_two_examples_is_noticed_only_where_order_matters():
    for first, second in torch.combinations(torch.arange(len(VALUES))).tolist():
        swapped = VALUES.clone()
        swapped[[first, second]] = VALUES[[second, first]]
        assert not digest(VALUES).matches(digest(swapped), tolerance=1e-12)
        assert digest(VALUES).matches(digest(swapped), ordered=False, tolerance=1e-12)


@pytest.mark.parametrize("ordered", [True, False])
def test_a_changed_or_missing_example_is_noticed(ordered):
    for index in range(len(VALUES)):
        changed = VALUES.clone()
        changed[index] += 1e-9
        assert not digest(VALUES).matches(digest(changed), ordered)
    assert not digest(VALUES).matches(digest(VALUES[:-1]), ordered)


def test_the_tolerance_is_relative_to_the_total_and_the_count():
    allowed = 1e-3 * (VALUES.sum() + len(VALUES))
    for share, expected in [(0.99, True), (1.01, False), (-1.01, False)]:
        moved = digest(VALUES + share * allowed / len(VALUES))
        assert digest(VALUES).matches(moved, ordered=False, tolerance=1e-3) is expected
