"""From a configuration of transformers to a seeded model, and on to the names and keys of llama.cpp's converter."""

import copy
import re
from typing import NamedTuple

import gguf
import numpy as np
import torch
import transformers

from tests.support.checkpoints import VOCABULARY, vocabulary_keys
from tests.support.files import Blocks, Contents

_PARTS = ("gate", "up", "down")
_NAMES = {
    "embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"}, "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in _PARTS},
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in _PARTS},
    "mlp.gate": "ffn_gate_inp", "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps", "mlp.experts.down_proj": "ffn_down_exps",
}  # fmt: skip
_FLOAT32 = re.compile(r"(ffn_gate_inp|_conv|_clip|_query|rel_bias|_ctrl_\w+)\.weight|\.bias")
_SCALING_KEYS = {
    "rope_type": "type", "factor": "factor", "original_max_position_embeddings": "original_context_length",
    "truncate": "yarn_truncate", "beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow",
    "attention_factor": "yarn_attn_factor",
}  # fmt: skip


class Pair(NamedTuple):
    """The oracle, and the file that holds the same model."""

    model: torch.nn.Module
    contents: Contents


def seeded(config, spreads=None):
    """A model whose every weight matters. Its matrices are exact in float16.

    `spreads` gives the mean and deviation of the weights whose names end so.
    """
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.eval().requires_grad_(False)
    spreads = {"correction_bias": (0, 0.1), "bias": (0, 0.3)} | (spreads or {})
    for name, weight in model.state_dict().items():
        endings = [ending for ending in spreads if name.endswith(ending)]
        usual = (1, 0.2) if weight.ndim == 1 else (0, weight.shape[-1] ** -0.5)
        mean, deviation = spreads[max(endings, key=len)] if endings else usual
        weight.copy_((mean + deviation * torch.randn_like(weight)).half())
    return model


def renamed(model, names=None):
    """The model's own tensors, not copies, by their names in a file."""
    names, tensors = _NAMES | (names or {}), {}
    for name, weight in model.state_dict().items():
        layer, stem, suffix = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?", name).groups()
        ours = names[stem] if "." in names[stem] else names[stem] + (suffix or ".weight")
        tensors[ours if layer is None else f"blk.{layer}.{ours}"] = weight
    if model.lm_head.weight is model.model.embed_tokens.weight:
        del tensors["output.weight"]
    return tensors


def named(tensors, ending):
    """Each block's prefix, such as `blk.3.`, that has a tensor of this name."""
    return [name.removesuffix(ending) for name in tensors if name.endswith(f".{ending}")]


def with_gate_and_up_apart(tensors):
    for block in named(tensors, "ffn_gate_up_exps.weight"):
        gate, up = tensors.pop(f"{block}ffn_gate_up_exps.weight").chunk(2, dim=1)
        tensors |= {f"{block}ffn_gate_exps.weight": gate, f"{block}ffn_up_exps.weight": up}
    return tensors


def quantized(weight, kind):
    """Round the model's tensor to what the `gguf` package decodes from the blocks, and return those."""
    kind = gguf.GGMLQuantizationType[kind]
    data = gguf.quantize(np.ascontiguousarray(weight.numpy()), kind)
    weight.copy_(torch.from_numpy(gguf.dequantize(data, kind)))
    return Blocks(kind, tuple(weight.shape), data)


def random_nvfp4(weight):
    """The `gguf` package only decodes this type, so the model's tensor is replaced by random blocks."""
    kind = gguf.GGMLQuantizationType.NVFP4
    data = torch.randint(256, (*weight.shape[:-1], weight.shape[-1] // 64, 36), dtype=torch.uint8)
    data[..., :4] = 0x30 + data[..., :4] % 16  # scales from 0.5 to 2
    data = data.flatten(-2).numpy()
    weight.copy_(torch.from_numpy(gguf.dequantize(data, kind)))
    return Blocks(kind, tuple(weight.shape), data)


def scaling_keys(rope):
    if rope["rope_type"] == "default":
        return {}
    keys = {f"rope.scaling.{ours}": rope[theirs] for theirs, ours in _SCALING_KEYS.items() if theirs in rope}
    if "mscale_all_dim" in rope:
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope["mscale_all_dim"]
    return keys


def _stored(name, weight):
    if isinstance(weight, Blocks):
        return weight
    is_half = weight.ndim > 1 and not _FLOAT32.search(name)
    return np.ascontiguousarray((weight.half() if is_half else weight).numpy())


def paired(model, architecture, keys, tensors, vocabulary=VOCABULARY):
    """`keys` are those that the families do not share, without the architecture's prefix."""
    config = model.config
    shared = {
        "block_count": config.num_hidden_layers, "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size, "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }  # fmt: skip
    keys = {f"{architecture}.{key}": value for key, value in (shared | keys).items()}
    keys = {"general.architecture": architecture} | keys | copy.deepcopy(vocabulary_keys(vocabulary))
    return Pair(model, Contents(keys, {name: _stored(name, weight) for name, weight in tensors.items()}))
