"""Threads follow the cores that the process has now, and get along with torch's."""

import sys

import pytest

from numbarope_cpu import cores
from support import thread_scenarios
from support.child_process import run

needs_two_cores = pytest.mark.skipif(
    sys.platform != "linux" or cores.count(cores.allowed()) < 2, reason="Needs Linux and two cores."
)
needs_no_quota = pytest.mark.skipif(
    cores.count(cores.allowed()) < len(cores.allowed()), reason="A quota hides the affinity."
)
no_cap = {"NUMBAROPE_NUM_THREADS": None}


@needs_two_cores
def test_torchs_pool_is_borrowed_by_every_caller_and_never_across_a_fork():
    run(thread_scenarios.beside_torchs_pool, **no_cap)


@needs_two_cores
def test_no_threads_float_mode_changes_a_result_or_is_changed():
    run(thread_scenarios.flushing_subnormals)


@needs_two_cores
@needs_no_quota
def test_the_thread_count_follows_the_affinity():
    run(thread_scenarios.pinned_and_released, **no_cap)


@needs_two_cores
@needs_no_quota
def test_openmps_pinning_of_one_thread_does_not_confine_ours():
    run(thread_scenarios.bound_by_openmp, OMP_PROC_BIND="true", **no_cap)


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/a/b:c", {"a/cpu.max": "50000 100000\n", "a/b:c/cpu.max": "400000 100000\n"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/unseen",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400\n", "cpu,cpuacct/cpu.cfs_period_us": "100\n"},
            4,
        ),
    ],
)
def test_the_tightest_cgroup_quota_limits_the_cores(
    tmp_path, monkeypatch, memberships, files, expected
):
    for name, text in (files | {"memberships": memberships + "\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_quotas", cores._quotas.__wrapped__)
    assert cores.count(set(range(64))) == expected
