"""The two backends' kernels have the same files, and the same steps in each."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CPU, CUDA = ROOT / "cpu/numbarope_cpu/kernels", ROOT / "cuda/numbarope_cuda/kernels"
STEPS = {
    "head.py": {"forward", "heads"},
    "head_backward.py": {"backward", "heads"},
    "indexing.py": {"locate"},
    "norm.py": {
        "sum_of_squares",
        "inverse_rms",
        "load_gain",
        "normalize",
        "silu",
        "mean_overlap",
        "input_gradient",
    },
    "quantize.py": {"load_scale", "scale_of", "quantize"},
    "rotation.py": {"load_position", "cos_sin", "angles_of", "rotate"},
    "row.py": {"gated", "write_groups"},
}


def functions_in(path):
    tree = ast.parse(path.read_text())
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


def test_both_folders_hold_the_same_files():
    cpu, cuda = ({path.name for path in folder.glob("*.py")} for folder in (CPU, CUDA))
    assert cpu == cuda


@pytest.mark.parametrize("file", STEPS)
def test_both_backends_define_each_step_in_the_same_file(file):
    for folder in (CPU, CUDA):
        assert STEPS[file] <= functions_in(folder / file).keys(), folder


@pytest.mark.parametrize("path", sorted(CPU.glob("*.py")), ids=lambda path: path.name)
def test_a_cpu_step_is_flat_and_typed(path):
    for name, function in functions_in(path).items():
        inner = [node for statement in function.body for node in ast.walk(statement)]
        assert not any(isinstance(node, ast.FunctionDef | ast.Lambda) for node in inner), name
        annotations = [function.returns, *(each.annotation for each in function.args.args)]
        assert not any("Any" in ast.unparse(each) for each in annotations), name
