"""Every signature of `verify --kernel`, in float64 with one rounding."""

import numpy as np


def rms_norm(x, weight, eps):
    return normalized(x, weight, eps).astype(x.dtype)


def add_rms_norm(x, residual, weight, eps):
    summed = x + residual
    return rms_norm(summed, weight, eps), summed


def gated_rms_norm(x, gate, weight, eps):
    gate = gate.astype(np.float64)
    return (normalized(x, weight, eps) * gate / (1 + np.exp(-gate))).astype(x.dtype)


def rms_norm_quant(x, weight, eps):
    norm = normalized(x, weight, eps)
    scale = (np.abs(norm).max(axis=-1, keepdims=True) / 448).astype(np.float32)
    return (norm / scale).astype("float8_e4m3fn"), scale


def add_rms_norm_quant(x, residual, weight, eps):
    return *rms_norm_quant(x + residual, weight, eps), x + residual


def rope(x, positions, base):
    return rotated(x, positions, base).astype(x.dtype)


def rope_qk(q, k, positions, base):
    return rope(q, positions, base), rope(k, positions, base)


def rms_norm_rope(x, weight, positions, base, eps):
    return rotated(normalized(x, weight, eps), positions, base).astype(x.dtype)


def rms_norm_rope_qk(q, k, q_weight, k_weight, *rest):
    return rms_norm_rope(q, q_weight, *rest), rms_norm_rope(k, k_weight, *rest)


def normalized(x, weight, eps):
    x = x.astype(np.float64)
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * weight.astype(np.float64)


def rotated(x, positions, base):
    a, b = np.split(x.astype(np.float64), 2, axis=-1)
    angles = positions[:, None, :, None] * base ** -np.linspace(0, 1, a.shape[-1], endpoint=False)
    pairs = (a + 1j * b) * np.exp(1j * angles)
    return np.concatenate([pairs.real, pairs.imag], axis=-1)
