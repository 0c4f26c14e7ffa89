import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import transformers

from numbarope import Rotary
from numbarope.torch import patch
from support.patching import assert_close, count_ops, patched
from support.tiny_models import config_of, logits_and_gradients, tiny, tokens
from support.torch_ops import compiled, random

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


FAMILIES = ["llama", "qwen3", "gemma3_text"]
FUSED_QWEN3 = {"rms_norm": 5, "rms_norm_rope_qk": 2}


def test_only_that_instance_is_patched():
    before = tiny("qwen3")
    assert count_ops(patched("qwen3")) == FUSED_QWEN3
    assert count_ops(before) == count_ops(tiny("qwen3")) == {}


@pytest.mark.parametrize("family", FAMILIES)
def test_padded_batch_generates_the_same_tokens(family):
    ids = tokens()
    ids[0, :3] = 0
    options = {"attention_mask": ids != 0, "max_new_tokens": 8, "do_sample": False}
    assert torch.equal(*[make(family).generate(ids, **options) for make in (patched, tiny)])


def test_multimodal_gemma3():
    vision = {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=config_of("gemma3_text"),
        vision_config={**vision, "num_attention_heads": 1},
        mm_tokens_per_image=4,
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    expected = model(tokens()).logits
    patch(model)
    assert count_ops(model)["rms_norm_rope_qk"] == 2
    assert_close(model(tokens()).logits, expected)


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "olmo2"])
def test_norm_rounds_where_the_model_does(family, weight_dtype):
    x = random(64, 64, dtype=torch.bfloat16)
    with torch.no_grad():
        ours, theirs = (make(family).model.norm.to(weight_dtype)(x) for make in (patched, tiny))
    assert ours.dtype == theirs.dtype
    # Rounding at another step changes about a quarter of the elements.
    assert (ours != theirs).float().mean() < 0.002


@pytest.mark.parametrize("family", [*FAMILIES, "olmo2", "phi3", "llama4_text"])
def test_attention_gets_the_same_dtypes_and_strides_under_autocast(family, monkeypatch):
    attend, seen = torch.nn.functional.scaled_dot_product_attention, []

    def spy(q, k, *args, **options):
        seen.append((q, k))
        return attend(q, k, *args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    with torch.autocast("cpu"), torch.no_grad():
        for make in (patched, tiny):
            make(family)(tokens(), use_cache=False)
    (ours, _, theirs, _) = seen
    assert ours[0].stride() == theirs[0].stride()
    torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=2**-7)


def test_state_dict_and_structure_stay_as_they_were():
    model = tiny("qwen3")
    state, description = model.state_dict(keep_vars=True), repr(model)
    patch(model)
    assert repr(model) == description
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(state)
    assert all(after[name] is state[name] for name in state)


def test_weights_assigned_after_patching_are_used():
    model, other = patched("qwen3"), tiny("qwen3")
    for weight in other.parameters():
        weight.data *= 1.5
    model.load_state_dict(other.state_dict(), assign=True)
    assert_close(model(tokens()).logits, other(tokens()).logits)


def test_handle_prints_and_undoes():
    model = tiny("qwen3")
    attributes = [set(vars(module)) for module in model.modules()]
    handle = patch(model)
    assert str(handle).splitlines() == [
        "numbarope patch of Qwen3ForCausalLM",
        "  2 × Qwen3Attention: rms_norm_rope_qk",
        "  9 × Qwen3RMSNorm: rms_norm",
    ]
    handle.undo()
    assert str(handle) == "numbarope patch of Qwen3ForCausalLM (undone)"
    assert [set(vars(module)) for module in model.modules()] == attributes
    patch(model)
    handle.undo()
    assert count_ops(model) == FUSED_QWEN3


def test_patching_twice_is_patching_once():
    model = tiny("qwen3")
    first, second = patch(model), patch(model)
    assert count_ops(model) == FUSED_QWEN3
    second.undo()
    assert count_ops(model) == {}
    first.undo()


def test_undo_does_not_tear_off_a_later_wrapper():
    model = tiny("qwen3")
    handle, forward = patch(model), model.model.norm.forward
    model.model.norm.forward = lambda x: forward(x)
    with pytest.raises(RuntimeError, match=r"model\.norm was replaced"):
        handle.undo()
    assert count_ops(model) == FUSED_QWEN3


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_copy_is_patched_and_independent(duplicate):
    model = tiny("qwen3")
    handle = patch(model)
    copied = duplicate(model)
    handle.undo()
    for weight in model.parameters():
        weight.data.zero_()
    assert count_ops(copied) == FUSED_QWEN3
    assert_close(copied(tokens()).logits, tiny("qwen3")(tokens()).logits)


def test_del_frees_a_patched_model_at_once():
    model = tiny("qwen3")
    gc.collect()
    gc.disable()
    try:
        handle = patch(model)
        with torch.no_grad():
            model(tokens())
        weights = [weakref.ref(weight) for weight in model.parameters()]
        del model
        assert [weight for weight in weights if weight() is not None] == []
    finally:
        gc.enable()
    handle.undo()


@pytest.mark.parametrize(("family", "kinds_of_layer"), [("qwen3", 1), ("gemma3_text", 2)])
def test_rotary_is_made_once_a_step_and_goes_with_its_tables(family, kinds_of_layer, monkeypatch):
    layer_types = 2 * config_of(family).layer_types
    model, made = patched(family, num_hidden_layers=4, layer_types=layer_types), []
    make = Rotary.from_tables

    def spy(*tables, **options):
        made.append(weakref.ref(rotary := make(*tables, **options)))
        return rotary

    monkeypatch.setattr(Rotary, "from_tables", spy)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            model(tokens())
    assert [rotary() for rotary in made] == [None] * 2 * kinds_of_layer


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_hook_on_a_head_norm_sees_and_changes_its_real_result(family):
    found = []

    def doubling(module, inputs, result):
        found.append(result)
        return 2 * result

    logits = []
    for model in (patched(family), tiny(family)):
        model.model.layers[1].self_attn.q_norm.register_forward_hook(doubling)
        logits.append(model(tokens()).logits)
    assert_close(*found)
    assert_close(*logits)


def test_pre_hook_on_a_head_norm_runs_once_and_the_norm_stays_fused():
    logits, calls = [], []
    for model in (tiny("qwen3"), patched("qwen3")):
        norm = model.model.layers[1].self_attn.q_norm
        norm.register_forward_pre_hook(lambda _, inputs: calls.append(1) or inputs[0] + 1)
        logits.append(model(tokens()).logits)
    assert calls == [1, 1]
    assert_close(*logits)
    assert count_ops(model) == FUSED_QWEN3


def test_undo_leaves_nothing_among_the_globals_of_the_models_code():
    model = tiny("granite")
    scope = vars(inspect.getmodule(model))
    gc.collect()
    before = set(scope)
    patch(model).undo()
    assert set(scope) == before


def test_head_norms_may_be_called_changed_and_replaced():
    models = patched("qwen3"), tiny("qwen3")
    x = random(3, 64)
    assert_close(*[model.model.layers[0].self_attn.q_norm(x) for model in models])
    for first, second in (model.model.layers for model in models):
        first.self_attn.k_norm.variance_epsilon = 0.5
        second.self_attn.q_norm = torch.nn.Identity()
    assert_close(*[model(tokens()).logits for model in models])


def test_wrappers_from_a_device_map_stay_in_place():
    model, calls = tiny("qwen3"), []

    def wrap_as_accelerate_does(module):
        module._hf_hook, module._old_forward = object(), module.forward
        module.forward = lambda *args, **options: (
            calls.append(module) or module._old_forward(*args, **options)
        )

    attention = model.model.layers[0].self_attn
    for module in (attention, attention.q_norm):
        wrap_as_accelerate_does(module)
    handle = patch(model)
    assert count_ops(model) == {"rms_norm": 7, "rope_qk": 1, "rms_norm_rope_qk": 1}
    handle.undo()
    assert count_ops(model) == {}
    assert calls == 2 * [attention, attention.q_norm]


def test_attention_keeps_its_decorators():
    model = patched("llama").model
    hidden, cache = random(1, 3, 64), transformers.DynamicCache()
    tables = model.rotary_emb(hidden, torch.arange(3)[None])
    with pytest.warns(FutureWarning, match="past_key_values"):
        model.layers[0].self_attn(hidden, tables, past_key_values=cache)
    assert cache.get_seq_length() == 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = patched("qwen3").train()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(
        logits_and_gradients(model, tokens(), use_cache=False),
        logits_and_gradients(tiny("qwen3"), tokens()),
    )


def test_patched_model_compiles_whole_and_notices_undo():
    model = tiny("qwen3")
    handle = patch(model)
    model.forward, graphs = compiled(model.forward)
    assert_close(
        logits_and_gradients(model, tokens(), use_cache=False),
        logits_and_gradients(tiny("qwen3"), tokens()),
    )
    handle.undo()
    model(tokens(), labels=tokens(), use_cache=False)
    assert [code.count("ops.numbarope.") for code in graphs] == [sum(FUSED_QWEN3.values()), 0]


@pytest.mark.parametrize("family", ["qwen3", "olmo2"])
def test_attention_stays_fused_when_compiled_with_dynamic_shapes(family):
    model, plain = patched(family).model, tiny(family).model
    attention, graphs = compiled(model.layers[0].self_attn, dynamic=True)
    for length in (5, 9):
        x = random(2, length, 64)
        arguments = x, model.rotary_emb(x, torch.arange(length)[None]), None
        with torch.no_grad():
            assert_close(attention(*arguments), plain.layers[0].self_attn(*arguments))
    assert [code.count("ops.numbarope.") for code in graphs] == [1]


def test_layers_compiled_one_by_one_use_their_own_weights():
    torch.compiler.reset()
    model = patched("qwen3")
    for layer in model.model.layers:
        layer.self_attn.compile(fullgraph=True, backend="aot_eager")
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        assert_close(model(tokens(), use_cache=False).logits, tiny("qwen3")(tokens()).logits)


def test_qwen3_follows_the_plain_loss_over_twenty_steps():
    def losses(model):
        optimizer, found = torch.optim.AdamW(model.train().parameters(), lr=3e-3), []
        for _ in range(20):
            optimizer.zero_grad()
            loss = model(tokens(4, 16), labels=tokens(4, 16)).loss
            loss.backward()
            optimizer.step()
            found.append(loss.item())
        return found

    ours, theirs = losses(patched("qwen3")), losses(tiny("qwen3"))
    assert theirs[-1] < theirs[0] / 2
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.slow
def test_smollm2_writes_the_same_greedy_text():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    prompt = tokenizer("Rotary position embeddings work by", return_tensors="pt")

    def text():
        options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False}
        return tokenizer.decode(model.generate(**prompt, **options)[0])

    plain = text()
    assert "30 × LlamaAttention" in str(patch(model))
    assert text() == plain
