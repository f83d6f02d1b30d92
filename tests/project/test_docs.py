"""The manual's Python runs, and its shell commands and the targets of its links exist."""

import re
from pathlib import Path

import pytest
from typer.main import get_command

from sublace.cli import app

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TOPS = "src", "tests", "examples", "studies"
SOURCES = [path for top in TOPS for path in (ROOT / top).rglob("*")]
PYTHON, SHELL, PROSE = {"python", "py"}, {"sh", "bash", "shell", "console"}, {"text", "json"}

_FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    """Each block's language and code, padded so that a traceback gives the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    for match in _FENCE.finditer(text):
        indent, language, code = match.groups()
        padding = "\n" * text.count("\n", 0, match.start(3))
        yield language, padding + re.sub(f"(?m)^{indent}", "", code)


def named_after(program, page):
    """What the page's shell blocks give a program as its subcommand or targets."""
    for language, code in blocks(page):
        if language in SHELL:
            commands = re.sub(r"""#.*|"[^"]*"|'[^']*'""", "", code)
            for arguments in re.findall(rf"(?:^|\s|bin/){program} +([^\n;&|>]*)", commands):
                words = [word for word in arguments.split() if not re.search("^-|=", word)]
                yield from words if program == "make" else words[:1]


def prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """The names that GitHub gives the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    without_code = re.sub(r"`[^`]*`", "", prose(page))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", without_code):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or target.suffix != ".md" or anchor in anchors(target), link


@every_page
def test_the_files_that_are_named_exist(page):
    """A path may start at any folder, as `rules/matmul.py` does."""
    for name in re.findall(r"`([\w/]+\.py|tests/[\w/]+)`", prose(page)):
        assert any(path.match(name) for path in SOURCES), name


@every_page
def test_no_block_escapes_for_want_of_a_language(page):
    assert {language for language, _ in blocks(page)} <= PYTHON | SHELL | PROSE


@every_page
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for language, code in blocks(page):
        if language in PYTHON:
            exec(compile(code, page, "exec"), namespace)


@every_page
def test_shell_blocks_name_commands_that_exist(page):
    targets = re.findall(r"(?m)^([\w-]+):(?!=)", (ROOT / "Makefile").read_text())
    assert set(named_after("make", page)) <= set(targets)
    assert set(named_after("sublace", page)) <= set(get_command(app).commands)


def test_the_blocks_are_found():
    assert any(language in PYTHON for language, _ in blocks(ROOT / "README.md"))
    assert {"demo", "test", "bench"} <= set(named_after("make", ROOT / "README.md"))
    assert "demo" in named_after("sublace", ROOT / "docs" / "examples.md")
