"""What a Bayesian network does with a user's table, their mistakes, and its file.

The fixture is never rewritten. `python -m graphical.test_tables_and_files` in `tests/` made it.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import sublace
from sublace import SublaceError
from sublace.graphical import Autoencoder, BayesianNetwork, PoissonProcess

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-2-bayesian-network.safetensors"
PARENTS = {"bend": ["x"], "code": ["flag"], "grade": [], "same": [], "calls": [], "scan": []}
KINDS = {"calls": PoissonProcess(0, 1, bins=2), "scan": Autoencoder(1, hidden=2, steps=4)}


def table():
    step = np.arange(60)
    x = 2 * np.sin(step * 1.7)
    return pd.DataFrame(
        {
            "ignored": pd.Timestamp("2020-01-01"),
            "code": np.array(["007", "1.50", "NA"])[step % 3],
            "flag": step % 2 == 0,
            "grade": pd.Categorical(["low", "high"] * 30, ["low", "middle", "high"], ordered=True),
            "same": 4,
            "x": pd.array(np.where(step == 5, np.nan, x), "Float64"),
            "bend": x**2 + np.cos(step * 2.9) / 5,
            "calls": [[0.2, 0.7, 0.9][: each % 4] for each in step],
            "scan": [np.array([[each, 1 - each], [0, each**2]]) for each in x],
        }
    ).set_axis(step[::-1] // 2)


@pytest.fixture(scope="module")
def network():
    frame, state = table(), torch.get_rng_state()
    with torch.inference_mode():
        network = BayesianNetwork(PARENTS, kinds=KINDS).fit(frame)
    pd.testing.assert_frame_equal(frame, table())
    assert torch.equal(state, torch.get_rng_state())
    return network


def test_samples_keep_the_order_the_dtypes_and_the_text_of_the_table(network):
    rows, frame = network.sample(200), table().drop(columns="ignored")
    assert list(rows) == list(frame)
    assert rows.drop(columns="x").dtypes.equals(frame.drop(columns="x").dtypes)
    assert set(rows["code"]) == {"007", "1.50", "NA"} and set(rows["same"]) == {4}
    assert set(rows["grade"]) == {"low", "high"}
    assert network.sample(2, do={"grade": "low"})["grade"].dtype == frame["grade"].dtype
    assert "bend | x: network" in network.summary() and "59 rows" in network.summary()


def test_the_seed_alone_decides_the_draws(network):
    states = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, again, other = (network.sample(5, given={"code": "NA"}, seed=s) for s in (1, 1, 2))
    pd.testing.assert_frame_equal(first, again)
    assert not first["x"].equals(other["x"])
    assert torch.equal(states[0], torch.get_rng_state())
    assert (states[1] == np.random.get_state()[1]).all()


def test_an_impossible_cell_scores_minus_infinity_and_spares_the_others(network):
    rows = table()[:3].assign(flag=[True, "maybe", True], same=[4, 4, 5])
    with pytest.warns(UserWarning) as caught:
        terms = network.log_prob(rows, by_column=True)
    assert "'maybe'" in str(caught[0].message) and "'same'" in str(caught[1].message)
    assert [list(row.index[~np.isfinite(row)]) for _, row in terms.iterrows()] == [
        [],
        ["flag"],
        ["same"],
    ]
    assert network.log_prob(rows[:0]).empty


@pytest.mark.parametrize(
    ("parents", "kinds", "message"),
    [
        ({"a": ["c"], "b": ["a"], "c": ["b"], "d": ["c"]}, {}, "'a' -> 'b' -> 'c' -> 'a'"),
        ({"a": ["a"]}, {}, "cycle 'a' -> 'a'"),
        ({"a": "bc"}, {}, "must be a list"),
        ({"a": [0]}, {}, "must be text"),
        ({}, {}, "at least one column"),
        ({"x": []}, {"y": "poisson"}, "kinds names 'y'"),
        ({"x": []}, {"x": "normal"}, "'normal' is not known"),
        ({"x": ["z"]}, {}, "no column 'z'"),
        ({"x": []}, {"x": "poisson"}, "no counts"),
        ({"code": []}, {"code": "continuous"}, "'007' is not one"),
        ({"ignored": []}, {}, "holds datetime"),
        ({"calls": []}, {}, "holds lists or arrays"),
        ({"calls": []}, {"calls": Autoencoder()}, "have the shape"),
        ({"x": ["empty"]}, {}, "Only 0 rows"),
        ({"infinite": []}, {}, "infinite value"),
        ({"mixed": []}, {}, r"also text, such as '\?'"),
        ({"text": []}, {}, "numbers as text, such as '0'"),
    ],
)
def test_a_bad_graph_or_table_is_refused(parents, kinds, message):
    frame = table().assign(empty=np.nan, infinite=np.inf, mixed=[0.5, 1.5, "?"] * 20)
    frame["text"] = ["?", *map(str, range(59))]
    with pytest.raises(SublaceError, match=message):
        BayesianNetwork(parents, kinds=kinds).fit(frame)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"given": {"y": 1}}, "given names 'y'"),
        ({"do": {"code": 7}}, "never had the value 7.*'007'"),
        ({"given": {"x": 1}, "do": {"x": 1}}, "both given and do"),
        ({"given": {"x": np.nan}}, "is missing"),
        ({"given": {"x": "1"}}, "'1' is not one"),
        ({"given": {"x": [1, 2]}}, "is not one"),
        ({"given": {"scan": np.ones(4)}}, r"the shape \(2, 2\)"),
        ({"given": ["x"]}, "must be a dictionary"),
        ({"n": 0}, "positive integer"),
        ({"seed": -1}, "non-negative"),
    ],
)
def test_a_bad_query_is_refused(network, query, message):
    with pytest.raises(SublaceError, match=message):
        network.sample(**{"n": 3} | query)


def test_an_impossible_observation_and_an_unfitted_network_are_refused():
    network = BayesianNetwork({"same": ["flag"]})
    with pytest.raises(SublaceError, match="not fitted"):
        network.sample(1)
    with pytest.raises(SublaceError, match="'same' has no probability"):
        network.fit(table()).sample(1, given={"same": 5})


def test_a_loaded_network_samples_and_scores_bit_for_bit(network, tmp_path):
    network.save(tmp_path / "file")
    loaded = BayesianNetwork.load(tmp_path / "file")
    query = {"n": 20, "given": {"bend": 1.0}, "do": {"flag": True}}
    pd.testing.assert_frame_equal(loaded.sample(**query), network.sample(**query), check_exact=True)
    assert loaded.log_prob(table()).equals(network.log_prob(table()))
    assert loaded.summary() == network.summary() and loaded._kinds == KINDS
    with pytest.raises(SublaceError, match="holds a Bayesian network"):
        sublace.load(tmp_path / "file")
    with pytest.raises(SublaceError, match="holds a laplace"):
        BayesianNetwork.load(FIXTURE.with_name("format-1-full.safetensors"))


def test_the_file_of_this_format_scores_what_it_did():
    terms = BayesianNetwork.load(FIXTURE).log_prob(table()[:3], by_column=True)
    expected = pd.DataFrame(json.loads(FIXTURE.with_suffix(".json").read_text()))
    np.testing.assert_allclose(terms[list(expected)], expected, rtol=1e-5, atol=1e-8)


if __name__ == "__main__" and not FIXTURE.exists():
    fitted = BayesianNetwork(PARENTS, kinds=KINDS).fit(table())
    fitted.save(FIXTURE)
    scores = fitted.log_prob(table()[:3], by_column=True).to_dict("list")
    FIXTURE.with_suffix(".json").write_text(json.dumps(scores) + "\n")
