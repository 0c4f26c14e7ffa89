"""What `diagnose` says of multi-axis positions and rope parameters, and what it leaves open."""

import numpy as np
import pytest

import numbarope as nr
from numbarope.testing import diagnose
from support.dumps import DTYPES, Norm, Rope, randn, weights

SIZES = {"hidden_size": 256, "num_attention_heads": 2, "head_dim": 128}
MROPE = {"rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
QWEN3_VL = {"model_type": "qwen3_vl_text", **SIZES, "rope_parameters": MROPE}
NEEDED = "This is what the model needs."

RUNS = np.repeat([0, 1, 2], [24, 20, 20])
CYCLE = np.array([0, 1, 2] * 20 + [0] * 4)
TIME_LAST = np.array([1, 2] * 22 + [0] * 20)

TEXT = np.tile(np.arange(16), (3, 1))
POSITIONS = {
    "an image in text": np.hstack([TEXT, 16 + np.indices((1, 6, 8)).reshape(3, -1), 24 + TEXT]),
    "video": np.indices((4, 4, 5)).reshape(3, -1),
    "scattered": np.random.default_rng(0).integers(0, 2000, (3, 80)),
    "a constant apart": np.arange(80) + np.array([[0], [100], [300]]),
}


def rotated(x, positions, axes, **options):
    """Each pair as its own axis alone would leave it."""
    along = [Rope(128, base=5e6, **options)(x, row) for row in positions]
    return np.choose(np.tile(axes, 2), [y.astype(np.float32) for y in along]).astype(x.dtype)


@pytest.mark.parametrize("name", POSITIONS)
@pytest.mark.parametrize("axes", [RUNS, CYCLE, TIME_LAST], ids=["runs", "cycle", "time last"])
def test_the_axis_of_each_pair_is_fitted(axes, name):
    x, positions = randn(1, 80, 2, 128), POSITIONS[name][:, None]
    y = rotated(x, positions, axes, float32_angles=False)
    found = diagnose(x, y, positions=positions, config=QWEN3_VL)
    assert (found.verdict, found.base, found.offset) == ("match", 5e6, 0), str(found)
    assert found.pair_axes == tuple(axes)
    assert bool(found.differences) == (axes is not CYCLE)
    again = eval(found.call, {"nr": nr, "x": x, "positions": positions})
    np.testing.assert_allclose(again, y, atol=1e-4)


@pytest.mark.parametrize(("axes", "cycle"), [(RUNS, False), (CYCLE, True)])
def test_sections_are_named_and_held_to_the_model(axes, cycle):
    x, positions = randn(1, 80, 2, 128), POSITIONS["scattered"]
    found = diagnose(x, rotated(x, positions, axes), positions=positions, config=QWEN3_VL)
    assert (found.sections, found.cycle_sections, found.unchecked) == ((24, 20, 20), cycle, ())
    assert (NEEDED in str(found)) == cycle
    assert ("needs axis 1, by sections [24, 20, 20], cycling" in str(found)) != cycle


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("axes", [RUNS, CYCLE], ids=["runs", "cycle"])
def test_pairs_too_slow_to_show_their_axis_are_left_unchecked(axes, dtype):
    x, positions = randn(1, 80, 4, 128, dtype=dtype), POSITIONS["an image in text"]
    found = diagnose(x, rotated(x, positions, axes), positions=positions, config=QWEN3_VL)
    assert (found.verdict, found.cycle_sections) == ("match", axes is CYCLE), str(found)
    assert bool(found.differences) == (axes is RUNS)
    assert "slow pairs" in found.unchecked[0]
    assert NEEDED not in str(found)


def test_an_axis_that_never_changes_is_inconclusive():
    x, positions = randn(1, 80, 2, 128), np.indices((1, 8, 10)).reshape(3, 1, -1)
    found = diagnose(x, rotated(x, positions, CYCLE), positions=positions, config=QWEN3_VL)
    assert (found.verdict, found.differences) == ("inconclusive", ())
    assert "axis 0 never changes" in str(found)


def test_axes_are_fitted_through_a_norm_and_with_a_shift():
    x, weight, positions = randn(1, 80, 4, 128, size=0.003), weights(128), POSITIONS["scattered"]
    y = rotated(Norm()(x, weight), positions, CYCLE, offset=1)
    found = diagnose(x, y, weight=weight, positions=positions)
    assert (found.op, found.sections, found.offset) == ("rms_norm_rope", (24, 20, 20), 1)


@pytest.mark.parametrize("positions", [None, np.arange(64), np.tile(np.arange(64), (3, 1, 1))])
def test_text_leaves_the_sections_unchecked(positions):
    x = randn(1, 64, 2, 128)
    found = diagnose(x, Rope(128, base=5e6)(x), positions=positions, config=QWEN3_VL)
    assert (found.verdict, found.differences, found.sections) == ("match", (), None)
    assert "sections" in found.unchecked[0]
    assert "what the model needs" not in str(found)


YARN = {
    "rope_type": "yarn",
    "rope_theta": 150000.0,
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def llama(rope):
    longest = {"max_position_embeddings": 131072}
    return {"model_type": "llama", **SIZES, **longest, "rope_parameters": rope}


def ported(rope, x, offset=0):
    rotary = nr.Rotary.from_config(llama(rope))
    return nr.reference.rope(x, rotary, layout="bshd", offset=offset).astype(x.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rope", "key", "value", "cause"),
    [
        (YARN, "attention_factor", 1.0, "attention_factor is ignored."),
        (YARN, "truncate", True, "truncate is taken as true, not false."),
        (YARN, "original_max_position_embeddings", 131072, "embeddings is taken as 131072, not"),
        (YARN, "original_max_position_embeddings", 2048, "embeddings is taken as 2048, not 4096."),
        (YARN, "beta_fast", 16, "beta_fast is taken as 16, not 32."),
        (LLAMA3, "factor", 32, "factor is taken as 32, not 8."),
        (LLAMA3, "original_max_position_embeddings", 4096, "embeddings is taken as 4096, not"),
    ],
)
def test_the_one_parameter_that_differs_is_named(rope, key, value, cause, dtype):
    x = randn(1, 64, 4, 128, dtype=dtype)
    found = diagnose(x, ported(rope | {key: value}, x, 3000), op="rope", config=llama(rope))
    (difference,) = found.differences
    assert cause in difference


def test_no_parameter_is_named_where_two_differ():
    x = randn(1, 64, 4, 128)
    y = ported(LLAMA3 | {"factor": 4, "low_freq_factor": 2}, x)
    (difference,) = diagnose(x, y, config=llama(LLAMA3)).differences
    assert "cause" not in difference


def test_the_text_leads_with_the_differences_and_lists_no_frequencies():
    x = randn(1, 64, 4, 128)
    found = diagnose(x, ported(YARN | {"truncate": True}, x), config=llama(YARN))
    assert found.verdict == "match"
    assert str(found).startswith("Differs from the model:\n")
    assert "from_inv_freq([...], scale=" in str(found)
    assert found.call.count(",") > 64


def test_a_scaling_too_slight_to_see_is_left_unchecked():
    x = randn(1, 64, 2, 128, dtype="bfloat16")
    slight = LLAMA3 | {"original_max_position_embeddings": 10**7}
    found = diagnose(x, Rope(128, base=5e5)(x), config=llama(slight))
    assert (found.verdict, found.differences) == ("match", ())
    assert "llama3 scaling" in found.unchecked[0]
    assert NEEDED not in str(found)


def test_frequencies_that_depend_on_the_length_are_checked_at_one_only():
    x = randn(1, 64, 2, 128)
    found = diagnose(
        x, Rope(128)(x), config=llama({"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0})
    )
    assert found.unchecked == ("The dynamic frequencies at other lengths than 64.",)


def test_a_norm_without_its_weight_is_not_called_what_the_model_needs():
    x = randn(1, 64, 2, 128, size=0.003)
    found = diagnose(x, Norm()(x, None), config={"model_type": "gemma3_text", **SIZES})
    assert (found.verdict, found.differences) == ("match", ())
    assert "weight" in found.unchecked[0]
    assert NEEDED not in str(found)


def test_code_is_not_blamed_by_a_config_with_an_unread_key():
    x = randn(1, 16, 2, 128)
    config = {"model_type": "llama", **SIZES, "rope_theta": 5e5}
    assert diagnose(x, Rope(128)(x), config=config).differences

    found = diagnose(x, Rope(128)(x), config=config | {"rope_trick": 2})

    assert not found.differences
    assert NEEDED not in found.findings
    assert "rope_trick" in found.unchecked[0]
    assert "If it was read rightly: The base is 10000" in found.unchecked[1]
