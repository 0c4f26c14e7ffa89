"""For the tests of `patch`."""

import collections
import contextlib
from unittest import mock

import torch

import numbarope as nr
from numbarope.torch import patch
from support.tiny_models import tiny, tokens

OPS = ["rms_norm", "gated_rms_norm", "rope", "rope_qk", "rms_norm_rope", "rms_norm_rope_qk"]


def patched(family, **changes):
    model = tiny(family, **changes)
    patch(model)
    return model


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def count_ops(model, *inputs, **options):
    """Run a model once, and count the ops that it calls."""
    with contextlib.ExitStack() as stack, torch.no_grad():
        spies = {
            name: stack.enter_context(mock.patch.object(nr, name, wraps=getattr(nr, name)))
            for name in OPS
        }
        model(*inputs or [tokens()], **options)
    return dict(+collections.Counter({name: spy.call_count for name, spy in spies.items()}))
