"""The tensors and keys of Gemma 4 26B-A4B, as Q4_K_M. Every branch ends in a norm, whose weights keep it small."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .spec import Spec, Tensor, Tensors, common_keys, q4_k_m, window_pattern

FULL_KV_HEADS, FULL_HEAD = 2, 512  # of the layers without a window
DENSE_WIDTH = 2112


def _attention(out: Tensors, s: Spec, layer: int, has_window: bool) -> None:
    b, d, heads = f"blk.{layer}.", s.width, s.attention[0]
    kv_heads, head = s.attention[1:] if has_window else (FULL_KV_HEADS, FULL_HEAD)
    out.norm(b + "attn_norm", d)
    out.matrix(b + "attn_q", q4_k_m(d), heads * head, d)
    out.matrix(b + "attn_k", q4_k_m(d), kv_heads * head, d)
    if has_window:
        windows = window_pattern(s.layers)
        out.matrix(b + "attn_v", q4_k_m(d, windows[:layer].sum(), windows.sum()), kv_heads * head, d)
    for part in "qk":
        out.norm(f"{b}attn_{part}_norm", head, 1.3 / head**0.25)  # the softmax has no scale of its own
    out.matrix(b + "attn_output", q4_k_m(heads * head), d, heads * head)
    out.norm(b + "post_attention_norm", d, 0.05)


def _ffns(out: Tensors, s: Spec, layer: int) -> None:
    b, d, (experts, _, ff) = f"blk.{layer}.", s.width, s.moe
    for name in ("ffn_norm", "post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2"):
        out.norm(b + name, d)
    for part in ("gate", "up"):
        out.matrix(f"{b}ffn_{part}", q4_k_m(d), DENSE_WIDTH, d)
    out.matrix(b + "ffn_down", q4_k_m(DENSE_WIDTH, layer, s.layers), d, DENSE_WIDTH)
    out.matrix(b + "ffn_gate_inp", "F32", experts, d)
    out.floats(b + "ffn_gate_inp.scale", d, std=0.05 * math.sqrt(d), mean=math.sqrt(d))
    out.matrix(b + "ffn_gate_up_exps", q4_k_m(d), experts, 2 * ff, d)
    out.matrix(b + "ffn_down_exps", q4_k_m(ff, layer, s.layers), experts, d, ff)
    out.floats(b + "ffn_down_exps.scale", experts, std=0.05, mean=1.0)
    out.norm(b + "post_ffw_norm", d, 0.1)
    out.floats(b + "layer_output_scale.weight", 1, std=0.01, mean=1.0)


def tensors(s: Spec, layers: int) -> list[Tensor]:
    out = Tensors([Tensor("token_embd.weight", (s.vocab, s.width), "Q6_K", 1 / math.sqrt(s.width))])
    # The embedding is the output too. Without random signs here, every token would predict itself with certainty.
    out.floats("output_norm.weight", s.width, std=2.0)
    divisors = (1.0,) * (FULL_HEAD // 8) + (1e30,) * (3 * FULL_HEAD // 8)
    out.append(Tensor("rope_freqs.weight", (len(divisors),), "F32", 0.0, values=divisors))
    for layer, has_window in enumerate(window_pattern(layers)):
        _attention(out, s, layer, has_window)
        _ffns(out, s, layer)
    return out


def keys(s: Spec, layers: int) -> dict[str, Any]:
    (_, kv_heads, head), windows = s.attention, window_pattern(layers)
    return common_keys(s, layers, 262144, 1e-6) | {
        "feed_forward_length": DENSE_WIDTH,
        "attention.head_count_kv": np.where(windows, kv_heads, FULL_KV_HEADS).astype(np.int32),
        "attention.key_length": FULL_HEAD,
        "attention.value_length": FULL_HEAD,
        "attention.key_length_swa": head,
        "attention.value_length_swa": head,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": windows,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "rope.dimension_count": FULL_HEAD,
        "rope.dimension_count_swa": head,
        "final_logit_softcapping": 30.0,
    }
