"""The table's rules for result shapes, which compilers use, agree with what each op returns."""

from unittest import mock

import pytest

from numbarope import _ops
from numbarope._planning.table import CALLS, result_shapes
from numbarope._runtime import dispatch
from numbarope_cli.verify.cases import DEFAULT_CASES
from numbarope_cli.verify.run import Job, run_job


@pytest.mark.parametrize("case", DEFAULT_CASES, ids=lambda case: case.name)
def test_results_have_the_shapes_and_dtypes_that_the_table_says(case):
    run, compared = dispatch.run, []

    def run_and_compare(options, arguments, *rest):
        op, results = CALLS[options[0]], run(options, arguments, *rest)
        expected = result_shapes(options, arguments[: len(op.inputs)])
        for name, result, shaped in zip(op.outs, results, expected, strict=True):
            summed = name.startswith("partials")  # Their rule is for their sum.
            found = None if result is None else (result.shape[summed:], result.dtype.name)
            compared.append(found == (shaped and (tuple(shaped.shape), shaped.dtype)))
        return results

    with (
        mock.patch.object(dispatch, "run", run_and_compare),
        mock.patch.object(_ops, "run", run_and_compare),
    ):
        assert run_job(Job(case, "bfloat16", "cpu")).status == "pass"
    assert compared
    assert all(compared)
