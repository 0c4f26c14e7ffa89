"""Kernels for other CPUs: exact with or without 16-bit instructions, and built as intended."""

import platform
import subprocess

import numpy as np
import pytest
from llvmlite import binding as llvm

from support import scenarios
from support.child_process import run

AVX2 = ("avx", "avx2", "fma", "f16c")
AVX512 = (*AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
LESSER_CPUS = {"skylake-avx512": AVX512, "haswell": AVX2, "x86-64": ("sse2",)}
CPUS = {"znver4": (*AVX512, "avx512bf16"), "haswell": AVX2}
ARM_ISB, ARM_BFCVTN, ARM_REGISTER_BITS = 0xD5033FDF, 0x0EA16800, 0x3FF


def compiling_for(name, features):
    enabled = ",".join(f"+{feature}" for feature in features)
    return dict(NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=enabled)


def test_every_16_bit_value_and_every_tie_converts_exactly(backend):
    scenarios.every_16_bit_conversion()


@pytest.mark.parametrize(("name", "features"), LESSER_CPUS.items(), ids=LESSER_CPUS)
@pytest.mark.slow
def test_a_lesser_cpu_converts_exactly_and_keeps_the_bound(name, features):
    host = llvm.get_host_cpu_features()
    if not all(host.get(feature) for feature in features):
        pytest.skip(f"This CPU can't run code for {name}.")
    run(scenarios.conversions_and_a_fused_call, **compiling_for(name, features))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="It reads x86 machine code.")
@pytest.mark.parametrize(("name", "features"), CPUS.items(), ids=CPUS)
@pytest.mark.slow
def test_kernels_keep_their_streaming_stores_and_convert_with_no_library(name, features, tmp_path):
    run(scenarios.write_object_files, str(tmp_path), **compiling_for(name, features))
    files = list(tmp_path.iterdir())
    assert len(files) == 16
    for file in files:
        listing = subprocess.check_output(["objdump", "-d", file], text=True)
        assert "vmovnt" in listing, file.name
        needed = subprocess.check_output(["nm", "-uj", file], text=True).split()
        assert set(needed) <= {"malloc", "free"}, file.name


@pytest.mark.parametrize(("name", "has_bfcvtn"), [("neoverse-v1", True), ("cortex-a72", False)])
@pytest.mark.slow
def test_arm_kernels_pause_and_use_bfcvtn_where_it_exists(name, has_bfcvtn, tmp_path):
    run(scenarios.write_arm_object_file, str(tmp_path / "row.o"), **compiling_for(name, ()))
    words = np.fromfile(tmp_path / "row.o", "<u4")
    assert ARM_ISB in words
    assert (ARM_BFCVTN in words & ~np.uint32(ARM_REGISTER_BITS)) == has_bfcvtn
