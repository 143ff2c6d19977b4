"""The package's modules import each other in one direction only."""

import ast
import graphlib
from pathlib import Path

import tf_fused

PACKAGE = Path(tf_fused.__file__).parent


def name_of(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def imports_of(file, modules):
    """Also those inside functions, and those for type checkers alone."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                member = f"{node.module}.{alias.name}"
                yield member if member in modules else node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_there_is_no_import_circle():
    sources = PACKAGE.rglob("*.py*")
    files = {name_of(file): file for file in sources if file.suffix in (".py", ".pyi")}
    graph = {name: set(imports_of(file, files)) & files.keys() for name, file in files.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("tf_fused.base._arguments") < order.index("tf_fused.ops._block_layout")
