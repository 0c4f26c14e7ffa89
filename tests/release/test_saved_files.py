"""What users saved with 0.1.0 still loads and gives the same results. `save.py` made the files."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import numbarope as nr
import numbarope.torch  # Importing it registers the custom ops.
from support.torch_ops import assert_close

SAVED = Path(__file__).parent / "saved"
ROTARIES = pickle.loads((SAVED / "rotaries.pickle").read_bytes())
CUSTOM_OPS = {
    "norm_rows",
    "norm_rows_backward",
    "turn_heads",
    "turn_heads_backward",
    "transpose_heads",
    "qkv_rope_to_cache",
}


def load(name):
    return torch.load(SAVED / name, weights_only=False)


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


def test_pickled_rotary_keeps_its_limit_and_the_advice_on_it():
    saved = ROTARIES["config_with_limit"]
    with pytest.raises(ValueError, match="seq_len"):
        nr.rope(saved["x"], pickle.loads(saved["rotary"]), layout="shd", offset=4096)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text"])
def test_pickled_patched_model_runs_our_ops_and_can_be_unpatched(family):
    saved = load(f"{family}.pt")

    def our_ops_in_a_run():
        with torch.no_grad(), OurOps() as seen:
            assert_close(saved["model"](saved["ids"]).logits, saved["logits"])
        return seen.count

    with torch.no_grad():
        assert_close(saved["model"](saved["ids"]).logits, saved["logits"])
    # Three norms, or Gemma's five, and one call for the heads, in which any QK-norm is fused.
    assert our_ops_in_a_run() == (6 if family == "gemma3_text" else 4)
    assert "Attention" in repr(saved["patch"])
    saved["patch"].undo()
    assert our_ops_in_a_run() == 0


class OurOps(torch.utils._python_dispatch.TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.namespace == "numbarope"
        return op(*args, **kwargs or {})


def test_pickled_norm_module_gives_the_same_result():
    saved = load("norm_module.pt")
    assert isinstance(saved["module"], nr.torch.RMSNorm)
    assert_close(saved["module"](saved["x"]), saved["result"])


@pytest.fixture(scope="module")
def program():
    return torch.export.load(SAVED / "every_op.pt2")


def test_exported_program_holds_every_released_custom_op(program):
    names = [str(node.target).split(".") for node in program.graph.nodes]
    assert {name[1] for name in names if name[0] == "numbarope"} == CUSTOM_OPS


def test_exported_program_gives_the_same_results_caches_and_gradients(program):
    saved = load("every_op_values.pt")
    inputs = saved["inputs"]
    leaves = [x.requires_grad_() for x in inputs[:3]]
    forward, others = program.module()(*inputs)
    assert_close([*forward, *others], saved["results"])
    assert_close(inputs[7:9], saved["caches"])
    gradients = torch.autograd.grad(forward, leaves, [y.detach().flip(-1) for y in forward])
    for actual, expected in zip(gradients, saved["gradients"], strict=True):
        size = expected.abs().max()  # A gradient's error follows the size of its terms.
        assert_close(actual / size, expected / size)


def test_exported_program_can_still_be_traced(program):
    saved = load("every_op_values.pt")
    forward, others = program.run_decompositions({}).module()(*saved["inputs"])
    assert_close([*forward, *others], saved["results"])
