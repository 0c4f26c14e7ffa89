"""For the tests of `patch`."""

import contextlib
from unittest import mock

import torch

import numbarope as nr
from numbarope._planning.table import OPS
from numbarope.torch import patch
from support.tiny_models import tiny, tokens


def patched(family, **changes):
    model = tiny(family, **changes)
    patch(model)
    return model


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@contextlib.contextmanager
def counting_ops():
    """Afterwards, the dict holds how often each op was called."""
    counts = {}
    with contextlib.ExitStack() as stack:
        spies = {
            name: stack.enter_context(mock.patch.object(nr, name, wraps=getattr(nr, name)))
            for name in OPS
        }
        yield counts
    counts |= {name: spy.call_count for name, spy in spies.items() if spy.called}


def count_ops(model, *inputs, **options):
    """Run a model once, and count the ops that it calls."""
    with counting_ops() as counts, torch.no_grad():
        model(*inputs or [tokens()], **options)
    return counts


class _CustomOps(torch.utils._python_dispatch.TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.namespace == "numbarope"
        return op(*args, **kwargs or {})


def count_custom_ops(model, inputs):
    """Run a model once, and count the calls of ours that torch sees."""
    with torch.no_grad(), _CustomOps() as seen:
        model(inputs)
    return seen.count
