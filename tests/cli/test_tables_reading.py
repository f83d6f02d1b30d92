"""A table as people save it is understood as the clean one is, or refused with the remedy."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sublace import SublaceError
from sublace.cli.tables import dates, reading
from sublace.cli.tables.column import normalise
from sublace.cli.tables.options import ReadOptions
from sublace.cli.tables.planning import Choices, plan_fit
from sublace.cli.tables.reading import read_table

ROWS = 40
PRICE = Choices("price")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "floor area": random.integers(500, 4000, ROWS),
            "city": random.choice(["Zürich", "New York", "NA"], ROWS),
            "slope": random.normal(size=ROWS).round(2),
            "price": random.uniform(500, 3000, ROWS).round(2),
        }
    )


def saved(content, name="t.csv"):
    if isinstance(content, pd.DataFrame):
        content = content.to_csv(index=False)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def understood(path, choices=PRICE, **options):
    table = read_table(Path(path), ReadOptions(**options))
    return plan_fit(table, choices), " ".join(table.notes)


def digest(path, **options):
    plan, _ = understood(path, **options)
    numbers = {normalise(column.name): column.numbers.tolist() for column in plan.numbers}
    categories = {normalise(column.name): list(column.words) for column in plan.categories}
    return plan.values.tolist(), numbers, categories


def refusal(path, *choices, **options):
    with pytest.raises(SublaceError) as caught:
        understood(path, *choices, **options)
    return str(caught.value)


def text(frame, **settings):
    return frame.to_csv(index=False, **settings)


def with_line(frame, line, position):
    lines = text(frame).splitlines()
    return "\n".join([*lines[:position], line, *lines[position:]])


def grouped(frame, group, point):
    marks = str.maketrans({",": group, ".": point})
    return text(
        frame.assign(price=[f"{p:,}".translate(marks) for p in frame.price]), sep=";", decimal=point
    )


def test_a_clean_table_keeps_its_values(frame):
    values, numbers, categories = digest(saved(frame))
    assert values == list(frame.price)
    assert numbers == {"floor area": list(frame["floor area"]), "slope": list(frame.slope)}
    assert categories == {"city": list(frame.city.str.lower())}


ORDINARY = {
    "semicolons": lambda f: text(f, sep=";"),
    "tabs": lambda f: text(f, sep="\t"),
    "crlf and a byte-order mark": lambda f: "\ufeff" + text(f, lineterminator="\r\n"),
    "cr": lambda f: text(f, lineterminator="\r"),
    "quotes": lambda f: "\ufeff" + text(f, quoting=csv.QUOTE_ALL),
    "capitals": lambda f: text(f).upper(),
    "spaces": lambda f: text(f).replace(",", " , "),
    "decomposed accents": lambda f: text(f).replace("ü", "u\u0308"),
    "reversed columns": lambda f: text(f.iloc[:, ::-1]),
    "an index": lambda f: f.to_csv(),
    "an empty column": lambda f: text(f).replace("\n", ",\n"),
    "an empty line": lambda f: with_line(f, "", 5),
    "bare separators": lambda f: with_line(f, ",,,", 5) + "\n,,,\n,,,\n\n",
    "totals": lambda f: text(f) + f"{f['floor area'].sum()},Total,,{f.price.sum()}",
    "exponents": lambda f: text(f, float_format="%.5E"),
}


@pytest.mark.parametrize("form", ORDINARY)
def test_an_ordinary_form_needs_no_flag(form, frame):
    assert digest(saved(ORDINARY[form](frame), "other.CSV")) == digest(saved(frame))


FLAGGED = {
    "title": (lambda f: "Sales report\n\n" + text(f), "--skip-rows", {"skip_rows": 2}),
    "padded title": (lambda f: "Sales,,,\n,,,\n" + text(f), "--skip-rows 2", {"skip_rows": 2}),
    "comments": (lambda f: "# From: a\n# To: b\n" + text(f), "--skip-rows 2", {"skip_rows": 2}),
    "empty first line": (lambda f: "\n" + text(f), "--skip-rows", {"skip_rows": 1}),
    "decimal commas": (lambda f: text(f, sep=";", decimal=","), "--decimal ','", {"decimal": ","}),
    "thousands": (lambda f: grouped(f, ",", "."), "--thousands ','", {"thousands": ","}),
    "points": (
        lambda f: grouped(f, ".", ","),
        "--decimal ',' --thousands '.'",
        {"decimal": ",", "thousands": "."},
    ),
    "spaces": (lambda f: grouped(f, "\u00a0", "."), "--thousands space", {"thousands": "space"}),
    "cp1252": (lambda f: text(f).encode("cp1252"), "--encoding", {"encoding": "cp1252"}),
    "utf-16": (lambda f: text(f, sep="\t").encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
    "pipes": (lambda f: text(f, sep="|"), "--sep", {"sep": "|"}),
}


@pytest.mark.parametrize("form", FLAGGED)
def test_the_message_names_the_flag_that_gives_the_clean_result(form, frame):
    write, flag, options = FLAGGED[form]
    path = saved(write(frame), "other.csv")
    assert flag in refusal(path)
    assert digest(path, **options) == digest(saved(frame))


@pytest.mark.parametrize("options", [{}, {"decimal": ",", "thousands": "."}])
def test_stored_numbers_do_not_depend_on_the_marks(frame, options):
    frame.to_excel("t.xlsx", index=False)
    frame.set_index("floor area").astype({"city": "category"}).to_parquet("t.parquet")
    assert digest("t.xlsx", **options) == digest("t.parquet", **options) == digest(saved(frame))


def test_a_later_sheet_with_a_title(frame):
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="Cover", index=False)
        frame.to_excel(book, sheet_name="Data", index=False, startrow=2)
        book.sheets["Data"]["A1"] = "Sales"
    assert "--sheet" in refusal("t.xlsx")
    assert "'Cover', 'Data'" in refusal("t.xlsx", sheet="3")
    assert "--skip-rows 2" in refusal("t.xlsx", sheet="data")
    assert digest("t.xlsx", sheet="2", skip_rows=2) == digest(saved(frame))


def test_a_first_row_of_data_is_not_taken_for_names(frame):
    frame.insert(0, "count", [1, 5, 9, 2] * 10)
    path = saved(text(frame, sep=" ", header=False))
    assert "--no-header" in refusal(path, Choices("1"))
    plan, _ = understood(path, Choices("5"), header=False, sep="whitespace")
    assert list(plan.values) == list(frame.price)
    saved(path.read_text("utf-8") + "1 2 3\n")
    assert "Row 41" in refusal(path, Choices("5"), header=False, sep="whitespace")


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        (["about 3", *range(39)], "--missing 'about 3'"),
        (["inf", *range(39)], "--missing inf"),
        ([*range(10), *["not measured"] * 30], "--missing 'not measured'"),
        ([f"{n % 4} kg" for n in range(ROWS)], "units"),
        ([f"${n}.50" for n in range(ROWS)], "units"),
        (["(3)", *range(39)], "leading minus"),
        (["3.5-", *range(39)], "leading minus"),
        ([f"{n % 3}%" for n in range(ROWS)], "--categorical"),
        ([f"{n % 3 + 1},250" for n in range(ROWS)], "--decimal ',' or --decimal '.' --thousands"),
    ],
)
def test_numbers_are_never_silently_categories(frame, cells, said):
    path = saved(frame.drop(columns=["slope"]).assign(price=range(ROWS), load=cells))
    message = refusal(path)
    assert said in message and "'load'" in message and "row" in message
    plan, _ = understood(path, Choices("price", categorical=("LOAD",)))
    assert "load" in [column.name for column in plan.categories]


def test_missing_numbers_and_their_markers(frame):
    cells = ["", "NA", "?", "#N/A", "None", "-200", "-200.0", *np.linspace(3, 9, ROWS - 7)]
    path = saved(frame.assign(load=cells))
    assert "--missing -200" in understood(path)[1]
    plan, notes = understood(path, missing=("-200",))
    assert list(np.isnan(plan.numbers[-1].numbers)) == [True] * 7 + [False] * (ROWS - 7)
    assert not notes


def test_full_stops_that_may_mark_thousands_get_a_note(frame):
    whole = frame.drop(columns="slope").assign(price=[1544, *range(900, 1680, 20)])
    path = saved(grouped(whole, ".", ","))
    assert "'1.544' in row 2 of column 'price'" in understood(path)[1]
    plan, notes = understood(path, decimal=",", thousands=".")
    assert list(plan.values) == list(whole.price) and not notes
    plan, notes = understood(path, decimal=".")
    assert plan.values[0] == 1.544 and not notes


def test_decimals_that_are_not_in_doubt_get_no_note(frame):
    frame["price"] = 1.001 + np.arange(ROWS) / 100
    assert not understood(saved(text(frame.round(3))))[1]  # the slopes settle it
    frame.drop(columns="slope").round(3).to_excel("t.xlsx", index=False)
    assert not understood("t.xlsx")[1]


def test_dates_that_lost_their_format_get_a_note(frame):
    path = saved(frame.assign(sold=["", *np.arange(45370.5, 45370 + ROWS - 1)]))
    notes = understood(path)[1]
    assert "'45370.5' in row 3 of column 'sold'" in notes and "2024-03-19" in notes
    assert not understood(path, Choices("price", numeric=("sold",)))[1]
    assert not understood(saved(frame.assign(salary=np.linspace(30e3, 60e3, ROWS))))[1]


@pytest.mark.parametrize("target", ["price", "state"])
@pytest.mark.parametrize("other", ["ok.", "\uff4f\uff4b", "ok\0", "o\u200bk"])
def test_a_word_that_is_nearly_another_gets_a_note(frame, other, target):
    path = saved(frame.assign(state=["ok", other, "ill", "ok"] * 10))
    assert f"'ok' in row 2 and {other!r} in row 3" in understood(path, Choices(target))[1]


def test_signs_tell_words_apart(frame):
    assert not understood(saved(frame.assign(grade=["A", "A+", "A-", ".", ""] * 8)))[1]


def test_columns_that_cannot_help_are_dropped_with_the_reason(frame):
    extra = {
        "Order ID": (np.arange(ROWS) * 7 + 100, "ids or row numbers"),
        "n": (range(1, ROWS + 1), "ids or row numbers"),
        "code": ([f"{n:03}" for n in range(ROWS)], "codes with leading zeros"),
        "owner": ([f"owner {n}" for n in range(ROWS)], "ids or free text"),
        "remark": (["NA"] * 38 + ["it was not measured at the time", "a b c d e f"], "free text"),
        "unit": ("m", "constant"),
        "version": (2, "constant"),
        "spare": ("", "empty"),
        "printed": ("2024-01-31", "constant"),
    }
    path = saved(frame.assign(**{name: cells for name, (cells, _) in extra.items()}))
    assert dict(understood(path)[0].dropped) == {name: why for name, (_, why) in extra.items()}
    plan, _ = understood(path, Choices("price", drop=("slope",), numeric=("n", "code")))
    assert [column.name for column in plan.numbers] == ["floor area", "n", "code"]


@pytest.mark.parametrize("shape", ["trend", "arch", "hidden", "classes"])
def test_a_count_of_the_rows_is_kept_if_it_predicts_the_target(frame, shape):
    n = np.arange(1, ROWS + 1)
    price = {
        "trend": frame.price + 100 * n,
        "arch": frame.price / 100 - (n - 20) ** 2,
        "hidden": frame["floor area"] + n,
        "classes": np.where((n > 14) & (n < 28), "ripe", "not"),
    }[shape]
    plan, notes = understood(saved(frame.assign(dose=n, id=n, price=price)))
    assert plan.dropped == [("id", "ids or row numbers")] and "Kept 'dose'" in notes


def test_a_count_of_rows_that_are_sorted_by_class_is_dropped(frame):
    path = saved(frame.sort_values("city").assign(n=range(ROWS)))
    assert understood(path, Choices("city"))[0].dropped == [("n", "ids or row numbers")]


MOMENTS = pd.date_range("2024-01-01 06:30", periods=ROWS, freq="31h")
SECONDS = [moment.timestamp() for moment in MOMENTS]


@pytest.mark.parametrize(
    ("day", "clock"),
    [
        ("%Y-%m-%d", "%H:%M"),
        ("%d/%m/%Y", "%H.%M.%S"),
        ("%m/%d/%Y", "%I:%M %p"),
        ("%d.%m.%y", "%H:%M:%S"),
        ("%d %b %Y", "%H:%M"),
        ("%B %d, %Y", "%H:%M"),
        ("%Y-%m-%dT%H:%M:%S+02:00", None),
        ("%d/%m/%Y %H:%M", None),
    ],
)
def test_dates_and_times_read_the_same_in_any_spelling(frame, day, clock):
    spelt = {name: MOMENTS.strftime(form) for name, form in (("a", day), ("b", clock)) if form}
    plan, notes = understood(saved(frame.assign(**spelt)), Choices("price", time=(*spelt,)))
    assert list(plan.design.time) == SECONDS and ("Took" in notes) == ("%y" in day)
    first = plan.select_rows(np.arange(ROWS) < 3)  # whose cells alone do not show the order
    assert list(sum(map(dates.read_seconds, first.moments))) == SECONDS[:3]


def test_stored_dates_read_as_written_ones(frame):
    frame.assign(sold=MOMENTS).to_excel("t.xlsx", index=False)
    frame.assign(sold=MOMENTS).to_parquet("t.parquet")
    for name in ("t.xlsx", "t.parquet"):
        plan, _ = understood(name, Choices("price", time=("sold",)), day_first=True)
        assert list(plan.design.time) == SECONDS


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        (["01/02/2024", "01/03/2024"], "'01/02/2024' in row 2 of column 'sold' may start"),
        (["13/02/2024", "02/13/2024"], "'02/13/2024' in row 3 of column 'sold' cannot start"),
        (["2024-02-28", "2024-02-30"], "'2024-02-30' in row 3 of column 'sold' is not a date"),
    ],
)
def test_dates_in_doubt_are_never_guessed(frame, cells, said):
    path = saved(frame.assign(sold=cells * 20))
    assert said in dict(understood(path)[0].dropped)["sold"]
    assert said in refusal(path, Choices("price", time=("sold",)))


@pytest.mark.parametrize(("first", "day"), [(True, "2024-02-01"), (False, "2024-01-02")])
def test_a_flag_settles_the_order_of_the_day_and_the_month(frame, first, day):
    path = saved(frame.assign(sold=["01/02/2024", "01/03/2024"] * 20))
    [sold] = understood(path, day_first=first)[0].moments
    assert dates.read_seconds(sold)[0] == pd.Timestamp(day).timestamp()


@pytest.mark.parametrize(
    ("cell", "flags", "said"),
    [
        ("-1", {"weight": "x"}, "'-1' in row 2 of column 'x'. Each --weight"),
        ("", {"weight": "x"}, "Each --weight"),
        ("0", {"error_bar": "x"}, "above zero"),
        ("", {"group": "x"}, "needs a --group"),
        ("NA", {"time": ("x",)}, "needs a --time"),
        ("1", {"time": ("x", "slope")}, "one of dates and one of times"),
        ("1", {"time": ("x",), "target": "x"}, "two roles"),
        ("1", {"group": "x", "weight": "X"}, "two roles"),
        ("1", {"group": "x", "numeric": ("x",)}, "two roles"),
        ("1", {"other_targets": ("PRICE",)}, "two roles"),
        ("1", {"error_bar": "x", "target": "city"}, "no error bars"),
    ],
)
def test_a_bad_weight_error_bar_group_or_time_is_refused(frame, cell, flags, said):
    path = saved(frame.assign(x=[cell, *range(5, 44)]))
    assert said in refusal(path, Choices(**{"target": "price"} | flags))


@pytest.mark.parametrize(
    ("cells", "task", "classes", "said"),
    [
        ([0, 1, 2, 10], None, ["0", "1", "2", "10"], "--task regression"),
        ([0, 1, 2, 10], "regression", None, ""),
        ([3, 4, 5, 6], None, None, "--task classification"),
        ([3, 4, 5, 6], "classification", ["3", "4", "5", "6"], ""),
        (["007", "7", "012", "012"], None, ["007", "012", "7"], ""),
        (["Yes", "Yes", "yes", "No"], None, ["No", "Yes"], "'Yes', 'yes' for one class"),
        (["NA", "EU", "None", ""], None, ["EU", "NA", "None"], "10 rows with no target"),
    ],
)
def test_the_task_and_the_classes(frame, cells, task, classes, said):
    plan, notes = understood(saved(frame.assign(y=cells * 10)), Choices("y", task))
    assert plan.target.classes == classes and said in notes


def test_na_is_no_class_where_it_marks_missing_numbers(frame):
    path = saved(frame.assign(load=["NA", *range(5, 44)]))
    assert understood(path, Choices("city"))[0].target.classes == ["New York", "Zürich"]
    assert "NA" in understood(path, Choices("city"), missing=("",))[0].target.classes


def test_names_that_differ_only_in_case_are_told_apart_and_repeats_refused(frame):
    plan, _ = understood(saved(frame.rename(columns={"slope": "Price"})))
    assert list(plan.values) == list(frame.price)
    assert "2 columns named 'PRICE'" in refusal("t.csv", Choices("PRICE"))
    assert "2 columns named 'city'" in refusal(saved(frame.rename(columns={"slope": "city"})))


@pytest.mark.parametrize(
    ("limit", "name"),
    [("ROWS", "t.csv"), ("BYTES", "t.csv"), ("ROWS", "t.parquet"), ("CELLS", "t.parquet")],
)
def test_a_table_past_a_limit_is_refused_unread(frame, monkeypatch, limit, name):
    saved(frame)
    frame.to_parquet("t.parquet")
    monkeypatch.setattr(reading, f"MAX_{limit}", ROWS - 1)
    monkeypatch.delattr(pd, "read_csv")
    monkeypatch.delattr(pd, "read_parquet")
    assert f"limit of 39 {limit.lower()}" in refusal(name)


MESSY = {
    "winequality-white.csv": ("quality", {}, 4898, 11, 0),
    "bank.csv": ("y", {}, 4521, 7, 9),
    "penguins.csv": ("species", {}, 344, 5, 2),
    "penguins_raw.csv": ("body mass (g)", {}, 342, 6, 5),
    "auto-mpg.data": ("1", {"sep": "whitespace", "header": False}, 398, 7, 0),
    "AirQualityUCI.csv": ("CO(GT)", {"decimal": ",", "missing": ("-200",)}, 7674, 12, 0),
    "ENB2012_data.xlsx": ("Y1", {}, 768, 9, 0),
    "Concrete_Data.xls": ("Concrete compressive strength(MPa, megapascals)", {}, 1030, 8, 0),
}


@pytest.mark.parametrize("name", MESSY)
def test_a_real_table_needs_at_most_the_flags_of_its_first_message(name, data_file):
    path, (target, options, *shape) = data_file(f"messy/{name}"), MESSY[name]
    if options:
        message = refusal(path, Choices(target))
        assert all(ReadOptions(**{flag: options[flag]}).flags() in message for flag in options)
    plan, _ = understood(path, Choices(target), **options)
    assert [len(plan.values), len(plan.numbers), len(plan.categories)] == shape
