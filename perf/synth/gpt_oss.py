"""The tensors and keys of gpt-oss, with MXFP4 experts and the other matrices in Q8_0."""

from __future__ import annotations

from typing import Any

from .spec import Spec, Tensor, Tensors, common_keys


def tensors(s: Spec, layers: int) -> list[Tensor]:
    d, (heads, kv_heads, head), (experts, _, ff) = s.width, s.attention, s.moe
    out = Tensors([Tensor("token_embd.weight", (s.vocab, d), "Q8_0", 1.0)])

    def biased(name: str, kind: str, *shape: int, gain: float = 1.0) -> None:
        out.matrix(name, kind, *shape, gain=gain)
        out.floats(f"{name}.bias", *shape[:-1], std=0.05 * gain)

    out.matrix("output", "Q8_0", s.vocab, d, gain=2.0)
    out.norm("output_norm", d)
    for layer in range(layers):
        b = f"blk.{layer}."
        out.norm(b + "attn_norm", d)
        biased(b + "attn_q", "Q8_0", heads * head, d)
        biased(b + "attn_k", "Q8_0", kv_heads * head, d)
        biased(b + "attn_v", "Q8_0", kv_heads * head, d, gain=0.5)
        biased(b + "attn_output", "Q8_0", d, heads * head, gain=0.2)
        out.floats(b + "attn_sinks.weight", heads, std=1.0, mean=2.0)
        out.norm(b + "post_attention_norm", d)
        biased(b + "ffn_gate_inp", "F32", experts, d)
        biased(b + "ffn_gate_exps", "MXFP4", experts, ff, d)
        biased(b + "ffn_up_exps", "MXFP4", experts, ff, d)
        biased(b + "ffn_down_exps", "MXFP4", experts, d, ff, gain=0.2)
    return out


def keys(s: Spec, layers: int) -> dict[str, Any]:
    return common_keys(s, layers, 131072, 1e-5) | {
        "feed_forward_length": s.moe[2],
        "attention.sliding_window": 128,
        "rope.freq_base": 1.5e5,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
        # The real model's is false, which llama.cpp ignores. That would count against its accuracy.
        "rope.scaling.yarn_truncate": True,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
    }
