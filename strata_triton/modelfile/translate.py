"""What a checkpoint's configuration and tensors are called in a GGUF."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..support.errors import ModelFileError
from .checkpoint import Checkpoint, read_json
from .metadata import Metadata

_ARCHITECTURES = {"granitemoe": "granitemoe", "qwen3_moe": "qwen3moe"}
_GRANITE_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
# Settings that a GGUF of these architectures cannot express, and the values that need no expressing.
_PLAIN: dict[str, tuple[Any, ...]] = {
    "attention_bias": (False,),
    "use_sliding_window": (False,),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
    "hidden_act": ("silu",),
    "quantization_config": (),
    "rope_type": ("default",),
    "type": ("default",),
}


@dataclass(frozen=True)
class Description:
    architecture: str
    keys: dict[str, Any]  # the GGUF's, without the architecture's prefix
    tied: bool


@dataclass(frozen=True)
class Source:
    """One tensor of the GGUF: checkpoint tensors, each rearranged, one after the other."""

    name: str
    shape: tuple[int, ...]
    parts: list[str]
    part_shape: tuple[int, ...]
    rearrange: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.contiguous


def describe(folder: Path) -> Description:
    path = folder / "config.json"
    raw = read_json(path)
    for nested in ("rope_scaling", "rope_parameters"):
        raw |= raw[nested] if isinstance(raw.get(nested), dict) else {}
    config = Metadata(path, {key: value for key, value in raw.items() if value is not None})
    architecture = _ARCHITECTURES.get(config.text("model_type"))
    if architecture is None:
        raise config.error(f"model_type is {raw['model_type']!r}; only {' and '.join(_ARCHITECTURES)} can be converted")
    for key, allowed in _PLAIN.items():
        if key in config.values and raw[key] not in allowed:
            raise config.error(f"{key} = {raw[key]!r} is not supported; convert a checkpoint without it")

    width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    head_size = config.integer("head_dim", width // heads)
    keys: dict[str, Any] = {
        "vocab_size": config.integer("vocab_size"),
        "block_count": config.integer("num_hidden_layers"),
        "context_length": config.integer("max_position_embeddings"),
        "embedding_length": width,
        "feed_forward_length": config.integer("intermediate_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": config.integer("num_key_value_heads", heads),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.positive("rms_norm_eps", 1e-6),
        "rope.dimension_count": head_size,
        "rope.freq_base": config.positive("rope_theta", 1e4),
        "expert_count": config.integer("num_experts" if "num_experts" in config.values else "num_local_experts"),
        "expert_used_count": config.integer("num_experts_per_tok"),
    }
    if architecture == "granitemoe":
        keys |= {key: config.positive(name, 1.0) for key, name in _GRANITE_SCALES.items()}
    elif config.flag("norm_topk_prob", False):
        keys["expert_feed_forward_length"] = config.integer("moe_intermediate_size")
    else:
        raise config.error("norm_topk_prob is false, but a GGUF always renormalises the router; it cannot be converted")
    return Description(architecture, keys, config.flag("tie_word_embeddings", False))


def sources(model: Description, checkpoint: Checkpoint) -> list[Source]:
    """All the GGUF's tensors, checked against the checkpoint."""
    table = (model.keys["vocab_size"], model.keys["embedding_length"])
    found = [_plain("token_embd", "model.embed_tokens", table), _plain("output_norm", "model.norm", table[1:])]
    if not model.tied:
        found.append(_plain("output", "lm_head", table))
    for layer in range(model.keys["block_count"]):
        ours, theirs = f"blk.{layer}.", f"model.layers.{layer}."
        if f"{theirs}input_layernorm.weight" not in checkpoint:
            raise ModelFileError(f"{checkpoint.folder} lacks the tensors of layer {layer}; download it again")
        found += [*_attention(model, ours, theirs), *_experts(model, checkpoint, ours, theirs)]
    for source in found:
        for part in source.parts:
            checkpoint.check(part, source.part_shape)
    return found


def _plain(ours: str, theirs: str, shape: tuple[int, ...]) -> Source:
    return Source(f"{ours}.weight", shape, [f"{theirs}.weight"], shape)


def _attention(model: Description, ours: str, theirs: str) -> Iterator[Source]:
    width, size = model.keys["embedding_length"], model.keys["attention.key_length"]
    query_rows, key_rows = (model.keys[f"attention.head_count{kv}"] * size for kv in ("", "_kv"))

    def interleave(rows: torch.Tensor) -> torch.Tensor:
        """Granite's GGUF rotates neighbours, where its checkpoint rotates a head's two halves."""
        return rows.reshape(-1, 2, size // 2, width).transpose(1, 2).reshape(rows.shape)

    yield _plain(f"{ours}attn_norm", f"{theirs}input_layernorm", (width,))
    yield _plain(f"{ours}ffn_norm", f"{theirs}post_attention_layernorm", (width,))
    for part, shape in (("q", (query_rows, width)), ("k", (key_rows, width))):
        projection = f"{theirs}self_attn.{part}_proj"
        if model.architecture == "granitemoe":
            yield Source(f"{ours}attn_{part}.weight", shape, [f"{projection}.weight"], shape, interleave)
        else:
            yield _plain(f"{ours}attn_{part}", projection, shape)
            yield _plain(f"{ours}attn_{part}_norm", f"{theirs}self_attn.{part}_norm", (size,))
    yield _plain(f"{ours}attn_v", f"{theirs}self_attn.v_proj", (key_rows, width))
    yield _plain(f"{ours}attn_output", f"{theirs}self_attn.o_proj", (width, query_rows))


def _experts(model: Description, checkpoint: Checkpoint, ours: str, theirs: str) -> Iterator[Source]:
    count, width = model.keys["expert_count"], model.keys["embedding_length"]
    inner = model.keys.get("expert_feed_forward_length", model.keys["feed_forward_length"])
    block = theirs + ("block_sparse_moe." if model.architecture == "granitemoe" else "mlp.")

    def first_present(*names: str) -> str:
        return next((block + name for name in names if block + name in checkpoint), block + names[0])

    router = first_present("gate.weight", "router.layer.weight", "router.weight")
    yield Source(f"{ours}ffn_gate_inp.weight", (count, width), [router], (count, width))
    shapes = {"gate": (count, inner, width), "up": (count, inner, width), "down": (count, width, inner)}
    if f"{block}experts.0.gate_proj.weight" in checkpoint:
        for part, shape in shapes.items():
            names = [f"{block}experts.{expert}.{part}_proj.weight" for expert in range(count)]
            yield Source(f"{ours}ffn_{part}_exps.weight", shape, names, shape[1:])
        return
    merged, merged_shape = [first_present("experts.gate_up_proj", "input_linear.weight")], (count, 2 * inner, width)
    yield Source(f"{ours}ffn_gate_exps.weight", shapes["gate"], merged, merged_shape, lambda both: both[:, :inner])
    yield Source(f"{ours}ffn_up_exps.weight", shapes["up"], merged, merged_shape, lambda both: both[:, inner:])
    down = first_present("experts.down_proj", "output_linear.weight")
    yield Source(f"{ours}ffn_down_exps.weight", shapes["down"], [down], shapes["down"])
