"""The tensors and keys of Inkling-2-Mini, as UD-Q4_K_XL.

Its layers read a softmax mix of normed states, so a small branch is no gentler than a large one. The queries of those
mixes therefore lean towards the embedding, which keeps the routing skewed and the loop from turning chaotic.
The experts add little beside attention: they weigh about the same, so a tie in the router swaps an eighth of their sum.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .spec import Spec, Tensor, Tensors, common_keys, window_pattern

WINDOW, RELATIVE, TAPS = 1024, 16, 4
GATE_RANK = 64  # not published; it gives the file its real size
PADDING_ROWS = 966  # of the embedding and the output
NVFP4_LAYERS = 20  # the later ones' experts are Q8_0
NVFP4_STD = 256.0  # a quantizer makes the largest scale 448, and leaves the rest to `.scale`
EMBEDDING_SCORE = 2.0  # in a mix, where the other states score about 0


def _block_size(layers: int) -> int:
    """The model is four blocks, of which the middle two loop. So is a cut, with shorter ones."""
    return layers // 4


def _query(out: Tensors, s: Spec, name: str, *rows: int) -> None:
    shared = EMBEDDING_SCORE / math.sqrt(s.mix[0] * s.width)
    out.append(Tensor(f"{name}.weight", (*rows, s.width), "F32", 0.1, shared=shared))


def _attention(out: Tensors, s: Spec, layer: int, has_window: bool) -> None:
    b, d, (heads, kv_heads, head) = f"blk.{layer}.", s.width, s.attention
    if layer:
        _query(out, s, b + "attn_res_query", *(() if has_window else (3,)))
    if has_window:
        out.norm(b + "attn_norm", d)
    else:
        for part in "qkv":
            out.norm(f"{b}attn_{part}_inp_norm", d)
        for part in "kv":
            out.matrix(f"{b}attn_{part}_conv_proj", "BF16", kv_heads * TAPS, d, gain=0.5)
    out.matrix(b + "attn_q", "Q8_0", heads * head, d, gain=1.5)
    for part in "kv":
        out.matrix(f"{b}attn_{part}", "Q8_0", kv_heads * head, d, gain=1.8)
        out.matrix(f"{b}attn_{part}_conv", "F32", kv_heads * head, TAPS)
    out.floats(b + "attn_q_clip.weight", heads, head, std=0.05, mean=1.0)
    out.matrix(b + "attn_rel", "Q8_0", heads * RELATIVE, d)
    out.floats(b + "attn_rel_clip.weight", heads, RELATIVE, std=0.05, mean=1.0)
    out.matrix(b + "attn_rel_bias", "F32", WINDOW, RELATIVE, gain=0.5)
    out.matrix(b + "attn_sink_proj", "BF16", heads, d)
    out.matrix(b + "attn_gate", "Q8_0", heads * head, d)
    out.matrix(b + "attn_output", "Q8_0", d, heads * head, gain=0.5)
    out.matrix(b + "attn_post_conv", "F32", d, TAPS)


def _moe(out: Tensors, s: Spec, layer: int) -> None:
    b, d, (experts, _, ff) = f"blk.{layer}.", s.width, s.moe
    _query(out, s, b + "ffn_res_query")
    out.norm(b + "ffn_norm", d)
    out.matrix(b + "ffn_gate_inp", "F32", experts, d)
    out.floats(b + "exp_probs_b.bias", experts, std=0.01)
    for name, rows, columns, gain in (("ffn_gate_up_exps", 2 * ff, d, 1.0), ("ffn_down_exps", d, ff, 0.04)):
        if layer < NVFP4_LAYERS:
            scale = gain / math.sqrt(columns) / NVFP4_STD
            out.append(Tensor(f"{b}{name}.weight", (experts, rows, columns), "NVFP4", NVFP4_STD))
            out.floats(f"{b}{name}.scale", experts, std=0.1 * scale, mean=scale)
        else:
            out.matrix(b + name, "Q8_0", experts, rows, columns, gain=gain)
    out.matrix(b + "ffn_post_conv", "F32", d, TAPS)


def _loop_controls(out: Tensors, s: Spec, layer: int) -> None:
    b, d = f"blk.{layer}.", s.width
    out.floats(b + "loop_msg_query.weight", 4, d, std=0.5)
    for part in ("q", "k", "v", "ffn"):
        out.matrix(f"{b}loop_{part}_ctrl_down", "F32", GATE_RANK, 2 * d)
        for gate in ("gain", "forget"):
            out.matrix(f"{b}loop_{part}_ctrl_{gate}", "F32", d, GATE_RANK, gain=0.1)


def tensors(s: Spec, layers: int) -> list[Tensor]:
    out, block = Tensors([Tensor("token_embd.weight", (s.vocab, s.width), "Q8_0", 1.0)]), _block_size(layers)
    out.norm("token_embd_norm", s.width)
    out.matrix("output", "Q8_0", s.vocab, s.width, gain=2.0)
    out.norm("output_norm", s.width)
    _query(out, s, "output_res_query")
    for layer, has_window in enumerate(window_pattern(layers)):
        _attention(out, s, layer, has_window)
        _moe(out, s, layer)
        if block <= layer < 3 * block:
            _loop_controls(out, s, layer)
    return out


def keys(s: Spec, layers: int) -> dict[str, Any]:
    (heads, kv_heads, head), block = s.attention, _block_size(layers)
    return common_keys(s, layers, 262144, 1e-6) | {
        "vocab_size": s.vocab,
        "vocab_size_unpadded": s.vocab - PADDING_ROWS,
        "attention.head_count": np.full(layers, heads, np.int32),
        "attention.head_count_kv": np.full(layers, kv_heads, np.int32),
        "attention.key_length_swa": head,
        "attention.value_length_swa": head,
        "attention.sliding_window": WINDOW,
        "attention.sliding_window_pattern": window_pattern(layers),
        "attention.relative_length": RELATIVE,
        "attention.relative_extent": WINDOW,
        "attention.qk_clip": math.sqrt(512),
        "attention.relative_clip": 8.0,
        "attention.log_scale_floor": 8192,
        "attention.log_scale_alpha": 0.1,
        "rope.dimension_count": 0,
        "shortconv.l_cache": TAPS,
        "expert_gating_func": 2,
        "expert_weights_scale": 8.0,
        "activation.situ_beta": 4.0,
        "activation.situ_linear_beta": 25.0,
        "final_logit_softcapping": 30.0,
        "attn_res.block_size": block,
        "loop.start": block,
        "loop.end": 3 * block,
        "loop.count": 3,
        "loop.gate_rank": GATE_RANK,
        "loop.varying": False,
    }
