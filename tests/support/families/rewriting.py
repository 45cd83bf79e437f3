"""The same model as another writer would store it. Each function changes a pair, and returns it."""

import re

import numpy as np
import torch

from tests.support.files import Blocks

F8_E4M3 = 43
_SCALABLE = re.compile(r"(blk\.\d+\.(attn_(q|k|v|qkv|gate|output|q_a|q_b|kv_a_mqa)|ssm_(out|alpha|beta)|"
                       r"ffn_(gate|up|down|gate_up)(_exps|_shexp)?)|output)\.weight")  # fmt: skip


def with_keys(pair, changes):
    """The keys are without the architecture's prefix, and None removes one."""
    keys = pair.contents.keys
    for key, value in changes.items():
        name = f"{keys['general.architecture']}.{key}"
        if value is None:
            del keys[name]
        else:
            keys[name] = value
    return pair


def with_all_experts_chosen(pair):
    """No rounding can then change the choice, which would move some rows far more than the rounding itself."""
    keys = pair.contents.keys
    count = keys[f"{keys['general.architecture']}.expert_count"]
    for holder in [pair.model.config, *pair.model.modules()]:
        for name in {"top_k", "top_k_experts"} & set(vars(holder)):
            setattr(holder, name, count)
    return with_keys(pair, {"expert_used_count": count})


def merged(pair):
    """New conversions of the hybrids merge the matrices that share an input."""
    tensors = pair.contents.tensors
    merges = {
        "blk.0.attn_qkv_gate": "attn_qkv attn_gate", "blk.0.ssm_beta_alpha": "ssm_beta ssm_alpha",
        "blk.1.attn_qkv": "attn_q attn_k attn_v",
    }  # fmt: skip
    for stem, parts in merges.items():
        tensors[f"{stem}.weight"] = np.concatenate([tensors.pop(f"{stem[:6]}{part}.weight") for part in parts.split()])
    return pair


def scaled(pair):
    """Each matrix is divided by a `.scale` of its own, and has an `.input_scale` that must change nothing."""
    tensors, rng = pair.contents.tensors, np.random.default_rng(0)
    for name in list(filter(_SCALABLE.fullmatch, tensors)):
        stem, weight = name.removesuffix(".weight"), tensors[name]
        if f"{stem}.scale" in tensors:
            continue
        scale = np.exp2(rng.uniform(-3, 2, len(weight) if weight.ndim == 3 else 1)).astype(np.float32)
        tensors[name] = weight / scale.reshape(-1, *[1] * (weight.ndim - 1))
        tensors |= {f"{stem}.scale": scale, f"{stem}.input_scale": 3 + scale}
    return pair


def with_fp8_ngram_table(pair):
    """The model's table is rounded by torch's own FP8 type."""
    table, scale = pair.model.model.layers[0].ple.ple_embedding.ngram_embedding.weight, 0.003
    codes = (table / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    table.copy_(codes.float() * scale)
    pair.contents.tensors |= {
        "per_layer_token_embd.weight": Blocks(F8_E4M3, tuple(table.shape), codes.view(torch.uint8).numpy()),
        "per_layer_token_embd.scale": np.float32([scale]),
    }
    return pair


def as_ollama_writes(pair):
    tensors = pair.contents.tensors
    tensors["blk.0.ssm_dt"] = tensors.pop("blk.0.ssm_dt.bias")
    keys = {
        "attention.head_count_kv": [0, pair.model.config.num_key_value_heads], "rope.dimension_sections": [3, 3, 2],
        "feed_forward_length": 0, "ssm.v_head_reordered": True, "rope.mrope_interleaved": True,
    }  # fmt: skip
    return with_keys(pair, keys)


def with_vision_and_mtp_inside(pair):
    """One of Ollama's blobs holds the whole checkpoint. The patch embedding has four dimensions."""
    shapes = {
        "v.patch_embed.weight": (6, 2, 4, 4), "v.pos_embed.weight": (9, 32), "v.blk.0.attn_q.weight": (32, 32),
        "v.blk.0.attn_q.bias": (32,), "v.merger.linear_fc1.weight": (64, 32), "mm.0.weight": (64, 32),
        "mtp.fc.weight": (64, 128), "mtp.norm.weight": (64,), "mtp.layers.0.attn_q.weight": (192, 64),
    }  # fmt: skip
    pair.contents.tensors |= {name: np.ones(shape, np.float16) for name, shape in shapes.items()}
    return with_keys(pair, {"vision.block_count": 1, "vision.embedding_length": 32, "image_token_id": 330})
