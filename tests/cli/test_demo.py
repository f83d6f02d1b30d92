"""The `sublace demo` command."""

import math
import re
import subprocess
import sys

import pytest
from matplotlib.image import imread
from typer.testing import CliRunner

from sublace.cli import app

_ROW = re.compile(
    r"(?m)^(clean|rotated \d+) .*?(network alone|posterior) +([\d.]+) +([\d.]+)% +([\d.]+)%$"
)


def test_demo_prints_the_comparison_and_draws_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["demo"], catch_exceptions=False)
    assert result.exit_code == 0
    assert "uniform guess" in result.output and "generic" not in result.output

    rows = _ROW.findall(result.output)
    nll, accuracy, confidence = ({row[:2]: float(row[i]) for row in rows} for i in (2, 3, 4))
    assert min(accuracy["clean", "network alone"], accuracy["clean", "posterior"]) > 90
    assert nll["clean", "posterior"] < 1.25 * nll["clean", "network alone"]
    for digits in ("rotated 30", "rotated 60", "rotated 90"):
        assert nll[digits, "posterior"] < 0.8 * nll[digits, "network alone"]
        assert accuracy[digits, "posterior"] == accuracy[digits, "network alone"]
        assert confidence[digits, "posterior"] < confidence[digits, "network alone"]

    assert nll["rotated 60", "posterior"] < 1.5 * math.log(10)  # near the uniform guess
    assert nll["rotated 90", "posterior"] < nll["rotated 90", "network alone"] / 3

    pixels = imread(tmp_path / "sublace-demo.png")
    redness = pixels[..., 0] - pixels[..., 2]
    assert (redness > 0.5).sum() > 1000 and (redness < -0.5).sum() > 1000  # both sets of curves


@pytest.mark.parametrize("out", ["missing/figure.png", "figure.txt", "."])
def test_a_bad_path_is_refused_before_training(out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["demo", "--out", out])
    assert result.exit_code == 2
    assert "Training" not in result.output


def test_importing_sublace_loads_the_core_alone():
    code = "import sys, sublace; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sklearn", "matplotlib", "typer", "sublace.cli", "sublace.cli.demo"} & set(loaded)
    assert "scipy" not in loaded
