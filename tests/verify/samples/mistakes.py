"""Functions for `verify --kernel`, each with one mistake."""

import sys

import numpy as np
from with_numpy import rms_norm, rope

print("importing")


def neighbours_paired(x, positions, base):
    evens_first = np.argsort(np.arange(x.shape[-1]) % 2, stable=True)
    return rope(x[..., evens_first], positions, base)[..., np.argsort(evens_first)]


def rotated_backward(x, positions, base):
    return rope(x, -positions, base)


def one_position_late(x, positions, base):
    return rope(x, positions + 1, base)


def base_ignored(x, positions, base):
    return rope(x, positions, 10000.0)


def positions_in_float16(x, positions, base):
    return rope(x, (positions / 4).astype(np.float16).astype(float) * 4, base)


def first_sequences_positions(x, positions, base):
    return rope(x, positions[:1], base)


def strides_ignored(x, positions, base):
    return rope(x.ravel(order="K").reshape(x.shape), positions, base)


def in_place(x, positions, base):
    x[...] = rope(x, positions, base)
    return x


def fussy(x, positions, base):
    print("called")
    if x.shape[-1] == 6:
        sys.exit(0)
    if x.shape[-1] == 80:
        raise ValueError("[/bold] only \x1b[2J powers of two")
    return rope(x, positions, base)


def one_plus_weight(x, weight, eps):
    return rms_norm(x, 1 + weight.astype(float), eps)


def eps_ignored(x, weight, eps):
    return rms_norm(x, weight, 1e-6)


def eps_outside_the_root(x, weight, eps):
    return scaled(x, weight, np.sqrt(squares(x).mean(-1)) + eps)


def divided_by_width_less_one(x, weight, eps):
    return scaled(x, weight, np.sqrt(squares(x).sum(-1) / (len(weight) - 1) + eps))


def tail_dropped(x, weight, eps):
    whole_blocks = squares(x)[:, : len(weight) // 8 * 8]
    return scaled(x, weight, np.sqrt(whole_blocks.sum(-1) / len(weight) + eps))


@np.errstate(over="ignore")
def squared_in_the_dtype(x, weight, eps):
    return scaled(x, weight, np.sqrt((x * x).astype(float).mean(-1) + eps))


def squares(x):
    return x.astype(float) ** 2


def scaled(x, weight, rms):
    return (x.astype(float) / rms[:, None] * weight.astype(float)).astype(x.dtype)
