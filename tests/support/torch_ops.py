"""The differentiable ops beside the same in plain torch, whose gradients come from autograd."""

import torch

import numbarope as nr
from numbarope._planning import table

BASE = 100.0
OPS = table.op_names(differentiable=True)


def random(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def inputs_of(op, *, tokens=3, batch=2, width=64, dtype=torch.float32):
    """Leaves that require grad, in the order that `op` takes them. Heads are "bshd"."""
    row = table.OPS[op]
    shapes = [(batch, tokens, 1 if name == "k" else 2, width) for name in row.data]
    shapes += [(width,)] * len(row.weights)
    return [
        random(*shape, dtype=dtype, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)
    ]


def call(op, inputs, rotary, **options):
    """The op's results as a tuple. Heads go from "bshd" to "bhsd"."""
    if "rope" in op:
        inputs = (*inputs, rotary)
    if "rope" in op or op == "transpose_heads":
        options = {"layout": "bshd", "out_layout": "bhsd", **options}
    results = getattr(nr, op)(*inputs, **options)
    return results if isinstance(results, tuple) else (results,)


def in_torch(op, inputs, *, offset=0):
    """What `call` gives for `Rotary(width, base=BASE)`, in float64."""
    inputs = [None if x is None else x.double() for x in inputs]
    if op == "rms_norm":
        return (norm(*inputs),)
    if op == "add_rms_norm":
        summed = inputs[0] + inputs[1]
        return norm(summed, inputs[2]), summed
    if op == "gated_rms_norm":
        return (norm(inputs[0], inputs[2]) * torch.nn.functional.silu(inputs[1]),)
    if op == "transpose_heads":
        return (inputs[0].transpose(1, 2),)
    assert table.OPS[op].rotates, f"Give {op} its formula in torch here."
    if "norm" in op:
        count = len(inputs) // 2
        inputs = [norm(x, weight) for x, weight in zip(inputs, inputs[count:], strict=False)]
    return tuple(rotate(x.transpose(1, 2), offset) for x in inputs)


def norm(x, weight):
    return torch.rms_norm(x, x.shape[-1:], weight, eps=1e-6)


def angles(positions, width):
    return positions[..., None] * BASE ** -(torch.arange(0, width, 2).double() / width)


def rotate(x, offset):
    angle = angles(offset + torch.arange(x.shape[-2]), x.shape[-1])
    pairs = torch.complex(*x.chunk(2, dim=-1)) * torch.polar(torch.ones_like(angle), angle)
    return torch.cat((pairs.real, pairs.imag), dim=-1)


def gradients(results, inputs):
    """Of a fixed random mix of the results, for the inputs that require grad."""
    loss = sum((result * random(*result.shape, seed=7)).sum() for result in results)
    leaves = [x for x in inputs if x is not None and x.requires_grad]
    return torch.autograd.grad(loss, leaves, allow_unused=True)


def compiled(function, **options):
    """The function, compiled whole and afresh, and the list that collects its graphs' code."""
    graphs = []

    def backend(graph, inputs):
        runnable = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        # Only now, because the line above may abandon this trace to start another.
        graphs.append(graph.code)
        return runnable

    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options), graphs


def assert_close(actual, expected):
    """For float32 against float64, over sums of a few dozen terms near 1."""
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, check_dtype=False)
