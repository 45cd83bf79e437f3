"""Each family's tiny model and its file. The keywords choose among the forms that the converter writes."""

import numpy as np
import torch
import transformers

from tests.support.checkpoints import VOCABULARY
from tests.support.families.converting import (
    Pair,
    named,
    paired,
    quantized,
    random_nvfp4,
    renamed,
    scaling_keys,
    seeded,
    with_gate_and_up_apart,
)
from tests.support.hybrids import hybrid_contents, hybrid_model

# The host's kernels are compiled for each head size, so there are few.
WINDOW, HEAD_SIZE, LATENT, ROTARY = 12, 32, 64, 32
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 6,
    "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "bos_token_id": None, "eos_token_id": None,
    "pad_token_id": None,
}  # fmt: skip
_HEADS = {"num_key_value_heads": 2, "head_dim": HEAD_SIZE}
_SHARED_EXPERTS = {
    "intermediate_size": 96, "moe_intermediate_size": 32, "n_routed_experts": 6, "num_experts_per_tok": 2,
    "n_shared_experts": 1, "routed_scaling_factor": 1.8, "norm_topk_prob": True, "n_group": 1, "topk_group": 1,
}  # fmt: skip


def _rope(scaling, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0} | others | (scaling or {})}


def _rope_keys(rope):
    return {"rope.freq_base": rope["rope_theta"]} | scaling_keys(rope)


def _attention_keys(config):
    return _rope_keys(config.rope_parameters) | {
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
    }


def _expert_keys(count, used, width):
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width}


def _shared_expert_keys(config, dense_layers):
    keys = _expert_keys(config.n_routed_experts, config.num_experts_per_tok, config.moe_intermediate_size) | {
        "feed_forward_length": config.intermediate_size, "leading_dense_block_count": dense_layers,
        "expert_shared_count": config.n_shared_experts, "expert_weights_scale": config.routed_scaling_factor,
        "expert_group_count": config.n_group, "expert_group_used_count": config.topk_group, "expert_gating_func": 2,
    }  # fmt: skip
    return keys | ({"expert_weights_norm": True} if config.norm_topk_prob else {})


def hybrid(architecture, scaling=None, reordered=True, **changes):
    model = hybrid_model(architecture, scaling=scaling, **changes)
    contents = hybrid_contents(model, architecture, reordered)
    contents.keys |= {
        f"{architecture}.{key}": value for key, value in scaling_keys(model.config.rope_parameters).items()
    }
    return Pair(model, contents)


def qwen3next(scaling=None, ssm_in=False):
    """Old files have `ssm_in`, which is the checkpoint's matrix: each key head's q, k, v and z in turn."""
    model, contents = hybrid("qwen3next", scaling, reordered=False)
    contents.keys |= {"qwen3next.feed_forward_length": 80, "qwen3next.attention.recurrent_layers": [True, False]}
    for block in named(contents.tensors, "ffn_gate_up_exps.weight"):
        gate, up = np.split(contents.tensors.pop(f"{block}ffn_gate_up_exps.weight"), 2, axis=1)
        contents.tensors |= {f"{block}ffn_gate_exps.weight": gate.copy(), f"{block}ffn_up_exps.weight": up.copy()}
    if not ssm_in:
        config = model.config
        heads, size = config.linear_num_key_heads, config.linear_key_head_dim
        values = config.linear_num_value_heads // heads * size
        by_head = torch.from_numpy(contents.tensors.pop("blk.0.ssm_in.weight")).unflatten(0, (heads, -1))
        *qkv, z = (part.flatten(0, 1) for part in by_head.split([size, size, values, values], dim=1))
        contents.tensors |= {"blk.0.attn_qkv.weight": torch.cat(qkv).numpy(), "blk.0.attn_gate.weight": z.numpy()}
    return Pair(model, contents)


def qwen3moe(scaling=None):
    experts = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    model = seeded(config := transformers.Qwen3MoeConfig(**_SIZES, **_HEADS, **_rope(scaling), **experts))
    keys = _attention_keys(config) | _expert_keys(5, 2, 32)
    return paired(model, "qwen3moe", keys, with_gate_and_up_apart(renamed(model)))


def glm4moe(scaling=None, head_norms=False, mtp=False, **changes):
    sizes = _SIZES | _HEADS | _SHARED_EXPERTS | _rope(scaling, partial_rotary_factor=0.5) | {"num_hidden_layers": 3}
    config = transformers.Glm4MoeConfig(**sizes | changes, attention_bias=True, use_qk_norm=head_norms)
    model = seeded(config)
    keys = _attention_keys(config) | _shared_expert_keys(config, config.first_k_dense_replace)
    keys |= {"rope.dimension_count": HEAD_SIZE // 2, "nextn_predict_layers": int(mtp)}
    tensors = with_gate_and_up_apart(renamed(model, {"post_attention_layernorm": "post_attention_norm"}))
    if mtp:
        keys["block_count"] = 4
        tensors |= {name.replace("blk.2.", "blk.3."): weight for name, weight in tensors.items()}
        shapes = dict.fromkeys(["enorm", "hnorm", "shared_head_norm"], (64,)) | {"eh_proj": (64, 128)}
        shapes |= dict.fromkeys(["embed_tokens", "shared_head_head"], (VOCABULARY, 64))
        tensors |= {f"blk.3.nextn.{stem}.weight": torch.randn(shape) for stem, shape in shapes.items()}
    return paired(model, "glm4moe", keys, tensors)


def minimax_m2(scaling=None):
    experts = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32}
    config = transformers.MiniMaxM2Config(**_SIZES, **_HEADS, **_rope(scaling, partial_rotary_factor=0.5), **experts)
    model = seeded(config)
    keys = _attention_keys(config) | _expert_keys(6, 2, 32)
    keys |= {"feed_forward_length": 32, "expert_gating_func": 2, "rope.dimension_count": HEAD_SIZE // 2}
    tensors = with_gate_and_up_apart(renamed(model, {"mlp.e_score_correction_bias": "exp_probs_b.bias"}))
    return paired(model, "minimax-m2", keys, tensors)


def deepseek2(kind="Glm4MoeLite", scaling=None, attn_kv_b=False, **changes):
    """`kind` names the class of transformers. Old files have `attn_kv_b`, and no `_mla` keys."""
    sizes = _SIZES | _SHARED_EXPERTS | _rope(scaling) | {
        "num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 40, "kv_lora_rank": LATENT,
        "qk_rope_head_dim": ROTARY, "qk_nope_head_dim": 48, "v_head_dim": 24, "first_k_dense_replace": 1,
    }  # fmt: skip
    model = seeded(config := getattr(transformers, f"{kind}Config")(**sizes | changes))
    plain, heads = config.qk_nope_head_dim, config.num_attention_heads
    keys = _rope_keys(config.rope_parameters) | _shared_expert_keys(config, config.first_k_dense_replace)
    keys |= {"vocab_size": config.vocab_size, "attention.kv_lora_rank": LATENT, "rope.dimension_count": ROTARY}
    if config.q_lora_rank:
        keys["attention.q_lora_rank"] = config.q_lora_rank
    if kind == "DeepseekV2":  # its files are older than these keys, and it routes by softmax
        keys = {key: value for key, value in keys.items() if not key.startswith(("expert_gating", "expert_group"))}
    names = {
        "q_a_proj": "q_a", "q_a_layernorm": "q_a_norm", "q_b_proj": "q_b", "kv_a_proj_with_mqa": "kv_a_mqa",
        "kv_a_layernorm": "kv_a_norm", "kv_b_proj": "kv_b",
    }  # fmt: skip
    tensors = renamed(model, {f"self_attn.{theirs}": f"attn_{ours}" for theirs, ours in names.items()})
    lengths = {"head_count_kv": heads, "key_length": plain + ROTARY, "value_length": config.v_head_dim}
    if not attn_kv_b:
        lengths = {
            "head_count_kv": 1, "key_length": LATENT + ROTARY, "value_length": LATENT,
            "key_length_mla": plain + ROTARY, "value_length_mla": config.v_head_dim,
        }  # fmt: skip
        for block in named(tensors, "attn_kv_b.weight"):
            by_head = tensors.pop(f"{block}attn_kv_b.weight").unflatten(0, (heads, -1))
            tensors |= {f"{block}attn_k_b.weight": by_head[:, :plain].mT, f"{block}attn_v_b.weight": by_head[:, plain:]}
    keys |= {f"attention.{key}": value for key, value in lengths.items()}
    return paired(model, "deepseek2", keys, with_gate_and_up_apart(tensors), config.vocab_size)


def gpt_oss(truncate=False, expert_type=None):
    yarn = YARN | {"truncate": truncate, "beta_fast": 32.0, "beta_slow": 1.0}
    experts = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32}
    config = transformers.GptOssConfig(**_SIZES, **_HEADS, **_rope(yarn), **experts, sliding_window=WINDOW)
    # The biases carry some gates and ups past the clamp at 7, and the small down projection makes up for them.
    model = seeded(config, {"gate_up_proj_bias": (0, 4), "experts.down_proj": (0, 0.02), "sinks": (1, 1)})
    keys = _attention_keys(config) | _expert_keys(6, 2, 32)
    keys |= {"feed_forward_length": 32, "attention.sliding_window": WINDOW}
    names = {
        "post_attention_layernorm": "post_attention_norm", "self_attn.sinks": "attn_sinks",
        "mlp.router": "ffn_gate_inp", "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    }  # fmt: skip
    tensors = renamed(model, names)
    for block in named(tensors, "ffn_down_exps.weight"):  # the checkpoint's are transposed, and gates and ups alternate
        weight, bias = tensors.pop(f"{block}ffn_gate_up_exps.weight").mT, tensors.pop(f"{block}ffn_gate_up_exps.bias")
        matrices = {"gate": weight[:, ::2], "up": weight[:, 1::2], "down": tensors[f"{block}ffn_down_exps.weight"].mT}
        for part, matrix in matrices.items():
            tensors[f"{block}ffn_{part}_exps.weight"] = quantized(matrix, expert_type) if expert_type else matrix
        tensors |= {f"{block}ffn_gate_exps.bias": bias[:, ::2], f"{block}ffn_up_exps.bias": bias[:, 1::2]}
    return paired(model, "gpt-oss", keys, tensors)


def gemma4(layers=("sliding_attention", "sliding_attention", "full_attention")):
    full_size, rotated = 2 * HEAD_SIZE, HEAD_SIZE // 4
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 9000.0},
    }
    config = transformers.Gemma4TextConfig(
        **_SIZES | _HEADS | {"num_hidden_layers": len(layers), "num_attention_heads": 4}, layer_types=list(layers),
        rope_parameters=rope, sliding_window=WINDOW, global_head_dim=full_size, num_global_key_value_heads=1,
        attention_k_eq_v=True, intermediate_size=96, enable_moe_block=True, num_experts=6, top_k_experts=2,
        moe_intermediate_size=32, hidden_size_per_layer_input=0, final_logit_softcapping=3.0,
    )  # fmt: skip
    # The scores are not divided by the root of the head size, so the queries are small.
    spreads = {"q_norm.weight": (0.15, 0.03), "layer_scalar": (0.8, 0.1), "per_expert_scale": (1, 0.3)}
    spreads |= dict.fromkeys(["post_attention_layernorm.weight", "post_feedforward_layernorm.weight"], (0.4, 0.1))
    model = seeded(config, spreads)
    is_windowed = [layer == "sliding_attention" for layer in layers]
    keys = _expert_keys(6, 2, 32) | {
        "feed_forward_length": 96, "final_logit_softcapping": 3.0, "embedding_length_per_layer_input": 0,
        "attention.head_count_kv": [2 if windowed else 1 for windowed in is_windowed], "attention.shared_kv_layers": 0,
        "attention.sliding_window": WINDOW, "attention.sliding_window_pattern": is_windowed,
        "rope.freq_base": 9000.0, "rope.freq_base_swa": 500.0,
    }  # fmt: skip
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: full_size, f"{key}_swa": HEAD_SIZE}
    names = {
        "post_attention_layernorm": "post_attention_norm", "pre_feedforward_layernorm": "ffn_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2", "layer_scalar": "layer_output_scale",
        **{f"post_feedforward_layernorm{end}": f"post_ffw_norm{end}" for end in ("", "_1", "_2")},
        "router.proj": "ffn_gate_inp", "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps", "experts.down_proj": "ffn_down_exps",
    }  # fmt: skip
    divisors = torch.tensor([1.0] * rotated + [1e30] * (full_size // 2 - rotated))
    return paired(model, "gemma4", keys, renamed(model, names) | {"rope_freqs.weight": divisors})


_INKLING_NAMES = {
    "embed_tokens.embed_norm": "token_embd_norm", "final_input.query": "output_res_query",
    "attention_input.query": "attn_res_query", "mlp_input.query": "ffn_res_query", "message_input.query": "messages",
    **{f"self_attn.{part}_proj.linear": f"attn_{part}" for part in "qkv"},
    **{f"{part}_input_layernorm": f"attn_{part}_inp_norm" for part in "qkv"},
    **{f"self_attn.{part}_proj.sconv.conv1d": f"attn_{part}_conv" for part in "kv"},
    **{f"self_attn.{part}_proj.sconv.static_weight": f"attn_{part}_conv" for part in "kv"},
    **{f"self_attn.{part}_proj.sconv.weight_proj": f"attn_{part}_conv_proj" for part in "kv"},
    "self_attn.q_proj.norm.scale": "attn_q_clip", "self_attn.sink_proj": "attn_sink_proj",
    "self_attn.o_proj.gate_proj": "attn_gate", "self_attn.o_proj.linear": "attn_output",
    "self_attn.relative_position_bias.proj": "attn_rel_bias", "self_attn.relative_position_bias.linear": "attn_rel",
    "self_attn.relative_position_bias.norm.scale": "attn_rel_clip",
    "post_attention_convolution.conv1d": "attn_post_conv", "post_mlp_convolution.conv1d": "ffn_post_conv",
    **{
        f"{theirs}_message_gate.{their_part}_proj": f"loop_{ours}_ctrl_{part}"
        for theirs, ours in [("q", "q"), ("k", "k"), ("v", "v"), ("mlp", "ffn")]
        for their_part, part in [("down", "down"), ("forget_gate", "forget"), ("message_gate", "gain")]
    },
}  # fmt: skip


def inkling2_loop(pattern="WFWFWFW", block=2, loop=(2, 6), passes=3, expert_types=None, **changes):
    """In `pattern`, W is a layer with a window and F a full one. `expert_types` has a type for each layer."""
    padded, (start, end) = VOCABULARY + 21, loop
    sizes = _SIZES | _HEADS | {
        "vocab_size": padded, "unpadded_vocab_size": VOCABULARY, "num_hidden_layers": len(pattern),
        "layer_types": ["hybrid_sliding" if letter == "W" else "hybrid" for letter in pattern],
        "swa_num_attention_heads": 6, "swa_num_key_value_heads": 2, "swa_head_dim": HEAD_SIZE,
        "sliding_window_size": WINDOW, "rel_extent": 20, "log_scaling_n_floor": 8, "log_scaling_alpha": 0.2,
        # About half of the vectors are longer than their clip.
        "qk_l2_clip_threshold": 4.0, "rel_l2_clip_threshold": 3.5, "mlp_gate_softcap": 1.5, "mlp_up_softcap": 2.5,
        "final_logit_softcapping": 3.0, "n_routed_experts": 4, "num_experts_per_tok": 2, "route_scale": 2.5,
        "moe_intermediate_size": 64, "n_layers_per_attn_res_block": block, "loop_layer_index_start": start,
        "loop_layer_index_end": end, "loop_num_passes": passes, "loop_gate_rank": 16,
    }  # fmt: skip
    spreads = {
        "query": (0, 0.4), "q_proj.norm.scale": (0.7, 0.15), "bias.norm.scale": (0.9, 0.2), "bias.proj": (0, 0.1),
        "experts.down_proj": (0, 0.03),
        "conv1d.weight": (0, 0.4), "static_weight": (0, 0.4), "weight_proj.weight": (0, 0.04),
        "forget_gate_proj.weight": (0, 0.1), "message_gate_proj.weight": (0, 0.1),
    }  # fmt: skip
    model = seeded(config := transformers.Inkling2LoopTextConfig(**sizes | changes), spreads)
    tensors = renamed(model, _INKLING_NAMES)
    for name, weight in tensors.items():
        if name.endswith("_conv.weight"):  # the taps of a dynamic one are listed by their lag
            tensors[name] = weight.squeeze(1) if weight.ndim == 3 else weight.flip(0).T
        elif name.endswith("attn_rel_bias.weight"):
            tensors[name] = weight.T
    for layer, queries in enumerate(tensors.pop("messages.weight"), start):
        tensors[f"blk.{layer}.loop_msg_query.weight"] = queries
    # These rows would be the likeliest tokens half of the time, if they were not dropped.
    tensors["output.weight"] = torch.cat([tensors["output.weight"], torch.randn(padded - VOCABULARY, 64)])
    for layer, kind in enumerate(expert_types or ()):
        for stem in (f"blk.{layer}.ffn_gate_up_exps", f"blk.{layer}.ffn_down_exps"):
            tensors |= _scaled_experts(stem, tensors[f"{stem}.weight"], kind)

    def by_layer(key):
        return [getattr(config, f"swa_{key}" if letter == "W" else key) for letter in pattern]

    keys = _expert_keys(config.n_routed_experts, config.num_experts_per_tok, config.moe_intermediate_size) | {
        "attention.head_count": by_layer("num_attention_heads"),
        "attention.head_count_kv": by_layer("num_key_value_heads"),
        "attention.key_length": config.head_dim, "attention.value_length": config.head_dim,
        "attention.key_length_swa": config.swa_head_dim, "attention.value_length_swa": config.swa_head_dim,
        "attention.sliding_window": WINDOW, "attention.sliding_window_pattern": [letter == "W" for letter in pattern],
        "attention.relative_length": config.d_rel, "attention.relative_extent": config.rel_extent,
        "attention.qk_clip": config.qk_l2_clip_threshold, "attention.relative_clip": config.rel_l2_clip_threshold,
        "attention.log_scale_floor": config.log_scaling_n_floor, "attention.log_scale_alpha": config.log_scaling_alpha,
        "vocab_size": padded, "vocab_size_unpadded": VOCABULARY, "rope.dimension_count": 0,
        "shortconv.l_cache": config.conv_kernel_size, "attn_res.block_size": block,
        "expert_gating_func": 2, "expert_weights_scale": config.route_scale,
        "activation.situ_beta": config.mlp_gate_softcap, "activation.situ_linear_beta": config.mlp_up_softcap,
        "final_logit_softcapping": config.final_logit_softcapping, "loop.start": start, "loop.end": end,
        "loop.count": passes, "loop.gate_rank": config.loop_gate_rank, "loop.varying": False,
    }  # fmt: skip
    return paired(model, "inkling2_loop", keys, tensors)


def _scaled_experts(stem, weight, kind):
    """A type with a star has a scale for each expert, as NVFP4 always does. The model's weights take it in."""
    if kind != "NVFP4" and not kind.endswith("*"):
        return {f"{stem}.weight": quantized(weight, kind)}
    deviation = weight.std()
    blocks = random_nvfp4(weight) if kind == "NVFP4" else quantized(weight, kind.removesuffix("*"))
    scale = (0.5 + torch.rand(len(weight))) * deviation / weight.std()
    weight *= scale[:, None, None]
    return {f"{stem}.weight": blocks, f"{stem}.scale": scale, f"{stem}.input_scale": 3 + torch.rand(len(weight))}
