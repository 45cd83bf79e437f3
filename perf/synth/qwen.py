"""The tensors and keys of qwen3moe and of the hybrids, qwen35moe and qwen4exp."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .spec import Spec, Tensor, Tensors

PLE_HEAD_SIZES = [700_001 + 2 * i for i in range(16)]  # a table of 1 GB; the real one has 28.8 GB


def interleave(counts: Mapping[str, int]) -> list[str]:
    """Spread each type evenly, so that any run of layers has about the whole model's mix."""
    return [kind for _, kind in sorted(((i + 0.5) / n, kind) for kind, n in counts.items() for i in range(n))]


def tensors(s: Spec, layers: int, mtp: bool) -> list[Tensor]:
    out = Tensors([Tensor("token_embd.weight", (s.vocab, s.width), "Q8_0", 1.0)])
    d, (heads, kv_heads, head), (experts, _, ff), hyper = s.width, s.attention, s.moe, s.arch == "qwen4exp"
    matrix, norm = out.matrix, out.norm

    def hyper_connection(name: str, inject: bool = True) -> None:
        norm(f"{name}_norm", 4 * d, 2.0)  # the read gate halves it
        matrix(f"{name}_down", s.hyper, 320, 4 * d)
        matrix(f"{name}_up", s.hyper, 4 * d, 320, gain=2.0)
        if inject:
            matrix(f"{name}_inject", s.hyper, 4, 4 * d)

    matrix("output", s.head, s.vocab, d, gain=2.0)
    if hyper:
        hyper_connection("output_hc", inject=False)
        out.append(Tensor("per_layer_token_embd.weight", (sum(PLE_HEAD_SIZES), 160), "IQ4_NL", 1.0))
    else:
        norm("output_norm", d)
    for i in range(layers + mtp):
        b, dense = f"blk.{i}.", s.dense[i % len(s.dense)]
        gate_up, down = interleave(s.gate_up)[i % s.layers], interleave(s.down)[i % s.layers]
        if hyper:
            hyper_connection(b + "hc_attn")
            hyper_connection(b + "hc_ffn")
        else:
            norm(b + "attn_norm", d)
            norm(b + ("post_attention_norm" if s.gdn_heads else "ffn_norm"), d)
        if hyper and i == 1:
            matrix(b + "ple_key", "Q8_0", 4 * d, d)
            matrix(b + "ple_value", "Q8_0", d, d, gain=0.2)
            matrix(b + "ple_conv1d", "F32", 4 * d, 4, gain=0.1)
            for part in ("key", "query", "conv"):
                norm(f"{b}ple_norm_{part}", 4 * d)
        if s.gdn_heads and i < layers and i % 4 != 3:
            inner, channels = s.gdn_heads * 128, (32 + s.gdn_heads) * 128
            matrix(b + "attn_qkv", dense, channels, d)
            matrix(b + "attn_gate", dense, inner, d)
            matrix(b + "ssm_alpha", s.router, s.gdn_heads, d)
            matrix(b + "ssm_beta", s.router, s.gdn_heads, d)
            matrix(b + "ssm_conv1d", "F32", channels, 4)
            out.append(Tensor(b + "ssm_a", (s.gdn_heads,), "F32", 0.02, -0.2))
            out.append(Tensor(b + "ssm_dt.bias", (s.gdn_heads,), "F32", 1.0))
            norm(b + "ssm_norm", 128, 0.5)
            matrix(b + "ssm_out", dense, d, inner, gain=0.25)
        else:
            matrix(b + "attn_q", dense, heads * head * (2 if s.gdn_heads else 1), d)
            for part in "kv":
                matrix(f"{b}attn_{part}", "Q8_0" if hyper else dense, kv_heads * head, d, gain=0.5)
            for part in "qk":
                norm(f"{b}attn_{part}_norm", head, 1.3)
            matrix(b + "attn_output", dense, d, heads * head, gain=0.4 if s.gdn_heads else 0.2)
            for part, rows in (("q", 512), ("k", 128)) if hyper else ():
                matrix(f"{b}indexer.{part}_proj", "BF16", rows, d)
                norm(f"{b}indexer.{part}_norm", 128)
        matrix(b + "ffn_gate_inp", s.router, experts, d)
        matrix(b + "ffn_gate_exps", gate_up, experts, ff, d)
        matrix(b + "ffn_up_exps", gate_up, experts, ff, d)
        matrix(b + "ffn_down_exps", down, experts, d, ff, gain=0.4)
        if s.gdn_heads:
            matrix(b + "ffn_gate_inp_shexp", "F32", d)
            matrix(b + "ffn_gate_shexp", dense, ff, d)
            matrix(b + "ffn_up_shexp", dense, ff, d)
            matrix(b + "ffn_down_shexp", "IQ4_NL" if hyper else dense, d, ff, gain=0.15)
    if mtp:
        b = f"blk.{layers}.nextn."
        matrix(b + "eh_proj", "Q8_0", d, 2 * d)
        norm(b + "enorm", d)
        norm(b + "hnorm", 4 * d if hyper else d)
        if hyper:
            hyper_connection(b + "hc_head", inject=False)
        else:
            norm(b + "shared_head_norm", d)
    return out


def keys(s: Spec, layers: int, mtp: bool) -> dict[str, Any]:
    (heads, kv_heads, head), (experts, used, ff) = s.attention, s.moe
    found: dict[str, Any] = {
        "block_count": layers + mtp, "context_length": 262144, "embedding_length": s.width, "rope.freq_base": 1e7,
        "attention.head_count": heads, "attention.head_count_kv": kv_heads, "attention.key_length": head,
        "attention.value_length": head, "attention.layer_norm_rms_epsilon": 1e-6,
        "expert_count": experts, "expert_used_count": used, "expert_feed_forward_length": ff,
    }  # fmt: skip
    if s.gdn_heads:
        found |= {
            "expert_shared_feed_forward_length": ff,
            "full_attention_interval": 4,
            "rope.dimension_count": 64,
            "rope.dimension_sections": np.int32([11, 11, 10, 0]),
            "ssm.conv_kernel": 4,
            "ssm.state_size": 128,
            "ssm.group_count": 16,
            "ssm.time_step_rank": s.gdn_heads,
            "ssm.inner_size": s.gdn_heads * 128,
        }
    else:
        found["feed_forward_length"] = 6144
    if s.arch == "qwen4exp":
        found |= {"hyper_connection.count": 4, "hyper_connection.low_rank": 320, "attention.indexer.head_count": 4,
                 "attention.indexer.key_length": 128, "attention.indexer.top_k": 2048,
                 "attention.compress_ratios": np.int32([4 * (i % 4 == 3 or i == layers) for i in range(layers + mtp)]),
                 "ple.layers": np.int32([1]), "ple.ngram_size": 3, "ple.heads_per_ngram": 8, "ple.conv_kernel": 4,
                 "ple.eos_token_id": s.first_special, "embedding_length_per_layer_input": 160,
                 "ple.layer_multipliers": np.uint64([23703573157769, 20109073645365, 8052911324071]),
                 "ple.head_vocab_sizes": np.uint64(PLE_HEAD_SIZES),
                 "ple.head_offsets": np.uint64(np.cumsum([0, *PLE_HEAD_SIZES[:-1]]))}  # fmt: skip
    if mtp:
        found["nextn_predict_layers"] = 1
    return found
