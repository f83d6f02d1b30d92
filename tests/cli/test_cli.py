"""`sublace fit` and `sublace predict`, as a user runs them."""

import re
import shlex
import shutil
import subprocess
import sys
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.image import imread
from typer.testing import CliRunner

import sublace
from sublace.base.files import FORMAT
from sublace.cli import app
from sublace.cli.tables import features, folds, predicting
from sublace.cli.tables.drift import Drift
from sublace.cli.tables.model import TableModel
from sublace.cli.tables.predictor import Predictor
from sublace.sklearn import SubnetworkClassifier, SubnetworkRegressor

FIXTURES = Path(__file__).parents[1] / "fixtures"
FITS = {kind: kind.fit for kind in (SubnetworkClassifier, SubnetworkRegressor)}
LABELS = {"north": "=1+1", "south": "007", "east": "None"}


def houses(rows, seed):
    random = np.random.default_rng(seed)
    area, side = random.uniform(40, 200, rows).round(1), random.choice(list(LABELS), rows)
    price = 1000 + 10 * area + 500 * (side == "south") + random.normal(0, 50, rows)
    ids = [f"{n:04}" for n in range(rows)]
    return pd.DataFrame({"id": ids, "area": area, "side": side, "price": price.round(2)})


def run(command):
    result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def refusal(command):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert result.exit_code != 0
    [line] = result.stderr.splitlines()
    assert line.startswith("Error: ")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    return line


def predicted(frame, flags="", model="model", **settings):
    frame.to_csv("new.csv", index=False, **settings)
    result = run(f"predict {model} new.csv --out out.csv {flags}")
    marks = {"sep": ";", "decimal": ","} if settings.get("decimal") == "," else {}
    return pd.read_csv("out.csv", **marks), result.stderr


def economise(patch, epochs):
    """Score by one held-out part, and train small networks briefly."""

    def fit(self, *data, **known):
        self.set_params(hidden_layer_sizes=[8], max_epochs=epochs, size=2)
        return FITS[type(self)](self, *data, **known)

    patch.setattr(folds, "_SMALL", 0)
    for kind in FITS:
        patch.setattr(kind, "fit", fit)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    with pytest.MonkeyPatch.context() as patch:
        economise(patch, 100)
        patch.chdir(folder)
        frame = houses(300, 0)
        frame.loc[:4, "area"] = np.nan
        frame.to_csv("houses.csv", index=False)
        result = run("fit houses.csv --target price --out model --plot plot.PNG")
    return folder, result.stdout


@pytest.fixture(autouse=True)
def _beside_the_model(fitted, tmp_path, monkeypatch):
    shutil.copytree(fitted[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    economise(monkeypatch, 2)


def test_fit_says_what_it_did(fitted):
    said = ["regression", "area: numbers, 5 missing", "side: 3 categories", "id: codes", "RMSE"]
    assert [words for words in said if words not in fitted[1]] == []
    pixels = imread("plot.PNG")
    rows, columns = np.nonzero(pixels[..., 2] - pixels[..., 0] > 0.3)  # our curve and its key
    assert len(rows) > 1000 and np.corrcoef(columns, -rows)[0, 1] > 0.7


def test_intervals_are_in_the_units_of_the_target_and_cover_it():
    new = houses(100, 1)
    out, notes = predicted(new)
    assert list(out) == ["prediction", "lower", "upper", "epistemic", "aleatoric"] and not notes
    assert (out.prediction - new.price).std() < 80
    assert new.price.between(out.lower, out.upper).mean() > 0.8
    [own] = TableModel.load(Path("model")).predictors
    rows = np.column_stack([new.area, 0 * new.area, pd.get_dummies(new.side)])
    half, _ = predicted(new, "--level 0.5")
    for found, level in ((out, 0.9), (half, 0.5)):
        expected = own.estimator.predict_interval(rows, level)
        np.testing.assert_allclose([found.lower, found.upper], expected, atol=0.51)
    expected = own.estimator.predict_uncertainty(rows)
    np.testing.assert_allclose([out.epistemic, out.aleatoric], expected, rtol=0.0051)


def test_columns_are_matched_by_name_and_rows_keep_their_order(monkeypatch):
    new = houses(10, 1)
    expected, _ = predicted(new)
    monkeypatch.setattr(predicting, "_ROWS_AT_ONCE", 3)
    other = pd.DataFrame({" Side": new.side.str.upper(), "extra": "x", "AREA": new.area})
    out, _ = predicted(other[::-1], sep=";")
    np.testing.assert_allclose(out[::-1], expected, rtol=1e-6)


def test_unseen_categories_and_missing_values_are_accepted_and_reported():
    new = pd.DataFrame({"area": [90, 90, None, 5000], "side": ["north", "west", "east", "east"]})
    out, notes = predicted(new)
    assert len(out) == 4 and np.isfinite(out).all(axis=None)
    assert "'west'" in notes and "1 missing value of 'area'" in notes
    assert out.epistemic[3] > 5 * out.epistemic[0]


def test_a_full_stop_is_doubted_only_if_thousands_suit_the_training_rows():
    _, notes = predicted(pd.DataFrame({"area": ["1.200", "90"], "side": "east"}))
    assert "'1.200' in row 2" in notes and "--thousands '.'" in notes
    assert not predicted(pd.DataFrame({"area": ["99.125", "90"], "side": "east"}))[1]


def test_classes_and_kept_columns_stay_text(monkeypatch):
    economise(monkeypatch, 30)
    frame = houses(100, 0).assign(label=lambda f: f.side.map(LABELS))
    frame["@note"] = ["-2+3", "-2.5", "a,b\r\nc", "+cmd"] * 25
    frame.to_csv("labels.csv", index=False)
    fit = run("fit labels.csv --target label --out classifier --drop @note --plot plot.svg")
    assert "classification" in fit.stdout and "accuracy" in fit.stdout
    run("predict classifier labels.csv --out out.csv --keep id --keep @note")
    out = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    probabilities = ["probability_007", "probability_=1+1", "probability_None"]
    assert list(out) == ["prediction", *probabilities, "epistemic", "id", "'@note"]
    likeliest = out[probabilities].astype(float).idxmax(axis=1).str.removeprefix("probability_")
    assert list(out.prediction) == list(likeliest.replace("=1+1", "'=1+1"))
    assert "'=1+1" in set(out.prediction)
    assert list(out.id) == list(frame.id)
    assert list(out["'@note"][:4]) == ["'-2+3", "-2.5", "a,b\nc", "'+cmd"]
    np.testing.assert_allclose(out[probabilities].astype(float).sum(axis=1), 1, atol=2e-4)


def test_reading_flags_are_remembered_and_can_be_overridden():
    frame = houses(60, 0)[["price", "area", "side"]]
    layout = {"sep": ";", "decimal": ",", "header": False}
    frame.to_csv("bare.csv", index=False, **layout)
    run("fit bare.csv --target 1 --out bare --sep ';' --decimal , --no-header")
    expected, notes = predicted(frame, model="bare", **layout)
    assert "--decimal ',' --no-header" in notes and len(expected) == 60
    assert predicted(frame[["area", "side"]], model="bare", **layout)[0].equals(expected)
    assert predicted(frame, "--sep auto --decimal .", "bare", header=False)[0].equals(expected)
    assert "as in the fit" in refusal("predict bare new.csv --out out.csv")


def test_many_categories_are_pooled_and_still_count_as_seen(monkeypatch):
    monkeypatch.setattr(features, "MAX_CATEGORIES", 5)
    frame = houses(60, 0).assign(street=[f"street {n % 8}" for n in range(60)])
    frame.to_csv("streets.csv", index=False)
    assert "8 categories, pooled" in run("fit streets.csv --target price --out streets").stdout
    [own] = TableModel.load(Path("streets")).predictors
    assert sum(feature.width for feature in own.features) == 1 + 3 + 5
    assert predicted(frame, model="streets")[1] == ""


def test_a_missing_input_widens_the_interval_even_if_training_had_none():
    new = houses(30, 1)
    widths = {}
    for absent in (None, "area", "side"):  # 5 areas were missing in the fit, and no side
        out, _ = predicted(new.assign(**{absent: None} if absent else {}))
        assert new.price.between(out.lower, out.upper).mean() > 0.8
        widths[absent] = (out.upper - out.lower).median()
    assert widths["area"] > 4 * widths[None] and widths["side"] > 2 * widths[None]


@pytest.mark.parametrize("chunk", [1, 100])
def test_an_empty_row_gives_a_row_of_blanks(chunk, monkeypatch):
    monkeypatch.setattr(predicting, "_ROWS_AT_ONCE", chunk)
    Path("new.csv").write_text("Title\narea,side\n\n50,north\n,\n\n90,east\n\n")
    assert "5 rows" in run("predict model new.csv --out out.csv --skip-rows 1 --keep area").stdout
    out = pd.read_csv("out.csv")
    assert list(out.area.fillna(0)) == [0, 50, 0, 0, 90]
    assert list(out.notna().sum(axis=1)) == [0, 6, 0, 0, 6]


@pytest.fixture
def fits(monkeypatch):
    """The arguments of each fit of a regressor."""
    calls, fit = [], SubnetworkRegressor.fit

    def record(self, X, y, **known):
        calls.append({"X": X, "y": y, **known})
        return fit(self, X, y, **known)

    monkeypatch.setattr(SubnetworkRegressor, "fit", record)
    return calls


def test_a_small_table_is_scored_on_every_row_and_the_model_sees_them_all(fits, monkeypatch):
    monkeypatch.setattr(folds, "_SMALL", 40)
    monkeypatch.setattr(folds, "_FOLDS", 2)
    (frame := houses(40, 0)).to_csv("small.csv", index=False)
    printed = run("fit small.csv --target price --out small").stdout
    one, other, last = (call["y"] for call in fits)
    assert sorted([*one, *other]) == sorted(last) == sorted(frame.price)
    errors = np.concatenate([one - other.mean(), other - one.mean()])
    _, linear, constant = map(float, re.search("RMSE(.*)", printed)[1].split())
    assert constant == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3) and linear < 80


def test_weights_error_bars_groups_and_time_reach_the_estimator_and_are_no_inputs(
    fits, monkeypatch
):
    days, n = pd.date_range("2024-01-01", periods=60), np.arange(60)
    frame = houses(60, 0).assign(w=n % 4, sd=40.0 + n, site=n % 6, day=days.strftime("%d/%m/%Y"))
    frame.to_csv("study.csv", index=False)
    flags = "--weight w --error-bar sd --group site --time day"
    assert "weight of zero" in run(f"fit study.csv --target price --out study {flags}").stderr
    used, (first, last) = frame[frame.w > 0], fits
    assert list(last["sample_weight"]) == list(used.w) and list(last["noise"]) == list(used.sd)
    assert list(last["groups"]) == list(used.site)
    assert list(last["time"]) == [day.timestamp() for day in days[used.index]]
    assert first["time"].max() < last["time"].max() and len(set(first["groups"])) == 4
    assert last["X"].shape == (45, 1 + 4 + 3)  # the area, the trend and the weekday, and the side
    assert list(last["X"][:, 4]) == list(days[used.index].day_of_week >= 5)

    new = pd.DataFrame({"area": 90, "side": "east", "day": "01/02/2024", "sd": [10, 1000, None]})
    out, notes = predicted(new, model="study")
    assert out.aleatoric[0] < out.aleatoric[2] < out.aleatoric[1]
    assert "for 2024-02-01" in notes and "no error bar 'sd' for 1 row" in notes
    plain, _ = predicted(new.drop(columns="sd").assign(day="2024-02-01"), model="study")
    assert plain.iloc[0].equals(out.iloc[2])

    # The days in use span 58, and the noise grows by the whole variance over as many again.
    later = new.assign(day=[str(days[-1] + pd.Timedelta(days=58 * n)) for n in (0, 1, 3)], sd=50)
    out, _ = predicted(later, model="study")
    monkeypatch.setattr(Drift, "widen", lambda _, result, rows: result)
    plain, _ = predicted(later, model="study")
    assert out.iloc[0].equals(plain.iloc[0])
    bare, _ = predicted(later.assign(sd=1e-6), model="study")
    added = (out.aleatoric**2 - plain.aleatoric**2) / (bare.epistemic**2 + bare.aleatoric**2)
    np.testing.assert_allclose(added, [0, 1, 3], rtol=0.15)


def test_several_targets_and_a_report_in_which_the_tables_text_stays_text():
    markup, frame = "<script>alert(1)</script>", houses(60, 0)
    frame["$^^$<b>"] = frame.pop("side").replace("north", markup).mask(frame.index < 3)
    frame["<i>&amp;"] = 1
    frame.to_csv("a&<u>.csv", index=False)
    flags = "--target price --target '$^^$<b>' --out both --report r.html --plot p.svg"
    printed = run(f"fit 'a&<u>.csv' {flags}").stdout
    assert "all 60 rows" in printed and "all 57 rows" in printed
    out, _ = predicted(frame[["area"]], "--sep ,", "both")
    assert {"price_lower", "$^^$<b>_prediction", f"$^^$<b>_probability_{markup}"} < set(out)
    assert out.price_prediction.between(1000, 4000).all()

    page = Path("r.html").read_text("utf-8")
    assert not {"script", "b", "i", "u", "link"} & set(re.findall(r"<(\w+)", page))
    assert re.findall('src="(.{15})', page) == ["data:image/png;"] * 3
    scores = re.search("RMSE(.*)", printed)[1].split()
    said = [markup, "$^^$<b>", "<i>&amp;", "a&<u>.csv", "dropped: constant", "linear", *scores]
    assert [words for words in said if words not in unescape(page)] == []


FIT = "fit houses.csv --target price"


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("--nothing", "--nothing"),
        ("fit houses.csv --out m", "--target"),
        ("fit absent.csv --target price --out m", "does not exist"),
        ("fit . --target price --out m", "not a regular file"),
        ("fit houses.csv --target prize --out m", "Did you mean 'price'?"),
        ("fit houses.csv --target id --out m", "too many for classes"),
        ("fit houses.csv --target side --task regression --out m", "not a plain number"),
        ("fit empty.csv --target price --out m", "is empty"),
        ("fit short.csv --target price --out m", "at least 20"),
        ("fit broken.xlsx --target price --out m", "damaged"),
        ("fit broken.xls --target price --out m", "damaged"),
        ("fit broken.parquet --target price --out m", "damaged"),
        (f"{FIT} --out absent/m", "does not exist"),
        (f"{FIT} --out .", "not a regular file"),
        (f"{FIT} --out houses.csv", ".safetensors"),
        (f"{FIT} --out m --plot plot.txt", ".png"),
        (f"{FIT} --out m.png --plot m.png", "its own file"),
        (f"{FIT} --out m --report report.txt", ".html"),
        (f"{FIT} --out m.html --report m.html", "its own file"),
        (f"{FIT} --out m --target side --error-bar area", "one --error-bar for each"),
        (f"{FIT} --out m --sep ';;'", "--sep"),
        (f"{FIT} --out m --encoding latin-99", "--encoding"),
        (f"{FIT} --out m --thousands .", "--decimal"),
        (f"{FIT} --out m --skip-rows 999", "--skip-rows"),
        (f"{FIT} --out m --drop price", "two roles"),
        (f"{FIT} --out m --drop area --drop side", "no column to predict"),
        ("predict model houses.csv --out ./houses.csv", "its own file"),
        ("predict model houses.csv --out model", "its own file"),
        ("predict model houses.csv --out out.xlsx", ".csv"),
        ("predict model houses.csv --out out.ods", ".csv"),
        ("predict model houses.csv --out out.csv --level 90", "between 0 and 1"),
        ("predict model houses.csv --out out.csv --keep id --keep ID", "two columns"),
        ("predict model short.csv --out out.csv", "no column 'side'"),
        ("predict model stray.csv --out out.csv", "'12 m2' in row 3"),
        ("predict model huge.csv --out out.csv", "'1e300' in row 3"),
        ("predict houses.csv model --out out.csv", "name the model first"),
        ("predict short.csv houses.csv --out out.csv", "not saved by sublace"),
        ("fit model --target price --out m", "a saved model, not a table"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(command, said, monkeypatch):
    monkeypatch.setattr(SubnetworkRegressor, "fit", None)
    Path("empty.csv").touch()
    Path("short.csv").write_text("area,price\n1,2\n")
    Path("stray.csv").write_text("area,side\n1,north\n12 m2,east\n")
    Path("huge.csv").write_text("area,side\n1,north\n1e300,east\n")
    for suffix in ("xlsx", "xls", "parquet"):
        Path(f"broken.{suffix}").write_bytes(b"PK\x03\x04 and then nothing")
    assert said in refusal(command)


def test_a_posterior_is_not_a_table_model():
    data = torch.randn(20, 2), torch.randn(20, 1)
    sublace.laplace(torch.nn.Linear(2, 1), data, "gaussian").save("posterior")
    assert "not a table model" in refusal("predict posterior houses.csv --out out.csv")


@pytest.mark.parametrize(
    ("error", "said"),
    [(KeyboardInterrupt, "Interrupted"), (MemoryError, "memory"), (RuntimeError("a\nb"), "a b")],
)
def test_a_failure_halfway_leaves_the_older_files(error, said, monkeypatch):
    def fail(*_):
        raise error

    Path("out.csv").write_text("older")
    monkeypatch.setattr(SubnetworkRegressor, "fit", fail)
    monkeypatch.setattr(Predictor, "predict", fail)
    assert said in refusal(f"{FIT} --out model")
    assert said in refusal("predict model houses.csv --out out.csv")


@pytest.mark.parametrize("version", [*range(1, FORMAT + 1), "2-committee"])
def test_a_model_of_each_format_still_predicts(version):
    """These files are never regenerated. A new format needs one of its own."""
    for suffix in ("safetensors", "csv"):
        shutil.copy(FIXTURES / f"format-{version}-table.{suffix}", f"saved.{suffix}")
    run("predict saved.safetensors saved.csv --out out.csv")
    expected = pd.read_csv(FIXTURES / f"format-{version}-table.expected.csv")
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), expected, rtol=1e-6)


def test_help_imports_nothing_slow():
    script = "import sys, sublace.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "typer" in loaded and not {"pandas", "sklearn", "matplotlib"} & set(loaded.split())
