"""No module imports itself by way of others, even inside a function."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ["numbarope", "cpu/numbarope_cpu", "cuda/numbarope_cuda", "cli/numbarope_cli"]


def modules():
    for package in (ROOT / each for each in PACKAGES):
        for path in package.rglob("*.py"):
            parts = path.relative_to(package.parent).with_suffix("").parts
            yield ".".join(parts).removesuffix(".__init__"), path


def imports(path, known):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in known else node.module


def test_imports_have_no_circle():
    known = dict(modules())
    graph = {name: set(imports(path, known)) & known.keys() for name, path in known.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert (
        order.index("numbarope._calls")
        < order.index("numbarope._torch")
        < order.index("numbarope._ops")
    )
