"""The package's version, its extras, and the names that it keeps for older pickles."""

import pickle
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.version import Version

import sublace
from sublace.moved import MOVED

ROOT = Path(__file__).parents[2]
INTEGRATIONS = "botorch", "transformers", "lightning"
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))


@pytest.mark.parametrize("former", MOVED)
def test_a_pickle_finds_each_moved_name(former):
    module, _, name = f"sublace.{former}".rpartition(".")
    found = pickle.loads(f"c{module}\n{name}\n.".encode())  # a pickle of that one name
    assert callable(found) and found is resolve_name(MOVED[former])


def test_the_version_is_written_once_and_in_normal_form():
    assert str(Version(sublace.__version__)) == sublace.__version__
    assert "version" in SETTINGS["project"]["dynamic"] and "version" not in SETTINGS["project"]
    source = SETTINGS["tool"]["setuptools"]["dynamic"]["version"]
    assert source == {"attr": "sublace.__version__"}


def test_each_dependency_has_a_lowest_version_to_test():
    extras = SETTINGS["project"]["optional-dependencies"]
    optional = (text for name in ("mcmc", "gp", *INTEGRATIONS) for text in extras[name])
    for text in [*SETTINGS["project"]["dependencies"], *optional]:
        assert ">=" in [each.operator for each in Requirement(text).specifier], text


def test_the_workflow_tests_the_pinned_and_the_lowest_versions():
    workflow = yaml.safe_load((ROOT / ".github/workflows/test.yml").read_text("utf-8"))
    job = workflow["jobs"]["test"]
    assert job["steps"][-1] == {"run": "make ${{ matrix.target }}"}
    assert job["strategy"]["matrix"]["target"] == ["test", "test-lowest"]
    assert "\ntest-lowest:" in (ROOT / "Makefile").read_text("utf-8")


def test_the_test_extra_installs_every_integration():
    own, *others = map(Requirement, SETTINGS["project"]["optional-dependencies"]["test"])
    assert own.extras >= set(INTEGRATIONS) and "statsmodels" in [each.name for each in others]


def test_importing_the_package_loads_no_integration():
    code = "import sys, sublace; assert 'sublace.integrations' not in sys.modules; "
    code += "import sublace.integrations; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, check=True, text=True
    )
    assert not {*INTEGRATIONS, "datasets", "accelerate"} & set(loaded.stdout.split())


@pytest.mark.parametrize("name", INTEGRATIONS)
def test_a_missing_integration_names_its_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(sublace.SublaceError, match=rf"pip install \"\.\[{name}\]"):
        runpy.run_path(ROOT / "src" / "sublace" / "integrations" / f"{name}.py")
