"""Tiny hybrids from a seed, with transformers as the oracle, and their GGUF as llama.cpp's converter writes it."""

import copy
import re
from typing import NamedTuple

import numpy as np
import torch
import transformers

from tests.support.checkpoints import VOCABULARY, vocabulary_keys
from tests.support.files import Contents

HYBRIDS = ("qwen35moe", "qwen4exp")
NGRAM_END = 77
# Awkward on purpose: few of these are powers of two.
_KEY_HEADS, _HEADS, _SIZE, _STREAMS, _RATIO, _INDEXER_HEADS = 2, 4, 24, 3, 3, 12
_NAMES = {
    "embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv", "linear_attn.in_proj_z": "attn_gate", "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha", "linear_attn.conv1d": "ssm_conv1d", "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt", "linear_attn.norm": "ssm_norm", "linear_attn.out_proj": "ssm_out",
    "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output", "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm",
    "self_attn.indexer.index_qk_proj": "indexer.q_proj", "self_attn.indexer.q_layernorm": "indexer.q_norm",
    "self_attn.indexer.k_layernorm": "indexer.k_norm",
    "mlp.gate": "ffn_gate_inp", "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps", "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba",
    "ple.ple_embedding.ngram_embedding": "per_layer_token_embd", "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value", "ple.conv1d": "ple_conv1d",
    **{f"ple.norm_{part}": f"ple_norm_{part}" for part in ("key", "query", "conv")},
    **{
        f"{theirs}.{their_part}": f"{ours}_{part}"
        for theirs, ours in [
            ("attn_hyper_connection", "hc_attn"), ("mlp_hyper_connection", "hc_ffn"),
            ("hyper_connection_mixer", "output_hc"),
        ]
        for their_part, part in [
            ("hc_norm", "norm"), ("input_mix_weight_down", "down"), ("input_mix_weight_up", "up"),
            ("block_inject_weight", "inject"),
        ]
    },
}  # fmt: skip


def hybrid_model(architecture, layers=("linear_attention", "full_attention"), seed=0, scaling=None, **changes):
    """`scaling` has further RoPE parameters."""
    rope = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    if architecture == "qwen3next":
        del rope["mrope_section"]
    sizes = {
        "vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": len(layers), "num_attention_heads": 3,
        "num_key_value_heads": 1, "head_dim": 32, "linear_key_head_dim": _SIZE, "linear_value_head_dim": _SIZE,
        "linear_num_key_heads": _KEY_HEADS, "linear_num_value_heads": _HEADS, "layer_types": list(layers),
        "rope_parameters": rope | (scaling or {}), "max_position_embeddings": 2048, **changes,
    }  # fmt: skip
    experts = {
        "moe_intermediate_size": 32, "shared_expert_intermediate_size": 40, "num_experts": 3, "num_experts_per_tok": 2,
    }  # fmt: skip
    if architecture == "qwen35":
        config = transformers.Qwen3_5TextConfig(**sizes, intermediate_size=96)
    elif architecture == "qwen35moe":
        config = transformers.Qwen3_5MoeTextConfig(**sizes, **experts)
    elif architecture == "qwen3next":
        config = transformers.Qwen3NextConfig(**sizes, **experts)
    else:  # with so many of the indexer's heads, no two scores are both zero
        config = transformers.Qwen4ExpTextConfig(
            **sizes, **experts, hc_count=_STREAMS, hc_lowrank=8, output_gate_type="sigmoid", eos_token_id=NGRAM_END,
            ple_layer_ids=[1] * (len(layers) > 1), heads_per_ngram=2, ngram_vocab_size_base=50, split_ngram_parts=1,
            indexer_n_heads=_INDEXER_HEADS, indexer_kv_heads=1, indexer_head_dim=16, indexer_budget=7 * _RATIO,
            indexer_compress_ratio=_RATIO,
        )  # fmt: skip
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        noise = torch.randn_like(weight)
        if weight.ndim > 1:
            weight.copy_((noise / weight.shape[-1] ** 0.5).half())
        else:  # the state fades slowly, so that a wrong one shows for long
            weight.copy_(0.2 * noise + name.endswith("linear_attn.norm.weight") - 3 * name.endswith("A_log"))
    return model


def _tiled(rows, first=0):
    """The value heads that share a key head are neighbours in the checkpoint, and a key head apart in the file."""
    grouped = rows[first:].unflatten(0, (_KEY_HEADS, _HEADS // _KEY_HEADS, -1))
    return torch.cat([rows[:first], grouped.transpose(0, 1).flatten(0, 2)])


def _tensors(model, reordered=True):
    tiled = _tiled if reordered else lambda rows, first=0: rows
    for name, weight in model.named_parameters():
        layer, stem = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.*?)(?:\.weight)?", name).groups()
        ours, weight = _NAMES[stem], weight.data.squeeze(1) if "conv1d" in stem else weight.data
        if "norm" in ours and ours != "ssm_norm":
            weight = 1 + weight
        elif ours in ("attn_qkv", "ssm_conv1d"):
            weight = tiled(weight, 2 * _KEY_HEADS * _SIZE)
        elif ours in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_dt", "ssm_a"):
            weight = tiled(-weight.exp() if ours == "ssm_a" else weight)
        elif ours == "ssm_out":
            weight = tiled(weight.T).T
        block = "" if layer is None or ours == "per_layer_token_embd" else f"blk.{layer}."
        if ours == "indexer.q_proj":
            yield f"{block}indexer.k_proj.weight", weight[-16:].half()
            weight = weight[:-16]
        # Real files mix types within a product, too.
        is_small = weight.ndim == 1 or ours in ("ssm_alpha", "ssm_beta", "ffn_gate_inp", "hc_ffn_inject")
        yield (
            block + ours + {"ssm_a": "", "ssm_dt": ".bias"}.get(ours, ".weight"),
            weight if is_small else weight.half(),
        )


def _keys(model, architecture):
    config = model.config
    keys = {
        "block_count": 2, "context_length": 2048, "embedding_length": config.hidden_size, "full_attention_interval": 2,
        "attention.head_count": config.num_attention_heads, "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim, "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": config.head_dim // 2, "rope.freq_base": 500.0, "rope.dimension_sections": [3, 3, 2, 0],
        "ssm.conv_kernel": 4, "ssm.state_size": _SIZE, "ssm.group_count": _KEY_HEADS, "ssm.time_step_rank": _HEADS,
        "ssm.inner_size": _HEADS * _SIZE,
    }  # fmt: skip
    if architecture == "qwen35":
        keys["feed_forward_length"] = config.intermediate_size
    else:
        keys |= {
            "expert_count": config.num_experts, "expert_used_count": config.num_experts_per_tok,
            "expert_feed_forward_length": config.moe_intermediate_size,
            "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
        }  # fmt: skip
    if architecture == "qwen3next":
        del keys["rope.dimension_sections"]
    if architecture == "qwen4exp":
        hashing = model.model.layers[0].ple.ple_embedding
        keys |= {
            "hyper_connection.count": _STREAMS, "hyper_connection.low_rank": config.hc_lowrank,
            "attention.indexer.head_count": _INDEXER_HEADS, "attention.indexer.key_length": config.indexer_head_dim,
            "attention.indexer.top_k": config.indexer_budget, "attention.compress_ratios": [0, _RATIO],
            "ple.layers": [0], "ple.ngram_size": 3, "ple.heads_per_ngram": 2, "ple.conv_kernel": 4,
            "ple.eos_token_id": NGRAM_END, "embedding_length_per_layer_input": 16,
            "ple.layer_multipliers": hashing.layer_multipliers.tolist(),
            "ple.head_vocab_sizes": hashing.ngram_heads_vocab_sizes.tolist(),
            "ple.head_offsets": hashing.ngram_heads_offsets.tolist(),
        }  # fmt: skip
    return {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in keys.items()}


def hybrid_contents(model, architecture, reordered=True):
    """Unless `reordered`, the value heads keep the checkpoint's order."""
    tensors = {name: np.ascontiguousarray(weight.numpy()) for name, weight in _tensors(model, reordered)}
    return Contents(_keys(model, architecture) | copy.deepcopy(vocabulary_keys()), tensors)


def write_hybrid(folder, architecture):
    """Write tiny.gguf, and return the model."""
    model = hybrid_model(architecture)
    hybrid_contents(model, architecture).write(folder / "tiny.gguf")
    return model


class Head(NamedTuple):
    """An MTP head as a one-layer model of transformers, whose input is replaced."""

    model: torch.nn.Module
    enorm: torch.Tensor
    hnorm: torch.Tensor  # [streams, width]
    projection: torch.Tensor

    @classmethod
    def beside(cls, trunk, architecture):
        model = hybrid_model(architecture, ["full_attention"], seed=1)
        streams = _STREAMS if architecture == "qwen4exp" else 1
        model.lm_head.weight.copy_(trunk.lm_head.weight)
        model.model.embed_tokens.weight.copy_(trunk.model.embed_tokens.weight)
        return cls(model, 1 + torch.randn(64) / 5, 1 + torch.randn(streams, 64) / 5, torch.randn(64, 128) / 11)

    def contents(self, trunk):
        """Those of the trunk's file with this head in it."""
        prefix, block = trunk.keys["general.architecture"], "blk.2."
        keys = {"block_count": 3, "nextn_predict_layers": 1}
        keys |= {"attention.compress_ratios": [0, _RATIO, _RATIO]} if prefix == "qwen4exp" else {}
        tensors = {"enorm": self.enorm, "hnorm": self.hnorm.flatten(), "eh_proj": self.projection}
        tensors = {f"{block}nextn.{stem}.weight": weight for stem, weight in tensors.items()}
        renamed = {
            "blk.0.": block,
            "output_norm": f"{block}nextn.shared_head_norm",
            "output_hc": f"{block}nextn.hc_head",
        }
        for name, weight in _tensors(self.model):
            tensors |= {name.replace(old, new): weight for old, new in renamed.items() if name.startswith(old)}
        return Contents(
            trunk.keys | {f"{prefix}.{key}": value for key, value in keys.items()},
            trunk.tensors | {name: np.ascontiguousarray(weight.numpy()) for name, weight in tensors.items()},
        )

    def run(self, ids, earlier):
        """Logits and states for tokens, each with the state of the one before it."""

        def norm(x, weight):
            return torch.nn.functional.rms_norm(x, [64], eps=self.model.config.rms_norm_eps) * weight

        states = norm(earlier.unflatten(1, self.hnorm.shape), self.hnorm)
        embedded = norm(self.model.model.embed_tokens.weight[ids], self.enorm)[:, None].expand_as(states)
        x = torch.cat([embedded, states], 2) @ self.projection.T
        with self.model.model.layers[0].register_forward_pre_hook(
            lambda _, given: (x.view(given[0].shape), *given[1:])
        ):
            return logits_and_states(self.model, ids)


def logits_and_states(model, ids):
    """The states are what an MTP head takes."""
    seen, inner = [], model.model
    if hasattr(inner, "hyper_connection_mixer"):
        hook = inner.hyper_connection_mixer.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    else:
        hook = inner.norm.register_forward_hook(lambda _, given, result: seen.append(result))
    with hook:
        return model(torch.tensor([ids])).logits[0], seen[0].reshape(len(ids), -1)
