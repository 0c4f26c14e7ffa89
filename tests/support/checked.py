"""Running an op and holding its result to the error bound."""

from numbarope._bounds.compare import compare
from numbarope._bounds.oracle import expect, outputs
from numbarope_cli.ops import op_named


def assert_op(op, /, *args, equal_nan=False, **kwargs):
    """Run the op, raise AssertionError unless it is within the bound, and return its result."""
    __tracebackhide__ = True
    expected = expect(op, *args, **kwargs)
    result = op_named(op)(*args, **kwargs)
    comparison = compare(outputs(op, result, *args, **kwargs), expected, equal_nan=equal_nan)
    if not comparison:
        raise AssertionError(f"{op}: {comparison}")
    return result
