"""The tensors and keys of GLM-4.7-Flash, a deepseek2, as Q4_K_M."""

from __future__ import annotations

import math
from typing import Any

from .spec import Spec, Tensor, Tensors, common_keys, q4_k_m

QUERY_RANK, LATENT, ROTARY = 768, 512, 64
DENSE_LAYERS, DENSE_WIDTH = 1, 10240


def _attention(out: Tensors, s: Spec, layer: int) -> None:
    b, d, (heads, _, head) = f"blk.{layer}.", s.width, s.attention
    plain = head - ROTARY
    out.norm(b + "attn_norm", d)
    out.matrix(b + "attn_q_a", q4_k_m(d), QUERY_RANK, d)
    out.norm(b + "attn_q_a_norm", QUERY_RANK)
    out.matrix(b + "attn_q_b", q4_k_m(QUERY_RANK), heads * head, QUERY_RANK, gain=1.7)
    out.matrix(b + "attn_kv_a_mqa", q4_k_m(d), LATENT + ROTARY, d)
    out.norm(b + "attn_kv_a_norm", LATENT)
    out.matrix(b + "attn_k_b", q4_k_m(plain), heads, LATENT, plain, gain=math.sqrt(plain / LATENT))  # it is transposed
    out.matrix(b + "attn_v_b", q4_k_m(LATENT), heads, head, LATENT, gain=0.5)
    out.matrix(b + "attn_output", q4_k_m(heads * head), d, heads * head, gain=0.2)


def _ffn(out: Tensors, s: Spec, layer: int, suffix: str, hidden: int, *experts: int) -> None:
    for part in ("gate", "up"):
        out.matrix(f"blk.{layer}.ffn_{part}{suffix}", q4_k_m(s.width), *experts, hidden, s.width)
    out.matrix(f"blk.{layer}.ffn_down{suffix}", q4_k_m(hidden, layer, s.layers), *experts, s.width, hidden, gain=0.12)


def tensors(s: Spec, layers: int) -> list[Tensor]:
    out, (experts, _, ff) = Tensors([Tensor("token_embd.weight", (s.vocab, s.width), "Q4_K", 1.0)]), s.moe
    out.matrix("output", "Q6_K", s.vocab, s.width, gain=2.0)
    out.norm("output_norm", s.width)
    for layer in range(layers):
        _attention(out, s, layer)
        out.norm(f"blk.{layer}.ffn_norm", s.width)
        if layer < DENSE_LAYERS:
            _ffn(out, s, layer, "", DENSE_WIDTH)
        else:
            out.matrix(f"blk.{layer}.ffn_gate_inp", "F32", experts, s.width)
            out.floats(f"blk.{layer}.exp_probs_b.bias", experts, std=0.01)
            _ffn(out, s, layer, "_exps", ff, experts)
            _ffn(out, s, layer, "_shexp", ff)
    return out


def keys(s: Spec, layers: int) -> dict[str, Any]:
    return common_keys(s, layers, 202752, 1e-5) | {
        "vocab_size": s.vocab,
        "feed_forward_length": DENSE_WIDTH,
        "leading_dense_block_count": DENSE_LAYERS,
        "attention.q_lora_rank": QUERY_RANK,
        "attention.kv_lora_rank": LATENT,
        "attention.key_length": LATENT + ROTARY,
        "attention.value_length": LATENT,
        "attention.key_length_mla": s.attention[2],
        "attention.value_length_mla": s.attention[2],
        "rope.freq_base": 1e6,
        "rope.dimension_count": ROTARY,
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "expert_gating_func": 2,
        "expert_shared_count": 1,
        "expert_weights_scale": 1.8,
        "expert_weights_norm": True,
    }
