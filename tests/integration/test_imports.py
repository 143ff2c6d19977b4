"""The package's modules import each other in one direction only."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import tf_fused

PACKAGE = Path(tf_fused.__file__).parent


# From the bottom up. Each folder may import from itself and from those before it.
FOLDERS = [
    "_core",
    "base",
    "reference",
    "dispatch",
    "ops",
    "fusion.tracing",
    "fusion.analysis",
    "fusion.pattern",
    "fusion.patterns",
    "fusion",
    "layers",
    "frontends",
]


def name_of(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def imports_of(name, modules):
    """Also those inside functions, and those for type checkers alone."""
    file = modules[name]
    package = name if file.stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                member = f"{source}.{alias.name}"
                yield member if member in modules else source
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.fixture(scope="module")
def graph():
    sources = PACKAGE.rglob("*.py*")
    files = {name_of(file): file for file in sources if file.suffix in (".py", ".pyi")}
    return {name: set(imports_of(name, files)) & files.keys() for name in files}


def height_of(module):
    """The package itself, and its programs, lie above all the folders."""
    heights = (i for i, x in enumerate(FOLDERS) if f"{module}.".startswith(f"tf_fused.{x}."))
    return next(heights, len(FOLDERS))


def test_no_import_points_up_the_folders(graph):
    pairs = ((name, used) for name in graph for used in graph[name])
    assert not [f"{a} imports {b}" for a, b in pairs if height_of(b) > height_of(a)]


def test_no_module_lies_loose_beside_the_folders():
    assert {file.stem for file in PACKAGE.glob("*.py")} == {"__init__", "__main__"}


def test_there_is_no_import_circle(graph):
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("tf_fused.base._arguments") < order.index("tf_fused.ops._block_layout")
