"""The package declares whatever it imports, and does not count on its dependencies to bring it."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imported(source):
    """The top-level modules that some source imports, inside its functions too."""
    modules = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module)
    return {module.partition(".")[0] for module in modules}


def distribution(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def undeclared(modules):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    declared = {distribution(requirement) for group in groups for requirement in group}
    providers = packages_distributions()
    return [
        module
        for module in sorted(modules - sys.stdlib_module_names - {"ppl_bandits"})
        if declared.isdisjoint(map(distribution, providers.get(module, [])))
    ]


def test_every_import_is_declared():
    sources = [path.read_text("utf-8") for path in (ROOT / "ppl_bandits").rglob("*.py")]
    modules = set().union(*map(imported, sources))
    assert "numpyro" in modules
    assert undeclared(modules) == []


def test_the_check_notices_an_import_that_only_a_dependency_brings():
    source = "import bs4, os.path\ndef late():\n    from jaxlib.version import __version__"
    assert undeclared(imported(source)) == ["jaxlib"]
