"""What one part of the package owns, no other part touches."""

import ast
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import sublace
from sublace import likelihoods

PACKAGE = Path(sublace.__file__).parent
PRIVATE_TO_AUTOGRAD = re.compile(
    r"(_raw)?_saved_\w*|_input_metadata|_sequence_nr|_backward_hooks", re.ASCII
)


def sources():
    """Return the syntax tree of each file, by its path in the package."""
    paths = sorted(PACKAGE.rglob("*.py"))
    return {p.relative_to(PACKAGE).as_posix(): ast.parse(p.read_text("utf-8")) for p in paths}


def concrete_likelihoods():
    """Return the name of every subclass of `Likelihood` that the package defines."""
    names = set()
    for found in pkgutil.walk_packages(likelihoods.__path__, "sublace.likelihoods."):
        for name, value in vars(importlib.import_module(found.name)).items():
            if isinstance(value, type) and issubclass(value, sublace.Likelihood):
                names.add(name)
    return names - {"Likelihood"}


def likelihoods_named(tree, names):
    """Return the lines that import or name one of the classes, as any test of a type must."""
    fields = {ast.alias: "name", ast.Name: "id", ast.Attribute: "attr"}
    return [
        node.lineno
        for node in ast.walk(tree)
        if type(node) in fields and getattr(node, fields[type(node)]) in names
    ]


def types_asked(tree):
    """Return the lines that ask for a likelihood's class without naming the answer."""

    def is_likelihood(node):
        return ast.unparse(node).endswith("likelihood")

    def asks(node):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "type":
            return is_likelihood(node.args[0])
        return (
            isinstance(node, ast.Attribute)
            and node.attr == "__class__"
            and is_likelihood(node.value)
        )

    return [node.lineno for node in ast.walk(tree) if asks(node)]


def private_names_read(tree):
    """Return the lines with such a name as an attribute, or as a string for `getattr`."""
    fields = {ast.Attribute: "attr", ast.Constant: "value"}
    return [
        node.lineno
        for node in ast.walk(tree)
        if type(node) in fields
        and PRIVATE_TO_AUTOGRAD.fullmatch(str(getattr(node, fields[type(node)])))
    ]


def test_no_code_outside_the_likelihoods_asks_which_one_it_has():
    names = concrete_likelihoods()
    assert {"Gaussian", "Heteroscedastic", "Categorical", "Bernoulli", "Regression"} <= names
    found = {
        path: lines
        for path, tree in sources().items()
        if not path.startswith("likelihoods/")
        and (lines := likelihoods_named(tree, names) + types_asked(tree))
    }
    assert found.pop("__init__.py")  # which only offers them to the user
    assert found == {}


def test_one_file_reads_the_private_names_of_autograd():
    readers = [path for path, tree in sources().items() if private_names_read(tree)]
    assert readers == ["base/torch_internals.py"]


@pytest.mark.parametrize(
    "code",
    [
        "from sublace.likelihoods import Gaussian as Normal",
        "isinstance(likelihood, Gaussian | None)",
        "issubclass(kind, likelihoods.Gaussian)",
        "type(fit.likelihood).__name__ == 'Gaussian'",
        "likelihood.__class__ is other",
        "node._saved_input",
        "getattr(node, f'_saved_{name}')",
        "node._input_metadata[0]",
        "node._sequence_nr()",
        "hasattr(parameter, '_backward_hooks')",
    ],
)
def test_the_search_finds_each_way_across_a_seam(code):
    tree = ast.parse(code)
    assert likelihoods_named(tree, {"Gaussian"}) + types_asked(tree) + private_names_read(tree) == [
        1
    ]
