"""The source is documented, its examples run, and the reference draws on every public name."""

import ast
import doctest
import inspect
import re
from functools import reduce
from importlib import import_module
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

import sublace
import sublace.graphical
import sublace.plot
import sublace.sklearn
from sublace.integrations import botorch, lightning, transformers

ROOT = Path(__file__).resolve().parents[2]
REFERENCE = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
FILES = {
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "src" / "sublace").rglob("*.py"))
}
TREES = {module: ast.parse(path.read_text(encoding="utf-8")) for module, path in FILES.items()}
INTEGRATIONS = botorch, lightning, transformers
FRONTS = sublace, sublace.diagnostics, sublace.graphical, sublace.plot, sublace.sklearn
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (*FRONTS, *INTEGRATIONS)
    for name in module.__all__
}


def definitions(parent, path=()):
    """Yield the dotted path and the node of each class, function and method that is not local."""
    for node in parent.body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield (*path, node.name), node
        if isinstance(node, ast.ClassDef):
            yield from definitions(node, (*path, node.name))


def inherits_docstring(module, path, node):
    """Say whether a method overrides a documented one, or a class extends one of sublace's."""
    *owners, name = path
    owner = reduce(getattr, owners, import_module(module))
    if isinstance(node, ast.ClassDef):
        bases = getattr(owner, name).__mro__[1:]
        return any(base.__module__ in FILES and has_own_docstring(base) for base in bases)
    bases = owner.__mro__[1:] if owners else ()
    members = [vars(base)[name] for base in bases if name in vars(base)]
    return any(hasattr(member, "__get__") and member.__doc__ for member in members)


def has_own_docstring(kind):
    # A dataclass without a docstring is given its signature as one.
    return kind.__doc__ and not kind.__doc__.startswith(f"{kind.__name__}(")


def described_arguments(docstring):
    """Return the names in the `Args` section of a cleaned docstring."""
    section = re.search(r"(?m)^Args:\n((?: .*\n?|\n)*)", docstring or "")
    return set(re.findall(r"(?m)^ {4}\**(\w+)(?: \(.*\))?:", section[1])) if section else set()


def examples(module):
    """Return each docstring with an example. A field's is in the source alone, so read that."""
    statements = (node.value for node in ast.walk(TREES[module]) if isinstance(node, ast.Expr))
    return [n for n in statements if isinstance(n, ast.Constant) and ">>>" in str(n.value)]


def test_the_reference_has_every_public_name_and_no_other():
    listed = set(re.findall(r"(?m)^::: (\S+)", REFERENCE))
    packages = (f"sublace.{name}" for name in ("graphical", "plot", "sklearn", "integrations"))
    assert listed == {*PUBLIC, *packages}


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isclass(PUBLIC[name])])
def test_the_reference_names_the_members_of_a_class(name):
    """Without a list it would show internal members, and it skips a wrong name in silence."""
    options = re.search(rf"(?m)^::: {re.escape(name)}\n((?: .*\n)*)", REFERENCE)[1]
    members = set(re.findall(r"\w+", re.search(r"members: \[([^]]*)\]", options)[1]))
    kind = PUBLIC[name]
    own = [base for base in kind.__mro__ if base.__module__ in FILES]
    present = {member for base in own for member in [*vars(base), *inspect.get_annotations(base)]}
    assert members <= present
    if kind in (sublace.Posterior, sublace.Prediction, sublace.SwagCollector):
        assert members == {member for member in present if not member.startswith("_")}


def test_everything_has_a_docstring():
    missing = [module for module, tree in TREES.items() if not ast.get_docstring(tree)]
    for module, tree in TREES.items():
        found = list(definitions(tree))
        # A property's setter and a function's overloads share one docstring.
        documented = {path for path, node in found if ast.get_docstring(node)}
        missing += [
            ".".join([module, *path])
            for path, node in found
            if not node.name.startswith("_")
            and path not in documented
            and not inherits_docstring(module, path, node)
        ]
    assert not missing, "\n".join(missing)


def test_the_arguments_that_are_described_exist():
    wrong = []
    for module, tree in TREES.items():
        for path, node in definitions(tree):
            if not (described := described_arguments(ast.get_docstring(node))):
                continue
            if isinstance(node, ast.ClassDef):
                taken = inspect.signature(reduce(getattr, path, import_module(module))).parameters
            else:
                taken = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
            wrong += [f"{module}.{'.'.join(path)}: {name}" for name in described - set(taken)]
    assert not wrong, "\n".join(wrong)


def test_described_arguments_are_found():
    assert {"model", "data", "likelihood"} <= described_arguments(inspect.getdoc(sublace.laplace))


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isroutine(PUBLIC[name])])
def test_a_public_function_has_an_example(name):
    assert re.search(r"(?ms)^Examples:\n.*^ +>>> ", inspect.getdoc(PUBLIC[name]))


@pytest.mark.parametrize("module", [module for module in FILES if examples(module)])
def test_the_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    for node in examples(module):
        names, path = dict(vars(import_module(module))), str(FILES[module])
        test = doctest.DocTestParser().get_doctest(node.value, names, module, path, node.lineno - 1)
        runner.run(test, out=report.append)
    pyplot.close("all")
    assert not runner.failures, "".join(report)
