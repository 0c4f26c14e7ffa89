"""Every signature of `verify --kernel`, by transformers' Llama code."""

import torch
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama


def rms_norm(x, weight, eps):
    norm = llama.LlamaRMSNorm(len(weight), eps)
    norm.weight = torch.nn.Parameter(weight)
    return norm(x)


def add_rms_norm(x, residual, weight, eps):
    return rms_norm(residual + x, weight, eps), residual + x


def gated_rms_norm(x, gate, weight, eps):
    return rms_norm(x, weight, eps) * torch.nn.functional.silu(gate)


def rms_norm_quant(x, weight, eps):
    norm = rms_norm(x, weight, eps).float()
    scale = norm.abs().amax(-1, keepdim=True) / 448
    return (norm / scale).to(torch.float8_e4m3fn), scale


def add_rms_norm_quant(x, residual, weight, eps):
    return *rms_norm_quant(residual + x, weight, eps), residual + x


def rope(x, positions, base):
    return rope_qk(x, x, positions, base)[0]


def rope_qk(q, k, positions, base):
    parameters = {"rope_type": "default", "rope_theta": base}
    angles = llama.LlamaRotaryEmbedding(
        LlamaConfig(head_dim=q.shape[-1], rope_parameters=parameters)
    )
    return llama.apply_rotary_pos_emb(q, k, *angles(q, positions))


def rms_norm_rope(x, weight, positions, base, eps):
    return rope(rms_norm(x, weight, eps), positions, base)


def rms_norm_rope_qk(q, k, q_weight, k_weight, positions, base, eps):
    return rope_qk(rms_norm(q, q_weight, eps), rms_norm(k, k_weight, eps), positions, base)
