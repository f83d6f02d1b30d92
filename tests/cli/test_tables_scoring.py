"""The held-out rows, their scores, the filling of gaps and the digits of the output."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score

from sublace import SublaceError
from sublace.cli.tables.design import Design
from sublace.cli.tables.donors import impute
from sublace.cli.tables.folds import choose_folds
from sublace.cli.tables.planning import Plan
from sublace.cli.tables.scoring import Outcomes
from sublace.cli.tables.target import TargetColumn
from sublace.cli.tables.writing import round_to_uncertainty


def plan_of(rows, *known):
    random = np.random.default_rng(0)
    drawn = {"groups": random.integers(12, size=rows), "time": random.integers(40, size=rows) / 2}
    design = Design(**{name: drawn[name] for name in known})
    return Plan(TargetColumn("y", None), random.normal(size=rows), [], [], [], design, None, [], [])


@pytest.mark.parametrize("rows", [80, 3000])
@pytest.mark.parametrize("known", [(), ("groups",), ("time",), ("groups", "time")], ids=str)
def test_no_fit_sees_its_held_out_rows_their_groups_or_their_future(rows, known):
    plan = plan_of(rows, *known)
    splits, groups, time = choose_folds(plan, 0).splits, plan.design.groups, plan.design.time
    for training, held in splits:
        assert not (training & held).any()
        assert groups is None or not set(groups[training]) & set(groups[held])
        assert time is None or time[training].max() < time[held].min()
    scored = sum(held.astype(int) for _, held in splits)
    assert scored.max() == 1 and (len(splits) > 1) == (rows == 80)
    assert scored.all() == (rows == 80 and time is None)


def test_a_split_that_leaves_one_class_to_learn_is_refused():
    plan = plan_of(80, "time")
    plan = replace(plan, target=TargetColumn("y", ["a", "b"]), values=plan.design.time > 19)
    with pytest.raises(SublaceError, match="too few rows or values"):
        choose_folds(plan, 0)


def test_a_weight_counts_in_the_scores_as_a_repeated_row():
    rows = pd.DataFrame({"truth": [0, 1, 1], "prediction": [0, 0, 1], "weight": [1, 3, 2]})
    rows = rows.assign(confidence=[0.9, 0.6, 0.9], log_likelihood=np.log([0.9, 0.4, 0.9]))
    repeated = rows.loc[rows.index.repeat(rows.weight)].assign(weight=1).reset_index()
    scores = Outcomes(rows).format_scores()
    assert scores == Outcomes(repeated).format_scores()
    assert scores["accuracy"] == f"{accuracy_score(repeated.truth, repeated.prediction):.1%}"
    assert scores["calibration error"] == f"{(3 * 0.6 + 3 * 0.1) / 6:.3f}"


def test_a_gap_is_filled_from_the_nearest_rows_that_have_a_value():
    x = np.arange(100.0)
    donors = np.column_stack([x, np.where(x % 2, np.nan, 10 * x), np.where(x % 2, np.nan, -x)])
    filled = np.stack(list(impute(np.array([[50.5, np.nan, np.nan]]), donors, [1, 2])))[:, 0]
    assert (filled[:, 0] == 50.5).all() and (filled[:, 1] == -10 * filled[:, 2]).all()
    assert sorted(filled[:, 1]) == list(range(320, 701, 20))


def test_numbers_end_at_the_third_digit_of_their_uncertainty():
    names = ["prediction", "lower", "upper", "epistemic", "aleatoric"]
    rows = [
        [1e9 + 0.123456, 1e9 - 0.0123456, 1e9 + 0.2592576, 0.00123456, 0.0824321],
        [-1.234567, -21456.78, 21454.32, 1234.567, 13000.49],
    ]
    text = round_to_uncertainty(pd.DataFrame(rows, columns=names)).to_csv(index=False).split()
    assert text[1] == "1000000000.1235,999999999.9877,1000000000.2593,0.00123,0.0824"
    assert text[2] == "0.0,-21500.0,21500.0,1230.0,13000.0"
