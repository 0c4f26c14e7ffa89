"""The rules for imports, which hold inside functions too. docs/architecture.md explains them."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ["numbarope", "cpu/numbarope_cpu", "cuda/numbarope_cuda", "cli/numbarope_cli"]
LAYERS = [
    {"_core"},
    {"numbarope_cpu", "numbarope_cuda"},
    {"_arrays"},
    {"_rotary_form"},
    {"_planning", "_config"},
    {"_runtime", "_rotary"},
    {"_autograd", "reference"},
    {"_ops", "_bounds", "_njit"},
    {"_diagnose"},
    {"numbarope"},
    {"torch", "testing"},
    {"numbarope_cli"},
    {"__main__", "_backends", "_threads", "_verify"},  # The last three are only for old pickles.
]
LAYER_OF = {part: number for number, parts in enumerate(LAYERS) for part in parts}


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


def part_of(module):
    package, *inner = module.split(".")
    return inner[0] if package == "numbarope" and inner else package


KNOWN = dict(modules())
GRAPH = {name: set(imports(path, KNOWN)) & KNOWN.keys() for name, path in KNOWN.items()}


def test_every_part_has_a_layer():
    assert set(map(part_of, KNOWN)) == set(LAYER_OF)


def test_a_part_imports_only_parts_of_earlier_layers():
    upward = [
        f"{module} imports {other}"
        for module, others in GRAPH.items()
        for other in others
        if part_of(other) != part_of(module)
        and LAYER_OF[part_of(other)] >= LAYER_OF[part_of(module)]
    ]
    assert not upward


def test_no_module_imports_itself_by_way_of_others():
    order = list(graphlib.TopologicalSorter(GRAPH).static_order())
    assert order.index("numbarope._core.plan") < order.index("numbarope._ops")
