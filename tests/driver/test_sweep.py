"""What `scripts/sweep_shapes.py` would time on an H100."""

import dataclasses
import runpy
import types
from pathlib import Path

import pytest

from numbarope_cuda import shapes

H100 = types.SimpleNamespace(capability=(9, 0), multiprocessors=132)


@pytest.fixture(scope="module")
def sweep():
    script = Path(__file__).parents[2] / "scripts/sweep_shapes.py"
    return types.SimpleNamespace(**runpy.run_path(str(script)))


@pytest.mark.parametrize("threshold", [each.name for each in dataclasses.fields(shapes.Tuning)])
@pytest.mark.slow
def test_each_threshold_changes_the_launch_of_its_workloads(sweep, threshold):
    for workload in sweep.WORKLOADS[threshold]:
        assert len(sweep.distinct_values(threshold, workload, H100)) > 1, workload


@pytest.mark.slow
def test_values_that_give_one_launch_are_not_timed(sweep, capsys):
    assert not list(sweep.trials(["resident_threads"], 1, H100))
    assert "Not timed: resident_threads" in capsys.readouterr().out
