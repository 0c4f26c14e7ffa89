"""What users saved with each release still loads and gives the same results.

`save_0_1.py` and `save_0_2.py` made the files.
"""

import ast
import importlib
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import numbarope as nr
import numbarope.torch  # Importing it registers the custom ops.
from support.patching import count_custom_ops
from support.torch_ops import assert_close

SAVED = Path(__file__).parent / "saved"
RELEASES = ("0.1.0", "0.2.0")
CUSTOM_OPS = {
    "0.1.0": {
        "norm_rows",
        "norm_rows_backward",
        "turn_heads",
        "turn_heads_backward",
        "transpose_heads",
        "qkv_rope_to_cache",
    },
    "0.2.0": {"call", "call_with_caches"},
}
MODELS = sorted(
    path.relative_to(SAVED).as_posix()
    for path in SAVED.glob("*/*.pt")
    if path.stem not in ("norm_module", "every_op_values")
)


def unpickle(name):
    return pickle.loads((SAVED / name).read_bytes())


def load(name):
    return torch.load(SAVED / name, weights_only=False)


ROTARIES = {
    f"{release}/{kind}": saved
    for release in RELEASES
    for kind, saved in unpickle(f"{release}/rotaries.pickle").items()
}
FUNCTIONS = unpickle("0.2.0/functions.pickle")


@pytest.mark.parametrize("kind", ROTARIES)
def test_pickled_rotary_rotates_as_it_did(kind):
    saved = ROTARIES[kind]
    rotary = pickle.loads(saved["rotary"])
    assert {name: getattr(rotary, name) for name in saved["properties"]} == saved["properties"]
    assert repr(rotary).startswith("Rotary")
    for again in (rotary, pickle.loads(pickle.dumps(rotary))):
        result = nr.rope(saved["x"], again, layout="shd", positions=saved["positions"])
        # Each of the two results is within 16 epsilons of a pair's magnitude, which is under 4.
        np.testing.assert_allclose(result, saved["result"], rtol=0, atol=2 * 16 * 2**-23 * 4)


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_rotary_keeps_its_limit_and_the_advice_on_it(release):
    saved = ROTARIES[f"{release}/config_with_limit"]
    with pytest.raises(ValueError, match="seq_len"):
        nr.rope(saved["x"], pickle.loads(saved["rotary"]), layout="shd", offset=4096)


@pytest.mark.parametrize(("module", "name"), FUNCTIONS)
def test_pickled_function_is_the_public_one(module, name):
    assert pickle.loads(FUNCTIONS[module, name]) is getattr(importlib.import_module(module), name)


def test_pickled_diagnosis_keeps_its_fields():
    saved = unpickle("0.2.0/diagnosis.pickle")
    diagnosis = pickle.loads(saved["diagnosis"])
    assert isinstance(diagnosis, nr.testing.Diagnosis)
    assert diagnosis.to_dict().items() >= saved["fields"].items()
    assert str(diagnosis).startswith("match")


@pytest.mark.parametrize("name", MODELS)
def test_pickled_patched_model_runs_our_ops_and_can_be_unpatched(name):
    saved = load(name)
    model, ids = saved["model"], saved["ids"]

    def assert_same_result():
        with torch.no_grad():
            result = model(ids)
        assert_close(getattr(result, "logits", result), saved["logits"])

    assert_same_result()
    # 0.1.0's have three norms, or Gemma's five, and one call for the heads with any QK-norm in it.
    assert count_custom_ops(model, ids) == saved.get("calls", 6 if "gemma3" in name else 4)
    assert "rms_norm" in repr(saved["patch"])
    assert ("Attention" in repr(saved["patch"])) == ("Attention" in repr(model))
    saved["patch"].undo()
    assert_same_result()
    ours = sum(isinstance(module, nr.torch.RMSNorm) for module in model.modules())
    assert count_custom_ops(model, ids) == ours


def test_pickled_norm_module_gives_the_same_result():
    saved = load("0.1.0/norm_module.pt")
    assert isinstance(saved["module"], nr.torch.RMSNorm)
    assert_close(saved["module"](saved["x"]), saved["result"])


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def program(release):
    return torch.export.load(SAVED / release / "every_op.pt2")


def our_nodes(program):
    return [node for node in program.graph.nodes if str(node.target).startswith("numbarope.")]


def test_exported_program_holds_every_released_custom_op(program, release):
    assert {str(node.target).split(".")[1] for node in our_nodes(program)} == CUSTOM_OPS[release]


def test_exported_program_holds_every_released_call():
    nodes = our_nodes(torch.export.load(SAVED / "0.2.0/every_op.pt2"))
    assert len({ast.literal_eval(node.args[1])[0][0] for node in nodes}) == 14


def test_exported_program_gives_the_same_results_caches_and_gradients(program, release):
    saved = load(f"{release}/every_op_values.pt")
    inputs = saved["inputs"]
    leaves = [x.requires_grad_() for x in inputs[:3]]
    forward, others = program.module()(*inputs)
    assert_close([*forward, *others], saved["results"])
    assert_close(inputs[7:9], saved["caches"])
    gradients = torch.autograd.grad(forward, leaves, [y.detach().flip(-1) for y in forward])
    for actual, expected in zip(gradients, saved["gradients"], strict=True):
        size = expected.abs().max()  # A gradient's error follows the size of its terms.
        assert_close(actual / size, expected / size)


def test_exported_program_can_still_be_traced(program, release):
    saved = load(f"{release}/every_op_values.pt")
    forward, others = program.run_decompositions({}).module()(*saved["inputs"])
    assert_close([*forward, *others], saved["results"])
